"""Which snapshot to restore, which to drop, and whether a trouble is the last one returning."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

RATE_CUT = 0.125
"""What the learning rate is multiplied by each time a trouble returns."""

_PROBATION_AFTER_DIVERGENCE = 300
_PROBATION_AFTER_ACCIDENT = 60


class Trouble(enum.Enum):
    """A rate that is too high can take hundreds of steps to diverge again. State that breaks out of the blue, or by an
    outlier batch, points at the rate only if it does so again at once."""

    DIVERGENCE = enum.auto()
    ACCIDENT = enum.auto()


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

    def record(self, now: int, trouble: Trouble, *, steps_lost: int) -> None:
        """Note a rollback at step ``now``."""
        self.returns, self.last = self.returns + 1 if self.covers(now, trouble) else 0, now
        diverged = trouble is Trouble.DIVERGENCE
        self.length = max(_PROBATION_AFTER_DIVERGENCE, 2 * steps_lost) if diverged else _PROBATION_AFTER_ACCIDENT


def choose_target(steps: Sequence[int], good_until: int, *, further_back: bool = False) -> int:
    """Index of the snapshot to restore: the newest taken by step ``good_until``, else the oldest there is."""
    newest_good = sum(step <= good_until for step in steps) - 1
    return max(0, newest_good - further_back)


def choose_eviction(steps: Sequence[int], good_until: int) -> int:
    """Index of the snapshot to drop, of two or more: the oldest, unless a rollback would want that one now."""
    return 1 if choose_target(steps, good_until) == 0 else 0
