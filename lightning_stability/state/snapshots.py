"""A bounded list of verified copies of the training state."""

import ctypes
import math
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_stability.compat.callbacks import swa_counters
from lightning_stability.compat.patching import replaced
from lightning_stability.compat.pytorch import version_of
from lightning_stability.rollback.escalation import choose_eviction
from lightning_stability.state.buffers import is_rebuilt_cache
from lightning_stability.state.health import Scan
from lightning_stability.state.inventory import (
    Role,
    Slot,
    average_slots,
    buffer_slots,
    parameter_slots,
    private_optimizers,
)
from lightning_stability.state.layers import LayerMark, LayerWrites, layers
from lightning_stability.state.optimizers import OptimizerState
from lightning_stability.state.storage import Storage
from lightning_stability.tensors.norms import host_norms, parameters_of
from lightning_stability.tensors.values import differ, is_floating, overwrite

_TOO_SMALL_TO_SHARE = 1024  # elements


@dataclass(slots=True)
class _Entry:
    slot: Slot
    source: "weakref.ref[Tensor]"
    copy: Tensor
    version: int
    norm: str
    frozen: bool = False
    device: torch.device | None = None

    def put_back(self) -> None:
        """In its slot, at its own size. A tensor that has taken its place may be the user's data, and is left alone."""
        live, source = self.slot.get(), self.source()
        if (
            source is not None
            and (live is source or self.slot.role is Role.ATTRIBUTE)
            and not differ(source.cpu(), self.copy)
        ):
            self.slot.holder[self.slot.key] = source
        elif live is None or self.slot.role is Role.ATTRIBUTE or live.shape != self.copy.shape:
            self.slot.holder[self.slot.key] = self.copy.to(self.device, copy=True)

    def restore(self, scan: Scan) -> None:
        # A parameter may have moved to another slot, as pruning does; a buffer may have been replaced in its slot.
        source = self.source() if self.slot.role is Role.PARAMETER else None
        live = self.slot.get() if source is None else source
        if self.frozen and live is self.source() and (self.version, self.norm) == _fingerprint(self.slot, live, scan):
            return  # a write would make the next snapshot copy it again
        if live is None or overwrite(live, self.copy) or self.slot.role is not Role.BUFFER:
            return
        if not is_rebuilt_cache(live, self.copy):
            self.slot.holder[self.slot.key] = self.copy.to(live.device, copy=True)


