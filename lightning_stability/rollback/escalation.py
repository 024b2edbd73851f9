"""Which snapshot to restore, whether a trouble is the last one returning, and what that means for the learning rate."""

import enum
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_stability.rollback.lr_search import Factors

BLIND_CUT = 0.1
"""What the learning rate is multiplied by each time a trouble returns, where none can be measured."""

# In steps.
_PROBATION_AFTER_DIVERGENCE = 300  # a learning rate that is too high can take that long to diverge again
_PROBATION_AFTER_ACCIDENT = 60  # state that breaks out of the blue points at it only if it does so again at once
KNOWN_CALM_WITHIN = 50  # the rest of a block, and the whole of the next
_FIRST_LOOK = 64  # until a lowered learning rate is tried higher; each wait is four times the last
_FIRST_LOOK_IF_OWED = 16  # sooner, and only doubling, if the trouble may be a passing one

_CLEARLY_WORSE = 0.1  # of a loss's size
_DECAYED = 0.3
_LONGEST_WARM_UP = 30  # a configured learning rate further above the present one may only be a factor, as in Noam's


class Trouble(enum.Enum):
    """A climb that the learning rate may be behind; or state that breaks out of the blue, or by an outlier batch."""

    DIVERGENCE = enum.auto()
    ACCIDENT = enum.auto()


@dataclass(frozen=True)
class Breakdown:
    """Why the state must go back. ``kind`` becomes the incident's.

    If a learning rate is already chosen, the run is to go on at these ``factors``, and to beat this ``loss``.
    """

    kind: str
    what: str
    trouble: Trouble = Trouble.DIVERGENCE
    advice: str | None = None
    factors: Factors | None = None
    loss: float = 0.0
    trial_steps: int = 0


@dataclass
class Probation:
    """Counts the rollbacks that followed each other too closely to be separate accidents."""

    returns: int = 0
    last: int = 0
    length: int = -1

    def covers(self, now: int, trouble: Trouble) -> bool:
        """Whether this trouble at step ``now`` counts as the previous one returning."""
        length = self.length if trouble is Trouble.DIVERGENCE else min(self.length, _PROBATION_AFTER_ACCIDENT)
        return now - self.last <= length

    def after_divergence(self, now: int) -> bool:
        return self.length > _PROBATION_AFTER_ACCIDENT and self.covers(now, Trouble.DIVERGENCE)

    def record(self, now: int, trouble: Trouble, *, steps_lost: int) -> None:
        """Note a rollback at step ``now``."""
        self.returns, self.last = self.returns + 1 if self.covers(now, trouble) else 0, now
        diverged = trouble is Trouble.DIVERGENCE
        self.length = max(_PROBATION_AFTER_DIVERGENCE, 2 * steps_lost) if diverged else _PROBATION_AFTER_ACCIDENT


@dataclass
class LRPlan:
    """What is to become of a lowered learning rate. All scales are relative to the schedule."""

    failed: float | None = None  # the scale at which the trouble came, until a new one is chosen
    owed: float | None = None  # a scale that is to come back once it does no harm, as the trouble may be a passing one
    proven: bool = False  # the run had been calm at its learning rate before the trouble began
    tested: bool = False  # the scale in use was chosen or given back since then, so it has had its second chance
    due: int = 0  # the step at which to see whether the scale can be raised
    pause: int = 0  # the steps that lay before that look. It grows, so the looks take a vanishing share of a run
    collapsed: float | None = None  # the lowest scale that led to a collapse, which may take longer than any trial
    chosen_at: float = 0.0  # the scheduled learning rate that the scale was chosen for
    # The loss before the last cut, the step by which the cut is to have paid, and the factors to go back to if not.
    to_beat: tuple[float, int, dict[str, float]] | None = None
    took_back: bool = False  # a cut has been given back for that, and the trouble has returned, so the next one stands

    def begin(self, *, returned: bool, proven: bool) -> None:
        """There has been a rollback. A trouble that has not ``returned`` starts with a clean record."""
        self.to_beat = None
        if not returned:
            self.proven, self.tested, self.pause, self.took_back = proven, False, 0, False

    def expect(self, loss: float, factors: dict[str, float], now: int, steps_lost: int) -> None:
        """A cut from ``factors`` must do no worse than ``loss``, in twice the steps that the run took to get there."""
        self.to_beat = None if self.took_back else (loss, now + max(_FIRST_LOOK, 2 * steps_lost), factors)

    def unpaid(self, loss: float, size: float) -> dict[str, float] | None:
        """Once that time is up: the factors to go back to, if the ``loss`` is clearly worse for a loss of that size."""
        assert self.to_beat is not None
        (before, _, factors), self.to_beat = self.to_beat, None
        self.took_back = loss > before + _CLEARLY_WORSE * size
        if self.took_back:
            self.collapsed = None
        return factors if self.took_back else None

    def suspect(self, scale: float, trouble: Trouble) -> None:
        """The rollback casts doubt on ``scale``."""
        self.failed = self.failed or scale
        if trouble is Trouble.ACCIDENT or (self.proven and not self.tested):
            self.owed = self.owed or self.failed

    def rule_out(self, scale: float) -> None:
        """The model has collapsed at ``scale``, which is never given back."""
        self.collapsed, self.owed = min(scale, self.collapsed or scale), None

    def doubt(self) -> None:
        """No scale did any good in trials, so the data may be at fault: the old one gets its second chance."""
        if not self.tested:
            self.owed = self.owed or self.failed

    def settle(self, scale: float, now: int) -> None:
        """``scale`` is the one to go on with."""
        if self.owed is not None and scale >= self.owed:
            self.owed = None
        self.failed, self.tested = None, self.owed is None
        if scale < 1:
            self.wait(now)

    def has_decayed(self, scheduled: float) -> bool:
        """A higher scale would then only undo the schedule."""
        return scheduled < _DECAYED * self.chosen_at

    def wait(self, now: int) -> None:
        """Leave the scale as it is for a while."""
        self.pause = max(_FIRST_LOOK, 4 * self.pause) if self.owed is None else max(_FIRST_LOOK_IF_OWED, 2 * self.pause)
        self.due = now + self.pause


def coming_lr(earlier: float, now: float, configured: float) -> float:
    """The learning rate that a warm-up is heading for, or else the present one."""
    return configured if earlier < now < configured <= _LONGEST_WARM_UP * now else now


def choose_target(steps: Sequence[int], good_until: int, *, further_back: bool = False) -> int:
    """Index of the snapshot to restore: the newest taken by step ``good_until``, else the oldest there is."""
    newest_good = bisect_right(steps, good_until) - 1
    return max(0, newest_good - further_back)


def choose_eviction(steps: Sequence[int], good_until: int) -> int:
    """Index of the snapshot to drop, of two or more: the oldest, unless a rollback would want that one now.

    Then the next one must last until it can be known to be good, or the oldest would never be relieved.
    """
    if choose_target(steps, good_until) > 0:
        return 0
    return len(steps) - 1 if steps[-1] - steps[1] < KNOWN_CALM_WITHIN else 1
