"""Finding bad batches, and accounting for each skip. ``NaNRollback`` and ``AMPOverflowGuard`` both do this."""

from collections.abc import Callable
from operator import attrgetter

import torch
from torch import Tensor

from lightning_stability.diagnosis.exceptions import (
    about_constant_loss,
    about_indices,
    could_be_numerical,
    nonfinite_local,
)
from lightning_stability.diagnosis.investigator import Diagnosis
from lightning_stability.diagnosis.last_operations import LastOperations
from lightning_stability.engine.engine import GuardedStep
from lightning_stability.engine.guard import Fault
from lightning_stability.engine.lost_losses import LostLosses
from lightning_stability.engine.skip_reports import BatchReports
from lightning_stability.engine.skips import Skips
from lightning_stability.engine.step import Window
from lightning_stability.state.health import Health
from lightning_stability.tensors.batches import leaves, nonfinite_input
from lightning_stability.tensors.norms import Reading
from lightning_stability.tensors.values import as_floating

_BAD_GRADIENTS = Fault("nonfinite_gradient", "The loss was finite, but its gradients were not.")


class BadBatches:
    """One serves a fit: that of ``NaNRollback``, or else that of ``AMPOverflowGuard``."""

    def __init__(self, step: GuardedStep, health: Health, skips: Skips, *, save_batches: bool = False) -> None:
        self._step = step
        self._health = health
        health.ranks = step.ranks
        step.take_back.cleans_means = True
        self.skips = skips
        self._reports = BatchReports(step, save_batches=save_batches)
        self._lost = LostLosses(step)
        self._good_input_probes: dict[torch.device, Tensor] = {}  # NaN with missing labels, or additive masks
        self.working_loss_scale = 0.0
        self._accepted = 0

    def judge(self, reading: Reading, *, scaled: bool = True) -> Fault | None:
        """Gradients that a lower loss scale might mend are left to the GradScaler for now; see ``examine``."""
        step = self._step
        if reading.finite and reading.buffers_finite:
            return None
        assert step.window is not None
        may_overflow = scaled and (reading.loss_scale or 0) > step.replayer.lowest_loss_scale
        slots = step.take_back.buffers.slots
        broken = None if reading.buffers_finite else step.ranks.first(self._health.broken_buffer(slots))
        if not reading.loss_finite:
            fault = _bad_loss(reading.loss, reading.rank)
            in_doubt = may_overflow and step.batch is not None and not self.nonfinite_input()
            return fault if broken or not self._lost.leave_out(step.window, reading, may_overflow=in_doubt) else None
        if broken:
            what = f"The loss was finite, but after the forward pass {broken[1]}."
            return Fault("nonfinite_buffer", what, rank=broken[0])
        return None if reading.finite or may_overflow else _BAD_GRADIENTS

    def examine(self, window: Window, *, always: bool) -> Fault | None:
        """After an overflow: gradients that are non-finite at the lowest scale too are no fault of the scale.

        An overflow at a scale that has never worked is the scaler feeling its way, and is looked into only ``always``.
        """
        if not window.overflows or window.examined:  # both guards ask, and the one that asks ``always`` comes first
            return None
        window.examined = True
        scale = min(reading.loss_scale or 0.0 for reading in window.overflows)
        if window.lost:
            return self._examine_lost_loss(window)
        if scale <= max(1.0, self.working_loss_scale):
            self._step.replayer.be_watchful()
        elif not always:
            return None
        outcome = self._step.replayer.window_unchanged()
        return None if outcome is None or outcome.error is not None or outcome.sound else _BAD_GRADIENTS

    def _examine_lost_loss(self, window: Window) -> Fault | None:
        """A loss was not finite, and nor were the scaled gradients. The one need not be behind the other."""
        step, fit = self._step, attrgetter("fit_for_an_update")
        outcome = step.replayer.window(passes=fit)
        unseen = any(step.ranks.gather(bool(step.replayer.forgotten)))
        if outcome is None or unseen:
            if self._lost.seen or not self.working_loss_scale:  # if it is the scale, it must be able to fall
                window.restore_scaler = None
        elif fit(outcome):
            return None
        return _bad_loss(window.lost[0].loss, window.lost[0].rank if step.ranks.several else None)

    def excuse(self, error: Exception, window: Window, damage: Callable[[], str | None]) -> Fault | None:
        """A fault, if non-finite values caused ``error``. ``damage`` says what is wrong with the state, if anything."""
        evidence = could_be_numerical(error) and (damage() or self._evidence(error, window))
        return Fault("numerical_exception", f"{raised(error)} At the time, {evidence}.", error) if evidence else None

    def _evidence(self, error: Exception, window: Window) -> str | None:
        if about_constant_loss(error):
            return self._replaced_loss(error)
        # A bad index is a bug of its own unless it was made from a NaN, which only the replay can show.
        if not about_indices(error):
            if window.gradients_nonfinite:
                return "the gradients held non-finite values"
            if evidence := self.nonfinite_input():
                return evidence
            if not self._inputs_may_be_nonfinite and (name := nonfinite_local(error)):
                return f"{name} held non-finite values"
        watch = LastOperations()
        outcome = self._step.replayer.last_batch(watch)
        if outcome is None or outcome.error is not type(error):
            return None
        name = watch.cast_to_integer if about_indices(error) else watch.nonfinite_operand()
        return name and f"{name} held non-finite values"

    def _replaced_loss(self, error: Exception) -> str | None:
        """Some modules put a constant in place of a non-finite loss. A replay shows the check that led to it."""
        watch = LastOperations()
        outcome = self._step.replayer.last_batch(watch)
        if outcome is None:  # a loss that is always detached has failed before any step was good
            return self.nonfinite_input() if self._accepted else None
        name = watch.failed_check() if outcome.error is type(error) else None
        return name and f"{name} held non-finite values, and the loss was a constant"

    def accepted(self, window: Window) -> None:
        """Learn what good batches look like. Few are looked at, and the answer stays on the device until a fault."""
        self._accepted += 1
        if not window.overflows:
            self.skips.trained = True
            if window.readings:
                self.working_loss_scale = window.readings[-1].loss_scale or 0.0
                self._lost.learn(window)
        if window.lost:
            if not window.overflows:
                self._reports.lost_loss(window, inputs_may_be_nonfinite=self._inputs_may_be_nonfinite)
        elif self._accepted <= 32 or self._accepted % 25 == 0:
            self._probe_inputs()

    def _probe_inputs(self) -> None:
        probes = self._good_input_probes
        for _, leaf in (found for batch in self._step.replayer.known_batches for found in leaves(batch.data)):
            if (values := as_floating(leaf)) is not None:
                values = torch.view_as_real(values.resolve_conj()) if values.dtype is torch.complex32 else values
                probe = (values - values).sum()  # 0 or NaN, at a fraction of the cost of `isfinite`
                probes[values.device] = probe + probes[values.device] if values.device in probes else probe

    @property
    def _inputs_may_be_nonfinite(self) -> bool:
        return any(probe.isnan() for probe in self._good_input_probes.values())

    def nonfinite_input(self) -> str | None:
        """Name a non-finite part of the batch in hand, unless good batches have such parts too."""
        return self._step.ranks.first_text(self._own_nonfinite_input())

    def _own_nonfinite_input(self) -> str | None:
        batches = () if self._inputs_may_be_nonfinite else self._step.replayer.known_batches
        path = next(filter(None, (nonfinite_input(batch.data) for batch in batches)), None)
        return None if path is None else f"{path} held non-finite values"

    def skip(self, window: Window, fault: Fault, diagnosis: Diagnosis | None = None) -> None:
        """Report a window that was taken back, and stop the run if that is one too many."""
        found = self._reports.skip(
            window, fault, diagnosis, self._inputs_may_be_nonfinite, losses_may_be_nonfinite=self._lost.seen
        )
        self.skips.spend(fault, *(() if found is None else (found.cause, found.where, found.remedy)))


def _bad_loss(loss: float | None, rank: int | None) -> Fault:
    return Fault("nonfinite_loss", f"The loss was {loss}.", rank=rank)


def raised(error: Exception) -> str:
    words = " ".join(str(error).split())[:300].rstrip(".")
    return f"The step raised {type(error).__name__}{': ' if words else ''}{words}."
