"""The incident of a bad batch: which batch of the step it was, on which rank, and why."""

from dataclasses import replace
from functools import partial

from lightning_stability.diagnosis.faults import Diagnosis, Fault, NonFiniteLoss
from lightning_stability.diagnosis.investigator import Inputs, Investigator
from lightning_stability.diagnosis.reproduction import save_fault
from lightning_stability.engine.guard import Skip
from lightning_stability.engine.step import Step
from lightning_stability.incidents.incident import compose
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.replay.runner import Runner
from lightning_stability.tensors.batches import describe, name_indices

_MOST_LISTED = 16  # batches
_NOT_KEPT = "not looked into, since that batch was too large to keep. If it happens again, it will be."


class BatchReports:
    """On all ranks together."""

    def __init__(self, runner: Runner, reporter: Reporter, *, save_batches: bool | None, sharded: bool) -> None:
        self._runner, self._ranks, self._batches, self._reporter = runner, runner.ranks, runner.batches, reporter
        self.inputs, module = Inputs(), runner.trainer.lightning_module
        self.has_ignored_losses = False
        save = partial(
            save_fault,
            reporter=reporter,
            with_data=bool(save_batches),
            module=module if save_batches and not sharded else None,
            precision=str(runner.trainer.precision),
            rank=self._ranks.rank if self._ranks.several else None,
        )
        # Harmless faults use up neither the investigations of the others, nor the room for their files.
        self._of_skips = Investigator(module, runner, self.inputs, None if save_batches is False else save)
        self._of_alerts = Investigator(module, runner, self.inputs, None)

    def explain(self, step: Step, fault: Fault) -> Skip:
        """The verdict on a step that was undone, with its diagnosis, unless the fault has one already."""
        ranks, current = self._ranks, self._batches.current
        suspects = step.suspects(step.first_batch if current is None else current.index)
        if isinstance(fault, NonFiniteLoss):
            several = sum(ranks.gather(len(step.with_nonfinite_loss()))) > 1
            if several or self.has_ignored_losses:  # so the first such loss may be innocent
                guilty = self._with_bad_gradients()
                suspects = guilty or suspects
                if ranks.several and (found := ranks.first(guilty or None)):
                    fault = replace(fault, rank=found[0])
        # Bad gradients have reached all ranks by now. Where the passes communicate, a bad loss may have too.
        if ranks.several and fault.numerical and self._runner.needs_lockstep():
            fault = self._with_origin(fault, by_inputs=True)
        elif ranks.several and fault.rank is None:
            fault = self._with_origin(fault, by_inputs=False)
        if fault.diagnosis is None:
            fault = self._diagnosed(self._of_skips, fault, suspects)
        return self._worded(step, fault, suspects)

    def ignored_loss(self, step: Step) -> None:
        """Report an update that was made in spite of a non-finite loss."""
        self.has_ignored_losses = True
        first, *others = step.ignored
        fault: Fault = NonFiniteLoss(first.loss, rank=first.rank if self._ranks.several else None)
        fault = self._diagnosed(self._of_alerts, fault, [first.batch])
        more = f", and {len(others)} more of the step's losses {'was' if len(others) == 1 else 'were'} not finite"
        headline = (
            f"the loss of batch {first.batch} of epoch {step.trainer.current_epoch}{self._ranks.naming(fault.rank)} "
            f"was {first.loss}{more * bool(others)}. All gradients were finite, so the update was made. The epoch's "
            "means leave that loss out."
        )
        worded = self._worded(step, fault, [first.batch])
        self._reporter.report(fault.kind, "alert", compose(headline, **worded.lines), worded.details)

    def _diagnosed(self, investigator: Investigator, fault: Fault, suspects: list[int]) -> Fault:
        batches, own = [batch for batch in self._batches.known if batch.index in suspects], None
        with self._runner.alone(), self._reporter.surviving("find the cause of a fault"):
            if fault.rank in (None, self._ranks.rank):
                own = investigator.diagnose(fault, batches)
        found = [diagnosis for diagnosis in self._ranks.gather(own) if diagnosis is not None]
        return replace(fault, diagnosis=min(found, key=lambda diagnosis: bool(diagnosis.presumed), default=None))

    def _with_bad_gradients(self) -> list[int]:
        """The first batch that spoils the gradients on this rank, if its inputs or a replay tell."""
        with self._runner.alone():
            if suspect := self.inputs.suspect(self._batches.known):
                return [suspect[0].index]
            outcomes = ((batch, self._runner.replay([batch])) for batch in self._batches.known)
            return next(([batch.index] for batch, found in outcomes if found and not found.allows_update()), [])

    def _with_origin(self, fault: Fault, *, by_inputs: bool) -> Fault:
        """Name the rank on which it began, if a replay tells; or first, ``by_inputs``, if a non-finite one does."""
        if by_inputs and (found := self._ranks.first(True if self.inputs.suspect(self._batches.known) else None)):
            return replace(fault, rank=found[0])
        outcome = self._runner.replay_step_unchanged()
        return fault if outcome is None or outcome.unsound_rank is None else replace(fault, rank=outcome.unsound_rank)

    def _worded(self, step: Step, fault: Fault, suspects: list[int]) -> Skip:
        found, origin = fault.diagnosis or Diagnosis(""), fault.rank if self._ranks.several else None
        suspects = suspects if found.batch is None else [found.batch]
        missed = any(index in suspects for index, _ in self._batches.forgotten)
        own = self._describe(step, suspects, briefly=bool(found.samples.rows)), missed
        batch, missed = self._ranks.gather(own)[origin or 0]
        if missed := missed and not found.cause:
            self._batches.expect_a_return()
        cause = _NOT_KEPT if missed else found.describe()
        path, saved = found.saved or (None, None)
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
