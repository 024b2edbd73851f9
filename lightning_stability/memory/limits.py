"""How much more host memory this process may take."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

# For cgroup v2 and v1: the controller's folder, its limit, its usage, and the prefix of its statistics.
_V2 = ("", "memory.max", "memory.current", "")
_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


class Limit(NamedTuple):
    """The bytes left under a limit, its size, and whose it is. The tightest of several is their ``min``."""

    room: int
    size: int
    name: str


def host_room(root: Path = Path("/")) -> int:
    """Bytes left before the machine, or any container that this process is in, runs out; endless if that is unknown."""
    try:
        return min(limit.room for limit in shared_limits(root, cache=("inactive_file",)))
    except OSError:
        return sys.maxsize


def shared_limits(root: Path = Path("/"), cache: tuple[str, ...] = ("inactive_file", "active_file")) -> list[Limit]:
    """The machine's and the containers'. Their file ``cache`` counts as room: it is dropped before a job is killed."""
    machine = psutil.virtual_memory()
    return [Limit(machine.available, machine.total, "the machine's memory"), *_cgroup_limits(root, cache)]


def process_limits() -> list[Limit]:
    """Those set by ``ulimit``, which hold for each process by itself, and which only Linux enforces."""
    limits = []
    if sys.platform == "linux":
        process = psutil.Process()
        for resource, field, name in ((psutil.RLIMIT_AS, "vms", "-v"), (psutil.RLIMIT_DATA, "data", "-d")):
            if (size := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                limits.append(Limit(size - getattr(process.memory_info(), field), size, f"`ulimit {name}`"))
    return limits


def _cgroup_limits(root: Path, cache: tuple[str, ...]) -> Iterator[Limit]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, prefix = _V1 if controllers else _V2
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / mount / group
            with suppress(OSError, ValueError):  # not mounted here, or a limit of "max"
                size = int((folder / limit_file).read_text())
                if size < 2**62:  # how v1 says "max"
                    room = size - int((folder / usage_file).read_text())
                    stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    cached = sum(int(stats.get(prefix + key, 0)) for key in cache)
                    yield Limit(room + cached, size, "the container's limit")