@dataclass
class Snapshot:
    """The state between two steps.

    Attributes:
        clock: The guard's own step count, which never goes back.
        global_step: The Trainer's, for messages.
        extras: Whatever else the guards want back with this state.
        attributes_restored: The layers' flags and numbers that went back when it was last restored.
    """

    clock: int
    global_step: int
    scan: Scan
    extras: Any
    _entries: dict[str, _Entry]
    _optimizers: list[OptimizerState]
    _moments: list[Tensor]
    _swa_counts: list[int]
    _layers: list[LayerMark]
    _added: list[_Entry] = field(default_factory=list)  # parameters that are newer, as they were first seen
    attributes_restored: list[str] = field(default_factory=list)

    def restore_model(self, scan: Scan) -> None:
        """Put back weights, buffers and what layers note about them. ``scan`` is of the state that they replace."""
        for entry in (*self._entries.values(), *self._added):
            if entry.slot.role in (Role.PARAMETER, Role.BUFFER):
                entry.restore(scan)
        self.attributes_restored = [name for layer in self._layers for name in layer.restore(self._put_back)]

    def _put_back(self, slot: Slot) -> None:
        if (entry := self._entries.get(slot.name)) is not None:
            entry.put_back()

    def restore(self, trainer: Trainer, scan: Scan) -> None:
        averages = self._plan_averages(trainer)
        self.restore_model(scan)
        for live, saved in averages:
            overwrite(live, saved)
        for optimizer in (*trainer.optimizers, *private_optimizers(trainer)):
            state = next((state for state in self._optimizers if state.optimizer is optimizer), None)
            if state is None:  # it took over since, and may have learned from the trouble
                optimizer.state.clear()
            else:
                state.restore(self._moments)
        counts = iter(self._swa_counts)
        for counter in swa_counters(trainer):
            counter.fill_(next(counts, 0))

    def with_originals(self) -> list[tuple[Tensor, Tensor]]:
        """Each tensor of the model and its averages as it is now, and its copy."""
        pairs = ((entry.slot.get(), entry.copy) for entry in (*self._added, *self._entries.values()))
        return [(live, copy) for live, copy in pairs if live is not None and live.shape == copy.shape]

    @contextmanager
    def optimizers_on_host(self) -> Iterator[None]:
        """Have the optimizers hold this snapshot's own copies as their state."""
        with ExitStack() as stack:
            for optimizer, state in (pair for saved in self._optimizers for pair in saved.states(self._moments)):
                stack.enter_context(replaced(optimizer, "state", state))
            yield

    def copies(self) -> list[Tensor]:
        return [*(entry.copy for entry in (*self._entries.values(), *self._added)), *self._moments]

    def _plan_averages(self, trainer: Trainer) -> list[tuple[Tensor, Tensor]]:
        """What to write over which averaged tensor, judged while the model still holds its bad weights."""
        good = {id(entry.source()): entry.copy for entry in self._entries.values()}
        plan = []
        newer: defaultdict[int, list[tuple[Tensor, Tensor, Tensor]]] = defaultdict(list)
        for slot, original in average_slots(trainer):
            live, entry = slot.get(), self._entries.get(slot.name)
            if entry is not None and live is not None and entry.source() is live:
                plan.append((live, entry.copy))
            elif live is not None and original is not None and is_floating(live):
                saved = good.get(id(original)) if entry is None else entry.copy
                if saved is not None:
                    newer[id(slot.holder)].append((live, saved, original))
        # Tensors put there since may be something else of the same shapes: the best weights, a Fisher matrix.
        for members in newer.values():
            if _absorbed_damage(*zip(*members, strict=True)):
                plan += [(live, saved) for live, saved, _ in members]
        return plan


