"""Running ``validation_step`` in pieces, for the scores that the whole batch would have given.

A row that does not fit alone is left out, unless the step returns outputs by row. In a step that communicates, the
error is raised.
"""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_stability.compat.evaluation import ValidationLoop
from lightning_stability.compat.graphs import sizes_and_versions
from lightning_stability.compat.held_logs import LogCall, holding_logs, make_logs, set_step_value, step_value
from lightning_stability.compat.loop import takes_a_batch
from lightning_stability.compat.patching import overridden
from lightning_stability.compat.pytorch import collectives_made
from lightning_stability.distributed.sharding import Sharding
from lightning_stability.engine.forward import in_a_step, naming_collectives
from lightning_stability.memory.pieces.cutting import Rows
from lightning_stability.memory.pieces.reports import Reports
from lightning_stability.memory.pieces.shortage import free_memory
from lightning_stability.memory.pieces.splitter import Combined, Splitter
from lightning_stability.memory.pieces.training import refuse_traces
from lightning_stability.replay.parts.laws import parts_of
from lightning_stability.replay.samples import SampleLog
from lightning_stability.replay.subsets import Source
from lightning_stability.state.forward import SavedShallow, Savepoint
from lightning_stability.state.inventory import find_metrics
from lightning_stability.state.records import SavedRecords
from lightning_stability.state.saved import Saved, SavedState
from lightning_stability.state.writes import Write
from lightning_stability.tensors.rows import CannotCut
from lightning_stability.tensors.tree import Tree
from lightning_stability.util.quoting import add_note, in_words
from lightning_stability.util.text import first


class _Place(NamedTuple):
    """A batch as it came from its loader."""

    arrived: int  # its id, so that it is not kept alive
    number: int
    loader: int
    split: str


