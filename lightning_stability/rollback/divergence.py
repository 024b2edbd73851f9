"""Telling a loss that explodes from one that is merely noisy, negative or newly defined.

The loss alone cannot do it, so it only raises a concern. A concern is followed up when the weights have grown too.

A healthy model at a brisk learning rate shows the quieter signs too, mostly in its first hundred steps. Trials then
clear it.
"""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# The loss, in scales above its level. A scale is the loss's size, or its spread if that is larger.
_HIGH = 10.0  # raises a concern
_SUDDEN = 20.0  # in one step is a leap, which points at an outlier batch
_WORSE = 1.5  # a spike lasts until it is below this; and so much worse than on earlier weights blames the present ones
_WORSE_BESIDE_A_RIVAL = 100.0  # adversaries' losses swing widely in a healthy run
_RISING = 0.1  # a block that is this far above the one before is not calm
_FLAT = 0.02  # one that is less than this below it has gained nothing
_UP, _UP_BESIDE_A_RIVAL = 0.25, _HIGH  # one that is this far above a level has lost ground
_IMPROVED = 0.5  # below the level: weights that grew for so much gain were right to
_BUMP, _BUMP_NORM = 0.5, 3.0  # with that many times the usual gradient norm, it is a bump
_LOOKED_INTO = (1, 2, 3, 8)  # steps into a spike; later, only if it has doubled, since each look is a replay
_OUTGROWN = 0.5  # of the first loss, above it
_GRADUAL_BLOCKS = 2  # so the whole of one has passed
_REMEMBERED = 0.95  # of a spike that has passed, in each calm block
_VANISHED = 1e-3  # of the first loss: no model gets so far without fitting its data

# The growth of a weight tensor's size.
SUSPICIOUS_GROWTH = 3.0  # makes a bad loss worth a replay
TELLING_GROWTH = 30.0  # makes a bad batch worth one, with no other sign
SLIGHT_GROWTH = 1.25  # with less, a first collapse is taken for an accident
BRISK_GROWTH = 2.0  # comes with every collapse that a learning rate causes early on
_SOME_GROWTH = 1.5  # of a second tensor, shows that updates are behind the first one's, and no stray write
_RUINOUS_GROWTH = 1e3  # needs no other evidence
_RUINOUS_EARLY_GROWTH = 1e8  # at first a model may rightly leap to the scale of its targets
_SMALLEST_SIZE = 1e-3  # so that growth from zero has a factor
_DUE_GAIN, _DUE_GAIN_IF_FAST = 0.25, 0.5  # of the loss, for a suspicious growth, and for twice that
_RECKLESS_GROWTH = 0.7  # a step: each moves a weight by most of its size

_EARLY = 16  # steps, in which a healthy model may learn nothing, or grow a great deal
_SHORTEST_BLOCK, _LONGEST_BLOCK = 4, 25  # steps; weights and losses move fastest early on


