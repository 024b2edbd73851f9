"""Host memory for many copies at once, in a few large blocks."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_stability.tensors.devices import pins_memory

# The last pinned block is rounded up once it is under this many bytes, or this share of them all.
_SMALL_REST, _SMALL_SHARE = 2**20, 1 / 64


@dataclass(eq=False, slots=True)
class Block:
    """One allocation of ``size`` bytes, for the tensors at these ``indices``, which ``fill`` so much of it."""

    indices: list[int]
    fill: int
    size: int
    pinned: bool

    def allocate(self, tensors: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """By index, an empty tensor like each."""
        dtype, memory = tensors[self.indices[0]].dtype, None
        if self.pinned:
            with suppress(RuntimeError):  # pinned memory is scarcer than plain memory, and not every device has it
                memory = torch.empty(self.size // dtype.itemsize, dtype=dtype, device="cpu", pin_memory=True)
        if memory is None:
            memory, self.size = torch.empty(self.fill // dtype.itemsize, dtype=dtype, device="cpu"), self.fill
        storage, start, buffers = memory.untyped_storage(), 0, {}
        for index in self.indices:
            like = tensors[index]
            stride = (like if like.is_contiguous() else torch.empty_like(like, device="meta")).stride()
            buffers[index] = memory.new_empty(0).set_(storage, start, like.shape, stride)
            start += like.numel()
        return buffers


def plan_blocks(tensors: Mapping[int, Tensor], *, pin: bool) -> list[Block]:
    """One for each dtype; or a few, where they are pinned."""
    groups: defaultdict[tuple[torch.dtype, bool | None], dict[int, int]] = defaultdict(dict)
    for index, tensor in tensors.items():
        pinned = pin and pins_memory(tensor.device) if tensor.nbytes else None  # an empty one keeps no block alive
        groups[tensor.dtype, pinned][index] = tensor.nbytes
    blocks = []
    for (_, pinned), sizes in groups.items():
        total = sum(sizes.values())
        blocks += powers_of_two(sizes) if pinned else [Block(list(sizes), total, total, pinned=False)]
    return blocks


def powers_of_two(sizes: Mapping[int, int]) -> list[Block]:
    """torch rounds pinned memory up to a power of two, so ask for those, and fill them with the largest first."""
    rest = total = sum(sizes.values())
    waiting, blocks = sorted(sizes, key=sizes.__getitem__, reverse=True), []
    while waiting:
        least = rest if rest < max(_SMALL_REST, _SMALL_SHARE * total) else max(sizes[waiting[0]], rest // 2 + 1)
        block, left = Block([], 0, 1 << (least - 1).bit_length(), pinned=True), []
        for index in waiting:
            if block.fill + sizes[index] <= block.size:
                block.indices.append(index)
                block.fill += sizes[index]
            else:
                left.append(index)
        blocks.append(block)
        waiting, rest = left, rest - block.fill
    return blocks


def on_its_own(tensor: Tensor) -> Tensor:
    """The same memory, as a tensor that ``torch.save`` writes without the rest of its block."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_quantized or not tensor.is_cpu:
        return tensor.detach()
    if tensor.is_conj() or tensor.is_neg() or tensor.untyped_storage().nbytes() <= tensor.nbytes:
        return tensor.detach()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.itemsize
    part = tensor.untyped_storage()[start : start + span * tensor.itemsize * bool(tensor.numel())]
    return tensor.detach().new_empty(0).set_(part, 0, tensor.shape, tensor.stride())
