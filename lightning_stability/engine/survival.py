"""What becomes of an exception in a batch: a guard excuses it, and it is a fault; or it ends the run, with notes."""

import math
from contextlib import suppress
from typing import TYPE_CHECKING

from lightning_stability.compat.loop import batch_index
from lightning_stability.compat.precision import scaler_of
from lightning_stability.diagnosis.constraints import explain_broken_constraint
from lightning_stability.diagnosis.exceptions import release_frames
from lightning_stability.engine.guard import Fault
from lightning_stability.engine.step import Window
from lightning_stability.tensors.batches import describe, name_indices
from lightning_stability.tensors.norms import host_norms, parameters_of
from lightning_stability.util.text import printable

if TYPE_CHECKING:
    from lightning_stability.engine.engine import GuardedStep


def survives(step: "GuardedStep", window: Window, error: Exception) -> bool:
    """For an exception that has cut the batch short. With several ranks that is too late, and none is survived."""
    window.fault = None if step.ranks.several else _take_back_and_excuse(step, window, error)
    if window.fault is None:
        with suppress(Exception):  # a note must never take the place of the error
            _add_notes(step, error)
    return window.fault is not None


def survives_on_this_rank(step: "GuardedStep", error: Exception) -> bool:
    """For an exception that ``ForwardShield`` has caught. The other ranks hear of it when they next agree."""
    assert step.window is not None
    try:
        with step.ranks.solo():
            step.take_back.buffers.restore()
            fault = _excuse(step, error)
    except Exception:
        return False
    step.window.own_fault = step.window.own_fault or fault
    return fault is not None


def _add_notes(step: "GuardedStep", error: Exception) -> None:
    assert step.batch is not None
    contents = [name_indices(step.batch.indices), describe(step.batch.data)]
    error.add_note(printable(f"Raised in {step.where()}: {'; '.join(filter(None, contents))}".removesuffix(": ")))
    if step.ranks.several:
        error.add_note(step.forward.explain())
    if note := explain_broken_constraint(error, step.trainer.lightning_module):
        error.add_note(note)


def _take_back_and_excuse(step: "GuardedStep", window: Window, error: Exception) -> Fault | None:
    try:
        gradients = [p.grad for p in parameters_of(*step.trainer.optimizers) if p.grad is not None]
        unscaled = scaler_of(step.trainer) is None
        window.gradients_nonfinite = unscaled and not math.isfinite(sum(host_norms(gradients)))
        del gradients
        step.take_back.discard(window)
        fault = _excuse(step, error)
    except Exception:  # the device may be gone; the user's own error says more than ours would
        return None
    if fault is not None:
        release_frames(error)
    return fault and (window.fault or fault)


def _excuse(step: "GuardedStep", error: Exception) -> Fault | None:
    assert step.window is not None
    if step.window.raised_in is None:
        step.window.raised_in = batch_index(step.trainer)
    return next(filter(None, (guard.excuse(error) for guard in step.guards)), None)
