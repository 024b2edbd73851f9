"""Keeping a rollback, and the idling after it, from looking like a plateau."""

from collections.abc import Container
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from lightning_stability.compat.callbacks import early_stoppers, scores_unchecked, skip_next_check
from lightning_stability.engine.engine import GuardedStep
from lightning_stability.state.patience import PatienceMark, mark_patience


@dataclass(frozen=True)
class Forgotten:
    """The names of the watchers that have forgotten a check, and the factor on the learning rate that was undone."""

    by: tuple[str, ...] = ()
    cut: float = 1.0

    def describe(self) -> str | None:
        cut = f", and so is a cut of the learning rate to {self.cut:.3g}x" if self.cut < 1 else ""
        return f"What {' and '.join(self.by)} saw since the snapshot is forgotten{cut}." if self.by else None


class Patience:
    """Looks after the best scores and the counts of the watchers: ``EarlyStopping`` and plateau schedulers.

    ``most_repeats`` bounds the rollbacks in a row that may take back every check since the one before. Without it,
    a fault just after each validation would keep a run from ever stopping early, well within its budget.
    """

    def __init__(self, step: GuardedStep, most_repeats: int) -> None:
        self._step = step
        self._most_repeats = most_repeats
        self._repeats = 0
        self._last_restored: list[PatienceMark] = []
        self._awaiting_a_check: dict[int, PatienceMark] = {}  # by their place among the watchers
        self._paused_at: list[PatienceMark] = []
        self._pause = ExitStack()
        self._skips = ExitStack()  # these patches lie beneath those of a pause

    def rewind(self, marks: list[PatienceMark]) -> Forgotten:
        """The weights are back at these marks."""
        by_rank = self._step.ranks.gather([mark.moved() for mark in marks])  # a check is a collective
        moved = [mark for mark, *flags in zip(marks, *by_rank, strict=False) if any(flags)]
        if self._repeats > self._most_repeats or not moved:
            return Forgotten()
        repeated = [mark.saved for mark in marks] == [mark.saved for mark in self._last_restored]
        self._repeats = self._repeats + 1 if all(self._step.ranks.gather(repeated)) else 1
        self._last_restored = marks
        cut = min((mark.restore() for mark in moved), default=1.0)
        self._discount_next_check({index: mark for index, mark in enumerate(marks) if mark in moved})
        return Forgotten(tuple(dict.fromkeys(type(mark.watcher).__name__ for mark in moved)), cut)

    def state_dict(self) -> list[int]:
        """The watchers whose next check does not count."""
        return list(self._awaiting_a_check)

    def load_state_dict(self, state: Container[int]) -> None:
        self._discount_next_check({index: mark for index, mark in enumerate(self._mark()) if index in state})

    def _discount_next_check(self, marks: dict[int, PatienceMark]) -> None:
        """A stop cannot be taken back, so a stopper is not shown the score. A scheduler is put back afterwards."""
        paused, stoppers = bool(self._paused_at), early_stoppers(self._step.trainer)
        self.close()
        self._awaiting_a_check = dict(marks)
        for index, mark in marks.items():
            if mark.watcher in stoppers:
                skip_next_check(mark.watcher, self._skips, partial(self._awaiting_a_check.pop, index, None))
        if paused:
            self.pause()

    def pause(self) -> None:
        """Let no check count until ``resume``."""
        self.resume()
        self._pause.enter_context(scores_unchecked(self._step.trainer))
        self._paused_at = self._mark()

    def resume(self) -> None:
        self._pause.close()
        self._paused_at = []

    def close(self) -> None:
        self.resume()
        self._skips.close()

    def put_back(self) -> None:
        """Take back the checks that do not count.

        Those are a scheduler's first after a rewind, whose score may be an epoch's mean over the abandoned weights too,
        and any that the module makes by hand in a pause.
        """
        for index, mark in tuple(self._awaiting_a_check.items()):
            if mark.moved():
                mark.restore()
                del self._awaiting_a_check[index]
        if self._paused_at:
            for mark in self._paused_at:
                mark.restore()
            self._paused_at = self._mark()

    def _mark(self) -> list[PatienceMark]:
        return mark_patience(self._step.trainer, self._step.rates)