class Snapshots:
    """Up to ``capacity`` snapshots, oldest first. They share one copy of each tensor that stays as it is."""

    def __init__(self, trainer: Trainer, storage: Storage, capacity: int, writes: LayerWrites | None = None) -> None:
        self._writes = writes or LayerWrites()
        self._trainer = trainer
        self._storage = storage
        self._capacity = capacity
        self._restless: set[str] = set()
        self.kept: list[Snapshot] = []
        self.host_bytes = 0

    @property
    def clocks(self) -> list[int]:
        return [snapshot.clock for snapshot in self.kept]

    def _count_bytes(self) -> None:
        self.host_bytes = self._storage.host_bytes(copy for snapshot in self.kept for copy in snapshot.copies())

    def take(self, clock: int, scan: Scan, extras: Any, good_until: int) -> None:
        """Add a snapshot of the state that ``scan`` has just verified, in place of another if need be."""
        self.admit_new_parameters()
        spare: list[Tensor] = []
        if len(self.kept) >= self._capacity:
            evicted = self.kept.pop(choose_eviction(self.clocks, good_until)).copies()
            in_use = {id(copy) for snapshot in self.kept for copy in snapshot.copies()}
            spare = [copy for copy in evicted if id(copy) not in in_use]
        trainer = self._trainer
        moments: list[Tensor] = []
        optimizers = [OptimizerState(each, moments) for each in (*trainer.optimizers, *private_optimizers(trainer))]
        entries, copies, marks = self._copy(scan, [slot for slot, _ in average_slots(trainer)], moments, spare)
        counts = [int(counter) for counter in swa_counters(trainer)]
        snapshot = Snapshot(clock, trainer.global_step, scan, extras, entries, optimizers, copies, counts, marks)
        self.kept = [*(other for other in self.kept if other.clock != clock), snapshot]
        self._count_bytes()

    def admit_new_parameters(self) -> None:
        """Give the snapshots a copy of each trained parameter that is newer than they are, such as a new head's."""
        if not self.kept:
            return
        trained = set(map(id, parameters_of(*self._trainer.optimizers)))
        new = trained - {id(entry.source()) for entry in (*self.kept[-1]._entries.values(), *self.kept[-1]._added)}
        slots = parameter_slots(self._trainer) if new else []
        found = [(slot, t) for slot in slots if (t := slot.get()) is not None and id(t) in new and is_floating(t)]
        if not found or not math.isfinite(sum(host_norms([tensor for _, tensor in found]))):
            return
        with suppress(OSError, RuntimeError, MemoryError):  # the next snapshot reports a lack of room
            copies = self._storage.store([tensor for _, tensor in found])
            added = [_Entry(slot, weakref.ref(t), copy, 0, "") for (slot, t), copy in zip(found, copies, strict=True)]
            for snapshot in self.kept:
                snapshot._added = [entry for entry in snapshot._added if id(entry.source()) in trained] + added
            self._count_bytes()

    def set_aside(self, scan: Scan) -> Snapshot:
        """A passing copy of the weights and buffers alone, to come back to after trying others."""
        entries, _, marks = self._copy(scan, [], [], [])
        return Snapshot(-1, self._trainer.global_step, scan, None, entries, [], [], [], marks)

    def rewind(self, index: int, scan: Scan) -> Snapshot:
        """Restore a snapshot, and forget those that came after it."""
        del self.kept[index + 1 :]
        self._count_bytes()
        self.kept[index].restore(self._trainer, scan)
        return self.kept[index]

    def keep_for_ever(self) -> None:
        """Once a CUDA device has failed, freeing pinned memory aborts the process, even as it exits."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([copy for snapshot in self.kept for copy in snapshot.copies()]))

    def close(self) -> None:
        self.kept.clear()
        self._storage.close()

    def _copy(
        self, scan: Scan, averages: list[Slot], moments: list[Tensor], spare: list[Tensor]
    ) -> tuple[dict[str, _Entry], list[Tensor], list[LayerMark]]:
        previous = self.kept[-1]._entries if self.kept else {}
        entries: dict[str, _Entry] = {}
        changing: list[_Entry] = []
        frozen: list[_Entry] = []
        module = self._trainer.lightning_module
        marks = [LayerMark(path, layer, self._writes) for path, layer in layers(module)]
        attributes = [slot for mark in marks for slot in mark.slots]
        for slot in (*parameter_slots(self._trainer), *buffer_slots(module), *attributes, *averages):
            tensor = slot.get()
            if tensor is None:
                continue
            entry = _Entry(slot, weakref.ref(tensor), tensor, *_fingerprint(slot, tensor, scan), device=tensor.device)
            entries[slot.name], old = entry, previous.get(slot.name)
            # Writes through `.data` leave the version as it is. The norm shows them, if not each tiny one.
            if old is not None and (old.source() is not tensor or old.norm != entry.norm):
                self._restless.add(slot.name)
            moving = tensor.requires_grad or slot.role is Role.AVERAGE or slot.name in self._restless
            entry.frozen = not moving and tensor.numel() > _TOO_SMALL_TO_SHARE
            if not entry.frozen:
                changing.append(entry)
            elif old is not None and old.frozen and old.version == entry.version:
                entry.copy = old.copy
            else:
                frozen.append(entry)
        # Frozen tensors are stored apart, so that they do not keep a file full of stale ones alive.
        copies = self._storage.store([entry.copy for entry in frozen])
        copies += self._storage.store([*(entry.copy for entry in changing), *moments], spare)
        for entry, copy in zip(frozen + changing, copies, strict=False):
            entry.copy = copy
        return entries, copies[len(frozen) + len(changing) :], marks


def _fingerprint(slot: Slot, tensor: Tensor | None, scan: Scan) -> tuple[int, str]:
    version = 0 if tensor is None else version_of(tensor)
    return version, repr(scan.norms.get(slot.name))  # as text, so that NaN equals NaN


def _absorbed_damage(live: Sequence[Tensor], good: Sequence[Tensor], bad: Sequence[Tensor]) -> bool:
    """Whether ``live`` is non-finite, or has grown well past ``good`` in the direction of ``bad``."""
    now, before, worst = (math.hypot(*host_norms(tensors)) for tensors in (live, good, bad))
    if not now <= 1e3 * before:
        return True
    if now <= 1.5 * before or not 0 < worst < math.inf:
        return False
    products = (
        (a.detach() / now * (b.detach().to(a.device) / worst)).sum().real for a, b in zip(live, bad, strict=True)
    )
    return abs(sum(map(float, products))) > 0.5
