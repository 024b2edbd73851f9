"""Host memory of this process and of its DataLoader workers."""

import multiprocessing
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from time import monotonic, thread_time
from typing import NamedTuple

import psutil

from lightning_stability.util.limits import read_kernel_file

_EXACT_SHARE = 0.001  # of the run's time may go to exact readings of the workers
_LEAST_EXACT_SECONDS = 0.001  # what such a reading counts as at least, since a coarse clock may show none

_STATUS_FIELDS = (b"RssAnon:", b"RssShmem:", b"VmSwap:", b"VmRSS:", b"VmHWM:")


class HostReading(NamedTuple):
    """One process, in bytes.

    Attributes:
        own: What cannot simply be dropped. On Linux that leaves out mapped files, and takes in what is swapped out.
        resident: All that is in memory, as ``top`` shows it.
        peak: The most that ``resident`` has been.
    """

    own: int
    resident: int
    peak: int


def read_process() -> HostReading:
    # psutil cannot tell mapped files, which come and go, from shared memory, which holds the batches of workers.
    if status := _read_proc("self/status"):
        with suppress(ValueError):  # not in every sandbox
            anonymous, shared, swapped, resident, peak = _fields(status, _STATUS_FIELDS)
            return HostReading(anonymous + shared + swapped, resident, peak)
    return read_portably()


def read_portably() -> HostReading:
    info = psutil.Process().memory_info()
    return HostReading(getattr(info, "private", info.rss), info.rss, getattr(info, "peak_wset", info.rss))


class Workers:
    """Adds up what the workers hold alone, so that pages shared with the training process count once, as its own.

    An exact reading walks a worker's page tables, which takes milliseconds. Those are rationed, and between them a
    worker is followed by the change in its resident size. Only an exact one sees a shared page become a private copy.
    """

    def __init__(self) -> None:
        self._shared: dict[int, int] = {}  # by process id: what to take off its resident size
        self._exact_due = 0.0

    def read(self) -> int | None:
        """Return their bytes, or ``None`` if there are no workers."""
        # A DataLoader starts daemons through multiprocessing. So does a Pool, under another name.
        pids = [p.pid for p in multiprocessing.active_children() if p.pid and p.daemon and "PoolWorker" not in p.name]
        if not pids:
            return None
        began, spent = monotonic(), thread_time()
        exact = began >= self._exact_due
        total, shared = 0, {}
        for pid in pids:
            with suppress(psutil.Error):  # it has just ended
                resident = _resident(pid)
                private = _private(pid) if exact else None
                shared[pid] = self._shared.get(pid, resident) if private is None else resident - private
                total += max(0, resident - shared[pid])
        if exact:
            self._exact_due = began + max(thread_time() - spent, _LEAST_EXACT_SECONDS) / _EXACT_SHARE
        self._shared = shared
        return total if shared else None


def _resident(pid: int) -> int:
    if statm := _read_proc(f"{pid}/statm"):
        _, resident, mapped, *_ = statm.split()
        return (int(resident) - int(mapped)) * os.sysconf("SC_PAGE_SIZE")
    return int(psutil.Process(pid).memory_info().rss)


def _private(pid: int) -> int | None:
    if rollup := _read_proc(f"{pid}/smaps_rollup"):
        with suppress(ValueError):  # psutil's USS would count a memory-mapped data set
            (private,) = _fields(rollup, [b"Private_Dirty:"])
            dirty, anonymous = _fields(rollup, [b"Pss_Dirty:", b"Pss_Anon:"]) if b"Pss_Dirty:" in rollup else (0, 0)
            mapped = max(0, dirty - anonymous)
            return max(0, private - mapped)
    try:
        return int(psutil.Process(pid).memory_full_info().uss)
    except psutil.AccessDenied:  # macOS
        return None


def _read_proc(name: str) -> bytes:
    try:
        return read_kernel_file(f"/proc/{name}") if sys.platform == "linux" else b""
    except OSError:
        return b""


def _fields(text: bytes, names: Iterable[bytes]) -> list[int]:
    """In bytes. Raises ``ValueError`` if one is missing."""
    sizes = []
    for name in names:
        start = text.index(name) + len(name)
        sizes.append(int(text[start : text.index(b"kB", start)]) * 1024)
    return sizes
