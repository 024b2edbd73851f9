"""The batches that can be run again, and doing so on all ranks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter, itemgetter
from typing import Any

from lightning.pytorch import Trainer

from lightning_stability.distributed.ranks import Ranks
from lightning_stability.replay.batch import Batch
from lightning_stability.replay.rerun import Outcome, replay
from lightning_stability.replay.samples import Draw, SampleLog
from lightning_stability.state.undo import Undo
from lightning_stability.tensors.devices import is_out_of_memory

LOWEST_LOSS_SCALE = 2.0**-10
"""Gradients that are non-finite at this loss scale are not so because of the scale."""

_WATCHFUL_WINDOWS, _MOST_WATCHFUL_WINDOWS = 100, 10_000
_MOST_KEPT_BYTES = 16 * 2**20  # of a window's batches, where they are; little beside the activations of any of them
MOST_BATCHES = 1024
"""Of a window, the latest that anything is noted about. One never ends if the module never steps its optimizers."""


class Replayer:
    """Holds the batch in hand, and the earlier ones of its window: always if small, else for a while after trouble."""

    def __init__(
        self,
        trainer: Trainer,
        ranks: Ranks,
        self_contained: Callable[[], bool],
        aside: Callable[[], AbstractContextManager[Undo]],
    ) -> None:
        self._aside = aside
        self._trainer = trainer
        self._ranks = ranks
        self._self_contained = self_contained
        self._earlier: list[Batch] = []
        self._kept_bytes = 0.0
        self._unchanged: Outcome | None = None
        self.forgotten: list[tuple[int, Draw | None]] = []  # the index and draw of earlier ones that were not kept
        self._windows = self._watchful_until = 0
        self._missed_at: int | None = None
        self.keeps_originals = False
        self.originals: list[Batch] = []  # the window's batches, from before the step could write to them
        self.batch: Batch | None = None
        self._samples: SampleLog | None = None
        self._replayable = True
        self.allowed = True
        self.busy = False
        self.ran_out_of_memory = False  # in the last replay
        self.lowest_loss_scale = LOWEST_LOSS_SCALE

    def begin(self, arguments: Mapping[str, Any]) -> None:
        draw = None if self._samples is None else self._samples.current()
        self.batch, self._unchanged = Batch(self._trainer, arguments, draw), None
        self._replayable = self.batch.replayable
        if self.keeps_originals:
            self.originals.append(self.batch.parked())

    def follow(self, loader_iterator: object) -> None:
        """Note the dataset indices of the batches that this iterator gives from now on; ``None`` for no more."""
        if self._samples is not None:
            self._samples.detach()
        self._samples = SampleLog.attach(loader_iterator)

    @property
    def known_batches(self) -> list[Batch]:
        return [*self._earlier, *filter(None, [self.batch])]

    def draws(self) -> dict[int, Draw | None]:
        """Those of the window's batches, by index."""
        return dict(sorted([*self.forgotten, *((b.index, b.draw) for b in self.known_batches)], key=itemgetter(0)))

    def end(self, *, window_is_open: bool) -> bool:
        """Put the batch in hand down. Return whether it can still be run again."""
        batch, self.batch = self.batch, None
        if not window_is_open or batch is None:
            self._earlier, self.originals, self.forgotten, self._kept_bytes = [], [], [], 0.0
            self._windows += 1
            return False
        if self._kept_bytes <= _MOST_KEPT_BYTES:  # past that, no size can matter
            self._kept_bytes += batch.size()
        if self._kept_bytes <= _MOST_KEPT_BYTES:
            self._earlier.append(batch)
        elif self._windows < self._watchful_until and len(self._earlier) < MOST_BATCHES:
            self._earlier.append(batch.parked())
        else:
            self.forgotten = [*self.forgotten[-MOST_BATCHES:], (batch.index, batch.draw)]
            return False
        return self.possible

    def be_watchful(self) -> None:
        self._watchful_until = max(self._watchful_until, self._windows + _WATCHFUL_WINDOWS)

    def watch_for_a_return(self) -> None:
        """A fault went unexplained for want of a forgotten batch. If it keeps coming back, be ready the next time."""
        self.be_watchful()
        if self._missed_at is not None:
            span = min(2 * (self._windows - self._missed_at), _MOST_WATCHFUL_WINDOWS)
            self._watchful_until = max(self._watchful_until, self._windows + span)
        self._missed_at = self._windows

    @property
    def possible(self) -> bool:
        return self.allowed and self._replayable and self._self_contained()

    @contextmanager
    def occupied(self) -> Iterator[Undo]:
        """Switch the guarded step off, and yield what a rehearsal is to be undone with."""
        with self._aside() as undo, self.switched_off():
            yield undo

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        self.busy = True
        try:
            yield
        finally:
            self.busy = False

    def last_batch(
        self, watch: AbstractContextManager[Any] | None = None, *, loss_scale: float | None = None
    ) -> Outcome | None:
        """Run the batch in hand again and leave no trace; ``None`` if that cannot be done."""
        return self.replay(self.batch, watch, loss_scale)

    def window(
        self, watch: AbstractContextManager[Any] | None = None, passes: Callable[[Outcome], bool] = attrgetter("sound")
    ) -> Outcome | None:
        """Likewise for each batch of the window that is still known, up to the first that fails.

        Ranks may know different batches, so they agree only at the end.
        """
        if self.batch is None or not self.possible:
            return None
        for batch in self.known_batches:
            outcome = self._run(batch, watch, None)
            if outcome.impossible or not passes(outcome):
                break
        return self._agreed(outcome)

    def window_unchanged(self) -> Outcome | None:
        """A replay with nothing altered, made only once however many guards ask."""
        self._unchanged = self._unchanged or self.window()
        return self._unchanged

    def replay(
        self, batch: Batch | None, watch: AbstractContextManager[Any] | None, loss_scale: float | None = None
    ) -> Outcome | None:
        if batch is None or not self.possible:
            return None
        return self._agreed(self._run(batch, watch, loss_scale))

    def _run(self, batch: Batch, watch: AbstractContextManager[Any] | None, loss_scale: float | None) -> Outcome:
        try:
            with self.occupied() as undo:
                return replay(self._trainer, undo, batch, loss_scale or self.lowest_loss_scale, watch)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return Outcome(impossible=True, out_of_memory=True)  # in the step, or in the copies made for it

    def _agreed(self, outcome: Outcome) -> Outcome | None:
        impossible, out_of_memory = zip(*self._ranks.gather((outcome.impossible, outcome.out_of_memory)), strict=True)
        self.ran_out_of_memory = any(out_of_memory)
        return None if any(impossible) else outcome.agreed(self._ranks)
