"""A bounded list of verified copies of the training state."""

import ctypes
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_stability.compat.callbacks import swa_counters
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.state.health import Scan
from lightning_stability.state.inventory import average_slots, filled, parameter_slots, private_optimizers
from lightning_stability.state.layers import LayerWrites
from lightning_stability.state.optimizers import SavedOptimizer
from lightning_stability.state.replicas import Replicas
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

    def __init__(
        self, trainer: Trainer, writes: LayerWrites, replicas: Replicas, clock: int, scan: Scan, extras: Any
    ) -> None:
        self._trainer, self._replicas, self.global_step = trainer, replicas, trainer.global_step
        self.clock, self.scan, self.extras = clock, scan, extras
        self.weights = SavedWeights(trainer, scan, writes, replicas, [slot for slot, _ in average_slots(trainer)])
        self.moments: list[Copy] = []
        self.optimizers = [SavedOptimizer(optimizer, self.moments) for optimizer in all_optimizers(trainer)]
        self.swa_counts = list(map(int, swa_counters(trainer)))

    def restore(self) -> None:
        """With several ranks, a collective."""
        self.weights.restore_averages(self._trainer)
        self.weights.restore()
        known = {id(saved.optimizer): saved for saved in self.optimizers}
        for optimizer in all_optimizers(self._trainer):
            if id(optimizer) in known:
                known[id(optimizer)].restore()
            else:  # it took over since, and may have learned from the trouble
                optimizer.state.clear()
        self._replicas.gather(sorted((c for c in self.moments if c.owner is not None), key=attrgetter("name")))
        counts = iter(self.swa_counts)
        for counter in swa_counters(self._trainer):
            counter.fill_(next(counts, 0))

    def copies(self) -> list[Tensor]:
        """Those that this rank keeps."""
        return [saved.tensor for saved in (*self.weights.everything(), *self.moments) if not saved.tensor.is_meta]


class NotTaken(RuntimeError):
    """Some rank had no room for a copy. All ranks raise it."""


class Snapshots:
    """Snapshots, oldest first. They share one copy of each tensor that stays as it is. All ranks keep the same ones."""

    def __init__(self, trainer: Trainer, storage: Storage, writes: LayerWrites, ranks: Ranks | None = None) -> None:
        self._trainer = trainer
        self.storage = storage
        self._writes = writes
        ranks = ranks or Ranks()
        first = ranks.rank - trainer.local_rank
        neighbours = range(max(0, first), min(ranks.size, first + trainer.num_devices))
        self.replicas = Replicas(ranks, neighbours, sharded=writes.sharded)
        self._restless: set[str] = set()
        self.kept: list[Snapshot] = []
        self.host_bytes = 0

    @property
    def clocks(self) -> list[int]:
        return [snapshot.clock for snapshot in self.kept]

    def take(self, clock: int, scan: Scan, extras: Any, *, in_place_of: int | None) -> None:
        """Add a snapshot of the state that ``scan`` has just verified, perhaps in place of the one at that index.

        With several ranks, a collective. Raises ``NotTaken`` if any has no room.
        """
        self.admit_new_parameters()
        spare = [] if in_place_of is None else self.kept.pop(in_place_of).copies()
        try:
            while True:
                snapshot = Snapshot(self._trainer, self._writes, self.replicas, clock, scan, extras)
                if self._store(snapshot.weights, snapshot.moments, spare):
                    break
                spare += snapshot.copies()
            self.kept = [*(other for other in self.kept if other.clock != clock), snapshot]
        finally:
            self.move_to_disk()

    def move_to_disk(self, patience: float = 0.0) -> None:
        """To be called now and then while the storage has any ``unwritten``."""
        self.storage.move_to_disk(patience)
        self.keep(self.kept)

    def keep(self, snapshots: list[Snapshot]) -> None:
        """These, and no others."""
        self.kept = snapshots
        self.host_bytes = self.storage.host_bytes(self._copies())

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
        """A passing copy of the weights and buffers alone, to come back to after trying others. As ``take``."""
        while not self._store(weights := SavedWeights(self._trainer, scan, self._writes, self.replicas), [], []):
            pass
        return weights

    def keep_for_ever(self) -> None:
        """Once a CUDA device has failed, freeing pinned memory aborts the process, even as it exits."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._copies()))

    def close(self) -> None:
        self.kept.clear()
        self.storage.close()

    def _copies(self) -> list[Tensor]:
        return [copy for snapshot in self.kept for copy in snapshot.copies()]

    def _store(self, weights: SavedWeights, moments: list[Copy], spare: list[Tensor]) -> bool:
        """Return False if it must be done again, since tensors were dealt out that differ between the ranks."""
        in_use, dealt, failure = set(map(id, self._copies())), [], None
        frozen, changing = weights.share(self.kept[-1].weights.tensors if self.kept else {}, self._restless)
        try:
            dealt = weights.deal(moments)
            self._take_copies(frozen)  # apart, so that they do not keep a block or a file full of stale ones alive
            self._take_copies(changing + moments, {id(x): x for x in spare if id(x) not in in_use}.values())
        except NO_ROOM as error:
            failure = repr(error)
        alike, failed = self.replicas.agree(dealt, failed=failure is not None)
        if failed:
            raise NotTaken(self.replicas.ranks.first_text(failure))
        return alike

    def _take_copies(self, copies: Sequence[Copy], spare: Iterable[Tensor] = ()) -> None:
        if not copies:
            return
        own, crowd, rank = [], self.replicas.crowd(copies), self.replicas.ranks.rank
        for copy in copies:
            live: Any = copy.tensor
            if copy.owner is not None and copy.owner != rank:
                copy.tensor = torch.empty_strided(live.shape, live.stride(), dtype=live.dtype, device="meta")
                continue
            own.append(copy)
            if hasattr(live, "placements"):
                layout = {"device_mesh": live.device_mesh, "placements": live.placements}
                copy.distribute = partial(type(live).from_local, **layout, shape=live.shape, stride=live.stride())
        for copy, tensor in zip(own, self.storage.store([c.tensor for c in own], spare, crowd=crowd), strict=True):
            copy.tensor = tensor


def all_optimizers(trainer: Trainer) -> list[Optimizer]:
    return [*trainer.optimizers, *private_optimizers(trainer)]
