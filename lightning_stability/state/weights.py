"""Saving and restoring the tensors of a model and of its averages. Those that stay as they are share one copy."""

import math
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_stability.compat.pytorch import version_of
from lightning_stability.state.buffers import is_rebuilt_cache
from lightning_stability.state.health import Scan
from lightning_stability.state.inventory import Role, Slot, average_slots, buffer_slots, filled, parameter_slots
from lightning_stability.state.layers import LayerWrites, SavedLayer, layers
from lightning_stability.state.replicas import Replicas
from lightning_stability.state.saved import Copy
from lightning_stability.tensors.norms import host_norms
from lightning_stability.tensors.values import differ, is_floating

_TOO_SMALL_TO_SHARE = 1024  # elements; a copy costs less than the risk of a write that the fingerprint misses

# An average that is newer than a snapshot has absorbed the damage if, against the snapshot's weights,
_RUINED_GROWTH = 1e3  # it has grown this much,
_SUSPECT_GROWTH, _ALIGNED = 1.5, 0.5  # or this much, with at least this cosine to the bad weights


class SavedTensor(Copy):
    """The tensor in one slot. ``frozen`` means that it is taken to be unchanged for as long as its fingerprint is."""

    def __init__(self, slot: Slot, tensor: Tensor, norm: float | None) -> None:
        self.slot, self.source, self.tensor, self.device = slot, weakref.ref(tensor), tensor, tensor.device
        self.version, self.norm, self.frozen = version_of(tensor), repr(norm), False  # as text, NaN equals NaN
        self.name = slot.name

    def restore(self) -> None:
        # A parameter may have moved to another slot, as pruning does; a buffer may have been replaced in its slot.
        source = self.source() if self.slot.role is Role.PARAMETER else None
        live = self.slot.get() if source is None else source
        if live is None or (self.frozen and self._is_unchanged(live)):  # a write would make the next snapshot copy it
            return
        if not self.write_into(live) and self.slot.role is Role.BUFFER and not is_rebuilt_cache(live, self.tensor):
            self.slot.holder[self.slot.key] = self.tensor.to(live.device, copy=True)

    def put_back(self) -> None:
        """In its slot, at its own size. A tensor that has taken its place may be the user's data, and is left alone."""
        live, source, is_attribute = self.slot.get(), self.source(), self.slot.role is Role.ATTRIBUTE
        if source is not None and (live is source or is_attribute) and not differ(source.cpu(), self.tensor):
            self.slot.holder[self.slot.key] = source
        elif live is None or is_attribute or live.shape != self.tensor.shape:
            self.slot.holder[self.slot.key] = self.revived()

    def still_holds(self, scan: Scan) -> bool:
        """Whether it is of a frozen parameter that has not changed by the time of that scan. No read."""
        if not self.frozen or self.slot.role is not Role.PARAMETER or (live := self.source()) is None:
            return False
        same = version_of(live) == self.version and repr(scan.norms.get(self.name)) == self.norm
        return same and not live.requires_grad

    def _is_unchanged(self, live: Tensor) -> bool:
        if live is not self.source() or version_of(live) != self.version:
            return False
        return self.norm == repr(host_norms([live])[0] if is_floating(live) else None)


