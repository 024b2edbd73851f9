"""Ending a pass over the data on all ranks together, when some have fewer batches than others."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from lightning.pytorch import Trainer

from lightning_stability.compat.callbacks import note_no_update
from lightning_stability.compat.collectives import collectives_with_all
from lightning_stability.compat.fetching import Take, TrainingData, route_validation
from lightning_stability.compat.steps import around
from lightning_stability.diagnosis.faults import Fault, Raised
from lightning_stability.distributed.hotline import Status
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.distributed.sharding import Sharding
from lightning_stability.engine.channels import Channels
from lightning_stability.engine.guard import Guard, RolledBack, Stop
from lightning_stability.engine.step import Step
from lightning_stability.engine.stopping import Stopper
from lightning_stability.hangs.verdicts import name_ranks
from lightning_stability.incidents.incident import compose
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.tensors.gradient_stats import GradientStats
from lightning_stability.tensors.tree import Tree
from lightning_stability.util.text import counted

_PATIENCE_SECONDS = 1800.0  # with a rank that is still loading, as a process group has
_MOST_FILLERS = 1024  # a step never ends if the module never steps its optimizers
_ADVICE = "give each rank as many batches, for example by sharing out the samples and not the files."


def _report(reporter: Reporter, stage: str, left: Sequence[int], *, exact: bool = True, undone: bool = False) -> None:
    """``left`` has the number of batches that each rank has had to leave out."""
    short = [rank for rank, count in enumerate(left) if count == min(left)]
    batches = f"{'' if exact else 'at least '}{counted(sum(left), 'batch')}"
    what = f"ended {stage} on all ranks together, as {name_ranks(short)} had no more data, and left out {batches}."
    note = "there were too few for the last step, so it was undone." if undone else None
    details: dict[str, Any] = {"stage": stage, "rank": short[0], "batches_left": sum(left)}
    reporter.report("uneven_data", "cutoff", compose(what, note=note, try_=_ADVICE), details)


def even_lengths(trainer: Trainer, wanted: Callable[[], bool] = lambda: True) -> AbstractContextManager[None]:
    """Give all ranks the shortest loader's ``num_training_batches``, from when the loaders are made.

    Schedules are planned by it, and a resumed loop tells by it whether the checkpoint's epoch was over.
    """
    data, loop = TrainingData(trainer), trainer.fit_loop

    def set_up(original: Callable[[], None]) -> None:
        earlier = data.fetcher
        original()
        if data.fetcher is not earlier and trainer.world_size > 1 and wanted():
            loop.max_batches = (
                min(Ranks.of(trainer).gather(loop.max_batches)) or loop.max_batches
            )  # 0 would skip the fit

    return around([(loop, "setup_data")], set_up)


class EvenEpochs(Guard):
    """Loaders' lengths are compared as an epoch begins. The end of a stream travels with the step's all-reduce.

    That comes too late if the data ends in the middle of a step, or without notice. The rank then asks the others. If
    they have more, it keeps in step with *fillers*: its last batch again. All ranks then undo that whole step, since a
    filler also reaches the others, through gradients, synced logs, a gathered loss or SyncBatchNorm. Unlike a
    skipped step, it does not count towards ``global_step``.

    A module that optimizes by hand steps its epoch's schedulers when it sees ``trainer.is_last_batch``. If the end has
    come too late for that, all ranks run a filler as the last batch, which is *closing* the epoch.
    """

    order = 10  # the first to hear of a fault, which may be a filler's
    _step: Step

    def __init__(self, trainer: Trainer, channels: Channels, stopper: Stopper, for_the_fit: ExitStack) -> None:
        self._ranks, self._reporter, self._hotline = channels
        self._trainer, self._stopper, self._data = trainer, stopper, TrainingData(trainer)
        self._patches = for_the_fit.enter_context(ExitStack())  # of one epoch
        self._known = (0, 0, False)  # the epoch, the batches that this rank is known to have, and whether that is all
        self._ranks.counts.update(last=0, filler=0)
        self._hotline.sources["data"] = lambda: self._known
        for_the_fit.enter_context(self._data.routed(self._take, self._end_epoch))

    def before_epoch(self, loader_iterator: object) -> None:
        self._patches.close()  # a step that was left open has ended after its epoch
        own = self._data.length(), self._trainer.num_training_batches, self._trainer.val_check_batch
        lengths, most, validate_every = zip(*self._ranks.gather(own), strict=True)
        self._epoch = self._known[0] + 1
        self._known, self._length, self._last = (self._epoch, 0, False), own[0], Tree(None)
        self._cut, self._closing = len(set(lengths)) > 1 or len(set(most)) > 1, False
        self._trained_on, self._undone = sys.maxsize, False  # the batches that count, and whether a step was undone
        if self._cut:
            length = min(each for each in lengths if each is not None)
            self._data.limit(length, *min(zip(most, validate_every, strict=True)), self._patches)

    def _take(self) -> Any:
        fetcher, given = self._data.fetcher, self._data.given
        if self._cut and not self._closing and given >= (fetcher.length or 0):
            raise StopIteration
        item = None if self._known[2] or self._closing else self._fetch(fetcher, given)
        if filler := item is None:
            if (item := self._last.build(own_classes=True)) is None:
                raise RuntimeError(f"Rank {self._ranks.rank} has no data at all for this epoch.")
            fetcher.done = self._closing or fetcher.length == given + 1 or given > self._known[1] + _MOST_FILLERS
        self._ranks.counts.update(last=fetcher.done or self._known[2], filler=filler)
        self._ranks.totals = {}
        return item

    def _fetch(self, fetcher: Any, given: int) -> Any:
        """The next item; or ``None`` if the loader falls short of its length, and of another rank's loader."""
        if (item := next(fetcher, None)) is None:
            if fetcher.length in (None, given) or self._all_end_after(given):
                raise StopIteration
            return None
        self._last, given = Tree(item), given + 1  # as it is now, since the step may take it apart
        streaming, automatic = fetcher.length is None, self._trainer.lightning_module.automatic_optimization
        # Lightning fetches a stream one batch ahead, and makes an update on the last, which the others may not.
        self._known = self._epoch, given + (streaming and not fetcher.done), streaming and fetcher.done
        if streaming and fetcher.done and (given % self._trainer.accumulate_grad_batches or not automatic):
            fetcher.done = self._all_end_after(given)
        return item

    def _all_end_after(self, batches: int) -> bool:
        self._known = self._epoch, batches, True

        def agrees(status: Status) -> bool | None:
            epoch, theirs, ended = status["data"]
            return None if epoch != self._epoch or not (ended or theirs > batches) else bool(theirs == batches)

        return not self._hotline.wait_for(self._hotline.others, agrees, _PATIENCE_SECONDS)

    def before_step(self, step: Step) -> None:
        self._step, self._counts = step, self._data.step_counts()
        if self._closing:
            self._data.end_epoch(self._trained_on, self._patches)

    def adjust(self, stats: GradientStats) -> None:
        if self._ranks.totals["filler"]:
            self._step.undone = True

    def classify_error(self, step: Step, error: Exception) -> Fault | None:
        """A filler's is no bug, since the step may have changed that batch in place when it first ran."""
        return Raised(type(error).__name__, error=error) if self._ranks.counts["filler"] else None

    def on_fault(self, step: Step, fault: Fault) -> RolledBack | None:
        """A bad batch is not held against the run a second time, as a filler."""
        return RolledBack() if self._ranks.totals.get("filler") else None

    def after_step(self) -> None:
        ranks = self._ranks
        # A step that had failed ahead of this batch has made no all-reduce in it.
        totals = ranks.totals or dict(zip(ranks.counts, ranks.sum([*ranks.counts.values()]), strict=True))
        if totals["filler"]:
            self._data.count_back(*self._counts)
            note_no_update(self._trainer)
        if not self._closing and (totals["filler"] or 0 < totals["last"] < ranks.size):
            self._cut, self._undone = True, bool(totals["filler"])
            self._trained_on = self._step.first_batch if self._undone else self._data.given
            self._closing = not (self._trainer.lightning_module.automatic_optimization or self._trainer.is_last_batch)
            if not self._closing:
                self._data.end_epoch(self._trained_on, self._patches)

    def _end_epoch(self) -> None:
        if self._cut and self._trainer.global_step != self._trainer.max_steps:
            trained_on = min(self._trained_on, self._data.given)
            counts, exact = zip(*self._ranks.gather(self._count_batches()), strict=True)
            left = [count - trained_on for count in counts]
            ran_out = (
                any(exact) and sum(left) > 0
            )  # otherwise something else, such as early stopping, has ended it first
            if ran_out and trained_on:
                _report(self._reporter, "the epoch", left, exact=all(exact), undone=self._undone)
            elif ran_out:
                why = f"Rank {left.index(min(left))} has too few batches for one step."
                self._stopper.request(Stop("uneven_data", why, _ADVICE))
        self._patches.close()

    def _count_batches(self) -> tuple[int, bool]:
        """This rank's for the epoch, and whether that is all. Reading on would move the loader's saved position."""
        if self._known[2] or self._data.given != self._data.fetcher.length:
            return self._known[1:]
        return (self._data.given + 1, False) if self._length is None else (self._length, True)


