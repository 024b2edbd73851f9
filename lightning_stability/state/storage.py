"""Where the copies in a snapshot are kept: in host memory, or in files."""

import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Literal, NamedTuple

import torch
from fsspec.core import split_protocol
from torch import Tensor

from lightning_stability.compat.pytorch import local, sparse_values
from lightning_stability.tensors.devices import pins_memory, waiter
from lightning_stability.tensors.values import PLAIN, is_ordinary
from lightning_stability.util.limits import host_room

Place = Literal["auto", "host", "disk"]


class _Home(NamedTuple):
    """Where a copy is kept: in a buffer made for that device's tensors, or else in a file."""

    copy: "weakref.ref[Tensor]"
    device: torch.device | None
    host_bytes: int


class Storage:
    """Makes copies that behave as host tensors wherever they are.

    A copy is whole when ``store`` returns, so it can be read or saved at any time, even after its device has failed.
    """

    def __init__(self, place: Place, directory: str) -> None:
        self._place = place
        # Beside the logs if those are local, since the temporary folder is often memory in disguise.
        protocol, path = split_protocol(directory)
        self._directory = path if protocol in (None, "file") else tempfile.gettempdir()
        self._undeleted: list[str] = []
        self._homes: dict[int, _Home] = {}  # of each copy that is still in use, by its identity

    def host_bytes(self, copies: Iterable[Tensor]) -> int:
        """What these copies take in host memory, each counted once. Those on disk take none."""
        distinct = {id(copy): copy for copy in copies}
        return sum([home.host_bytes if (home := self._homes.get(key)) else _bytes(x) for key, x in distinct.items()])

    def store(self, tensors: Sequence[Tensor], spare: Iterable[Tensor] = ()) -> list[Tensor]:
        """Copy ``tensors``. The ``spare`` copies are no longer needed, and may be written over."""
        if not tensors:
            return []
        tensors = [tensor if type(tensor) in PLAIN else local(tensor) for tensor in tensors]
        targets = self._reuse(spare, tensors)
        needed = sum(
            _bytes(tensor, pinned=pins_memory(tensor.device))
            for tensor, target in zip(tensors, targets, strict=True)
            if target is None and is_ordinary(tensor)
        )
        # Leave as much room as is taken: the run itself needs some.
        if self._place == "disk" or (self._place == "auto" and needed and 2 * needed > host_room()):
            return self._to_disk(tensors)
        return self._to_host(tensors, targets)

    def close(self) -> None:
        paths, self._undeleted = self._undeleted, []
        for path in paths:
            self._delete(path)

    def _reuse(self, spare: Iterable[Tensor], tensors: Sequence[Tensor]) -> list[Tensor | None]:
        """A spare buffer for each tensor that has one. Files are passed over: a write would pull them into memory."""
        pool: defaultdict[tuple[torch.Size, torch.dtype, torch.device], list[Tensor]] = defaultdict(list)
        for copy in spare:
            if (home := self._homes.get(id(copy))) and home.device is not None:
                pool[copy.shape, copy.dtype, home.device].append(copy)
        return [free.pop() if is_ordinary(t) and (free := pool[t.shape, t.dtype, t.device]) else None for t in tensors]

    def _to_host(self, tensors: Sequence[Tensor], targets: Sequence[Tensor | None]) -> list[Tensor]:
        """Queue all the copies, then wait once for each device. After an error too: no buffer is freed in mid-copy."""
        waits = {device: wait for device in {tensor.device for tensor in tensors} if (wait := waiter(device))}
        copies = []
        with torch.no_grad(), ExitStack() as at_the_end:
            for wait in waits.values():
                at_the_end.callback(wait)
            for tensor, target in zip(tensors, targets, strict=True):
                if is_ordinary(tensor):
                    copies.append(self._new_buffer(tensor) if target is None else target)
                    _copy(tensor, copies[-1], non_blocking=tensor.device in waits)
                else:
                    copies.append(tensor.detach().to("cpu", copy=True))
        return copies

    def _new_buffer(self, tensor: Tensor) -> Tensor:
        buffer = None
        if pins_memory(tensor.device):
            with suppress(RuntimeError):  # pinned memory is scarcer than plain memory, and not every device has it
                buffer = torch.empty_like(tensor, device="cpu", pin_memory=True)
        size = _bytes(tensor, pinned=buffer is not None)
        if buffer is None:
            buffer = torch.empty_like(tensor, device="cpu")
        return self._housed(buffer, tensor.device, size)

    def _housed(self, copy: Tensor, device: torch.device | None, host_bytes: int) -> Tensor:
        forget = partial(self._homes.pop, id(copy))
        self._homes[id(copy)] = _Home(weakref.ref(copy, forget), device, host_bytes)
        return copy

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
        return [self._housed(copy, None, 0) for copy in copies]

    def _delete(self, path: str) -> None:
        try:
            os.remove(path)
        except OSError:  # Windows will not delete a file while it is mapped
            if os.path.exists(path):
                self._undeleted.append(path)


def _bytes(tensor: Tensor, *, pinned: bool = False) -> int:
    """The size of a copy. torch rounds a pinned one up to a power of two. Of a sparse one, the values count."""
    if tensor.layout is not torch.strided:
        return sparse_values(tensor).nbytes if tensor.is_sparse else 0
    size = tensor.nbytes
    return 1 << (size - 1).bit_length() if pinned and size else size


def _copy(tensor: Tensor, buffer: Tensor, *, non_blocking: bool) -> None:
    if non_blocking and not buffer.is_contiguous():  # or MPS would reorder it on the host, before it has arrived
        order = buffer.dim_order()
        tensor, buffer = tensor.permute(order), buffer.permute(order)
    buffer.copy_(tensor, non_blocking=non_blocking)