class SavedWeights:
    """Parameters, buffers, what layers note about them, and these ``averages``. The caller takes the copies.

    Attributes:
        tensors: By name.
        dealt: Those that only one rank keeps. With any, ``restore`` is a collective.
        added: Parameters that are newer, as they were first seen.
        attributes_restored: The layers' flags and numbers that went back when it was last restored.
    """

    def __init__(
        self, trainer: Trainer, scan: Scan, writes: LayerWrites, replicas: Replicas, averages: Sequence[Slot] = ()
    ) -> None:
        module, tensors = trainer.lightning_module, dict[str, SavedTensor]()
        self._layers = [SavedLayer(*layer, writes, partial(_put_back, tensors)) for layer in layers(module)]
        attributes = [slot for layer in self._layers for slot in layer.slots]
        for slot, tensor in filled([*parameter_slots(trainer), *buffer_slots(module), *attributes, *averages]):
            tensors[slot.name] = SavedTensor(slot, tensor, scan.norms.get(slot.name))
        self.tensors, self._replicas = tensors, replicas
        self.dealt: list[Copy] = []
        self._norms = dict(scan.norms)
        self.added: list[SavedTensor] = []
        self.attributes_restored: list[str] = []

    def everything(self) -> list[SavedTensor]:
        return [*self.tensors.values(), *self.added]

    def share(self, earlier: Mapping[str, SavedTensor], restless: set[str]) -> tuple[list[Copy], list[Copy]]:
        """Use the ``earlier`` copies that still hold. Return those left to take: of frozen tensors, and of the others.

        ``restless`` gains the names of those that have changed without a gradient.
        """
        frozen, changing = list[Copy](), list[Copy]()
        for name, saved in self.tensors.items():
            old, tensor = earlier.get(name), saved.tensor
            # Writes through `.data` leave the version as it is. The norm shows them, if not each tiny one.
            if old is not None and (old.source() is not tensor or old.norm != saved.norm):
                restless.add(name)
            moving = tensor.requires_grad or saved.slot.role is Role.AVERAGE or name in restless
            saved.frozen = not moving and tensor.numel() > _TOO_SMALL_TO_SHARE
            holds = saved.frozen and old is not None and old.frozen and old.version == saved.version
            if holds and old is not None and (old.owner is None or name not in self._replicas.differing):
                saved.tensor, saved.owner, saved.fingerprint = old.tensor, old.owner, f"kept by {old.owner}"
            else:
                (frozen if saved.frozen else changing).append(saved)
        return frozen, changing

    def deal(self, others: Sequence[Copy]) -> list[Copy]:
        """Share these out among the ranks, with some ``others``, and return all that have an owner."""
        if not self._replicas.ranks.several:
            return []
        alike = [saved for saved in self.tensors.values() if saved.slot.role in (Role.PARAMETER, Role.AVERAGE)]
        dealt = self._replicas.deal([*alike, *others])
        self.dealt = [copy for copy in dealt if isinstance(copy, SavedTensor)]
        averages = [s for s in alike if s.owner is not None and s.slot.role is Role.AVERAGE and is_floating(s.tensor)]
        self._norms.update(zip([s.name for s in averages], host_norms([s.tensor for s in averages]), strict=True))
        return dealt

    def restore(self) -> None:
        """All but the averages."""
        for saved in self.everything():
            if saved.slot.role in (Role.PARAMETER, Role.BUFFER):
                saved.restore()
        self._replicas.gather(self.dealt)
        self.attributes_restored = [name for layer in self._layers for name in layer.restore()]

    def restore_averages(self, trainer: Trainer) -> None:
        """They are judged against the bad weights, so this comes first, and ``restore`` must follow."""
        good = {id(saved.source()): saved for saved in self.tensors.values()}
        newer: defaultdict[int, list[tuple[Tensor, SavedTensor, Tensor]]] = defaultdict(list)
        for slot, original in average_slots(trainer):
            live, saved = slot.get(), self.tensors.get(slot.name)
            if saved is not None and live is not None and saved.source() is live:
                saved.write_into(live)
            elif live is not None and original is not None and is_floating(live):
                values = good.get(id(original)) if saved is None else saved
                if values is not None:
                    newer[id(slot.holder)].append((live, values, original))
        # Tensors put there since may be something else of the same shapes: the best weights, a Fisher matrix.
        for members in newer.values():
            lives, goods, bads = zip(*members, strict=True)
            if _absorbed_damage(lives, self._norm_of(goods), bads):
                for live, values, _ in members:
                    values.write_into(live)

    def _norm_of(self, copies: Sequence[SavedTensor]) -> float:
        whole = host_norms([saved.tensor for saved in copies if saved.owner is None])
        return math.hypot(*whole, *(self._norms.get(saved.name, 0.0) for saved in copies if saved.owner is not None))


def _put_back(tensors: Mapping[str, SavedTensor], slot: Slot) -> None:
    if slot.name in tensors:
        tensors[slot.name].put_back()


def _absorbed_damage(live: Sequence[Tensor], before: float, bad: Sequence[Tensor]) -> bool:
    """Whether ``live`` is non-finite, or has grown well past the norm ``before`` in the direction of ``bad``."""
    now, worst = (math.hypot(*host_norms(tensors)) for tensors in (live, bad))
    if not now <= _RUINED_GROWTH * before:
        return True
    if now <= _SUSPECT_GROWTH * before or not 0 < worst < math.inf:
        return False
    products = (
        (a.detach() / now * (b.detach().to(a.device) / worst)).sum().real for a, b in zip(live, bad, strict=True)
    )
    return abs(sum(map(float, products))) > _ALIGNED
