"""Where the copies in a snapshot are kept: in host memory, or in files."""

import math
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Literal
from weakref import WeakValueDictionary

from torch import Tensor

from lightning_stability.state.blocks import copy_to_host, host_memory, plan_blocks
from lightning_stability.state.disk import FileWrite, delete_written_files, local_folder
from lightning_stability.tensors.devices import waiter
from lightning_stability.tensors.values import PLAIN, is_ordinary, without_subclass
from lightning_stability.util.limits import host_room

Place = Literal["auto", "host", "disk"]

# Times the size of the copies must be free, since the run itself needs some: to keep them, and until they are written.
_ROOM_TO_KEEP, _ROOM_TO_PASS = 2.0, 1.5
_LEAST_PATIENCE = 10.0  # seconds that a step may wait for a write which memory has no room to hold
_SHARE_OF_TIME = 0.1  # or this much of the time since the last such wait
_MOST_PATIENCE = 300.0  # but no more: other ranks wait too, and NCCL ends the run after 600
_LAST_WAIT = 2.0  # seconds for a write to notice that the fit is over


class Storage:
    """Makes copies that behave as host tensors wherever they are.

    A copy is whole when ``store`` returns, so it can be read or saved at any time, even after its device has failed.
    One that is meant for the disk stays in memory until ``move_to_disk`` finds it written, and for good if that fails.

    Attributes:
        directory: Of the files. The temporary folder, often memory in disguise, only stands in for a remote one.
        unwritten: The groups of copies that are on their way to the disk, oldest first, while they are in use.
    """

    def __init__(self, place: Place, directory: str, on_failure: Callable[[str], object] = lambda _: None) -> None:
        self._place, self._on_failure = place, on_failure
        self.directory = local_folder(directory) or tempfile.gettempdir()
        self.unwritten: deque[WeakValueDictionary[int, Tensor]] = deque()
        self._write: FileWrite | None = None  # of the first of those
        self._crowd, self._failing = 1.0, False
        self._last_wait = monotonic()
        self._too_short = 0.0  # the patience that the last write outlasted

    def host_bytes(self, copies: Iterable[Tensor]) -> int:
        """What these copies take in host memory, each block counted once. Those on disk take none."""
        return sum([memory.nbytes() for memory in host_memory(copies)])

    def store(
        self, tensors: Sequence[Tensor], spare: list[Tensor] | None = None, *, crowd: float = 1.0, apart: int = 0
    ) -> list[Tensor]:
        """Return copies of ``tensors``. This machine's ranks store ``crowd`` times as much between them.

        The ``spare`` copies are overwritten or freed, and that list is left empty. The first ``apart`` tensors get
        memory of their own, which can be reused even if the others then grow in number.
        """
        tensors = [tensor if type(tensor) in PLAIN else without_subclass(tensor) for tensor in tensors]
        blocks = plan_blocks(tensors, spare := spare or [], apart)
        spare.clear()
        new = [block for block in blocks if block.memory is None]
        room = host_room() / crowd if new and self._place != "host" else math.inf
        if not blocks or (self._place != "disk" and _ROOM_TO_KEEP * sum([block.size for block in new]) <= room):
            return copy_to_host(tensors, blocks)
        self._crowd = crowd
        if _ROOM_TO_PASS * sum([block.fill for block in new]) > room:
            return self._write_now(tensors)
        for block in new:
            block.pinned = False  # torch would never give that memory back
        copies = copy_to_host(tensors, blocks)
        self.unwritten.append(WeakValueDictionary({i: copy for i, copy in enumerate(copies) if is_ordinary(copy)}))
        return copies

    def move_to_disk(self, patience: float = 0.0) -> None:
        """Give up the memory of the copies that are written, and start the next write. Wait so long for each."""
        while self.unwritten:
            copies = dict(self.unwritten[0].items())
            if copies and self._write is None:
                self._write = FileWrite(copies, self.directory, self._crowd, flush=True)
            if self._write is not None:
                if not copies:
                    self._write.unwanted.set()
                if not self._write.ends_within(patience):
                    return
                if copies:
                    self._hand_over(self._write, copies)
            self._write = None
            self.unwritten.popleft()

    def close(self) -> None:
        if self._write is not None:
            self._write.unwanted.set()
            self._write.ends_within(_LAST_WAIT)
        self._write = None
        self.unwritten.clear()
        delete_written_files()

    def _hand_over(self, write: FileWrite, copies: dict[int, Tensor]) -> None:
        """Point the copies at the file. If there is none, only the first failure in a row is reported."""
        if write.error is None:
            for index, copy in copies.items():
                copy.data = write.copies[index]
        elif not self._failing:
            self._on_failure(str(write.error))
        self._failing = write.error is not None

    def _write_now(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """For tensors that are about to change. After a write that took too long, the next waits for more patience."""
        patience = max(_LEAST_PATIENCE, _SHARE_OF_TIME * (monotonic() - self._last_wait))
        if patience >= 2 * self._too_short:
            for wait in filter(None, map(waiter, {tensor.device for tensor in tensors})):
                wait()  # another thread reads them
            write = FileWrite(dict(enumerate(tensors)), self.directory, self._crowd, flush=False)
            ended = write.ends_within(patience := min(patience, _MOST_PATIENCE))
            write.unwanted.set()
            self._last_wait, self._too_short = monotonic(), 0.0 if ended else patience
            if write.error is not None and ended:
                raise write.error
            if ended:
                return list(write.copies.values())
        raise TimeoutError(f"memory has no room for it, and {self.directory} took over {self._too_short:.3g} s")
