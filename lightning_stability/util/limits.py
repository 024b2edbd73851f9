"""How much more host memory this process may take."""

import os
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

    def less(self, taken: int) -> "Limit":
        return Limit(self.room - taken, self.size, self.name)


def host_room(root: Path = Path("/")) -> int:
    """Bytes left before the machine, or any container that this process is in, runs out; endless if that is unknown."""
    try:
        return min(shared_limits(root)).room
    except OSError:
        return sys.maxsize


def shared_limits(root: Path = Path("/")) -> list[Limit]:
    """The machine's and the containers'. Page cache, active or not, counts as room: it is reclaimed when needed."""
    machine = psutil.virtual_memory()
    return [Limit(machine.available, machine.total, "the machine's memory"), *_cgroup_limits(str(root).rstrip("/"))]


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
        import resource

        for kind, field, flag in ((resource.RLIMIT_AS, "vms", "-v"), (resource.RLIMIT_DATA, "data", "-d")):
            if (size := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                limits.append(Limit(size - getattr(psutil.Process().memory_info(), field), size, f"`ulimit {flag}`"))
    return limits


def read_kernel_file(path: str) -> bytes:
    """A small file of ``/proc`` or ``/sys``. These are read between steps, so without the cost of a file object."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 16384)
    finally:
        os.close(descriptor)


def _cgroup_limits(root: str) -> Iterator[Limit]:
    try:
        memberships = os.fsdecode(read_kernel_file(f"{root}/proc/self/cgroup")).splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_files, usage_file, prefix = _V1 if controllers else _V2
        groups = path.rstrip("/").split("/")
        for depth in range(len(groups), 0, -1):  # its own group, then each that encloses it
            folder = f"{root}/sys/fs/cgroup/{mount}{'/'.join(groups[:depth])}"
            with suppress(OSError, ValueError):  # not mounted here
                stats = dict(map(str.split, read_kernel_file(f"{folder}/memory.stat").decode().splitlines()))
                size = int(stats.get("hierarchical_memory_limit", _NO_LIMIT))  # v1: from groups out of sight too
                for name in limit_files:
                    with suppress(OSError, ValueError):  # there is none, or it is "max"
                        size = min(size, int(read_kernel_file(f"{folder}/{name}")))
                if size < _NO_LIMIT:
                    cached = int(stats.get(f"{prefix}inactive_file", 0)) + int(stats.get(f"{prefix}active_file", 0))
                    used = int(read_kernel_file(f"{folder}/{usage_file}")) - cached
                    yield Limit(size - used, size, "the container's limit")
