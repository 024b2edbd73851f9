"""How much more host memory this process may take."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

# For cgroup v2 and v1: the controller's folder, its limits, its usage, and the prefix of its statistics.
# Past memory.high a job is not killed, but slowed to a crawl.
_V2 = ("", ("memory.max", "memory.high"), "memory.current", "")
_V1 = ("memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_")
_NO_LIMIT = 2**62  # v1 says "max" with a number above this

SHARED_MEMORY = "/dev/shm"


class Limit(NamedTuple):
    """The bytes left under a limit, its size, and whose it is. The tightest of several is their ``min``."""

    room: int
    size: int
    name: str


def host_room(root: Path = Path("/")) -> int:
    """Bytes left before the machine, or any container that this process is in, runs out; endless if that is unknown."""
    try:
        return min(limit.room for limit in shared_limits(root))
    except OSError:
        return sys.maxsize


def shared_limits(root: Path = Path("/")) -> list[Limit]:
    """The machine's and the containers'. Page cache, active or not, counts as room: it is reclaimed when needed."""
    machine = psutil.virtual_memory()
    return [Limit(machine.available, machine.total, "the machine's memory"), *_cgroup_limits(root)]


def shared_memory() -> Limit | None:
    """The file system through which DataLoader workers send their batches, where there is one."""
    try:
        usage = shutil.disk_usage(SHARED_MEMORY)
    except OSError:
        return None
    return Limit(usage.free, usage.total, SHARED_MEMORY)


def process_limits() -> list[Limit]:
    """Those set by ``ulimit``, which hold for each process by itself, and which only Linux enforces."""
    limits = []
    if sys.platform == "linux":
        process = psutil.Process()
        for resource, field, name in ((psutil.RLIMIT_AS, "vms", "-v"), (psutil.RLIMIT_DATA, "data", "-d")):
            if (size := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                limits.append(Limit(size - getattr(process.memory_info(), field), size, f"`ulimit {name}`"))
    return limits


def _cgroup_limits(root: Path) -> Iterator[Limit]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_files, usage_file, prefix = _V1 if controllers else _V2
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / mount / group
            with suppress(OSError, ValueError):  # not mounted here
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                inherited = int(stats.get("hierarchical_memory_limit", _NO_LIMIT))  # v1: from groups out of sight too
                if (size := min(inherited, *(_read_limit(folder / name) for name in limit_files))) < _NO_LIMIT:
                    cached = sum(int(stats.get(prefix + key, 0)) for key in ("inactive_file", "active_file"))
                    yield Limit(size - int((folder / usage_file).read_text()) + cached, size, "the container's limit")


def _read_limit(path: Path) -> int:
    try:
        return int(path.read_text())
    except (OSError, ValueError):  # there is none, or it is "max"
        return _NO_LIMIT
