"""Taking a fit's validation through its batches. It is there from ``setup`` on, so it sees the sanity check too.

Each hook fires once: ``on_validation_batch_start`` gets the whole batch, and ``on_validation_batch_end`` the rows that
its outputs are of. If nothing in a batch is usable, a stand-in keeps the ranks in step, and what it records is undone,
except for files and synced ``on_step`` values. The sanity check leaves the same samples out, and reports nothing.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_stability.compat.evaluation import ValidationLoop
from lightning_stability.compat.logs import LogCall, make_logs
from lightning_stability.compat.steps import inside_wrappers, without_compiling
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.distributed.sharding import Sharding
from lightning_stability.engine.forward import naming_collectives
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.replay.attempt import StepFunction
from lightning_stability.replay.samples import current_draw
from lightning_stability.salvage.loading import Incomplete, Loaders
from lightning_stability.salvage.validation.batch import ValidationBatch
from lightning_stability.salvage.validation.blame import name_the_sample
from lightning_stability.salvage.validation.causes import look_into
from lightning_stability.salvage.validation.exchanges import Exchanges
from lightning_stability.salvage.validation.ledger import Ledger, about_the_lost
from lightning_stability.salvage.validation.repeats import ValidationRepeats, last_hooks
from lightning_stability.salvage.validation.reports import Finding, Tally, mostly_bad, note_on, report
from lightning_stability.salvage.validation.rows import SuspectRows
from lightning_stability.salvage.validation.running import ValidationAttempt, ValidationRunner
from lightning_stability.salvage.validation.search import RowSearch
from lightning_stability.salvage.validation.watch import MetricWatch, probe_logs
from lightning_stability.state.reach import IN_VALIDATION, stream_used_by
from lightning_stability.state.saved import SavedState, save_random_streams
from lightning_stability.util.quoting import add_note

Original = Callable[..., Any]


class _NoOutput(Exception):
    """The step has raised and cannot be run again, so there is nothing to give to the hooks."""


class _Again(Exception):
    """This pass over the validation set is not to count."""


class ValidationGuard:
    """Each rank deals with its own batches, and they hear of each other's as validation ends.

    Args:
        loaders: ``None`` if nothing is to be edited.

    Attributes:
        reporter: That of the fit, once it has begun.
    """

    _runner: ValidationRunner
    _exchanges: Exchanges
    _ledger: Ledger
    _repeats: ValidationRepeats

    def __init__(self, trainer: Trainer, loaders: Loaders | None, *, replay: bool) -> None:
        self._trainer, self._loaders, self._replay = trainer, loaders, replay
        self._loop = ValidationLoop(trainer)
        self._ranks = Ranks.of(trainer)
        self._search: RowSearch | None = None
        self._history: Counter[str] = Counter()
        self._last_logs: dict[int, list[LogCall]] = {}  # by loader
        self._concluded = self._as_given = False
        self._if_blank = SavedState()
        self._patches = ExitStack()
        self._patches.enter_context(self._loop.around_runs(self._run))
        self.reporter: Reporter | None = None

    def close(self) -> None:
        self._patches.close()

    @property
    def _reporting(self) -> bool:
        return self.reporter is not None and not self._trainer.sanity_checking

    # One validation.

    def _prepare(self) -> None:
        trainer, edits = self._trainer, self._loaders is not None
        sharding = Sharding(trainer.strategy.model or trainer.lightning_module, trainer.world_size)
        named = bool(naming_collectives(trainer))
        self._exchanges = Exchanges(several=self._ranks.several, named=named)
        self._runner = ValidationRunner(trainer, self._loop, sharded=sharding.sharded)
        self._repeats = ValidationRepeats(self._runner, self._ranks, self._exchanges, edits=edits, replay=self._replay)
        self._search = RowSearch(self._runner)

    def _run(self, original: Original) -> Any:
        if self._search is None:
            self._prepare()
        streams = SavedState()  # as one pass leaves them, so that training goes on as it would have
        try:
            while True:
                with suppress(_Again):
                    return self._pass(original)
                streams = streams or save_random_streams(self._ranks.device)
        finally:
            streams.restore()
            self._repeats.end()

    def _pass(self, original: Original) -> Any:
        self._ledger, self._concluded = Ledger(self._runner, self._history, self._look_into), False
        self._if_blank = SavedState()  # the last pass may have raised in a batch
        if self._loaders is not None:
            self._loaders.lost_on_the_way = 0
        routes: dict[str, Original] = {"start": self._start, "batch": self._batch, "end_loader": self._end_loader}
        routes |= {"end_batches": self._end_batches, "publish": self._publish}
        routes |= {"epoch_end_hooks": self._epoch_end_hooks, "end_hooks": self._end_hooks}
        returned = False
        with self._loop.routed(routes), self._exchanges.following((), self._loop.syncing_methods):
            self._fetching(True)
            try:
                outputs, returned = original(), True
                if not self._concluded:  # this rank has no batches, and others may
                    self._conclude({})
            except Exception as error:
                self._fetching(False)
                self._repeats.may_repeat &= self._ranks.several or self._can_be_undone()
                left_out, asked = self._ledger.tally.left_out, isinstance(error, _Again)
                if not (asked or (not self._concluded and self._repeats.again_after(error, lost=bool(left_out)))):
                    if left_out:
                        add_note(error, note_on(left_out[::-1]))
                    raise
                self._repeats.undo(begun=not returned)
                if not (asked or self._repeats.weights_are_back()):
                    add_note(error, "The validation is not run again, since its hooks have left the weights changed.")
                    raise
                raise _Again from None
            finally:
                self._fetching(False)
        return outputs

    def _fetching(self, now: bool) -> None:
        """Only the loop knows what to do with an ``Incomplete``. A hook may iterate over a loader too."""
        if self._loaders is not None:
            self._loaders.reader = self._loop if now else None

    def _start(self, original: Original) -> None:
        self._fetching(False)
        with self._repeats.beginning():
            original()
            self._runner.metrics, self._as_given = MetricWatch(self._trainer), self._loop.takes_batches_as_given
        self._fetching(True)

    def _epoch_end_hooks(self, original: Original) -> None:
        self._exchanges.watch_hooks(original, self._runner.metrics.metrics)

    def _end_hooks(self, original: Original) -> None:
        hooks = last_hooks(self._trainer.lightning_module, self._runner.users_callbacks())
        self._exchanges.watch_hooks(original, self._runner.metrics.metrics, only=hooks)

    def _end_loader(self, original: Original) -> None:
        shortened = self._ledger.tally.lost.total()
        if self._ranks.several and self._loop.synced_means() and self._ranks.sum([shortened])[0]:
            self._loop.weigh_exactly()
        original()

    def _end_batches(self, original: Original) -> Any:
        self._fetching(False)
        if self._loaders is not None:
            self._loaders.unpaired = []  # of a batch that was dropped, since a shorter loader had ended
        if self._reporting:
            self._ledger.end_batches()
        return original()

    def _publish(self, original: Original, metrics: dict[str, Any]) -> None:
        self._conclude(metrics)
        original(metrics)

    def _conclude(self, metrics: dict[str, Any]) -> None:
        self._concluded = True
        ledger, repeats, stored = self._ledger, self._repeats, self._runner.stored
        if self._trainer.sanity_checking:
            if stored.on_trial:  # for an exception, which has not come again
                stored.judge(set(), Counter())
            return
        unseen = 0 if self._loaders is None else self._loaders.lost_on_the_way
        troubled, unseen, rows = self._ranks.sum(
            [ledger.troubled or stored.on_trial, unseen, ledger.tally.rows.total()]
        )
        if troubled and repeats.may_repeat:
            repeats.may_repeat = self._ranks.all(self._can_be_undone())
        if troubled and repeats.again(ledger.failed(), lost=bool(ledger.tally.lost)):
            raise _Again
        tally = ledger.close(inputs_cleared=repeats.may_repeat)
        tally.repeated = repeats.repeated
        if unseen and self.reporter is not None:
            self.reporter.tally.val_so_far += unseen / (rows + unseen)
        if troubled:
            leads = self._ranks.leader_of(self._ranks.rank) == self._ranks.rank  # a shared batch counts once
            tallies = self._ranks.gather(tally if leads else Tally(alerts=tally.alerts))
            if loaders := mostly_bad(tallies):
                self._loop.void_scores(loaders, metrics)
            if self.reporter is not None:
                report(self.reporter, tallies)

    @property
    def _may_replay(self) -> bool:
        return self._as_given and not (self._runner.communicates or self._exchanges.seen) and self._can_be_undone()

    def _can_be_undone(self) -> bool:
        """Whether the step may run twice on this rank. It is asked only once there is trouble."""
        stream = stream_used_by(self._trainer.lightning_module, IN_VALIDATION) if self._replay else None
        if stream and self.reporter is not None:
            self.reporter.mention(stream, f"No validation batch is replayed, since {stream} could not be rewound.")
        return self._replay and not stream

    def _look_into(self, batch: ValidationBatch, finding: Finding) -> None:
        if self._may_replay:
            look_into(self._runner, batch, finding)

    # One batch.

    def _batch(self, original: Original, data: Any, index: int, loader: int, dataloader_iter: object) -> None:
        loop, runner = self._loop, self._runner
        self._fetching(False)
        draw = current_draw(loop.iterator()) if self._as_given else None
        batch = ValidationBatch(index, loader, f"val/{loader}" if loop.several_loaders else "val", draw)
        if type(data) is Incomplete:
            data = batch.take_readable(data, keep_size=self._repeats.keep_size)
        if dataloader_iter is None:
            batch.look_at(data)
        if self._loaders is not None and self._loaders.unpaired:
            batch.go_with(self._loaders.unpaired)
            self._loaders.unpaired = []
        suspect = self._loaders is not None and bool(batch.fields or batch.blank)
        loop.weightless = batch.blank
        if suspect and not self._repeats.keep_size:
            self._if_blank.append(runner.save_outputs())
        run = partial(self._step, batch, data if suspect else None)
        with (
            self._stepping_with(run) if suspect or self._ranks.several else nullcontext(),
            without_compiling() if batch.lost else nullcontext(),
        ):
            try:
                self._exchanges.watch(original, data, index, loader, dataloader_iter)
            except Exception as error:
                if not isinstance(error, _NoOutput):
                    if batch.fields:
                        place = Finding(index, batch.split, "", batch.rows, batch.suspects).place
                        add_note(error, f"In validation {place}, {batch.cause}.")
                    elif self._loaders is not None and self._may_replay:
                        name_the_sample(runner, batch, data, error)
                    self._ledger.tally.left_out += [about_the_lost(batch)] if batch.lost else []
                    raise
                loop.abandon_batch()
        if batch.blank:
            self._if_blank.restore()
        elif self._ranks.several:
            self._last_logs[loader] = loop.logged
        self._ledger.add(batch, [*probe_logs(loop.logged), *runner.metrics.probe(lists=not batch.fields)])
        self._if_blank = SavedState()
        loop.forget_batch()
        self._fetching(True)

    def _stepping_with(self, run: Callable[[StepFunction, Any], Any]) -> AbstractContextManager[None]:
        """DDP's forward may broadcast buffers, so it is entered once for each batch, and left in good order."""
        failures = list[_NoOutput]()

        def inside(real: Original, given: Any, *rest: Any) -> Any:
            try:
                return run(lambda data: real(data, *rest), given)
            except _NoOutput as failure:
                failures.append(failure)
                return None

        def outside(original: Original, *args: Any) -> Any:
            output = self._exchanges.excuse(original, *args)
            if failures:
                raise failures.pop()
            return output

        return inside_wrappers(self._trainer, "validation_step", inside, outside)

    def _step(self, batch: ValidationBatch, suspect: Any, step: StepFunction, given: Any) -> Any:
        """On several ranks even a sound batch logs only after its step, so that collectives come in one order."""
        run = self._runner.call(step, given) if suspect is None else self._examine(batch, suspect, step, given)
        self._loop.weightless = batch.blank
        if run.batch is not given:
            self._loop.replace_batch(run.batch)
        if run.error is None:
            self._repeats.left_in.update({name: len(rows) or 1 for name, rows in run.fields.items() if not batch.blank})
            return run.commit(self._trainer)
        # Other ranks wait for this one's logs, for which the last batch's stand in. Nothing can for a collective.
        in_step = not self._ranks.several or (batch.loader in self._last_logs and not self._repeats.exchange_rows)
        if not (batch.blank and batch.fields and in_step) or self._runner.communicates:
            raise run.error
        make_logs(self._trainer, self._last_logs.get(batch.loader, ()))
        raise _NoOutput

    def _examine(self, batch: ValidationBatch, arrived: Any, step: StepFunction, given: Any) -> ValidationAttempt:
        runner = self._runner
        assert self._search is not None
        before = runner.save()
        self._if_blank.append(runner.save_metrics() if self._repeats.keep_size else before)
        if not batch.fields:
            return runner.call(step, given)
        rows = SuspectRows(self._trainer, batch, arrived, given, keep_size=self._repeats.keep_size)
        watched = runner.metrics.save()
        if not runner.communicates and self._can_be_undone():
            run = self._search.with_replays(step, given, rows, before)
            batch.cleared = not runner.communicates
            batch.spoiled_anyway = run.spoiled if batch.cleared else set()
        else:
            run = self._search.in_one_run(step, given, rows, batch)
        watched.restore()  # so that the ledger sees what that run has done to the metrics
        return run
