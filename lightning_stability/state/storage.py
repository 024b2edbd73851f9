"""Where the copies in a snapshot are kept: in host memory, or in files."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal
from weakref import WeakValueDictionary

import torch
from fsspec.core import split_protocol
from torch import Tensor

from lightning_stability.memory.limits import host_room
from lightning_stability.state.inventory import PLAIN
from lightning_stability.step.sharding import local

Place = Literal["auto", "host", "disk"]


class Storage:
    """Makes copies that behave as host tensors wherever they are."""

    def __init__(self, place: Place, directory: str) -> None:
        self._place = place
        # Beside the logs if those are local, since the temporary folder is often memory in disguise.
        protocol, path = split_protocol(directory)
        self._directory = path if protocol in (None, "file") else tempfile.gettempdir()
        self._undeleted: list[str] = []
        self._for_devices: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # pinned, if that could be had
        self.used_disk = False

    def store(self, tensors: Sequence[Tensor], spare: Iterable[Tensor] = ()) -> list[Tensor]:
        """Copy ``tensors``. The ``spare`` copies are no longer needed, and may be written over."""
        if not tensors:
            return []
        tensors = [tensor if type(tensor) in PLAIN else local(tensor) for tensor in tensors]
        pool: defaultdict[tuple[torch.Size, torch.dtype, bool], list[Tensor]] = defaultdict(list)
        if not self.used_disk:  # writing over a mapped file would pull it into memory
            for copy in filter(_plain, spare):
                pool[copy.shape, copy.dtype, id(copy) in self._for_devices].append(copy)
        targets = [
            free.pop() if _plain(t) and (free := pool[t.shape, t.dtype, _streamed(t)]) else None for t in tensors
        ]
        needed = sum(t.nbytes for t, target in zip(tensors, targets, strict=True) if target is None and _plain(t))
        # Leave as much room as is taken: the run itself needs some.
        if self._place == "disk" or (self._place == "auto" and needed and 2 * needed > host_room()):
            return self._to_disk(tensors)
        with torch.no_grad():
            return list(map(self._to_host, tensors, targets))

    def close(self) -> None:
        paths, self._undeleted = self._undeleted, []
        for path in paths:
            self._delete(path)

    def _to_host(self, tensor: Tensor, target: Tensor | None) -> Tensor:
        if not _plain(tensor):
            return tensor.detach().to("cpu", copy=True)
        streamed = _streamed(tensor)
        if target is None:
            target = _host_buffer(tensor, pinned=streamed)
            if streamed:
                self._for_devices[id(target)] = target
        # Nothing waits for a copy off a GPU: later updates, and any restore, queue behind it on the same stream.
        return target.copy_(tensor, non_blocking=streamed)

    def _to_disk(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Write a file, map it, and unlink it: it is freed with its last tensor, even if the job is killed."""
        self.close()
        os.makedirs(self._directory, exist_ok=True)
        descriptor, path = tempfile.mkstemp(".pt", "snapshot-", self._directory)
        try:
            with open(descriptor, "wb") as file:
                torch.save([tensor.detach() for tensor in tensors], file)
            copies: list[Tensor] = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
        finally:
            self._delete(path)
        self.used_disk = True
        return copies

    def _delete(self, path: str) -> None:
        try:
            os.remove(path)
        except OSError:  # Windows will not delete a file while it is mapped
            if os.path.exists(path):
                self._undeleted.append(path)


def _plain(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN and tensor.layout is torch.strided and not tensor.is_quantized


def _streamed(tensor: Tensor) -> bool:
    return tensor.is_cuda or tensor.is_xpu


def _host_buffer(tensor: Tensor, *, pinned: bool) -> Tensor:
    if pinned:
        with suppress(RuntimeError):  # pinned memory is scarcer than plain memory
            return torch.empty_like(tensor, device="cpu", pin_memory=True)
    return torch.empty_like(tensor, device="cpu")
