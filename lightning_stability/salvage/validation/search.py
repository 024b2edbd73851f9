"""Running a validation batch that arrived with non-finite values, without the rows that the step cannot cope with.

A step that communicates loses a spoiled batch whole, and its exceptions end the fit. There, and with ``replay=False``,
a field is judged by the first batch in which it is non-finite: if the step fails on that, the field is blamed even if
the model made the NaN. With ``replay=False`` on several ranks, an exception in a loader's first batch ends the fit.
"""

from collections.abc import Callable
from typing import Any

from lightning_stability.compat.steps import without_compiling
from lightning_stability.diagnosis.exceptions import could_be_numerical, nonfinite_local
from lightning_stability.replay.attempt import StepFunction
from lightning_stability.replay.subsets import Subsets, unless_it_cannot_be_cut
from lightning_stability.salvage.policy import sift
from lightning_stability.salvage.validation.batch import ValidationBatch
from lightning_stability.salvage.validation.rows import SuspectRows
from lightning_stability.salvage.validation.running import ValidationAttempt, ValidationRunner
from lightning_stability.state.saved import SavedState
from lightning_stability.tensors.rows import CannotCut, rows_in


class _CannotGoOn(Exception):
    """A trial has made a collective. That is the one which the other ranks were waiting for, so it must be the last."""

    def __init__(self, run: ValidationAttempt) -> None:
        self.run = run


class RowSearch:
    """On this rank alone. Each way returns the run that is to count, and leaves the module as that run did."""

    def __init__(self, runner: ValidationRunner) -> None:
        self._runner = runner
        self._harmful: set[tuple[int, str]] = set()  # fields, with their loader
        self._harmless: set[tuple[int, str]] = set()

    def with_replays(self, step: StepFunction, given: Any, rows: SuspectRows, before: SavedState) -> ValidationAttempt:
        runner = self._runner
        first = runner.measure(step, given, rows.given)
        if runner.communicates:
            return self._as_it_fell(first, rows)
        if not (first.spoiled if first.error is None else could_be_numerical(first.error)):
            return first
        after = runner.save()

        def add_up(subsets: Subsets, some: list[int]) -> bool:
            before.restore()
            return runner.rows_are_samples(step, subsets, some)

        rows.add_up = add_up

        def attempt(some: list[int], **how: bool) -> ValidationAttempt:
            before.restore()
            try:
                with rows.only(some, **how) as make:
                    run = runner.measure(step, make(), make())
            except CannotCut as error:
                return ValidationAttempt(None, error=error)
            if run.communicated:
                raise _CannotGoOn(run)
            return run

        try:
            with without_compiling():
                found = _without_the_bad(first, rows, attempt)
        except _CannotGoOn as stop:
            if rows.others(rows.suspects):
                rows.leave_out(rows.suspects)
            else:
                rows.leave_out_all()
            return stop.run
        if found is None:
            after.restore()
        return found or first

    def in_one_run(
        self, step: StepFunction, given: Any, rows: SuspectRows, batch: ValidationBatch
    ) -> ValidationAttempt:
        """The first batch that a field spoils is lost whole. From then on, that field's rows are cut out beforehand."""
        runner, fields = self._runner, {(batch.loader, name) for name in batch.fields}
        known = rows_in({name: batch.fields[name] for _, name in fields & self._harmful})
        if known and not runner.communicates and known == rows.suspects and (others := rows.others(known)):
            rows.leave_out(known)
            with without_compiling(), rows.only(others) as make:
                return runner.call(step, make())
        run = runner.measure(step, given, rows.given)
        if fields <= self._harmless and not runner.stored.blamed.intersection(batch.fields):
            batch.spoiled_anyway = run.spoiled  # the step has coped with such values, so this may be the model's doing
            return run
        self._as_it_fell(run, rows)
        if not batch.blank:
            idle = runner.trainer.sanity_checking and not run.logs  # as many steps are there
            self._harmless |= set() if idle else fields
        elif len(new := fields - self._harmless) == 1 and 0 < len(batch.rows) < batch.count:
            self._harmful |= new
        return run

    def _as_it_fell(self, run: ValidationAttempt, rows: SuspectRows) -> ValidationAttempt:
        """With no replay to tell, an error is a bug unless the failing code has read a non-finite value."""
        error = run.error
        if run.scores if error is None else could_be_numerical(error) and nonfinite_local(error, infinite=True):
            rows.leave_out_all()
        return run


def _without_the_bad(
    first: ValidationAttempt, rows: SuspectRows, attempt: Callable[..., ValidationAttempt]
) -> ValidationAttempt | None:
    """``None`` if the step does no better without the non-finite values."""
    suspects = rows.suspects
    kept = rows.others(suspects)
    best = attempt(kept) if kept else None
    if best is None or best.error is not None:
        kept, suspects = [], suspects if best is None else []
        best = attempt([])
    # Made-up values also mend a mean over nothing, so they are evidence only about the scores.
    cured = (first.spoiled if kept else first.scores) - best.spoiled
    if best.error is not None or not (cured or first.error):
        return None

    def is_cured(run: ValidationAttempt) -> bool:
        return run.error is None and not (run.spoiled & cured or (first.error and run.scores - without_any))

    def copes_with(group: list[int]) -> bool:
        """As with rows that have a missing label."""
        return len(group) < len(kept) + len(suspects) and is_cured(attempt(group))

    def is_to_blame(row: int) -> bool:
        """Only if it is its own values that do the harm. A mended batch cannot be collated anew, so it may not fit."""
        for others in (kept, kept[:1]):
            with unless_it_cannot_be_cut():
                return is_cured(attempt(sorted([*others, row]), mend=True, fill=others is kept))
        return False

    without_any = best.spoiled
    kept = sift(kept, suspects, copes_with)
    failing = set(suspects).difference(kept)
    bad = list(filter(is_to_blame, sorted(failing)))
    innocent = list(failing.difference(bad))
    if innocent and not bad:
        return None
    if bad:
        rows.leave_out(bad)
    elif not kept:
        rows.leave_out_all()
    return attempt(sorted(kept + innocent))
