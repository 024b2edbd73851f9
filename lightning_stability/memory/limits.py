"""How much more host memory this process may take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# For cgroup v2 and v1: the controller's folder, its limit, its usage, and the part of that usage that is only cache.
_V2 = ("", "memory.max", "memory.current", "inactive_file")
_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def host_room(root: Path = Path("/")) -> int:
    """Bytes left before the machine, or any container that this process is in, runs out."""
    return min([psutil.virtual_memory().available, *_cgroup_rooms(root)])


def _cgroup_rooms(root: Path) -> Iterator[int]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, cache_key = _V1 if controllers else _V2
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / mount / group
            with suppress(OSError, ValueError):  # not mounted here, or a limit of "max"
                room = int((folder / limit_file).read_text()) - int((folder / usage_file).read_text())
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield room + int(stats.get(cache_key, 0))
