"""Telling a loss that explodes from one that is merely noisy, negative or newly defined.

The loss alone cannot do it, so it only raises a concern. A concern is followed up when the weights have grown too.
"""

import enum
import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

_HIGH = 10.0  # a loss is high at this many scales above its level
_RISING = 0.1  # a block is rising at this many scales above the block before
_SUSTAINED = 3  # this many high losses in a row are more than an outlier batch
_MUCH_WORSE = 3.0
_SMALLEST_SIZE = 1e-3


class Concern(enum.IntEnum):
    """How worrying the latest losses are."""

    NONE = 0
    SPIKE = 1
    SUSTAINED = 2


GROWTH_TO_FOLLOW_UP = {Concern.NONE: math.inf, Concern.SPIKE: 30.0, Concern.SUSTAINED: 3.0}
"""How much some weight tensor must have grown for a concern to be worth a replay."""


@dataclass
class LossTrend:
    """The usual level of one loss, learned from blocks of steps.

    The level stands still while block after block rises, so that even a slow climb ends up far above it. It moves
    again as soon as a block is no higher than the one before, which is how a new loss term becomes the norm.
    """

    level: float | None = None
    scale: float = 0.0
    block: list[float] = field(default_factory=list)
    previous_median: float | None = None
    streak: int = 0
    peak: float = 0.0

    def observe(self, loss: float) -> Concern:
        """Take in the finite loss of an accepted step."""
        self.block.append(loss)
        if self.level is None:
            self.level, self.scale = loss, abs(loss)
        excess = loss - self.level
        if excess <= _HIGH * self.scale:
            self.streak, self.peak = 0, 0.0
            return Concern.NONE
        self.streak += 1
        if self.streak > _SUSTAINED and excess < 2 * self.peak:
            return Concern.NONE  # already looked into, and no worse since
        self.peak = max(self.peak, excess)
        return self.concern

    @property
    def concern(self) -> Concern:
        """The concern as it stands, whether or not it has been raised before."""
        if self.streak >= _SUSTAINED:
            return Concern.SUSTAINED
        return Concern.SPIKE if self.streak else Concern.NONE

    @property
    def improved(self) -> bool:
        """Whether the latest loss is well below the level."""
        return self.level is not None and bool(self.block) and self.block[-1] < self.level - 0.5 * self.scale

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


def much_worse(loss: float, reference: float, scale: float) -> bool:
    """Whether ``loss`` is far above ``reference``, for two readings of one batch."""
    return loss - reference > _MUCH_WORSE * max(abs(reference), scale)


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
