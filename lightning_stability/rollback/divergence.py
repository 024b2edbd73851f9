"""Telling a loss that explodes from one that is merely noisy, negative or newly defined.

The loss alone cannot do it, so it only raises a concern. A concern is followed up when the weights have grown too.
"""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

_HIGH = 10.0  # a loss is high at this many scales above its level
_SUDDEN = 20.0  # and has leapt if it gets this far in one step
_RISING = 0.1  # a block is rising at this many scales above the block before
_JOLT, _JOLT_NORM = 0.5, 3.0  # scales above the level, with that many times the usual gradient norm
_LOOKED_INTO = (1, 2, 3, 8)  # steps into a spike
_WORSE = 1.5
_WORSE_BESIDE_A_RIVAL = 100.0
_SMALLEST_SIZE = 1e-3

SUSPICIOUS_GROWTH = 3.0
TELLING_GROWTH = 30.0
"""How much some weight tensor must have grown for a bad loss, or for a bad batch alone, to be worth a replay."""


@dataclass
class LossTrend:
    """The usual level of one loss, learned from blocks of steps.

    The level stands still while block after block rises, so that even a slow climb ends up far above it. It moves
    again as soon as a block is no higher than the one before, which is how a new loss term becomes the norm.

    A jolt is a smaller rise of the loss that comes with a leap of the unclipped gradient norm: under clipping, it may
    be all that shows of a divergence.
    """

    first: float | None = None
    level: float | None = None
    scale: float = 0.0
    block: list[float] = field(default_factory=list)
    previous_median: float | None = None
    streak: int = 0
    peak: float = 0.0
    norms: list[float] = field(default_factory=list)
    usual_norm: float = 0.0
    jolt: list[float] = field(default_factory=list)  # the block's largest: its loss, and its norm over the usual one

    def observe(self, loss: float, norm: float) -> bool:
        """Take in the finite loss of an accepted step, and return whether it raises a new concern."""
        self.block.append(loss)
        if norm < math.inf:
            self.norms.append(norm)
            self.usual_norm = self.usual_norm or norm
        if self.level is None:
            self.first, self.level, self.scale = loss, loss, abs(loss)
        excess = loss - self.level
        if excess > _JOLT * self.scale and math.inf > norm > _JOLT_NORM * self.usual_norm:
            self.jolt = max(self.jolt, [loss, norm / self.usual_norm])
        # A spike is over only once the loss is back down: a network that it killed stays a little above its level.
        if excess <= (_WORSE if self.streak else _HIGH) * self.scale:
            self.streak, self.peak = 0, 0.0
            return False
        self.streak += 1
        if self.streak not in _LOOKED_INTO and excess < 2 * self.peak:
            return False  # already looked into, and no worse since
        self.peak = max(self.peak, excess)
        return True

    def restarted(self) -> "LossTrend":
        """The trend to go back to the first weights with."""
        return LossTrend(first=self.first, level=self.first, scale=abs(self.first or 0.0))

    def is_high(self, loss: float) -> bool:
        return self.level is not None and loss - self.level > _HIGH * self.scale

    @property
    def median(self) -> float:
        """Of the present block."""
        return statistics.median(self.block or [-math.inf])

    @property
    def leapt(self) -> bool:
        return self.streak == 1 and self.peak > _SUDDEN * self.scale

    @property
    def improved(self) -> bool:
        """Whether the latest loss is well below the level."""
        return self.level is not None and bool(self.block) and self.block[-1] < self.level - 0.5 * self.scale

    def stalled_since(self, earlier: "LossTrend", growth: float) -> bool:
        """Whether the loss has hardly fallen from an earlier level, or the first loss, for that growth of a weight."""
        start = self.first if earlier.level is None else earlier.level
        return start is not None and self.median > start - due_gain(growth) * abs(start)

    def close_block(self) -> bool:
        """End a block of steps, and return whether it was calm. Only a calm block moves the level."""
        if not self.block or self.level is None:
            return True
        ordered = sorted(self.block)
        median = statistics.median_low(ordered)
        before = self.level if self.previous_median is None else self.previous_median
        rising = median > before + _RISING * max(self.scale, abs(before))
        ends_in_a_jump = 0 < self.streak < len(ordered)
        norms = self.norms
        self.block, self.norms, self.jolt, self.previous_median = [], [], [], median
        if rising or ends_in_a_jump:
            return False
        self.level, self.scale = median, max(abs(median), ordered[3 * len(ordered) // 4] - median)
        self.usual_norm = statistics.median_low(norms or [0.0])
        self.streak, self.peak = 0, 0.0
        return True


def due_gain(growth: float) -> float:
    """The share by which a loss should have fallen, for a suspicious growth of a weight to be no cause for doubt."""
    return 0.25 if growth < 2 * SUSPICIOUS_GROWTH else 0.5


def may_be_stalled(steps: int, growth: float) -> bool:
    """A healthy model may learn nothing for a few steps, but not while each one moves a weight by most of its size."""
    return steps >= 16 or growth > 0.7 * steps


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
    return max(_growths(before, now), default=(1.0, ""))


def grew_alone(before: Mapping[str, float], now: Mapping[str, float]) -> bool:
    """Whether one tensor grew a great deal and the others hardly at all: a stray write, rather than updates."""
    factors = sorted(factor for factor, _ in _growths(before, now))
    return len(factors) > 2 and factors[-1] >= TELLING_GROWTH and factors[-2] < 1.5


def grew_together(before: Mapping[str, float], now: Mapping[str, float]) -> bool:
    """Whether a tensor's growth is suspicious, and it is not alone, as a learned temperature would be."""
    largest = sorted(factor for factor, _ in _growths(before, now))[-2:]
    return bool(largest) and largest[-1] >= SUSPICIOUS_GROWTH and largest[0] >= 1.5


def _growths(before: Mapping[str, float], now: Mapping[str, float]) -> list[tuple[float, str]]:
    floor = max(_SMALLEST_SIZE, statistics.median([size for size in before.values() if size > 0] or [0.0]))
    return [(now[name] / max(size, floor), name) for name, size in before.items() if name in now]


def growth_is_damage(growth: float, steps_so_far: int, trends: Iterable[LossTrend]) -> bool:
    """Whether weights grew so much, for so little gain, that no high loss is needed as evidence.

    In its first steps a model may rightly leap to the scale of its targets, so the bar is far higher there.
    """
    return growth >= (1e3 if steps_so_far > 16 else 1e8) and not any(trend.improved for trend in trends)
