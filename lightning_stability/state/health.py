"""Checking that weights, buffers and optimizer state are sound."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_stability.compat.pytorch import local
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.state.inventory import Role, Slot, buffer_slots, parameter_slots, with_inner
from lightning_stability.tensors.norms import host_norms
from lightning_stability.tensors.values import PLAIN, is_floating, nonfinite_kinds

_NAN, _PLUS, _MINUS = "NaN", "inf", "-inf"
_NONE: frozenset[str] = frozenset()


@dataclass
class Scan:
    """The state of a run at one moment, in numbers.

    Attributes:
        broken: By name, a phrase for each tensor that holds a non-finite value which it should not.
        bystanders: Those of them that the model may well not compute with: buffers other than running statistics.
        sizes: The root mean square of each trainable parameter.
        norms: The norm of each floating parameter and buffer.
    """

    broken: dict[str, str] = field(default_factory=dict)
    bystanders: set[str] = field(default_factory=set)
    sizes: dict[str, float] = field(default_factory=dict)
    norms: dict[str, float] = field(default_factory=dict)

    def describe(self) -> str:
        more = f" (and {len(self.broken) - 1} more tensors)" if len(self.broken) > 1 else ""
        return next(iter(self.broken.values())) + more


class Health:
    """Knows which non-finite values a model holds by design, such as masks, and finds all others."""

    def __init__(self) -> None:
        self._by_design: dict[str, frozenset[str]] = {}
        self.ranks = Ranks()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "ranks": Ranks()}  # those of a fit lead to its Trainer

    def state_dict(self) -> dict[str, list[str]]:
        """By tensor, the non-finite values that are intended."""
        return {name: sorted(kinds) for name, kinds in self._by_design.items() if kinds}

    def load_state_dict(self, state: Mapping[str, Iterable[str]]) -> None:
        """Add what an earlier run knew."""
        for name, kinds in state.items():
            self._by_design[name] = self._by_design.get(name, _NONE).union(kinds)

    def learn_design(self, module: nn.Module, *, trusted: bool = True) -> None:
        """Note the buffers that are not yet known. ``trusted`` means that they are as the module made them."""
        unknown = (slot for slot in buffer_slots(module) if slot.name not in self._by_design)
        held = [(slot, tensor) for slot in unknown if (tensor := slot.get()) is not None and is_floating(tensor)]
        for (slot, tensor), norm in zip(held, host_norms([tensor for _, tensor in held]), strict=True):
            if math.isfinite(norm):
                self._by_design[slot.name] = _NONE
            else:
                self._unexpected(slot, tensor, trusted=trusted)

    def scan(self, trainer: Trainer, *, optimizers: bool = True, resumed: bool = False) -> Scan:
        """Read everything once. ``resumed`` means that tensors not seen before come from a checkpoint."""
        slots = parameter_slots(trainer) + buffer_slots(trainer.lightning_module)
        held = [(slot, tensor) for slot in slots if (tensor := slot.get()) is not None and is_floating(tensor)]
        moments = _optimizer_tensors(trainer) if optimizers else []
        norms = host_norms([tensor for _, tensor in held] + [moment[-1] for moment in moments])
        scan = Scan()
        for (slot, tensor), norm in zip(held, norms, strict=False):
            scan.norms[slot.name] = norm
            if math.isfinite(norm):
                self._by_design.setdefault(slot.name, _NONE)
            elif unexpected := self._unexpected(slot, tensor, trusted=not resumed):
                scan.broken[slot.name] = f"the {slot.role.value} {slot.name} holds {unexpected}"
                if slot.role is Role.BUFFER and not _learned(slot, tensor):
                    scan.bystanders.add(slot.name)
        if not math.isfinite(sum(norms[len(held) :])):
            names = {id(tensor): slot.name for slot, tensor in held}
            for (optimizer, parameter, key, tensor), norm in zip(moments, norms[len(held) :], strict=True):
                if not math.isfinite(norm):
                    name = f"{type(optimizer).__name__}'s {key} for {names.get(id(parameter), 'a parameter')}"
                    scan.broken[name] = f"{name} holds {_list(nonfinite_kinds(tensor))}"
        self._agree(scan, {slot.name: t for slot, t in held if slot.role is Role.PARAMETER and t.requires_grad})
        return scan

    def _agree(self, scan: Scan, trainable: dict[str, Tensor]) -> None:
        """Work out the sizes, and make them and what is broken the same on all ranks. The norms stay local."""
        values = [float(len(scan.broken))]
        for name, tensor in trainable.items():
            values += [
                scan.norms[name] * scan.norms[name],
                (tensor if type(tensor) in PLAIN else local(tensor)).numel(),
            ]
        broken, *totals = self.ranks.sum(values) if self.ranks.several else values
        for name, squares, count in zip(trainable, totals[::2], totals[1::2], strict=True):
            if count and math.isfinite(squares):
                scan.sizes[name] = math.sqrt(squares / count)
        if broken and self.ranks.several:
            findings = self.ranks.gather((scan.broken, scan.bystanders))
            scan.broken, scan.bystanders = {}, set()
            for rank, (phrases, bystanders) in enumerate(findings):
                scan.bystanders |= bystanders
                for name, phrase in phrases.items():
                    scan.broken.setdefault(name, phrase + self.ranks.naming(rank))

    def tolerate(self, names: Iterable[str]) -> None:
        self._by_design.update(dict.fromkeys(names, frozenset({_NAN, _PLUS, _MINUS})))

    def broken_buffer(self, slots: list[Slot]) -> str | None:
        """Describe the first of these buffers that holds a non-finite value which it should not."""
        for slot in slots:
            tensor = slot.get()
            if (
                tensor is not None
                and is_floating(tensor)
                and (found := self._unexpected(slot, tensor, trusted=slot.role is Role.BUFFER))
            ):
                return f"the {slot.role.value} {slot.name} holds {found}"
        return None

    def _unexpected(self, slot: Slot, tensor: Tensor, *, trusted: bool) -> str:
        kinds = nonfinite_kinds(tensor)
        learned = _learned(slot, tensor)
        designed = self._by_design.setdefault(slot.name, kinds if trusted and not learned else kinds & {_MINUS})
        # A mask may be filled with -inf at any time.
        return _list(kinds - designed - ({_MINUS} if slot.role is Role.BUFFER and not learned else set()))


def _learned(slot: Slot, tensor: Tensor) -> bool:
    return tensor.requires_grad or str(slot.key).startswith("running_")


def _list(kinds: frozenset[str]) -> str:
    return " and ".join(sorted(kinds))


def _optimizer_tensors(trainer: Trainer) -> list[tuple[Optimizer, Tensor, str, Tensor]]:
    """Each floating tensor of optimizer state, after its optimizer, its parameter and its key."""
    found = []
    for optimizer in (inner for outer in trainer.optimizers for inner in with_inner(outer)):
        for parameter, state in optimizer.state.items():
            for key, value in state.items() if isinstance(state, dict) else [("state", state)]:
                for tensor in value if isinstance(value, (list, tuple)) else (value,):
                    if isinstance(tensor, Tensor) and is_floating(tensor):
                        found.append((optimizer, parameter, key, tensor))
    return found