@dataclass
class LossTrend:
    """The usual level of one loss, learned from blocks of steps.

    The level stands still while block after block rises, so that even a slow climb ends up far above it. It moves
    again as soon as a block is no higher than the one before, which is how a new loss term becomes the norm.

    A bump is a smaller rise of the loss that comes with a leap of the unclipped gradient norm: under clipping, it may
    be all that shows of a divergence.

    Spikes that have come and gone show what this loss does in health, which its level may not: a policy's is zero
    until a reward comes, and rises as it learns. ``passed`` has the two highest.

    An explosion is sudden. A loss that only climbs, block by block, may well be following a target that moves, as a
    value function's does. Earlier weights then have the lower loss and are no better. ``gradual`` counts the blocks
    since a loss was last far above those just before it.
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
    bump: list[float] = field(default_factory=list)  # the block's largest: its loss, and its norm over the usual one
    passed: list[float] = field(default_factory=list)
    gradual: int = 0

    def state_dict(self) -> dict[str, Any]:
        state = {name: list(value) if type(value) is list else value for name, value in vars(self).items()}
        state["jolt"] = state.pop("bump")  # its stored name
        return state

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "LossTrend":
        return cls(**{"bump" if name == "jolt" else name: value for name, value in state.items()})

    def observe(self, loss: float, norm: float) -> bool:
        """Take in the finite loss of an accepted step, and return whether it raises a new concern."""
        self.block.append(loss)
        if norm < math.inf:
            self.norms.append(norm)
            self.usual_norm = self.usual_norm or norm
        if self.level is None:
            self.first, self.level, self.scale = loss, loss, abs(loss)
        excess = loss - self.level
        if excess > _HIGH * self.scale:
            recent = self.level if self.previous_median is None else self.previous_median
            recent = max(recent, statistics.median_low(self.block[:-1] or [recent]))
            self.gradual *= loss - recent <= _HIGH * max(self.scale, abs(recent))
        if excess > _BUMP * self.scale and math.inf > norm > _BUMP_NORM * self.usual_norm:
            self.bump = max(self.bump, [loss, norm / self.usual_norm])
        # A spike is over only once the loss is back down: a network that it killed stays a little above its level.
        if excess <= (_WORSE if self.streak else _HIGH) * self.scale:
            if self.streak:
                self.passed = sorted([*self.passed, self.peak])[-2:]
            self.streak, self.peak = 0, 0.0
            return False
        self.streak += 1
        if self.streak not in _LOOKED_INTO and excess < 2 * self.peak:
            return False  # already looked into, and no worse since
        self.peak = max(self.peak, excess)
        return True

    @property
    def has_only_climbed(self) -> bool:
        return self.gradual >= _GRADUAL_BLOCKS

    @property
    def has_outgrown_its_start(self) -> bool:
        """Whether it is far above the first loss, to which a slow ruin only takes it back."""
        return self.first is not None and self.median > self.first + _OUTGROWN * abs(self.first)

    def is_precedented(self, times: int) -> bool:
        """Whether the present rise would be no spike, were the loss as large as spikes that have passed so often."""
        rise = max(self.peak, self.median - (self.level or 0.0))
        return len(self.passed) >= times and rise <= _HIGH * self.passed[-times]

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
    def has_vanished(self) -> bool:
        """Whether next to nothing is left of the first loss."""
        return abs(self.median) < _VANISHED * abs(self.first or 0.0)

    @property
    def has_halved(self) -> bool:
        """Whether the present block has gained half of the first loss."""
        return self.first is not None and self.median < self.first - _IMPROVED * abs(self.first)

    @property
    def has_fallen(self) -> bool:
        """Whether the latest loss, or else the last block, is below the first loss."""
        latest = self.block[-1] if self.block else self.previous_median
        return latest is not None and self.first is not None and latest < self.first

    @property
    def has_steady_norms(self) -> bool:
        """Whether no gradient norm of the present block has leapt or sunk from the usual one."""
        return all(self.usual_norm / _BUMP_NORM <= norm <= _BUMP_NORM * self.usual_norm for norm in self.norms)

    @property
    def is_flat(self) -> bool:
        return self.previous_median is not None and self.median > self.previous_median - _FLAT * self.scale

    @property
    def is_up(self) -> bool:
        return self.level is not None and self.median > self.level + _UP * self.scale

    def has_jumped(self) -> bool:
        """Whether two of three losses in this block are far above the one before them, as in no steady climb."""
        losses = self.block if self.previous_median is None else [self.previous_median, *self.block]
        for before, *later in zip(losses, losses[1:], losses[2:], [*losses[3:], -math.inf], strict=False):
            if sorted(later)[1] - before > _BUMP * max(self.scale, abs(before)):
                return True
        return False

    def blocks_above(self, earlier: "LossTrend", *, rivals: bool) -> int:
        """How many of the last two blocks have lost ground against an earlier level, counting from the present one."""
        start, margin = earlier.level or 0.0, _UP_BESIDE_A_RIVAL if rivals else _UP
        limit = start + margin * max(earlier.scale, abs(start))
        return 0 if self.median <= limit else 1 + (self.previous_median is not None and self.previous_median > limit)

    @property
    def leapt(self) -> bool:
        return self.streak == 1 and self.peak > _SUDDEN * self.scale

    @property
    def improved(self) -> bool:
        """Whether the latest loss is well below the level."""
        return self.level is not None and bool(self.block) and self.block[-1] < self.level - _IMPROVED * self.scale

    def stalled_since(self, earlier: "LossTrend", steps: int, growth: float) -> bool:
        """Whether the loss has hardly fallen from an earlier level, or the first loss, for that growth of a weight."""
        start = self.first if earlier.level is None else earlier.level
        due = _DUE_GAIN if growth < 2 * SUSPICIOUS_GROWTH else _DUE_GAIN_IF_FAST
        long_enough = steps >= _EARLY or is_reckless(steps, growth)
        return long_enough and start is not None and self.median > start - due * abs(start)

    def close_block(self) -> bool:
        """End a block of steps, and return whether it was calm. Only a calm block moves the level."""
        if not self.block or self.level is None:
            return True
        ordered = sorted(self.block)
        median = statistics.median_low(ordered)
        before = self.level if self.previous_median is None else self.previous_median
        rising = median > before + _RISING * max(self.scale, abs(before))
        ends_in_a_jump = 0 < self.streak < len(ordered)
        norms, self.gradual = self.norms, self.gradual + 1
        self.block, self.norms, self.bump, self.previous_median = [], [], [], median
        if rising or ends_in_a_jump:
            return False
        self.level, self.scale = median, max(abs(median), ordered[3 * len(ordered) // 4] - median)
        self.usual_norm = statistics.median_low(norms or [0.0])
        self.passed = [_REMEMBERED * peak for peak in self.passed]
        self.streak, self.peak = 0, 0.0
        return True


def is_reckless(steps: int, growth: float) -> bool:
    return growth > _RECKLESS_GROWTH * steps


def block_length(steps_so_far: int) -> int:
    return min(_LONGEST_BLOCK, max(_SHORTEST_BLOCK, steps_so_far))


def worse_overall(losses: Sequence[tuple[LossTrend, float, float]]) -> bool:
    """Whether a batch does much worse now, given each optimizer's trend, its loss now, and on earlier weights."""
    margin = _WORSE_BESIDE_A_RIVAL if len(losses) > 1 else _WORSE
    return any(now - then > margin * max(abs(then), trend.scale) for trend, now, then in losses)


