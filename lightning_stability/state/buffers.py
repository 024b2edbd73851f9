"""Undoing what a forward pass did to buffers, such as BatchNorm statistics."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress

import torch
from torch import Tensor, nn

from lightning_stability.compat.pytorch import fused_copy, version_of
from lightning_stability.state.inventory import Role, Slot, buffer_slots, filled
from lightning_stability.state.layers import LayerWrites, SavedFlags
from lightning_stability.tensors.norms import host_norms
from lightning_stability.tensors.values import differ, is_floating, overwrite

_LARGE = 2**16  # elements; a smaller buffer is cheap enough to copy whether it changes or not
_SHAPE = operator.attrgetter("shape")
_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_AS_IT_IS = nullcontext()


class _Contents:
    """What some slots hold now, in a form that can be compared on each step without a loop in Python."""

    def __init__(self, slots: list[Slot]) -> None:
        self._holders, self._keys = [slot.holder for slot in slots], [slot.key for slot in slots]
        self.values = [slot.get() for slot in slots]  # so a lazy tensor always counts as replaced
        self._tensors = [tensor for tensor in self.values if tensor is not None]
        self._shapes = list(map(_SHAPE, self._tensors))

    def same_tensors(self) -> bool:
        try:
            return all(map(operator.is_, map(operator.getitem, self._holders, self._keys), self.values))
        except LookupError:
            return False

    def same_shapes(self) -> bool:
        return list(map(_SHAPE, self._tensors)) == self._shapes

    def in_a_graph(self) -> bool:
        return any(map(_REQUIRES_GRAD, self._tensors))


class SavedBuffers:
    """Copies the buffers before each step, with one fused copy for each dtype.

    Large buffers are mostly constants: masks, position tables, quantized weights. One is left out from the second
    survey on, unless a survey has seen it change.
    """

    def __init__(self, module: nn.Module, writes: LayerWrites | None = None) -> None:
        self._module = module
        self._fingerprints: dict[str, object] = {}
        self._moving: set[str] = set()
        self.slots: list[Slot] = []
        self._checked: list[Slot] = []
        self._copies: list[Tensor | None] = []
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []
        self._held: list[Slot] = []
        self._replaced = False
        self._empty: set[Slot] = set()  # hold None, as opposed to a lazy tensor
        self._flags = SavedFlags(writes or LayerWrites())
        self._as_saved = _Contents([])
        self._as_checked: tuple[_Contents, list[Tensor]] | None = None

    def survey(self, parameters: Sequence[Slot] = ()) -> None:
        """Look again at which buffers there are, and at which of them change. ``parameters`` count as such."""
        slots = [*buffer_slots(self._module), *parameters]
        floating = filled(slots, floating=True)
        norms = dict(zip((slot for slot, _ in floating), host_norms([t for _, t in floating]), strict=True))
        self.slots = []
        for slot in slots:
            tensor = slot.get()
            if tensor is not None and tensor.layout is not torch.strided:
                continue
            if tensor is not None and tensor.numel() > _LARGE and slot.role is Role.BUFFER:
                fingerprint = (id(tensor), version_of(tensor), repr(norms.get(slot)))
                unproven = slot.name not in self._fingerprints and slot in norms
                if self._fingerprints.setdefault(slot.name, fingerprint) != fingerprint:
                    self._moving.add(slot.name)
                if not unproven and slot.name not in self._moving:
                    continue
            self.slots.append(slot)
        on_the_device = (slot for slot in self.slots if slot.role is not Role.AVERAGE)  # a copy may be anywhere
        self._checked = [slot for slot in on_the_device if norms.get(slot, math.nan) < math.inf]
        self._as_checked = None
        self._flags.survey(self._module, self.slots)

    def checked(self) -> list[Tensor]:
        """The buffers that a forward pass may poison: those that are copied, and were finite at the last survey."""
        if not self._checked:
            return []
        if self._as_checked is None or not self._as_checked[0].same_tensors():
            tensors = [tensor for _, tensor in filled(self._checked, floating=True)]
            self._as_checked = _Contents(self._checked), tensors
        return self._as_checked[1]

    def save(self) -> None:
        surveyed, self._held = self._held is not self.slots, self.slots
        if not surveyed and not self._held:
            return
        if self._flags.any:
            self._flags.save()
        if not surveyed and self._as_saved.same_tensors() and self._as_saved.same_shapes():
            # Switching autograd off costs more than the copy, and few buffers are part of a graph.
            with torch.no_grad() if self._as_saved.in_a_graph() else _AS_IT_IS:
                for copies, sources in self._groups:
                    fused_copy(copies, sources)
            return
        self._as_saved, self._replaced = _Contents(self.slots), not surveyed or self._replaced
        live = self._as_saved.values
        self._empty = set(filter(_holds_none, self.slots))
        self._copies = [None if tensor is None else tensor.detach().clone() for tensor in live]
        groups: defaultdict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for tensor, copy in zip(live, self._copies, strict=True):
            if tensor is not None and copy is not None:
                copies, sources = groups[tensor.device, tensor.dtype]
                copies.append(copy)
                sources.append(tensor)
        self._groups = list(groups.values())

    def pause(self) -> Callable[[], None]:
        """Call the result later, and the buffers that have changed meanwhile are saved as they are then."""
        before = [None if (tensor := slot.get()) is None else tensor.detach().clone() for slot in self._held]

        def resume() -> None:
            for index, (slot, then) in enumerate(zip(self._held, before, strict=True)):
                now = slot.get()
                if now is not None and (then is None or differ(now, then)):
                    self._as_saved.values[index], self._copies[index] = now, now.detach().clone()
                    self._held = list(self._held)  # as after a survey, the next save starts afresh

        return resume

    def release(self) -> None:
        """The copies are no longer needed. Where buffers are replaced as training goes, they cannot be reused."""
        if self._replaced and not self._as_saved.same_tensors():
            self._held, self._copies, self._groups = [], [], []
            self._as_saved, self._as_checked = _Contents([]), None

    def saved(self) -> Iterator[tuple[Slot, Tensor | None, Tensor | None]]:
        """Each slot, the tensor that it held, and the copy of that."""
        return zip(self._held, self._as_saved.values, self._copies, strict=True)

    def spoiled(self) -> dict[str, Tensor]:
        """By name, the saved values of those that have turned non-finite since."""
        copies = dict(zip(self._held, self._copies, strict=True))
        held = [(slot.name, tensor, copies.get(slot)) for slot, tensor in filled(self._checked)]
        return {name: copy.clone() for name, tensor, copy in held if copy is not None and not tensor.isfinite().all()}

    def restore(self, *, keep_caches: bool = True) -> None:
        if self._flags.any:
            self._flags.restore(dict(zip(self._held, self._copies, strict=True)))
        for slot, tensor, copy in self.saved():
            if tensor is not None and copy is not None:
                if tensor.shape != copy.shape:
                    tensor.data = copy.clone()
                else:
                    overwrite(tensor, copy)
            stays = keep_caches and is_rebuilt_cache(slot.get(), copy)
            if not stays and (tensor is not None or slot in self._empty):
                slot.holder[slot.key] = tensor


def is_rebuilt_cache(current: Tensor | None, saved: Tensor | None) -> bool:
    """Whether a buffer was built, or rebuilt at another size, and is not poisoned.

    Such a one must stay, since plain attributes such as a cached length may describe it.
    """
    if current is None or (saved is not None and current.shape == saved.shape):
        return False
    return not (is_floating(current) and (current.isnan() | (current == math.inf)).any())


def _holds_none(slot: Slot) -> bool:
    with suppress(LookupError):
        return slot.holder[slot.key] is None
    return False
