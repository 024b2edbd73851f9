"""Moving copies into files. Only a thread of its own ever waits for the disk without a limit."""

import errno
import io
import os
import shutil
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from fsspec.core import split_protocol
from torch import Tensor

from lightning_stability.state.blocks import on_its_own
from lightning_stability.tensors.values import is_ordinary

_ROOM = 2  # times a snapshot's size must be free: logs and checkpoints may share the disk, and cannot do without it
_PIECE = 2**26  # bytes written between two looks at whether the file is still wanted

_written: set[Path] = set()  # the files that are yet to be deleted


def local_folder(directory: str) -> str | None:
    """The path that a URL stands for; ``None`` if it is a remote one."""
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


class FileWrite(threading.Thread):
    """Writes a file, maps it, and unlinks it: it is freed with its last tensor, even if the job is killed.

    This machine's ranks write ``crowd`` times as much between them.

    Attributes:
        copies: Once it has ended well, the tensors in the file.
        error: Or else, why not.
    """

    def __init__(self, tensors: Mapping[int, Tensor], folder: str, crowd: float, *, flush: bool) -> None:
        super().__init__(name="stability-snapshot", daemon=True)  # a dead disk must not keep the process from ending
        self._tensors = {index: on_its_own(tensor) for index, tensor in tensors.items()}
        self._folder, self._flush = folder, flush
        self._room = _ROOM * crowd * sum(tensor.nbytes for tensor in tensors.values() if is_ordinary(tensor))
        self.unwanted = threading.Event()
        self.copies: dict[int, Tensor] = {}
        self.error: OSError | None = None
        try:
            self.start()
        except RuntimeError as error:  # no more threads
            self.error = OSError(str(error))

    def ends_within(self, seconds: float) -> bool:
        if self.is_alive():
            self.join(seconds)
        return not self.is_alive()

    def run(self) -> None:
        try:
            self._write()
        except Exception as error:
            # torch hides the system's error behind one of its own. A traceback would keep the tensors alive.
            self.error = OSError(str(error.__context__ if isinstance(error.__context__, OSError) else error))
        finally:
            self._tensors = {}

    def _write(self) -> None:
        delete_written_files()
        require_room(self._folder, self._room)
        descriptor, path = tempfile.mkstemp(".pt", "snapshot-", self._folder)
        try:
            with _File(descriptor, "wb") as file:
                file.unwanted = self.unwanted
                torch.save(self._tensors, file)
                if self._flush:  # a network drive says only now that it is full
                    os.fsync(descriptor)
            self.copies = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
        finally:
            _written.add(Path(path))
            delete_written_files()


def delete_written_files() -> None:
    for path in list(_written):
        with suppress(OSError):  # Windows will not delete a file while it is mapped
            path.unlink(missing_ok=True)
            _written.discard(path)
