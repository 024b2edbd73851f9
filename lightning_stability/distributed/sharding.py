"""How parameters are spread over ranks, under FSDP and tensor parallelism."""

import math
from typing import Any

from torch import Tensor, nn

from lightning_stability.compat.pytorch import fsdp1_shards, local


class Sharding:
    def __init__(self, model: nn.Module, world_size: int) -> None:
        self._world_size = world_size
        self._shards: dict[Tensor, int] = {}  # for FSDP1, whose shards look like any tensor
        self._fully_sharded: list[Any] = []
        self.flattened = False  # the optimizer sees FSDP1's flat parameters, not the module's own
        self.fsdp1 = False
        for module in model.modules():
            family = {cls.__name__ for cls in type(module).__mro__}
            if "FSDPModule" in family:
                self._fully_sharded.append(module)
            elif "FullyShardedDataParallel" in family:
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
        for module in self._fully_sharded:
            module.reshard()
