"""The incident of a bad batch: which batch of the step it was, on which rank, and why."""

from collections.abc import Callable
from dataclasses import replace

from lightning_stability.diagnosis.faults import Diagnosis, Fault, FaultFile, NonFiniteLoss
from lightning_stability.diagnosis.investigator import Investigator
from lightning_stability.engine.guard import Skip
from lightning_stability.engine.step import Step
from lightning_stability.incidents.incident import compose
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.replay.batch import Batch
from lightning_stability.replay.runner import Runner
from lightning_stability.tensors.batches import describe, name_indices, nonfinite_input

_MOST_LISTED = 16  # batches
_NOT_KEPT = "not looked into, since that batch was too large to keep. If it happens again, it will be."


class BatchReports:
    """On all ranks together."""

    def __init__(self, runner: Runner, reporter: Reporter, save: Callable[[Batch], FaultFile | None]) -> None:
        self._runner, self._ranks, self._batches, self._reporter = runner, runner.ranks, runner.batches, reporter
        # Harmless faults use up neither the investigations of the others, nor the room for their files.
        self._of_skips, self._of_alerts = Investigator(runner, save), Investigator(runner)

    def explain(self, step: Step, fault: Fault, inputs_may_be_nonfinite: bool, losses_may_be_nonfinite: bool) -> Skip:
        """The verdict on a step that was undone, with its diagnosis, unless the fault has one already."""
        ranks, current = self._ranks, self._batches.current
        suspects = step.suspects(step.first_batch if current is None else current.index)
        if isinstance(fault, NonFiniteLoss):
            several = sum(ranks.gather(len(step.with_nonfinite_loss()))) > 1
            if several or losses_may_be_nonfinite:  # so the first such loss may be innocent
                guilty = self._with_bad_gradients(inputs_may_be_nonfinite)
                suspects = guilty or suspects
                if ranks.several and (found := ranks.first(guilty or None)):
                    fault = replace(fault, rank=found[0])
        if ranks.several and fault.numerical and self._runner.needs_lockstep():
            origin = self._origin(inputs_may_be_nonfinite)
            fault = fault if origin is None else replace(fault, rank=origin)
        if fault.diagnosis is None:
            fault = self._diagnosed(self._of_skips, fault, suspects, inputs_may_be_nonfinite)
        if ranks.several and fault.rank is None:  # bad gradients have reached all ranks by now
            outcome = self._runner.replay_step_unchanged()
            fault = replace(fault, rank=None if outcome is None else outcome.unsound_rank)
        return self._worded(step, fault, suspects)

    def ignored_loss(self, step: Step, inputs_may_be_nonfinite: bool) -> None:
        """Report an update that was made in spite of a non-finite loss."""
        first, *others = step.ignored
        fault: Fault = NonFiniteLoss(first.loss, rank=first.rank if self._ranks.several else None)
        fault = self._diagnosed(self._of_alerts, fault, [first.batch], inputs_may_be_nonfinite)
        more = f", and {len(others)} more of the step's losses {'was' if len(others) == 1 else 'were'} not finite"
        headline = (
            f"the loss of batch {first.batch} of epoch {step.trainer.current_epoch}{self._ranks.naming(fault.rank)} "
            f"was {first.loss}{more * bool(others)}. All gradients were finite, so the update was made. The epoch's "
            "means leave that loss out."
        )
        worded = self._worded(step, fault, [first.batch])
        self._reporter.report(fault.kind, "alert", compose(headline, **worded.lines), worded.details)

    def _diagnosed(
        self, investigator: Investigator, fault: Fault, suspects: list[int], may_be_nonfinite: bool
    ) -> Fault:
        batches = [batch for batch in self._batches.known if batch.index in suspects]
        return replace(fault, diagnosis=investigator.diagnose(fault, batches, inputs_may_be_nonfinite=may_be_nonfinite))

    def _with_bad_gradients(self, inputs_may_be_nonfinite: bool) -> list[int]:
        """The first batch that spoils the gradients on this rank, if its inputs or a replay tell."""
        with self._runner.alone():
            for batch in () if inputs_may_be_nonfinite else self._batches.known:
                if nonfinite_input(batch.data):
                    return [batch.index]
            outcomes = ((batch, self._runner.replay([batch])) for batch in self._batches.known)
            return next(([batch.index] for batch, found in outcomes if found and not found.allows_update()), [])

    def _origin(self, inputs_may_be_nonfinite: bool) -> int | None:
        """Where the passes communicate, the first rank with a bad loss may only have caught it from another."""
        known = () if inputs_may_be_nonfinite else self._batches.known
        if found := self._ranks.first(any(nonfinite_input(batch.data) for batch in known) or None):
            return found[0]
        outcome = self._runner.replay_step_unchanged()
        return None if outcome is None else outcome.unsound_rank

    def _worded(self, step: Step, fault: Fault, suspects: list[int]) -> Skip:
        found, origin = fault.diagnosis or Diagnosis(""), fault.rank if self._ranks.several else None
        suspects = suspects if found.batch is None else [found.batch]
        missed = any(index in suspects for index, _ in self._batches.forgotten)
        own = self._describe(step, suspects, briefly=bool(found.samples.rows)), missed
        batch, missed = self._ranks.gather(own)[origin or 0]
        if missed := missed and not found.cause:
            self._batches.expect_a_return()
        cause = _NOT_KEPT if missed else found.describe()
        path, saved = (found.saved.path, found.saved.describe()) if found.saved else (None, None)
        known = {"first_batch": step.first_batch, "rank": origin, "cause": found.cause or None, "saved": path}
        lines = {"cause": cause, "batch": batch, "saved": saved, "try_": found.remedy}
        return Skip(fault, lines, {key: value for key, value in known.items() if isinstance(value, int | str)})

    def _describe(self, step: Step, suspects: list[int], *, briefly: bool) -> str | None:
        """Name the suspects. Unless ``briefly``, add what helps to find their samples."""
        if (current := self._batches.current) is None:
            return None
        if step.first_batch == current.index:
            return None if briefly else describe(current.data)
        known, draws = {batch.index: batch for batch in self._batches.known}, self._batches.draws()

        def samples(index: int) -> str:
            return name_indices(draw.indices()) if (draw := draws.get(index)) is not None else ""

        if len(suspects) == 1:
            [index] = suspects
            contents = () if briefly else (samples(index), describe(known[index].data) if index in known else "")
            return "; ".join(filter(None, [f"it was batch {index}", *contents]))
        listed = [f"{i} had {text}" if (text := samples(i)) else str(i) for i in suspects[:_MOST_LISTED]]
        rest = f"; and {len(suspects) - _MOST_LISTED} more batches" if len(suspects) > _MOST_LISTED else ""
        return f"one of these: {'; '.join(listed)}{rest}"
