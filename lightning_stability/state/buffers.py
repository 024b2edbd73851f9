"""Taking back what a forward pass did to buffers, such as BatchNorm statistics."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from lightning_stability.state.health import is_floating
from lightning_stability.state.inventory import Slot, buffer_slots
from lightning_stability.state.tensors import overwrite
from lightning_stability.step.measure import host_norms

_LARGE = 2**16  # elements


class BufferUndo:
    """Copies the buffers before each step, with one fused copy for each dtype.

    Large buffers are mostly constants: masks, position tables, quantized weights. One is left out from the second
    survey on, unless a survey has seen it change.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._fingerprints: dict[str, object] = {}
        self._moving: set[str] = set()
        self.slots: list[Slot] = []
        self._checked: list[Slot] = []
        self._live: list[Tensor | None] = []
        self._copies: list[Tensor | None] = []
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []
        self._held: list[Slot] = []

    def survey(self) -> None:
        """Look again at which buffers there are, and at which of them change."""
        slots = [(slot, slot.get()) for slot in buffer_slots(self._module)]
        floating = [(slot, tensor) for slot, tensor in slots if tensor is not None and is_floating(tensor)]
        norms = dict(zip((slot for slot, _ in floating), host_norms([t for _, t in floating]), strict=True))
        self.slots = []
        for slot, tensor in slots:
            if tensor is not None and tensor.layout is not torch.strided:
                continue
            if tensor is not None and tensor.numel() > _LARGE:
                fingerprint = (id(tensor), 0 if tensor.is_inference() else tensor._version, repr(norms.get(slot)))
                unproven = slot.name not in self._fingerprints and slot in norms
                if self._fingerprints.setdefault(slot.name, fingerprint) != fingerprint:
                    self._moving.add(slot.name)
                if not unproven and slot.name not in self._moving:
                    continue
            self.slots.append(slot)
        self._checked = [slot for slot in self.slots if norms.get(slot, float("nan")) < float("inf")]

    def checked(self) -> list[Tensor]:
        """The buffers that a forward pass may poison: those that are copied, and were finite at the last survey."""
        return [tensor for slot in self._checked if (tensor := slot.get()) is not None and is_floating(tensor)]

    def mark(self) -> None:
        self._held = self.slots
        live = [slot.get() for slot in self.slots]
        if len(live) == len(self._live) and all(map(_fits, live, self._live, self._copies)):
            with torch.no_grad():
                for copies, sources in self._groups:
                    torch._foreach_copy_(copies, sources)
            return
        self._live = live
        self._copies = [None if tensor is None else tensor.detach().clone() for tensor in live]
        groups: defaultdict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for tensor, copy in zip(live, self._copies, strict=True):
            if tensor is not None and copy is not None:
                copies, sources = groups[tensor.device, tensor.dtype]
                copies.append(copy)
                sources.append(tensor)
        self._groups = list(groups.values())

    def restore(self) -> None:
        for slot, tensor, copy in zip(self._held, self._live, self._copies, strict=True):
            if tensor is None or copy is None:
                continue  # built on first use, maybe with other attributes that say so: it cannot be unbuilt
            if tensor.shape != copy.shape:
                tensor.data = copy.clone()
            else:
                overwrite(tensor, copy)
            current = slot.get()
            # A cache that was rebuilt at another size stays, for the same reason, unless it is poisoned.
            if current is None or current.shape == copy.shape or current.isnan().any():
                slot.holder[slot.key] = tensor


def _fits(tensor: Tensor | None, previous: Tensor | None, copy: Tensor | None) -> bool:
    return tensor is previous and (tensor is None or copy is None or tensor.shape == copy.shape)
