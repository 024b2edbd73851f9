"""The batches that can be run again, and doing so on all ranks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from lightning.pytorch import Trainer

from lightning_stability.diagnosis.replay import Outcome, replay
from lightning_stability.step.batch import Batch
from lightning_stability.step.ranks import Ranks
from lightning_stability.step.samples import Draw, SampleLog

LOWEST_LOSS_SCALE = 2.0**-10
"""Gradients that are non-finite at this loss scale are not so because of the scale."""

_WATCHFUL_WINDOWS, _MOST_WATCHFUL_WINDOWS = 100, 10_000
_MOST_FORGOTTEN = 16


class Replayer:
    """Holds the batch in hand. The earlier ones of an accumulation window are kept only for a while after trouble."""

    def __init__(self, trainer: Trainer, ranks: Ranks, self_contained: Callable[[], bool]) -> None:
        self._trainer = trainer
        self._ranks = ranks
        self._self_contained = self_contained
        self._earlier: list[Batch] = []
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

    def end(self, *, window_is_open: bool) -> None:
        batch, self.batch = self.batch, None
        if not window_is_open:
            self._earlier, self.originals, self.forgotten = [], [], []
            self._windows += 1
        elif batch is not None and self._windows < self._watchful_until:
            self._earlier.append(batch.parked())
        elif batch is not None and len(self.forgotten) < _MOST_FORGOTTEN:
            self.forgotten.append((batch.index, batch.draw))

    def be_watchful(self) -> None:
        self._watchful_until = max(self._watchful_until, self._windows + _WATCHFUL_WINDOWS)

    def watch_for_a_return(self) -> None:
        """A fault went unexplained for want of a forgotten batch. If it keeps coming back, be ready the next time."""
        if self._missed_at is not None:
            span = min(2 * (self._windows - self._missed_at), _MOST_WATCHFUL_WINDOWS)
            self._watchful_until = max(self._watchful_until, self._windows + span)
        self._missed_at = self._windows

    @property
    def possible(self) -> bool:
        return self.allowed and self._replayable and self._self_contained()

    @contextmanager
    def occupied(self) -> Iterator[None]:
        """Switch the guarded step off."""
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

    def window(self, watch: AbstractContextManager[Any] | None = None) -> Outcome | None:
        """Likewise for each batch of the window that is still known, up to the first that is unsound."""
        for batch in self._earlier:
            if (outcome := self.replay(batch, watch)) is None or not outcome.sound:
                return outcome
        return self.last_batch(watch)

    def window_unchanged(self) -> Outcome | None:
        """A replay with nothing altered, made only once however many guards ask."""
        self._unchanged = self._unchanged or self.window()
        return self._unchanged

    def replay(
        self, batch: Batch | None, watch: AbstractContextManager[Any] | None, loss_scale: float | None = None
    ) -> Outcome | None:
        if batch is None or not self.possible:
            return None
        with self.occupied():
            outcome = replay(self._trainer, batch, loss_scale or self.lowest_loss_scale, watch)
        return None if any(self._ranks.gather(outcome.impossible)) else outcome.agreed(self._ranks)
