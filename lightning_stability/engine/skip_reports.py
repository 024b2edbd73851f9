"""The incident of a bad batch: which batch of the window it was, on which rank, and why."""

from dataclasses import replace

from lightning_stability.diagnosis.investigator import Diagnosis, Investigator
from lightning_stability.engine.engine import GuardedStep
from lightning_stability.engine.guard import Fault
from lightning_stability.engine.step import Window
from lightning_stability.incidents.incident import compose
from lightning_stability.replay.batch import Batch
from lightning_stability.tensors.batches import describe, name_indices, nonfinite_input

_MOST_LISTED = 16  # batches
_NOT_KEPT = "not looked into, since that batch was too large to keep. If it happens again, it will be."


class BatchReports:
    """On all ranks together."""

    def __init__(self, step: GuardedStep, *, save_batches: bool) -> None:
        self._step = step
        # Harmless faults use up neither the investigations of the others, nor the room for their files.
        self._investigators = {
            "skip": Investigator(step, save_batches=save_batches),
            "alert": Investigator(step, save_batches=False),
        }

    def skip(
        self,
        window: Window,
        fault: Fault,
        diagnosis: Diagnosis | None,
        inputs_may_be_nonfinite: bool,
        *,
        losses_may_be_nonfinite: bool,
    ) -> Diagnosis | None:
        """Report a window that was taken back, and return what is known of the cause."""
        step = self._step
        last = window.first_batch if step.batch is None else step.batch.index
        suspects = window.suspects(last)
        if fault.kind == "nonfinite_loss":
            several = sum(step.ranks.gather(len(window.with_nonfinite_loss()))) > 1
            if several or losses_may_be_nonfinite:  # so the first such loss may be innocent
                guilty = self._with_bad_gradients(inputs_may_be_nonfinite)
                suspects = guilty or suspects
                if step.ranks.several and (found := step.ranks.first(guilty or None)):
                    fault = replace(fault, rank=found[0])
        if diagnosis is None:
            diagnosis = self._diagnose("skip", fault, suspects, inputs_may_be_nonfinite)
        origin = self._origin(fault)
        began = "" if origin is None else f" It began on rank {origin}."
        kept = " An update made earlier in the batch was finite, and stands." if window.updates_kept else ""
        headline = f"skipped {step.where()}. {fault.what}{began}{kept}"
        self._report(window, fault.kind, "skip", headline, diagnosis, suspects, origin)
        return diagnosis

    def lost_loss(self, window: Window, *, inputs_may_be_nonfinite: bool) -> None:
        """Report an update that was made in spite of a non-finite loss."""
        step, (first, *others) = self._step, window.lost
        origin = first.rank if step.ranks.several else None
        fault = Fault("nonfinite_loss", "", rank=origin)
        diagnosis = self._diagnose("alert", fault, [first.batch], inputs_may_be_nonfinite)
        more = f", and {len(others)} more of the step's losses {'was' if len(others) == 1 else 'were'} not finite"
        headline = (
            f"the loss of batch {first.batch} of epoch {step.trainer.current_epoch}{step.ranks.naming(origin)} was "
            f"{first.loss}{more * bool(others)}. All gradients were finite, so the update was made. The epoch's means "
            "leave that loss out."
        )
        self._report(window, fault.kind, "alert", headline, diagnosis, [first.batch], origin)

    def _diagnose(
        self, action: str, fault: Fault, suspects: list[int], inputs_may_be_nonfinite: bool
    ) -> Diagnosis | None:
        batches = [batch for batch in self._step.replayer.known_batches if batch.index in suspects]
        return self._investigators[action].diagnose(fault, batches, inputs_may_be_nonfinite=inputs_may_be_nonfinite)

    def _origin(self, fault: Fault) -> int | None:
        """Of several ranks, the one on which the fault began. Bad gradients have reached all of them by now."""
        if not self._step.ranks.several:
            return None
        if fault.rank is not None:
            return fault.rank
        outcome = self._step.replayer.window_unchanged()
        return None if outcome is None else outcome.unsound_rank

    def _with_bad_gradients(self, inputs_may_be_nonfinite: bool) -> list[int]:
        """The first batch that spoils the gradients on this rank, if its inputs or a replay tell."""
        replayer = self._step.replayer
        for batch in () if inputs_may_be_nonfinite else replayer.known_batches:
            if nonfinite_input(batch.data):
                return [batch.index]
        with self._step.ranks.solo():
            outcomes = ((batch, replayer.replay(batch, None)) for batch in replayer.known_batches)
            return next(([batch.index] for batch, found in outcomes if found and not found.fit_for_an_update), [])

    def _report(
        self,
        window: Window,
        kind: str,
        action: str,
        headline: str,
        diagnosis: Diagnosis | None,
        suspects: list[int],
        origin: int | None,
    ) -> None:
        step = self._step
        if diagnosis is not None and diagnosis.batch is not None:
            suspects = [diagnosis.batch]
        missed = any(index in suspects for index, _ in step.replayer.forgotten)
        has_rows = diagnosis is not None and diagnosis.where.startswith("for row")
        own = self._describe(window, suspects, briefly=has_rows), missed
        batch, missed = step.ranks.gather(own)[origin or 0]
        cause, remedy, saved = (diagnosis.text, diagnosis.remedy, diagnosis.saved) if diagnosis else (None, None, None)
        if missed and diagnosis is None:
            step.replayer.watch_for_a_return()
            cause = _NOT_KEPT
        known = {
            "first_batch": window.first_batch,
            "rank": origin,
            "cause": diagnosis and diagnosis.cause,
            "saved": saved,
        }
        details = {key: value for key, value in known.items() if isinstance(value, int | str)}
        step.reporter.report(
            kind, action, compose(headline, cause=cause, batch=batch, saved=saved, try_=remedy), details
        )

    def _describe(self, window: Window, suspects: list[int], *, briefly: bool) -> str | None:
        """Name the suspects. Unless ``briefly``, add what helps to find their samples."""
        replayer = self._step.replayer
        if (in_hand := replayer.batch) is None:
            return None
        if window.first_batch == in_hand.index:
            return None if briefly else describe(in_hand.data)
        known: dict[int, Batch] = {batch.index: batch for batch in replayer.known_batches}
        draws = replayer.draws()

        def samples(index: int) -> str:
            return name_indices(draw.indices()) if (draw := draws.get(index)) is not None else ""

        if len(suspects) == 1:
            [index] = suspects
            contents = () if briefly else (samples(index), describe(known[index].data) if index in known else "")
            return "; ".join(filter(None, [f"it was batch {index}", *contents]))
        listed = [
            f"{index} had {text}" if (text := samples(index)) else str(index) for index in suspects[:_MOST_LISTED]
        ]
        rest = f"; and {len(suspects) - _MOST_LISTED} more batches" if len(suspects) > _MOST_LISTED else ""
        return f"one of these: {'; '.join(listed)}{rest}"