class ValidationPieces:
    """For the validation of a fit, and its sanity check.

    Args:
        most_lost: In one validation, this many batches may go without rows that cannot fit.
    """

    def __init__(self, trainer: Trainer, reports: Reports, most_lost: int) -> None:
        self._trainer, self._reports, self._most_lost = trainer, reports, most_lost
        self._loop, self._several = ValidationLoop(trainer), trainer.world_size > 1
        sharding = Sharding(trainer.strategy.model or trainer.lightning_module, trainer.world_size)
        self._possible = not sharding.sharded and takes_a_batch(trainer.lightning_module.validation_step)
        # Until a step has been seen to its end, all there is to go by is its code.
        self._may_communicate = in_a_step(naming_collectives(trainer))
        self._communicates = False
        self._records, self._before_whole = SavedRecords(trainer), Savepoint(trainer)
        self._splitters: dict[str, Splitter] = {}
        self._lost = Counter[str]()
        self._following = self._in_doubt = False
        self._patch = ExitStack()

    def before_batch(self, batch: object, index: int, loader: int) -> None:
        """The module is patched for this batch alone, and may be called more than once for it."""
        self.after_batch()
        if not self._possible:
            return
        if index == 0 or not self._following:
            self._records.follow(find_metrics(self._trainer))
            self._following, self._lost = True, Counter()
        module = self._trainer.lightning_module
        place = _Place(id(batch), index, loader, f"val/{loader}" if self._loop.several_loaders else "val")
        step = partial(self._step, module.validation_step, place)
        self._patch.enter_context(overridden(module, "validation_step", step))

    def after_batch(self) -> None:
        self._patch.close()
        if self._in_doubt:
            self._in_doubt = False
            self._before_whole.release()

    def _step(self, real: Callable[..., Any], place: _Place, data: Any, /, *others: Any) -> Any:
        tree, sizes, trainer = Tree(data), self._reports.sizes(place.split), self._trainer
        elements, versions = sizes_and_versions(tree.tensors)
        size = sum(elements)
        size, as_given = size or 1, id(data) == place.arrived

        def step(piece: Any) -> Any:
            return real(piece, *others)

        if size > sizes.bound:
            with suppress(Exception):  # it may fit after all, or raise an error of its own
                rows = self._rows(place, tree, size, as_given=as_given, intact=True)
                if (pieces := sizes.plan(size, rows.count)) > 1:
                    return self._in_pieces(step, place, tree, rows, pieces, None, lambda write: True)
        before, was_undone = self._save(in_doubt=sizes.wary or size > sizes.fits, large=sizes.wary)
        collectives = collectives_made() if self._several else 0
        try:
            with holding_logs(trainer) as logs:
                output = step(data)
        except Exception as error:
            self._communicates |= self._several and collectives_made() > collectives
            if not self._reports.shortage.is_behind(error):
                raise
            try:
                logs.clear()
                free_memory(error, trainer.lightning_module)
                intact = sizes_and_versions(tree.tensors)[1] == versions
                if (rows := self._rows(place, tree, size, as_given=as_given, intact=intact)).count < 2:
                    raise CannotCut("it has only one row")
                before.restore()
                sizes.whole_failed(size)
                return self._in_pieces(step, place, tree, rows, sizes.pieces(size, rows.count), error, was_undone)
            except Exception as failure:
                why = str(failure) if isinstance(failure, CannotCut) else f"a piece raised {in_words(failure)}"
                add_note(error, f"Validation batch {place.number} could not be run in pieces, since {why}.")
            raise
        self._communicates |= self._several and collectives_made() > collectives
        self._may_communicate = False
        sizes.whole_fitted(size)
        make_logs(trainer, logs)
        return output

    def _save(self, *, in_doubt: bool, large: bool) -> tuple[Saved, Callable[[Write], bool]]:
        """Return the state, and which writes it undoes. Only a batch that may well fail is worth a full copy."""
        if in_doubt:
            self._in_doubt = True
            self._before_whole.save(large=large)
            return self._before_whole, self._before_whole.covers
        self._records.save()
        shallow = SavedShallow(self._trainer.lightning_module)
        return SavedState([self._records, shallow]), lambda write: write.kind == "metric" or shallow.holds(write.holder)

    def _rows(self, place: _Place, tree: Tree, size: int, *, as_given: bool, intact: bool) -> Rows:
        if self._communicates or self._may_communicate:
            raise CannotCut("the step may communicate with the other ranks")
        # The loader's samples are not those of a batch that has been changed since.
        log = SampleLog.attach(self._loop.iterator()) if as_given and self._loop.takes_batches_as_given else None
        source, draw = Source(self._trainer, place.loader), None if log is None else log.current()
        return Rows(source, tree.build(own_classes=True), draw, size, intact=intact)

    def _in_pieces(
        self,
        step: Callable[[Any], Any],
        place: _Place,
        tree: Tree,
        rows: Rows,
        pieces: int,
        error: Exception | None,
        was_undone: Callable[[Write], bool],
    ) -> Any:
        trainer, reports = self._trainer, self._reports
        if place.split not in self._splitters:
            sizes = reports.sizes(place.split)
            self._splitters[place.split] = Splitter(
                trainer, sizes, Savepoint(trainer), reports.shortage, is_score=self._loop.is_score
            )
        done = self._splitters[place.split].run(step, rows, pieces, partial(self._check, place, was_undone))
        self._lost[place.split] += bool(done.lost)
        if lawless := _lawless_logs(done):
            self._loop.voided |= lawless
            reports.voided(place.split, sorted(lawless))
        make_logs(trainer, [_as_nan(call) if call.name in lawless else call for call in done.logs])
        when = "the sanity check" if trainer.sanity_checking else f"epoch {trainer.current_epoch}"
        loader = f" of loader {place.loader}" * self._loop.several_loaders
        reports.split(
            place.split, f"validation batch {place.number}{loader} in {when}", tree.build(), rows, done, error
        )
        return done.output

    def _check(self, place: _Place, was_undone: Callable[[Write], bool], done: Combined) -> None:
        """No score is published that is not known to be the whole batch's."""
        refuse_traces(done, was_undone)
        names = {name for name in _lawless_logs(done) if self._loop.is_score(name)}
        names |= {"its output" for path in (*done.laws.misses, *done.laws.guessed) if path[0] == "output"}
        if names := names | {write.name for write in done.unproven}:
            raise CannotCut(f"{', '.join(first(sorted(names), 8))} could not be shown to add up")
        if done.lost and self._lost[place.split] >= self._most_lost:
            raise CannotCut(f"more than {self._most_lost} batches have rows that do not fit even alone")
        if done.lost and any(getattr(part, "ndim", 0) or type(part) is list for _, part in parts_of(done.output)):
            raise CannotCut("a row does not fit even alone, and the hooks expect an output for each")


def _lawless_logs(done: Combined) -> set[str]:
    return {path[1][0] for path in (*done.laws.misses, *done.laws.guessed) if path[0] == "logs"}


def _as_nan(call: LogCall) -> LogCall:
    """A metric keeps its own account of the epoch."""
    if isinstance(call.value, Tensor):
        return call._replace(value=call.value * math.nan)
    set_step_value(call.value, step_value(call.value) * math.nan)
    return call
