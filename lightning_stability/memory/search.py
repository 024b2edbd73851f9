"""Where a leak is looked for."""

import gc
import time
from abc import ABC
from collections import Counter
from itertools import islice

from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_stability.compat.callbacks import callbacks_of
from lightning_stability.engine.guard import Guard
from lightning_stability.memory.cause import Census
from lightning_stability.memory.census import measure
from lightning_stability.memory.tensors import heap_free, tally
from lightning_stability.tensors.batches import leaves

_SECONDS = 1.0  # of CPU time for the named paths, and as much again for all other tensors


class _OfTheEngine(ABC):  # noqa: B024
    """What the engine holds is ours, and is bounded."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return str(other.__module__).startswith("lightning_stability.engine.")


def take_census(trainer: Trainer, shapes: int, *, on_host: bool) -> Census:
    free = heap_free()  # before the search disturbs the heap
    collecting = gc.isenabled()
    gc.disable()  # one full collection, set off by the search's own objects, could use up its time
    try:
        holdings = measure(_roots(trainer), (type(trainer), Guard, _OfTheEngine), time.thread_time() + _SECONDS)
        return Census(holdings, tally(time.thread_time() + _SECONDS) if on_host else None, free, shapes)
    finally:
        if collecting:
            gc.enable()


def state_bytes(trainer: Trainer) -> int:
    """About the size of a checkpoint."""
    module = trainer.lightning_module
    states = (
        value for optimizer in trainer.optimizers for state in optimizer.state.values() for value in state.values()
    )
    tensors = (*module.parameters(), *module.buffers(), *(value for value in states if isinstance(value, Tensor)))
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if type(tensor).__name__[:6] != "Uninit")


def _roots(trainer: Trainer) -> dict[str, object]:
    roots: dict[str, object] = {"module": trainer.lightning_module, "datamodule": getattr(trainer, "datamodule", None)}
    seen: Counter[str] = Counter()
    for owner in (*callbacks_of(trainer), *trainer.loggers, *trainer.optimizers):
        name = type(owner).__name__
        seen[name] += 1
        roots[name if seen[name] == 1 else f"{name}#{seen[name]}"] = owner
    for name in ("train_dataloader", "val_dataloaders"):
        for path, loader in islice(leaves(getattr(trainer, name), name), 16):
            if isinstance(loader, DataLoader):
                roots[f"{path}.dataset"] = loader.dataset
    return roots
