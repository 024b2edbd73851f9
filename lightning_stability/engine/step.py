"""The batches that lead up to an update, and what is known of them so far."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_stability.engine.guard import Fault
from lightning_stability.replay.runner import MOST_BATCHES
from lightning_stability.state.optimizers import StepUndo
from lightning_stability.tensors.norms import Reading, add_loss, device_norms, gradients_of, read


class LostLoss(NamedTuple):
    """The non-finite loss of one batch, which has left no mark on the gradients."""

    rank: int
    batch: int
    loss: float


@dataclass(slots=True)
class Window:
    """One batch, or several under gradient accumulation. It is accepted or taken back as a whole.

    Attributes:
        first_batch: The index of its first batch in the epoch.
        steps: How many optimizer steps were asked for.
        stepped_in_a_hook: One was made between two of its batches, where it could not be guarded.
        loss: The losses not yet measured, summed on the device.
        losses: Each loss by itself, after the index of its batch.
        measured: How many of those belong to earlier optimizer steps.
        probes: The norm of the gradients so far, on the device, after each batch that cannot be run again.
        raised_in: The index of the first batch that raised on this rank.
        examined: Its overflows have been looked into.
        lost: The losses that are left out of the readings, on any rank.
        readings: One for each optimizer step that was allowed.
        overflows: Those of them that a GradScaler skipped.
        undos: How to take back those steps that may yet turn out to belong to a bad batch.
        undone: How many steps were taken back that way.
        undoable: The step in progress has an entry in ``undos``.
        unfinished: An update has begun that has neither ended nor such an entry.
        stateless: Parameters that had no optimizer state before the step in progress, if it has overflowed.
        own_fault: An exception on this rank that the others have not heard of yet.
        raised_somewhere: They have heard of one, on any rank.
        suspect: The gradients were non-finite after backward, and the module may yet mend them.
        gradients_nonfinite: They were non-finite, and not for a loss scale, when an exception was raised.
        restore_scaler: Takes back what a GradScaler made of the window's first overflow.
        held: The optimizers whose step schedulers wait, though the window is accepted.
        discarded: The window's effects are taken back, for a fault or a rollback.
    """

    first_batch: int
    steps: int = 0
    stepped_in_a_hook: bool = False
    loss: Tensor | None = None
    losses: list[tuple[int, Tensor]] = field(default_factory=list)
    measured: int = 0
    probes: list[tuple[int, Tensor]] = field(default_factory=list)
    raised_in: int | None = None
    examined: bool = False
    lost: list[LostLoss] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    overflows: list[Reading] = field(default_factory=list)
    undos: list[StepUndo] = field(default_factory=list)
    undone: int = 0
    undoable: bool = False
    unfinished: bool = False
    fault: Fault | None = None
    stateless: list[Tensor] = field(default_factory=list)
    own_fault: Fault | None = None
    raised_somewhere: bool = False
    suspect: bool = False
    gradients_nonfinite: bool = False
    restore_scaler: Callable[[], None] | None = None
    held: list[Optimizer] = field(default_factory=list)
    discarded: bool = False

    def record(self, reading: Reading) -> None:
        self.readings.append(reading)
        if reading.loss_scale is not None and not reading.finite:
            self.overflows.append(reading)

    def loss_of(self, batch: int) -> Tensor | None:
        """The sum of the last batch's losses, on the device."""
        del self.losses[:-MOST_BATCHES]
        own = [loss for _, loss in takewhile(lambda entry: entry[0] == batch, reversed(self.losses))]
        return reduce(add_loss, own) if own else None

    def probe(self, batch: int, parameters: Sequence[Tensor]) -> None:
        """Note how the gradients stand after this batch, without waiting for the device."""
        if norms := device_norms(gradients_of(parameters)[0]):
            total = torch.stack([norm.to(norms[0].device) for norm in norms]).sum()
            self.probes = [*self.probes[-MOST_BATCHES:], (batch, total.detach())]

    def with_nonfinite_loss(self) -> list[int]:
        return _nonfinite(self.losses)

    def suspects(self, last_batch: int) -> list[int]:
        """The batches that this rank's part in a fault may lie in, as far as their losses and gradients tell."""
        if self.raised_in is not None:
            return [self.raised_in]
        last = min(_nonfinite(self.probes), default=last_batch)
        first = max((batch + 1 for batch, _ in self.probes if batch < last), default=min(last, self.first_batch))
        # A non-finite loss after which the gradients were still finite is not the one.
        return [batch for batch in self.with_nonfinite_loss() if first <= batch <= last] or [*range(first, last + 1)]

    @property
    def vetoed(self) -> bool:
        return self.discarded or self.fault is not None

    @property
    def updates_kept(self) -> bool:
        """Whether a discarded window had finished an update that there was no undo copy for."""
        return len(self.readings) - len(self.overflows) > self.undone


def _nonfinite(entries: list[tuple[int, Tensor]]) -> list[int]:
    values = read([value for _, value in entries])
    return sorted({batch for (batch, _), value in zip(entries, values, strict=True) if not math.isfinite(value)})


class StepHabits:
    """Learns which optimizer steps can be followed by a fault in the same batch. Only those pay for an undo copy."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._most_steps = len(optimizers)
        self._reentrant = {id(optimizer) for optimizer in optimizers if _needs_closure(optimizer)}

    def needs_undo(self, optimizer: Optimizer, step_in_window: int) -> bool:
        self._most_steps = max(self._most_steps, step_in_window)
        return step_in_window < self._most_steps or id(optimizer) in self._reentrant

    def saw_second_evaluation(self, optimizer: Optimizer) -> None:
        self._reentrant.add(id(optimizer))


def _needs_closure(optimizer: Optimizer) -> bool:
    """Optimizers that insist on a closure call it again after they have moved the weights, as LBFGS and SAM do."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return isinstance(optimizer, LBFGS) or (closure is not None and closure.default is inspect.Parameter.empty)
