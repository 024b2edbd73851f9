"""Running ``validation_step`` in micro-batches, for the scores that the whole batch would have given.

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
from lightning_stability.compat.logs import LogCall, make_logs, set_step_value, step_value
from lightning_stability.compat.loop import takes_a_batch
from lightning_stability.compat.steps import around_validation_step
from lightning_stability.diagnosis.exceptions import could_be_about_sizes
from lightning_stability.distributed.sharding import Sharding
from lightning_stability.engine.forward import in_a_step, naming_collectives
from lightning_stability.memory.micro_batches.cutting import Rows
from lightning_stability.memory.micro_batches.reports import Reports
from lightning_stability.memory.micro_batches.shortage import free_memory
from lightning_stability.memory.micro_batches.splitter import Splitter
from lightning_stability.replay.attempt import attempt
from lightning_stability.replay.batch import Batch
from lightning_stability.replay.naming import some
from lightning_stability.replay.parts.combining import Combined
from lightning_stability.replay.parts.reductions import parts_of
from lightning_stability.replay.parts.running import is_the_users
from lightning_stability.replay.parts.tracking import WriteTracker
from lightning_stability.replay.samples import REDRAWN, current_draw
from lightning_stability.replay.subsets import Source
from lightning_stability.state.inventory import find_metrics
from lightning_stability.state.reach import IN_VALIDATION, stream_used_by
from lightning_stability.state.savepoint import Savepoint
from lightning_stability.tensors.rows import CannotCut
from lightning_stability.util.quoting import add_note, in_words


class _Place(NamedTuple):
    """A batch as it came from its loader."""

    arrived: int  # its id, so that it is not kept alive
    number: int
    loader: int
    split: str


class ValidationMicroBatches:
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
        self._before_whole = Savepoint(trainer)
        self._splitters: dict[str, Splitter] = {}
        self._lost = Counter[str]()
        self._patch = ExitStack()

    def before_batch(self, batch: object, index: int, loader: int) -> None:
        """The module is patched for this batch alone, and may be called more than once for it."""
        self.after_batch()
        if not self._possible:
            return
        split = f"val/{loader}" if self._loop.several_loaders else "val"
        if index == 0 or split not in self._splitters:
            self._before_whole.records.follow(find_metrics(self._trainer))
            self._lost = Counter()
        if split not in self._splitters:
            needed = WriteTracker(self._trainer), self._reports.sizes(split), self._reports.shortage
            self._splitters[split] = Splitter(*needed, is_score=self._loop.is_score)
        step = partial(self._step, _Place(id(batch), index, loader, split))
        self._patch.enter_context(around_validation_step(self._trainer.lightning_module, step))
        self._patch.callback(self._before_whole.release)

    def after_batch(self) -> None:
        self._patch.close()

    def _step(self, place: _Place, real: Callable[..., Any], data: Any, /, *others: Any) -> Any:
        trainer, splitter = self._trainer, self._splitters[place.split]
        batch = Batch({"batch": data}, place.number, trainer.global_step, None, trainer.strategy.root_device)
        size = batch.elements

        def step(micro_batch: Any) -> Any:
            return real(micro_batch, *others)

        def in_micro_batches(error: Exception | None) -> Any:
            if self._communicates or self._may_communicate:
                raise CannotCut("the step may communicate with the other ranks")
            if stream := stream_used_by(trainer.lightning_module, IN_VALIDATION):
                raise CannotCut(f"{stream} could not be rewound")
            # The loader's samples are not those of a batch that has been changed since.
            as_given = id(data) == place.arrived and self._loop.takes_batches_as_given
            batch.draw = current_draw(self._loop.iterator()) if as_given else REDRAWN.get()
            rows = Rows(Source(trainer, place.loader), step, batch)
            check = partial(self._check, place, whole_failed=error is not None)
            done = splitter.run(rows, check, None, whole_failed=error is not None)
            self._commit(place, done)
            self._reports.split(place.split, place.number, batch.data, rows, done, error)
            return done.output

        if size > splitter.sizes.bound:
            with suppress(Exception):  # whole, it may fit after all, or raise an error of its own
                return in_micro_batches(None)
        self._before_whole.save(splitter.depth_for(size))
        whole = attempt(trainer, step, data)
        self._communicates |= whole.communicated
        if whole.error is None:
            self._may_communicate = False
            splitter.sizes.whole_fitted(size)
        elif self._reports.shortage.is_behind(whole.error):
            try:
                whole.logs.clear()
                free_memory(whole.error, trainer.lightning_module)
                self._before_whole.restore()
                return in_micro_batches(whole.error)
            except Exception as failure:
                no_room = self._reports.shortage.is_behind(failure)
                if is_the_users(failure) and not (no_room or could_be_about_sizes(failure)):
                    raise  # a bug, or bad data, that the whole batch did not get as far as
                why = str(failure) if isinstance(failure, CannotCut) else f"a micro-batch raised {in_words(failure)}"
                note = f"Validation batch {place.number} could not be run in micro-batches, since {why}."
                add_note(whole.error, note)
        return whole.commit(trainer)

    def _commit(self, place: _Place, done: Combined) -> None:
        self._lost[place.split] += bool(done.lost)
        if irreducible := done.irreducible_logs:
            self._loop.voided |= irreducible
            self._reports.voided(place.split, sorted(irreducible))
        make_logs(self._trainer, [_as_nan(call) if call.name in irreducible else call for call in done.logs])

    def _check(self, place: _Place, done: Combined, *, whole_failed: bool) -> None:
        """No score is published that is not known to be the whole batch's."""
        if whole_failed:
            done.refuse_unsafe_writes(self._before_whole.attributes, buffers_too=self._before_whole.deep)
        names = {name for name in done.irreducible_logs if self._loop.is_score(name)}
        names |= {"its output" for path in (*done.reductions.misses, *done.reductions.guessed) if path[0] == "output"}
        if names := names | {write.name for write in done.unproven}:
            raise CannotCut(f"{some(sorted(names))} could not be shown to add up")
        if done.lost and self._lost[place.split] >= self._most_lost:
            raise CannotCut(f"more than {self._most_lost} batches have rows that do not fit even alone")
        if done.lost and any(getattr(part, "ndim", 0) or type(part) is list for _, part in parts_of(done.output)):
            raise CannotCut("a row does not fit even alone, and the hooks expect an output for each")


def _as_nan(call: LogCall) -> LogCall:
    """A metric keeps its own account of the epoch."""
    if isinstance(call.value, Tensor):
        return call._replace(value=call.value * math.nan)
    set_step_value(call.value, step_value(call.value) * math.nan)
    return call
