"""Finding bad batches, and accounting for each skip. ``NaNRollback`` and ``AMPOverflowGuard`` both do this."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_stability.diagnosis.batch import as_floating, describe, leaves, name_indices, nonfinite_input
from lightning_stability.diagnosis.exceptions import (
    about_constant_loss,
    about_indices,
    could_be_numerical,
    nonfinite_local,
)
from lightning_stability.diagnosis.investigator import Diagnosis, Investigator
from lightning_stability.diagnosis.last_operations import LastOperations
from lightning_stability.policies.budget import Budget
from lightning_stability.reporting.incident import compose
from lightning_stability.state.health import Health
from lightning_stability.step.coordinator import GuardedStep
from lightning_stability.step.guard import Fault
from lightning_stability.step.measure import Reading
from lightning_stability.step.window import Window

_BAD_GRADIENTS = Fault("nonfinite_gradient", "The loss was finite, but its gradients were not.")
_GENERAL_ADVICE = "check the data from this point on, and the loss for a log, root or division that can meet zero."
_NEVER_TRAINED = 10  # a run that ends with this many skips and no update has failed, whatever its budget


class BadBatches:
    def __init__(self, step: GuardedStep, health: Health, budget: Budget, *, save_batches: bool = False) -> None:
        self._investigator = Investigator(step, save_batches=save_batches)
        self._step = step
        self._health = health
        health.ranks = step.ranks
        self.budget = budget
        self._good_input_probes: dict[torch.device, Tensor] = {}  # NaN with missing labels, or additive masks
        self._working_loss_scale = 0.0
        self._accepted = 0
        self._skipped = 0

    def judge(self, reading: Reading) -> Fault | None:
        """Gradients that a lower loss scale might mend are left to the GradScaler for now; see ``examine``."""
        if not reading.loss_finite:
            return Fault("nonfinite_loss", f"The loss was {reading.loss}.", rank=reading.rank)
        if not reading.buffers_finite and (
            broken := self._step.ranks.first(self._health.broken_buffer(self._step.take_back.buffers.slots))
        ):
            return Fault(
                "nonfinite_buffer", f"The loss was finite, but after the forward pass {broken[1]}.", rank=broken[0]
            )
        if reading.finite or (reading.loss_scale or 0) > self._step.replayer.lowest_loss_scale:
            return None
        return _BAD_GRADIENTS

    def examine(self, window: Window, *, always: bool) -> Fault | None:
        """After an overflow: gradients that are non-finite at the lowest scale too are no fault of the scale.

        An overflow at a scale that has never worked is the scaler feeling its way, and is looked into only ``always``.
        """
        if not window.overflows:
            return None
        scales = [reading.loss_scale or 0.0 for reading in window.overflows]
        if min(scales) <= max(1.0, self._working_loss_scale):
            self._step.replayer.be_watchful()
        elif not always:
            return None
        outcome = self._step.replayer.window_unchanged()
        return None if outcome is None or outcome.error is not None or outcome.sound else _BAD_GRADIENTS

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
        if window.readings and not window.overflows:
            self._working_loss_scale = window.readings[-1].loss_scale or 0.0
        if self._accepted <= 32 or self._accepted % 25 == 0:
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

    def skip(self, window: Window, fault: Fault, now: int, diagnosis: Diagnosis | None = None) -> None:
        """Report a window that was taken back, and stop the run if that is one too many."""
        step = self._step
        diagnosis = diagnosis or self._investigator.diagnose(
            fault, inputs_may_be_nonfinite=self._inputs_may_be_nonfinite
        )
        cause, remedy, saved = (diagnosis.text, diagnosis.remedy, diagnosis.saved) if diagnosis else (None, None, None)
        self._skipped += 1
        origin = self._origin(fault)
        missed = diagnosis is None and fault.kind.startswith("nonfinite_") and bool(step.replayer.forgotten)
        batch = step.ranks.gather(self._describe_batches(each=missed))[origin or 0]
        if missed:
            step.replayer.watch_for_a_return()
            cause = "not known. It may lie in an earlier batch of this step, which was not kept."
        batch = None if diagnosis and diagnosis.where.startswith("for row") else batch  # no need to list them all
        began = "" if origin is None else f" It began on rank {origin}."
        kept = " An update made earlier in the batch was finite, and stands." if window.updates_kept else ""
        message = compose(
            f"skipped {step.where()}. {fault.what}{began}{kept}", cause=cause, batch=batch, saved=saved, try_=remedy
        )
        known = {
            "first_batch": window.first_batch,
            "rank": origin,
            "cause": diagnosis and diagnosis.cause,
            "saved": saved,
        }
        details = {key: value for key, value in known.items() if isinstance(value, int | str)}
        step.reporter.report(fault.kind, "skip", message, details)
        if not self.budget.spend(now):
            self.budget.recent = []  # or a run resumed from the checkpoint would stop at its first fault
            step.stopper.request(
                "skip_budget",
                f"More than {self.budget.limit} of the last {self.budget.window} steps were skipped.",
                f"{remedy or _GENERAL_ADVICE} If this much bad data is expected, raise NaNRollback's max_skips.",
                cause=" ".join(filter(None, [fault.what, cause])),
                error=fault.error,
            )

    def _describe_batches(self, *, each: bool) -> str | None:
        """The batch in hand; or the samples of ``each`` batch of the window, if they are known."""
        if (batch := self._step.batch) is None:
            return None
        draws = [*self._step.replayer.forgotten, (batch.index, batch.draw)] if each else []
        named = ((index, name_indices(draw.indices())) for index, draw in draws if draw is not None)
        return "; ".join(f"{index} had {samples}" for index, samples in named if samples) or describe(batch.data)

    def _origin(self, fault: Fault) -> int | None:
        """Of several ranks, the one on which the fault began. Bad gradients have reached all of them by now."""
        if not self._step.ranks.several:
            return None
        if fault.rank is not None:
            return fault.rank
        outcome = self._step.replayer.window_unchanged()
        return None if outcome is None else outcome.unsound_rank

    def finish(self) -> None:
        if not self._accepted and self._skipped >= _NEVER_TRAINED:
            why = f"All {self._skipped} steps were skipped, so nothing was learned."
            self._step.stopper.request("skip_budget", why, "fix the cause that the incidents name.", save=False)


def raised(error: Exception) -> str:
    words = " ".join(str(error).split())[:300].rstrip(".")
    return f"The step raised {type(error).__name__}{': ' if words else ''}{words}."