class Growth:
    """The largest ``factor`` by which a tensor's size grew, and that tensor's ``name``.

    Tensors that start at or near zero (biases, adapters, layer scales) are measured against the model's typical
    size, since any factor is normal for them.
    """

    def __init__(self, before: Mapping[str, float], now: Mapping[str, float]) -> None:
        floor = _floor(before)
        growths = [(now[name] / max(size, floor), name) for name, size in before.items() if name in now]
        self.factor, self.name = max(growths, default=(1.0, ""))
        self._factors = sorted(factor for factor, _ in growths)

    def __str__(self) -> str:
        return f"{self.name} grew {self.factor:.3g}x"

    @property
    def alone(self) -> bool:
        """Whether one tensor grew a great deal and the others hardly at all: a stray write, rather than updates."""
        return len(self._factors) > 2 and self._factors[-1] >= TELLING_GROWTH and self._factors[-2] < _SOME_GROWTH

    def is_shared(self, factor: float) -> bool:
        """Whether a tensor grew by that much, and is not alone, as a learned temperature would be."""
        largest = self._factors[-2:]
        return bool(largest) and largest[-1] >= factor and largest[0] >= _SOME_GROWTH


def at_least_ordinary(sizes: Mapping[str, float], shapes: Mapping[str, Sequence[Sequence[int]]]) -> dict[str, float]:
    """The sizes, raised to those of torch's default initialisation. Growth from below that is no evidence by itself.

    Small first weights grow many times over, and the gradient norm with them, at any learning rate. A layer's wider
    side sets its size, since an adapter is meant to stay far smaller than its few inputs suggest. A flat
    parameter has several shapes.
    """
    ordinary = {}
    for name in sizes:
        matrices = (shape for shape in shapes.get(name, ()) if len(shape) > 1 and all(shape))
        if sides := [(rows, math.prod(rest)) for rows, *rest in matrices]:
            ordinary[name] = math.sqrt(sum(map(min, sides)) / (3 * sum(map(math.prod, sides))))
    typical = statistics.median(list(ordinary.values()) or [0.0])
    floor = _floor(sizes)  # or tensors that were zero would pull it down
    return {name: max(size, floor, ordinary.get(name, typical)) for name, size in sizes.items()}


def _floor(sizes: Mapping[str, float]) -> float:
    return max(_SMALLEST_SIZE, statistics.median([size for size in sizes.values() if size > 0] or [0.0]))


def growth_is_damage(growth: float, steps_so_far: int, trends: Iterable[LossTrend]) -> bool:
    """Whether weights grew so much, for so little gain, that no high loss is needed as evidence."""
    ruinous = _RUINOUS_GROWTH if steps_so_far > _EARLY else _RUINOUS_EARLY_GROWTH
    return growth >= ruinous and not any(trend.improved for trend in trends)
