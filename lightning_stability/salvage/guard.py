"""Making a step's update from its good samples, once skipping it whole has grown costly; and listing the bad ones.

``on_before_backward`` and ``on_after_backward`` fire again for the run that the update is made from, since they may
edit its gradients. Other hooks fire once a batch. ``on_train_batch_end`` gets the kept rows, or ``{"loss": nan}`` for a
batch that goes whole.

Not salvaged are a row that only outgrows fp16, an exception in the backward pass, a step whose optimizer calls its
closure more than once, and the first bad step of a module that writes to its batch.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

from lightning_stability.compat.loop import batch_index
from lightning_stability.compat.steps import without_compiling
from lightning_stability.diagnosis.faults import IN_THE_DATA, Fault
from lightning_stability.engine.bad_batches import BadBatches
from lightning_stability.engine.guard import Guard, RanAgain, Skip, Stop
from lightning_stability.engine.step import Step
from lightning_stability.engine.undo import Undo
from lightning_stability.incidents.incident import compose
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.replay.batch import Batch
from lightning_stability.replay.naming import samples_of
from lightning_stability.replay.runner import Runner
from lightning_stability.salvage.arrivals import Arrivals
from lightning_stability.salvage.listing import Listing
from lightning_stability.salvage.loading import Loaders
from lightning_stability.salvage.losses import Arrival
from lightning_stability.salvage.messages import (
    FIXED_SIZE,
    ONE_ROW,
    LeftOut,
    ShortBatch,
    blame,
    describe_findings,
    report_arrival,
    report_declined,
)
from lightning_stability.salvage.policy import LEAST_KEPT, Backoff, Costs, is_about_a_size
from lightning_stability.salvage.reruns import Reruns
from lightning_stability.salvage.search import BatchVerdict, Search, left_out_whole
from lightning_stability.salvage.tracing import RowTrace
from lightning_stability.state.savepoint import Attributes, Depth, save_attributes
from lightning_stability.tensors.batches import row_count, row_names
from lightning_stability.tensors.devices import is_lost, is_out_of_memory
from lightning_stability.tensors.gradient_stats import GradientStats
from lightning_stability.tensors.rows import nonfinite_fields
from lightning_stability.tensors.tree import as_container
from lightning_stability.util.names import as_index
from lightning_stability.util.quoting import add_note, quote

_NEEDS_TWO_ROWS = "Expected more than 1 value per channel"  # BatchNorm's words
_TRACED = 20  # steps after a search; tracing that many costs less than the next search would without it


class SalvageGuard(Guard):
    """Decides alike on all ranks. What is left out on arrival, only that rank knows until they next agree.

    Args:
        forced: Whether to salvage always or never; ``None`` for once skips are costly.
        spends_budget: Each step that goes on without some samples counts as a whole skip, and not as its share.
    """

    order = -1  # an error is put down to a short batch only if no other guard can explain it

    def __init__(
        self,
        runner: Runner,
        reporter: Reporter,
        undo: Undo,
        bad_batches: BadBatches,
        may_shorten: Callable[[], bool],
        loaders: Loaders | None,
        *,
        forced: bool | None,
        spends_budget: bool,
    ) -> None:
        self._runner, self._ranks, self._batches, self._reporter = runner, runner.ranks, runner.batches, reporter
        self._undo, self._bad_batches, self._spends_budget = undo, bad_batches, spends_budget
        self._costs, self._backoff = Costs(forced), Backoff()
        self._search = Search(runner, bad_batches.inputs_may_be_nonfinite)
        self._reruns = Reruns(runner)
        self._arrivals = Arrivals(runner.trainer, self._costs, runner.batches.source, may_shorten, loaders)
        self._listing = Listing(self._ranks, reporter, self._arrivals)
        self._originals: dict[int, Batch] | None = None  # copies of the step's batches, if the module writes to them
        self._attributes: Attributes | None = None  # of the module, from before the step
        self._left_out: Fault | None = None  # why this step goes without some samples, on any rank
        self._searched = False  # this step's fault has been
        self._pending: tuple[str, Skip] | None = None  # the report of a rerun, until its update is made
        self._lost = defaultdict[int, float](float)  # by rank and in batches, what this step has left out
        self._debt = 0.0  # in steps, what was left out and has not yet counted as a skip
        self._for_the_batch, self._entered, self._trace_until = ExitStack(), False, 0
        self._ranks.subscribers["left out"] = self._hear
        self._ranks.subscribers["did well"] = lambda _, indices: self._arrivals.failures.forgive(indices)

    def start(self, state: dict[str, Any] | None) -> None:
        if state is not None:
            self._costs.resume(state["ages"], costly=state["costly"])
            self._arrivals.load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        return self._costs.state_dict() | self._arrivals.state_dict()

    def before_epoch(self, loader_iterator: object) -> None:
        self._arrivals.follow(loader_iterator, self._batches.samples)

    def after_epoch(self) -> None:
        self._report(self._arrivals.take(all_of_them=True), f"epoch {self._runner.trainer.current_epoch}")

    def close(self) -> None:
        self.after_epoch()
        self.after_batch()
        self._arrivals.follow(None, None)

    # On arrival.

    def before_batch(self, batch: Batch) -> None:
        if self._costs.salvaging and not self._runner.mode.manual and self._runner.possible:
            batch.shielded = True
            self._attributes = self._attributes or save_attributes(self._runner.trainer.lightning_module, Depth.LIKELY)
            self._batches.keep_large_ones()
            if self._originals is not None:
                self._originals[batch.index] = batch.parked()
        if arrivals := self._arrivals.take():
            batch.blank = any(arrival.blank for arrival in arrivals)
            if self._arrivals.latest is not None:
                self._entered = True
                self._for_the_batch.enter_context(without_compiling())
            self._report(arrivals, self._where(batch))
        if self._costs.clock < self._trace_until and self._runner.self_contained():
            self._entered, trace = True, RowTrace(self._runner.trainer.lightning_module)
            self._search.traces[batch.index] = self._for_the_batch.enter_context(trace)

    def _report(self, arrivals: list[Arrival], where: str) -> None:
        for arrival in arrivals:
            if self._ranks.leader_of(self._ranks.rank) == self._ranks.rank:
                report_arrival(self._reporter, arrival, where if arrival.split.startswith("train") else "a validation")
            self._ranks.post("left out", arrival)

    def adjust(self, stats: GradientStats) -> None:
        if self._entered:  # an optimizer that compiles its step must do so on all ranks alike
            self.after_batch()

    def after_batch(self) -> None:
        if self._entered:
            self._entered = False
            self._for_the_batch.close()

    def declined(self, batch: Batch) -> bool:
        if allowed := self._costs.forced is not False:
            report_declined(self._reporter, self._where(batch))
        return allowed

    def _where(self, batch: Batch) -> str:
        return f"batch {batch.index} of epoch {self._runner.trainer.current_epoch}"

    def _hear(self, rank: int, arrival: Arrival) -> None:
        if arrival.lost:
            self._left_out = self._left_out or LeftOut()
            self._lost[rank] += arrival.lost
        if rank != self._ranks.leader_of(rank):  # a sample has failed once, however many ranks share it
            return
        self._arrivals.failures.pass_over(map(as_index, arrival.excluded))
        self._listing.add(arrival.unreadable + arrival.nonfinite + arrival.unended)

    def classify_error(self, step: Step, error: Exception) -> Fault | None:
        arrival, batch = self._arrivals.latest, self._batches.current
        if self._costs.forced is False or batch is None:
            return None
        needs_two = _NEEDS_TWO_ROWS in str(error)
        if arrival is not None:
            combined = arrival.split != "train"  # there is no way to fill one loader's part, and try
            proven = None if combined else self._search.is_too_short(batch, arrival.drawn, error)
            if proven or (proven is None and is_about_a_size(error)):
                self._arrivals.too_few = max(self._arrivals.too_few, arrival.kept)
                return ShortBatch(quote(error), error=error, diagnosis=FIXED_SIZE)
        trained, one_row = self._bad_batches.skips.trained, row_count(batch.data, batch.indices) == 1
        if needs_two and trained and one_row:
            return ShortBatch(quote(error), error=error, diagnosis=ONE_ROW)
        if (trained or not one_row) and not (is_out_of_memory(error) or is_lost(self._ranks.device, error)):
            self._single_out(batch, error, one_row=one_row)
        return None

    def _single_out(self, batch: Batch, error: Exception, *, one_row: bool) -> None:
        """No guard takes the error for a fault, so it is about to end the run."""
        with self._ranks.solo():
            if not (batch.intact and self._may_replay() and self._runner.self_contained()):
                return
            found = self._search.examine(batch, (), known_to_fail=False)
        if found.rows and (one_row or found.kept is not None) and (note := blame(found, error)):
            add_note(error, note)

    # After a fault.

    def run_again(self, step: Step) -> RanAgain | None:
        if not self._costs.salvaging:
            return None
        fault = step.fault = step.fault or self._bad_batches.examine_overflow(step, always=True)
        if not isinstance(fault, IN_THE_DATA) or not self._can_run_again():
            return None
        self._searched = True
        if not self._backoff.due():
            return None
        again: RanAgain | None = None
        with self._undo.running_again(self._attributes, lambda: again is not None and not again.batches):
            again = None if self._bad_batches.find_damage() else self._salvage(step, fault)
        self._backoff.record(found=again is not None)
        self._trace_until = self._costs.clock + _TRACED * (again is not None)
        return again

    def _can_run_again(self) -> bool:
        """A batch that the module has written to is not what it was."""
        known = self._batches.known
        written = not all(batch.intact for batch in known)
        intact = not written if self._originals is None else all(batch.index in self._originals for batch in known)
        if written and self._originals is None:
            self._originals = {}
        return self._ranks.all(intact and self._may_replay() and not self._batches.forgotten)

    def _may_replay(self) -> bool:
        """On this rank."""
        return self._runner.possible and not self._runner.obstacles.prevent_replays()

    def _salvage(self, step: Step, fault: Fault) -> RanAgain | None:
        """If the traced rows are all that is bad, the run for the update shows it. Otherwise all rows are searched."""
        self.after_batch()  # replays are not traced
        without = partial(self._without_bad_rows, step, fault, cache(partial(self._bad_batches.on_fault, step, fault)))
        traced = self._costs.clock < self._trace_until and not self._runner.needs_lockstep()
        return (traced and without(by_trace=True)) or without(by_trace=False)

    def _without_bad_rows(
        self, step: Step, fault: Fault, explain: Callable[[], Skip], *, by_trace: bool
    ) -> RanAgain | None:
        ranks, known = self._ranks, [(self._originals or {}).get(b.index, b) for b in self._batches.known]
        alone = len(known) == 1 and not ranks.several
        examine = self._search.confirm if by_trace else partial(self._search.examine, known_to_fail=alone)
        with self._runner.alone():
            findings = [examine(each, self._arrivals.failures.counts) for each in known]
        batches = [found.kept for found in findings if found.kept is not None]
        cuts = [(found.share, found.rows) for found in findings]
        own = sum(found.share for found in findings), len(findings), describe_findings(findings), cuts
        share, tried, words, all_cuts = zip(*ranks.gather(own), strict=True)
        if any(each != all_cuts[ranks.leader_of(rank)] for rank, each in enumerate(all_cuts)):
            return None  # ranks that share a batch would add up the activations of different rows
        explained = explain() if any(words) and sum(share) >= LEAST_KEPT * sum(tried) else None
        made = explained and self._reruns.make(batches, len(findings) + len(step.blank), if_sound=by_trace)
        if made or not by_trace:
            self._listing.add_findings(findings, explained.fault if explained else fault)
        if not (explained and made):
            return None
        again, evened = made
        told = [rank for rank, text in enumerate(words) if text and rank == ranks.leader_of(rank)]
        what = "; ".join(f"{words[rank]}{ranks.naming(rank)}" for rank in told)
        what += "; and some good rows, for the ranks whose batches must match" * bool(evened)
        headline = f"left out {what}, in epoch {step.trainer.current_epoch}, and made the update from the rest."
        self._pending, self._left_out = (f"{headline} {fault.describe()}", explained), explained.fault
        for rank in range(ranks.size):
            self._lost[rank] += tried[rank] - share[rank] + evened / ranks.size
        return again

    # The step's end.

    def accepted(self, step: Step) -> Stop | None:
        fault, arrivals = self._left_out, self._arrivals
        if arrivals.failures.counts and (cleared := arrivals.suspects_in(self._batches.draws().values())):
            self._ranks.post("did well", cleared)
        if self._listing.in_doubt and not step.overflows:
            self._listing.settle()
        if self._pending is not None:
            headline, explained = self._pending
            message = compose(headline, **{**explained.lines, "batch": None})
            self._reporter.report(explained.fault.kind, "salvage", message, explained.details)
        stop = None if fault is None else self._spend(step, fault)
        self._end_step(bad=fault is not None)
        return stop

    def _spend(self, step: Step, fault: Fault) -> Stop | None:
        """Count what a step has gone without against the budget of skips."""
        skips, batches = self._bad_batches.skips, max(1, batch_index(step.trainer) - step.first_batch + 1)
        share = sum(self._lost.values()) / (self._ranks.size * batches)
        self._reporter.tally.steps_left_out += share
        if stop := skips.spend_for_ranks([rank for rank, lost in self._lost.items() if lost >= batches], fault):
            return stop
        self._debt += 1.0 if self._spends_budget else share
        if self._debt < 1:
            return None
        self._debt -= 1
        return skips.spend(fault, salvaged=True)

    def skipped(self, step: Step, fault: Fault) -> None:
        if self._attributes is not None and step.first_batch == batch_index(step.trainer):  # so no hook has written
            self._attributes.restore()
        if isinstance(fault, IN_THE_DATA) and not self._searched:
            self._look_into(step, fault)
        self._end_step(bad=isinstance(fault, IN_THE_DATA) or self._left_out is not None)

    def _look_into(self, step: Step, fault: Fault) -> None:
        """For the list. Rows that were non-finite on arrival need no replay, and nor does a sample that is alone."""
        plain = fault.diagnosis is not None and fault.diagnosis.input is not None
        plain = plain and not self._ranks.any(self._bad_batches.inputs_may_be_nonfinite())
        searching = not plain and self._costs.forced is not False and self._backoff.due()
        suspect = self._only_suspect(step) if searching else None
        with self._runner.alone() if searching else nullcontext():
            found = (self._bad_rows(batch, suspect, plain=plain, searching=searching) for batch in self._batches.known)
            findings = list(filter(None, found))
        any_bad = self._listing.add_findings(findings, fault)
        if searching and self._ranks.any(bool(findings)):
            self._backoff.record(found=any_bad)
            self._trace_until = self._costs.clock + _TRACED * any_bad

    def _bad_rows(self, batch: Batch, suspect: int | None, *, plain: bool, searching: bool) -> BatchVerdict | None:
        data = as_container(batch.data)
        count = row_count(data, batch.indices)
        if plain and (fields := nonfinite_fields(data, count)):
            found = left_out_whole(self._batches.source, batch, nan_is_meant=False)
            return replace(found, fields=list(fields) if len(fields) == 1 else [])
        if searching and self._may_replay() and (isinstance(batch.indices, list) or row_names(data, count)):
            return self._search.examine(batch, self._arrivals.failures.counts, known_to_fail=False)
        if batch.index == suspect and count == 1:
            return BatchVerdict(batch, None, [0], 0.0, name=partial(samples_of, data, batch.draw, [0], "train"))
        return None

    def _only_suspect(self, step: Step) -> int | None:
        """This rank's batch, if no other on any rank can be at fault. Bad gradients alone have reached all ranks."""
        showed = step.raised_in is not None or bool(step.with_nonfinite_loss())
        suspects = step.suspects(batch_index(step.trainer)) if showed == self._ranks.any(showed) else []
        return suspects[0] if sum(self._ranks.gather(len(suspects))) == 1 and suspects else None

    def _end_step(self, *, bad: bool) -> None:
        self._costs.observe(bad=bad)
        self.abandoned()

    def abandoned(self) -> None:
        self._left_out, self._pending, self._attributes, self._lost = None, None, None, defaultdict(float)
        self._searched, self._originals, self._search.traces = False, self._originals and {}, {}
