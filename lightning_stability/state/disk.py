"""Moving copies into files. Only a thread of its own ever waits for the disk without a limit."""

import errno
import io
import os
import shutil
import tempfile
import threading
from collections.abc import Sequence
from time import monotonic
from typing import Any

import torch
from fsspec.core import split_protocol
from torch import Tensor

from lightning_stability.state.blocks import on_its_own
from lightning_stability.tensors.values import is_ordinary

_LEAST_PATIENCE = 10.0  # seconds that a step may wait for a write which memory has no room to hold
_SHARE_OF_TIME = 0.1  # or this much of the time since the last such wait
_MOST_PATIENCE = 300.0  # but no more: other ranks wait too, and NCCL ends the run after 600
_ROOM = 2  # times a snapshot's size must be free: logs and checkpoints may share the disk, and cannot do without it
_PIECE = 2**26  # bytes written between two looks at whether the file is still wanted


def local_folder(directory: str) -> str | None:
    protocol, path = split_protocol(directory)
    return os.path.expanduser(path) if protocol in (None, "file") else None


def require_room(folder: str, size: float) -> None:
    """Make the folder, and raise unless so many bytes are free in it."""
    os.makedirs(folder, exist_ok=True)
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < size:  # some mounted object stores give no figures
        raise OSError(errno.ENOSPC, f"{folder} has too little room for it and a checkpoint")


class _File(io.FileIO):
    unwanted: threading.Event

    def write(self, data: Any) -> int:
        view, done = memoryview(data).cast("B"), 0
        while done < len(view):
            if self.unwanted.is_set():
                raise InterruptedError("the file is no longer wanted")
            done += super().write(view[done : done + _PIECE])
        return done


class Write(threading.Thread):
    """Writes a file, maps it, and unlinks it: it is freed with its last tensor, even if the job is killed.

    Attributes:
        copies: Once it has ended well, the tensors in the file.
        error: Or else, why not.
    """

    def __init__(self, tensors: Sequence[Tensor], disk: "Disk", *, flush: bool) -> None:
        super().__init__(name="stability-snapshot", daemon=True)  # a dead disk must not keep the process from ending
        self._tensors, self._disk, self._flush = list(map(on_its_own, tensors)), disk, flush
        self.unwanted = threading.Event()
        self.copies: list[Tensor] = []
        self.error: Exception | None = None
        self.start()

    def run(self) -> None:
        try:
            self._write()
        except Exception as error:
            # torch hides the system's error behind one of its own. A traceback would keep the tensors alive.
            self.error = OSError(str(error.__context__ if isinstance(error.__context__, OSError) else error))
        finally:
            self._tensors = []

    def _write(self) -> None:
        disk = self._disk
        disk.tidy()
        size = sum(tensor.nbytes for tensor in self._tensors if is_ordinary(tensor))
        require_room(disk.directory, _ROOM * disk.crowd * size)
        descriptor, path = tempfile.mkstemp(".pt", "snapshot-", disk.directory)
        try:
            with _File(descriptor, "wb") as file:
                file.unwanted = self.unwanted
                torch.save(self._tensors, file)
                if self._flush:  # a network drive says only now that it is full
                    os.fsync(descriptor)
            self.copies = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
        finally:
            disk.delete(path)


class Disk:
    """One folder. The temporary folder, which is often memory in disguise, only stands in for a remote one.

    Attributes:
        crowd: This machine's ranks write so many times as much as this one.
    """

    def __init__(self, directory: str) -> None:
        self.directory = local_folder(directory) or tempfile.gettempdir()
        self.crowd = 1.0
        self._undeleted: list[str] = []
        self._last_wait = monotonic()
        self._too_short = 0.0  # the patience that the last write outlasted

    def write_now(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """For tensors that are about to change. After a write that took too long, the next waits for more patience."""
        patience = max(_LEAST_PATIENCE, _SHARE_OF_TIME * (monotonic() - self._last_wait))
        if patience >= 2 * self._too_short:
            write, patience = Write(tensors, self, flush=False), min(patience, _MOST_PATIENCE)
            write.join(patience)
            self._last_wait, self._too_short = monotonic(), patience * write.is_alive()
            write.unwanted.set()
            if not self._too_short:
                if write.error is not None:
                    raise write.error
                return write.copies
        raise TimeoutError(f"memory has no room for it, and {self.directory} took over {self._too_short:.3g} s")

    def tidy(self) -> None:
        paths, self._undeleted = self._undeleted, []
        for path in paths:
            self.delete(path)

    def delete(self, path: str) -> None:
        try:
            os.remove(path)
        except OSError:  # Windows will not delete a file while it is mapped
            if os.path.exists(path):
                self._undeleted.append(path)
