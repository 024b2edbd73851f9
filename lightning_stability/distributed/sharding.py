"""How parameters are spread over ranks, under FSDP and tensor parallelism."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lightning_stability.compat.fsdp import forget_pass, is_fsdp1, is_fsdp2
from lightning_stability.compat.pytorch import fsdp1_shards, local


class Sharding:
    def __init__(self, model: nn.Module, world_size: int) -> None:
        self._world_size = world_size
        self._shards: dict[Tensor, int] = {}  # for FSDP1, whose shards look like any tensor
        self.units: list[Any] = []  # the modules that FSDP has wrapped, outermost first
        self.flattened = False  # the optimizer sees FSDP1's flat parameters, not the module's own
        self.fsdp1 = False
        for module in model.modules():
            if is_fsdp2(module):
                self.units.append(module)
            elif is_fsdp1(module):
                self.units.append(module)
                shards, flattened = fsdp1_shards(module)
                self._shards.update(shards)
                self.fsdp1, self.flattened = True, self.flattened or flattened
        self.sharded = self.fsdp1 or any(local(parameter) is not parameter for parameter in model.parameters())

    def share(self, parameter: Tensor, gradient: Any) -> float:
        """One over the number of ranks that hold the same part of this gradient."""
        shards = self._shards.get(parameter, 1)
        if hasattr(gradient, "placements"):
            sizes = zip(gradient.device_mesh.shape, gradient.placements, strict=True)
            shards = math.prod(size for size, placement in sizes if not placement.is_replicate())
        return shards / self._world_size

    def reshard(self) -> None:
        """FSDP2 keeps the root's parameters gathered after a forward pass with no backward, as in validation."""
        for module in filter(is_fsdp2, self.units):
            module.reshard()

    def forget_pass(self, device: torch.device) -> None:
        """After one that was cut short or had no backward pass, hold only shards again. Its gradients may be lost."""
        forget_pass(self.units, device)