class EvenValidation:
    """Validation may be uneven, and is left whole, unless its batches make collectives.

    If they do, the ranks meet ahead of each batch, until it is known that their loaders are equally long. What a
    loader's first batch does says nothing, as DDP broadcasts its buffers there.
    """

    def __init__(self, trainer: Trainer, channels: Channels) -> None:
        self._trainer, self._ranks, self._reporter = trainer, channels.ranks, channels.reporter
        self._sharded = Sharding(trainer.strategy.model or trainer.lightning_module, trainer.world_size).sharded
        self._communicates: dict[float, bool] = {}  # by loader, whether its latest batch did
        self._last: tuple[int, int, int] | None = None  # that batch's index, its loader, and the collectives before it
        self._lengths: list[float] | None = None
        self._even = False

    def start(self) -> None:
        self._last, self._even = None, False
        self._lengths = route_validation(self._trainer, self._take)

    def _take(self, fetch: Take) -> Any:
        if self._even:
            return fetch()
        communicates = self._sharded
        if self._last is not None:
            index, loader, before = self._last
            if index:
                self._communicates[loader] = collectives_with_all() > before
            communicates |= self._communicates.get(loader, False)
        items = iter(fetch, None)
        item = self._in_step(items) if communicates else next(items, None)
        if item is None:
            raise StopIteration
        self._last = item[1], item[2], collectives_with_all()
        return item

    def _in_step(self, items: Iterator[Any]) -> Any:
        """The next item of the first loader that all ranks have one of."""
        item, left = next(items, None), 0
        while True:
            own = math.inf if item is None else item[2], left, self._lengths
            loaders, lefts, lengths = zip(*self._ranks.gather(own), strict=True)
            if len(set(loaders)) == 1:
                break
            while item is not None and item[2] < max(loaders):
                item, left = next(items, None), left + 1
        self._even = all(each is not None and each == self._lengths for each in lengths)
        if any(lefts) and not self._trainer.sanity_checking:
            _report(self._reporter, "validation", lefts)
        return item
