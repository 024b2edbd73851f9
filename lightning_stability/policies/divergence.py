"""Telling a loss that explodes from one that is merely noisy, negative or newly defined.

The loss alone cannot do it, so it only raises a concern. A concern is followed up when the weights have grown too.
"""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

_HIGH = 10.0  # a loss is high at this many scales above its level
_RISING = 0.1  # a block is rising at this many scales above the block before
_LOOKED_INTO = (1, 2, 3, 8)  # steps into a spike
_WORSE = 1.5
_WORSE_BESIDE_A_RIVAL = 100.0
_SMALLEST_SIZE = 1e-3


GROWTH_WITH_A_HIGH_LOSS = 3.0
GROWTH_WITHOUT_ONE = 30.0
"""How much some weight tensor must have grown for a high loss, or for a bad batch alone, to be worth a replay."""


@dataclass
class LossTrend:
    """The usual level of one loss, learned from blocks of steps.

    The level stands still while block after block rises, so that even a slow climb ends up far above it. It moves
    again as soon as a block is no higher than the one before, which is how a new loss term becomes the norm.
    """

    first: float | None = None
    level: float | None = None
    scale: float = 0.0
    block: list[float] = field(default_factory=list)
    previous_median: float | None = None
    streak: int = 0
    peak: float = 0.0

    def observe(self, loss: float) -> bool:
        """Take in the finite loss of an accepted step, and return whether it raises a new concern."""
        self.block.append(loss)
        if self.level is None:
            self.first, self.level, self.scale = loss, loss, abs(loss)
        excess = loss - self.level
        # A spike is over only once the loss is back down: a network that it killed stays a little above its level.
        if excess <= (_WORSE if self.streak else _HIGH) * self.scale:
            self.streak, self.peak = 0, 0.0
            return False
        self.streak += 1
        if self.streak not in _LOOKED_INTO and excess < 2 * self.peak:
            return False  # already looked into, and no worse since
        self.peak = max(self.peak, excess)
        return True

    def is_high(self, loss: float) -> bool:
        return self.level is not None and loss - self.level > _HIGH * self.scale

    @property
    def improved(self) -> bool:
        """Whether the latest loss is well below the level."""
        return self.level is not None and bool(self.block) and self.block[-1] < self.level - 0.5 * self.scale

    def halved_since(self, earlier: "LossTrend") -> bool:
        """Whether the present block's losses are well below the level of an earlier time, or the first loss seen."""
        start = self.first if earlier.level is None else earlier.level
        return not self.block or start is None or statistics.median(self.block) < start - 0.5 * abs(start)

    def close_block(self) -> bool:
        """End a block of steps, and return whether it was calm. Only a calm block moves the level."""
        if not self.block or self.level is None:
            return True
        ordered = sorted(self.block)
        median = statistics.median_low(ordered)
        before = self.level if self.previous_median is None else self.previous_median
        rising = median > before + _RISING * max(self.scale, abs(before))
        ends_in_a_jump = 0 < self.streak < len(ordered)
        self.block, self.previous_median = [], median
        if rising or ends_in_a_jump:
            return False
        self.level, self.scale = median, max(abs(median), ordered[3 * len(ordered) // 4] - median)
        self.streak, self.peak = 0, 0.0
        return True


def block_length(steps_so_far: int) -> int:
    """Blocks start short, since weights and losses move fastest early on."""
    return min(25, max(4, steps_so_far))


def worse_overall(losses: Sequence[tuple[LossTrend, float, float]]) -> bool:
    """Whether a batch does much worse now, given each optimizer's trend, its loss now, and on earlier weights.

    Several optimizers may be adversaries, whose losses swing widely in a healthy run, so there it takes far more.
    """
    margin = _WORSE_BESIDE_A_RIVAL if len(losses) > 1 else _WORSE
    return any(now - then > margin * max(abs(then), trend.scale) for trend, now, then in losses)


def largest_growth(before: Mapping[str, float], now: Mapping[str, float]) -> tuple[float, str]:
    """The largest factor by which a tensor's size grew, and its name.

    Tensors that start at or near zero (biases, adapters, layer scales) are measured against the model's typical
    size, since any factor is normal for them.
    """
    floor = max(_SMALLEST_SIZE, statistics.median([size for size in before.values() if size > 0] or [0.0]))
    factors = ((now[name] / max(size, floor), name) for name, size in before.items() if name in now)
    return max(factors, default=(1.0, ""))


def growth_is_damage(growth: float, steps_so_far: int, trends: Iterable[LossTrend]) -> bool:
    """Whether weights grew so much, for so little gain, that no high loss is needed as evidence.

    In its first steps a model may rightly leap to the scale of its targets, so the bar is far higher there.
    """
    return growth >= (1e3 if steps_so_far > 16 else 1e8) and not any(trend.improved for trend in trends)
