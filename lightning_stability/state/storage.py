"""Where the copies in a snapshot are kept: in host memory, or in files."""

import math
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from lightning_stability.compat.pytorch import local, sparse_values
from lightning_stability.state.blocks import Block, plan_blocks
from lightning_stability.state.disk import Disk, Write
from lightning_stability.tensors.devices import waiter
from lightning_stability.tensors.values import PLAIN, is_ordinary
from lightning_stability.util.limits import host_room

Place = Literal["auto", "host", "disk"]

# Times the size of the copies must be free, since the run itself needs some: to keep them, and until they are written.
_ROOM_TO_KEEP, _ROOM_TO_PASS = 2.0, 1.5
_WORTH_REUSING = 0.9  # of a block must be of use again, since any part keeps it all alive
_LAST_WAIT = 2.0  # seconds for a write to notice that the fit is over


@dataclass(eq=False, slots=True)
class _Home:
    """A copy is in a ``block`` of host memory, or else in a file. It may be reused for a tensor from ``device``."""

    copy: "weakref.ref[Tensor]"
    device: torch.device | None
    block: Block | None


class Storage:
    """Makes copies that behave as host tensors wherever they are.

    A copy is whole when ``store`` returns, so it can be read or saved at any time, even after its device has failed.
    One that is meant for the disk stays in memory until ``move_to_disk`` finds it written, and for good if that fails.

    Attributes:
        unwritten: The groups of copies that are on their way to the disk, oldest first.
    """

    def __init__(self, place: Place, directory: str, on_failure: Callable[[str], object] | None = None) -> None:
        self._place, self._on_failure = place, on_failure
        self.disk = Disk(directory)
        self._homes: dict[int, _Home] = {}  # of each copy that is still in use, by its identity
        self.unwritten: deque[list[tuple[_Home, torch.device]]] = deque()
        self._write: Write | None = None  # of the first of those
        self._failing = False

    def host_bytes(self, copies: Iterable[Tensor]) -> int:
        """What these copies take in host memory, each block counted once. Those on disk take none."""
        homes, distinct = self._homes, {id(copy): copy for copy in copies}
        blocks = {homes[key].block for key in distinct.keys() & homes.keys()}
        odd = [distinct[key] for key in distinct.keys() - homes.keys()]
        return sum([block.size for block in blocks if block]) + sum(map(_bytes, odd))

    def store(self, tensors: Sequence[Tensor], spare: Iterable[Tensor] = (), *, crowd: float = 1.0) -> list[Tensor]:
        """Copy ``tensors``, perhaps over the ``spare`` copies. This machine's ranks store ``crowd`` times as much."""
        if not tensors:
            return []
        tensors = [tensor if type(tensor) in PLAIN else local(tensor) for tensor in tensors]
        dense = {index: tensor for index, tensor in enumerate(tensors) if is_ordinary(tensor)}
        targets = self._reuse(spare, dense)
        new = {index: tensor for index, tensor in dense.items() if index not in targets}
        blocks = plan_blocks(new, pin=True)
        room = host_room() / crowd if new and self._place != "host" else math.inf
        if self._place != "disk" and _ROOM_TO_KEEP * sum([block.size for block in blocks]) <= room:
            return self._to_host(tensors, targets, blocks)
        self.disk.crowd = crowd
        if _ROOM_TO_PASS * sum([block.fill for block in blocks]) > room:
            for wait in filter(None, map(waiter, {tensor.device for tensor in tensors})):
                wait()  # another thread reads them
            return [self._housed(copy, None, None) for copy in self.disk.write_now(tensors)]
        # Not pinned, since torch would never give that memory back.
        copies = self._to_host(tensors, targets, plan_blocks(new, pin=False))
        homes = [(self._homes[id(copies[index])], tensor.device) for index, tensor in dense.items()]
        for home, _ in homes:
            home.device = None
        self.unwritten.append(homes)
        return copies

    def move_to_disk(self, patience: float = 0.0) -> None:
        """Give up the memory of the copies that are written, and start the next write. Wait so long for each."""
        while self.unwritten:
            copies = [home.copy() for home, _ in self.unwritten[0]]
            wanted = [copy for copy in copies if copy is not None]
            if (write := self._write) is None:
                if not wanted:
                    self.unwritten.popleft()
                    continue
                self.unwritten[0] = [pair for pair in self.unwritten[0] if pair[0].copy() is not None]
                try:
                    self._write = Write(wanted, self.disk, flush=True)
                except RuntimeError as error:  # no more threads
                    self._keep_in_memory(self.unwritten.popleft(), error)
                continue
            if not wanted:
                write.unwanted.set()
            write.join(patience)
            if write.is_alive():
                return
            homes, self._write = self.unwritten.popleft(), None
            if write.error is None:
                self._failing = False
                for (home, _), copy, written in zip(homes, copies, write.copies, strict=True):
                    if copy is not None:
                        copy.data, home.block = written, None
            elif wanted:
                self._keep_in_memory(homes, write.error)

    def close(self) -> None:
        if self._write is not None:
            self._write.unwanted.set()
            self._write.join(_LAST_WAIT)
        self._write = None
        self.unwritten.clear()
        self.disk.tidy()

    def _keep_in_memory(self, homes: list[tuple[_Home, torch.device]], error: Exception) -> None:
        for home, device in homes:
            home.device = device
        if not self._failing and self._on_failure is not None:
            self._on_failure(str(error))
        self._failing = True

    def _reuse(self, spare: Iterable[Tensor], tensors: dict[int, Tensor]) -> dict[int, Tensor]:
        """A spare buffer for each tensor that has one. Files are passed over: a write would pull them into memory."""
        homes, used = self._homes, Counter[Block | None]()
        pool: defaultdict[tuple[torch.Size, torch.dtype, torch.device], list[Tensor]] = defaultdict(list)
        for copy in reversed(list(spare)):
            if (home := homes.get(id(copy))) and home.device is not None:
                pool[copy.shape, copy.dtype, home.device].append(copy)
        found = {index: free.pop() for index, t in tensors.items() if (free := pool[t.shape, t.dtype, t.device])}
        blocks = {index: homes[id(copy)].block for index, copy in found.items()}
        for index, block in blocks.items():
            used[block] += found[index].nbytes
        return {i: found[i] for i, block in blocks.items() if block and used[block] >= _WORTH_REUSING * block.fill}

    def _to_host(self, tensors: Sequence[Tensor], targets: dict[int, Tensor], blocks: list[Block]) -> list[Tensor]:
        """Queue all the copies, then wait once for each device. After an error too: no buffer is freed in mid-copy."""
        for block in blocks:
            for index, buffer in block.allocate(dict(enumerate(tensors))).items():
                targets[index] = self._housed(buffer, tensors[index].device, block)
        waits = {device: wait for device in {tensor.device for tensor in tensors} if (wait := waiter(device))}
        with torch.no_grad(), ExitStack() as at_the_end:
            for wait in waits.values():
                at_the_end.callback(wait)
            for index, buffer in targets.items():
                tensor = tensors[index]
                if (queued := tensor.device in waits) and not buffer.is_contiguous():
                    order = buffer.dim_order()  # or MPS would reorder it on the host, before it has arrived
                    tensor, buffer = tensor.permute(order), buffer.permute(order)
                buffer.copy_(tensor, non_blocking=queued)
            return [targets[i] if i in targets else t.detach().to("cpu", copy=True) for i, t in enumerate(tensors)]

    def _housed(self, copy: Tensor, device: torch.device | None, block: Block | None) -> Tensor:
        self._homes[id(copy)] = _Home(weakref.ref(copy, partial(self._homes.pop, id(copy))), device, block)
        return copy


def _bytes(tensor: Tensor) -> int:
    """Of a sparse one, the values count."""
    if tensor.layout is not torch.strided:
        return sparse_values(tensor).nbytes if tensor.is_sparse else 0
    return tensor.nbytes
