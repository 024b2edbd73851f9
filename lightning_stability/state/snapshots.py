"""A bounded list of verified copies of the training state."""

import ctypes
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_stability.compat.callbacks import swa_counters
from lightning_stability.state.health import Scan
from lightning_stability.state.inventory import average_slots, filled, parameter_slots, private_optimizers
from lightning_stability.state.layers import LayerWrites
from lightning_stability.state.optimizers import SavedOptimizer
from lightning_stability.state.saved import Copy
from lightning_stability.state.storage import Storage
from lightning_stability.state.weights import SavedTensor, SavedWeights
from lightning_stability.tensors.norms import host_norms, parameters_of

NO_ROOM = (OSError, RuntimeError, MemoryError)
"""What storing a copy raises when memory or the disk is full."""


class Snapshot:
    """The state between two steps.

    Attributes:
        clock: The guard's own step count, which never goes back.
        global_step: The Trainer's, for messages.
        extras: Whatever else the guards want back with this state.
        moments: The tensors of the optimizers.
    """

    def __init__(self, trainer: Trainer, writes: LayerWrites, clock: int, scan: Scan, extras: Any) -> None:
        self._trainer, self.global_step = trainer, trainer.global_step
        self.clock, self.scan, self.extras = clock, scan, extras
        self.weights = SavedWeights(trainer, scan, writes, [slot for slot, _ in average_slots(trainer)])
        self.moments: list[Copy] = []
        self.optimizers = [SavedOptimizer(optimizer, self.moments) for optimizer in _all_optimizers(trainer)]
        self._swa_counts = list(map(int, swa_counters(trainer)))

    def restore(self) -> None:
        self.weights.restore_averages(self._trainer)
        self.weights.restore()
        known = {id(saved.optimizer): saved for saved in self.optimizers}
        for optimizer in _all_optimizers(self._trainer):
            if id(optimizer) in known:
                known[id(optimizer)].restore()
            else:  # it took over since, and may have learned from the trouble
                optimizer.state.clear()
        counts = iter(self._swa_counts)
        for counter in swa_counters(self._trainer):
            counter.fill_(next(counts, 0))

    def copies(self) -> list[Tensor]:
        return [saved.tensor for saved in (*self.weights.everything(), *self.moments)]


class Snapshots:
    """Snapshots, oldest first. They share one copy of each tensor that stays as it is."""

    def __init__(self, trainer: Trainer, storage: Storage, writes: LayerWrites) -> None:
        self._trainer = trainer
        self._storage = storage
        self._writes = writes
        self._restless: set[str] = set()
        self.kept: list[Snapshot] = []
        self.host_bytes = 0

    @property
    def clocks(self) -> list[int]:
        return [snapshot.clock for snapshot in self.kept]

    def take(self, clock: int, scan: Scan, extras: Any, *, in_place_of: int | None) -> None:
        """Add a snapshot of the state that ``scan`` has just verified, perhaps in place of the one at that index."""
        self.admit_new_parameters()
        evicted = [] if in_place_of is None else self.kept.pop(in_place_of).copies()
        in_use = set(map(id, self._copies()))
        snapshot = Snapshot(self._trainer, self._writes, clock, scan, extras)
        self._store(snapshot.weights, snapshot.moments, [copy for copy in evicted if id(copy) not in in_use])
        self.keep([*(other for other in self.kept if other.clock != clock), snapshot])

    def keep(self, snapshots: list[Snapshot]) -> None:
        """These, and no others."""
        self.kept = snapshots
        self.host_bytes = self._storage.host_bytes(self._copies())

    def admit_new_parameters(self) -> None:
        """Give the snapshots a copy of each trained parameter that is newer than they are, such as a new head's."""
        if not self.kept:
            return
        trained = set(map(id, parameters_of(*self._trainer.optimizers)))
        new = trained - {id(saved.source()) for saved in self.kept[-1].weights.everything()}
        held = filled(parameter_slots(self._trainer), floating=True) if new else []
        added = [SavedTensor(slot, tensor, None) for slot, tensor in held if id(tensor) in new]
        if not added or not math.isfinite(sum(host_norms([saved.tensor for saved in added]))):
            return
        with suppress(*NO_ROOM):  # the next snapshot reports it
            self._take_copies(added)
            for weights in (snapshot.weights for snapshot in self.kept):
                weights.added = [saved for saved in weights.added if id(saved.source()) in trained] + added
            self.keep(self.kept)

    def save_weights(self, scan: Scan) -> SavedWeights:
        """A passing copy of the weights and buffers alone, to come back to after trying others."""
        self._store(weights := SavedWeights(self._trainer, scan, self._writes), [], [])
        return weights

    def keep_for_ever(self) -> None:
        """Once a CUDA device has failed, freeing pinned memory aborts the process, even as it exits."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._copies()))

    def close(self) -> None:
        self.kept.clear()
        self._storage.close()

    def _copies(self) -> list[Tensor]:
        return [copy for snapshot in self.kept for copy in snapshot.copies()]

    def _store(self, weights: SavedWeights, moments: list[Copy], spare: list[Tensor]) -> None:
        frozen, changing = weights.share(self.kept[-1].weights.tensors if self.kept else {}, self._restless)
        self._take_copies(frozen)  # apart, so that they do not keep a file full of stale ones alive
        self._take_copies(changing + moments, spare)

    def _take_copies(self, copies: Sequence[Copy], spare: Iterable[Tensor] = ()) -> None:
        for saved, tensor in zip(copies, self._storage.store([saved.tensor for saved in copies], spare), strict=True):
            saved.tensor = tensor


def _all_optimizers(trainer: Trainer) -> list[Optimizer]:
    return [*trainer.optimizers, *private_optimizers(trainer)]
