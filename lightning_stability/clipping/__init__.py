"""The methods of ``AdaptiveGradientClipping``, for setting their options, and the base class for rules of your own.

The tests hold ``AutoClip`` to ``numpy.percentile``, ``ZClip`` to the ``zclip`` package (whose default cap is
``max_norm=1.0`` here), ``AGC`` to ``timm`` and ``AdaGC`` to ``pytorch-optimizer``. No method learns from a norm of
zero, since a limit of zero would never rise again.
"""

import copy
import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lightning_stability.clipping.history import ClippingMethod
from lightning_stability.util import options
from lightning_stability.util.quantiles import QuantileSketch, Recent

__all__ = ["AGC", "AdaGC", "AutoClip", "ClippingRule", "MedianClip", "PrecedentClip", "ZClip"]


class ClippingRule(ClippingMethod, ABC):
    """A limit on the norm of all of an optimizer's gradients together. Subclass this for a rule of your own.

    Norms are finite, and free of any loss scale. Keep the history in numbers, lists, dicts or deques, or override
    ``state_dict`` and ``load_state_dict``.

    Attributes that are not named after an argument of ``__init__`` are the history, which a rollback takes back too.
    ``threshold`` returns ``math.inf`` for no limit.
    """

    @abstractmethod
    def threshold(self, norm: float) -> float:
        """The limit for a step whose norm is ``norm``; ``math.inf`` for none. It must not change the history."""

    def learn(self, norm: float) -> None:
        """Take in the norm, before clipping, of a step that was really made."""


class PrecedentClip(ClippingRule):
    """Clips a norm that is well above any that the run has kept training on. The default.

    The limit is ``headroom`` times the *peak*: the highest that the upper quartile of 32 steps has been. So a batch of
    a rare class is left alone, however small the other norms have become.

    Larger norms that recur, and make up much of the gradient, are what the run learns from: a weighted class, a sparse
    reward, a heavy tail. While that limit would remove over a tenth of the gradient, the limit is ``headroom`` times
    the highest norm that has recurred. A norm alone cannot tell these from corrupt batches, which then pass too.

    A norm 3,000 times any peak is cut to an ordinary step's. If the batch's input is far out of range too, it is
    corrupt and sets no precedent. But if it is under 90, it is the other steps that have next to no gradient, as before
    a policy's first reward, and it passes. In the first five steps, up to 100 times the usual norm passes.

    A precedent that no norm reaches any more fades over some 2,000 steps.

    Args:
        headroom: How far above its precedent a norm may be. More than 1.
    """

    _WINDOW = 32
    _RANK = 8  # so many of those steps make a norm usual: more than a chance cluster of bad batches
    _FEWEST = 5  # the fewest norms whose median two outliers cannot set
    _FIRST_RISE = 100.0  # times the usual norm passes until then: a healthy second step can have 50 times the first's
    _SPARED = 0.1  # of the gradient: the most that clipping may go on removing, and so the most that it can bias a run
    _LEAP = 12.0  # times the limit: the most that a step counts for, so that a few huge spikes are not enough
    _HUGE = 3000.0  # times the peak: a class weighted for one batch in 100 reaches 1,000, unscaled audio 10,000
    _IDLE = 0.03  # the least that an ordinary step counts as there; the speech example's are about this
    _DECAY = 0.9995  # each step: a rare class is remembered between its batches, and the limit follows a long run

    def __init__(self, *, headroom: float = 2.5) -> None:
        self.headroom = options.number("headroom", headroom, above=1)
        self.recent = Recent((), self._WINDOW)
        self.usual = self.precedent = self.huge = math.inf  # worked out once a step, from the others
        self.peak = self.highest_peak = 0.0  # the second never fades
        self.highest = self.recurring = 0.0  # the highest norm, and the highest that has recurred
        self.total = self.excess = 0.0  # the sums of the norms, and of their parts above the peak's limit

    def threshold(self, norm: float) -> float:
        if norm > self.huge:
            return max(self.usual, self._IDLE)
        limit = self.headroom * self.precedent
        rising_at_first = len(self.recent.ordered) < self._FEWEST and norm <= self._FIRST_RISE * self.usual
        return math.inf if rising_at_first or (norm > limit and self._ends_idling(norm)) else limit

    def _ends_idling(self, norm: float) -> bool:
        return self._HUGE * max(self.usual, self.highest_peak) < norm <= self._HUGE * self._IDLE

    def learn(self, norm: float, *, corrupt: bool = False) -> None:
        if norm == 0:  # a limit of zero could never rise again
            return
        if not corrupt:
            self._count(norm)
        self.recent.append(norm)
        ordered = self.recent.ordered
        self.usual = ordered[-min(self._RANK, len(ordered) // 2 + 1)]  # the median while norms are few
        if len(ordered) >= self._FEWEST:
            self.peak = max(self._DECAY * self.peak, self.usual)
            self.highest_peak = max(self.highest_peak, self.peak)
        large_norms_matter = self.excess > self._SPARED * self.total
        self.precedent = max(self.usual, self.peak, self.recurring if large_norms_matter else 0.0)
        self.huge = self._HUGE * max(self.precedent, self.highest_peak, self._IDLE)

    def on_unfreezing(self) -> None:
        self.recent = Recent((), self._WINDOW)
        self.usual = self.precedent = self.huge = math.inf

    def catch_up(self, norms: Iterable[float], peak: float) -> None:
        """Join a run of which only the last ``norms`` are known, and a ``peak`` from before them."""
        self.peak = self.highest_peak = peak
        for norm in norms:
            self.learn(norm)

    def _count(self, norm: float) -> None:
        """A norm counts only as far as an earlier one has reached, so one spike, however large, excuses no other."""
        counted = min(norm, self.highest, self._LEAP * self.headroom * self.precedent)
        if counted < norm and self._ends_idling(norm):
            counted = norm
        self.highest = max(self._DECAY * self.highest, norm)
        self.recurring = max(self._DECAY * self.recurring, counted)
        self.total = self._DECAY * self.total + counted
        self.excess *= self._DECAY
        if counted > self.peak:
            self.excess += max(0.0, counted - self.headroom * max(self.peak, self.usual))
            self.peak = min(counted, self.highest_peak)  # it fades only while no norm reaches it


class MedianClip(ClippingRule):
    """Cuts a norm that stands out down to the median of the recent ones, and leaves the others alone.

    To stand out is to be twice the median where norms are steady, and four times it where they are noisy or still few.

    After icefall's rule of twice the median, with two changes for a run that is blowing up. A spike is cut to the
    median rather than to the limit, so it never outweighs an ordinary step. And the median is of the norms as they
    were clipped, so the run cannot drag its own limit along. A rise is accepted once it fills three quarters of the
    history.

    Args:
        window: How many recent steps count.
    """

    _FEW = 32  # a spread judged from fewer norms can come out too narrow, and clipping would then keep it so
    _TIGHTEST = 2.0  # times the median: icefall's limit
    _LOOSEST = 4.0  # times the median: leaves noisy norms alone, and still cuts a spike from the second step on
    _SPREAD_POWER = 4  # for log-normal norms, the upper quartile's ratio to this power lies 2.7 standard deviations out

    def __init__(self, *, window: int = 256) -> None:
        self.window = options.count("window", window, 2)
        self.recent = Recent((), window)
        self.unclipped = Recent((), window)

    def threshold(self, norm: float) -> float:
        if not (ordered := self.recent.ordered):
            return math.inf
        last = len(ordered) - 1
        median, upper_quartile = ordered[last // 2], ordered[3 * len(ordered) // 4]
        usual = max(median, self.unclipped.ordered[last // 4])
        spread = min(self._LOOSEST, upper_quartile / median) ** self._SPREAD_POWER  # bounded, or it may overflow
        factor = self._LOOSEST if len(ordered) < self._FEW else min(self._LOOSEST, max(self._TIGHTEST, spread))
        limit = usual * factor
        return limit if norm <= limit else usual

    def learn(self, norm: float) -> None:
        if norm > 0:  # a limit of zero could never rise again
            self.recent.append(min(norm, self.threshold(norm)))
            self.unclipped.append(norm)

    def on_unfreezing(self) -> None:
        self.recent, self.unclipped = Recent((), self.window), Recent((), self.window)


class AutoClip(ClippingRule):
    """Clips at a percentile of all norms so far, the present one included (Seetharaman et al., 2020).

    Exact for the first 1,024 steps. Then the history is a histogram of that many bins, each a percent or so wide.

    Args:
        percentile: From 0 to 100. The paper's 10 clips nine steps in ten.
    """

    def __init__(self, *, percentile: float = 10.0) -> None:
        self.percentile = options.number("percentile", percentile, up_to=100)
        self._sketch = QuantileSketch()

    def threshold(self, norm: float) -> float:
        return self._sketch.quantile_with(norm, self.percentile / 100) if norm > 0 else math.inf

    def learn(self, norm: float) -> None:
        if norm > 0:
            self._sketch.add(norm)

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy(vars(self._sketch))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sketch = QuantileSketch(**copy.deepcopy(dict(state)))


class ZClip(ClippingRule):
    """Clips norms that stand out from a running mean and variance, the more the further out (Kumar et al., 2025).

    Args:
        z_threshold: The z-score above which a norm is a spike.
        alpha: The weight of the past in the running statistics.
        warmup_steps: Steps that only gather statistics, and are not clipped.
    """

    _EPS = 1e-6  # as in the published rule: equal norms have no deviation to divide by

    def __init__(self, *, z_threshold: float = 2.5, alpha: float = 0.97, warmup_steps: int = 25) -> None:
        self.z_threshold = options.number("z_threshold", z_threshold)
        self.alpha = options.number("alpha", alpha, up_to=1)
        self.warmup_steps = options.count("warmup_steps", warmup_steps, 1)
        self.first: list[float] = []
        self.mean: float | None = None
        self.deviation = 0.0  # rather than the variance, which overflows sooner

    def threshold(self, norm: float) -> float:
        if self.mean is None:
            return math.inf
        z = (norm - self.mean) / (self.deviation + self._EPS)
        if z > self.z_threshold:
            return self.mean + self.z_threshold**2 / z * self.deviation
        return self.mean + self.z_threshold * (self.deviation + self._EPS)

    def learn(self, norm: float) -> None:
        if norm == 0:  # a mean and deviation of zero would clip all that follows to zero
            return
        if self.mean is None:
            self.first.append(norm)
            if len(self.first) >= self.warmup_steps:
                self.mean, self.deviation = statistics.fmean(self.first), statistics.pstdev(self.first)
                self.first = []
            return
        kept, past = min(norm, self.threshold(norm)), self.alpha
        self.mean = past * self.mean + (1 - past) * kept
        self.deviation = math.hypot(math.sqrt(past) * self.deviation, math.sqrt(1 - past) * (kept - self.mean))


class AdaGC(ClippingMethod):
    """Clips each tensor against a running mean of its own clipped norms (Wang et al., 2025).

    Args:
        headroom: How far above that mean a norm may be.
        beta: The weight of the past in the mean.
        warmup_steps: Steps under one global limit, in which each mean starts as the least norm seen.
        warmup_norm: That global limit. A tensor that joins later has it for its first step.
    """

    def __init__(
        self, *, headroom: float = 1.05, beta: float = 0.98, warmup_steps: int = 100, warmup_norm: float = 1.0
    ) -> None:
        self.headroom = options.number("headroom", headroom)
        self.beta = options.number("beta", beta, up_to=1)
        self.warmup_steps = options.count("warmup_steps", warmup_steps, 0)
        self.warmup_norm = options.number("warmup_norm", warmup_norm)
        self.steps = 0
        self.means: dict[str, float] = {}

    def thresholds(self, norms: Mapping[str, float]) -> dict[str, float]:
        """The limit for each tensor, given each one's norm."""
        total = math.hypot(*norms.values())
        share = self.warmup_norm / total if total else 0.0
        means = self.means if self.steps >= self.warmup_steps else {}
        return {name: self.headroom * means[name] if name in means else share * norm for name, norm in norms.items()}

    def learn(self, norms: Mapping[str, float]) -> None:
        for name, limit in self.thresholds(norms).items():
            kept = min(norms[name], limit)
            if name in self.means and self.steps >= self.warmup_steps:
                self.means[name] = self.beta * self.means[name] + (1 - self.beta) * kept
            elif kept > 0:  # a least norm of zero, as behind a zero-initialised layer, would freeze the tensor
                self.means[name] = min(kept, self.means.get(name, math.inf))
        self.steps += 1


class AGC(ClippingMethod):
    """Clips each output unit's gradient to a fraction of the norm of its weights (Brock et al., 2021).

    Args:
        ratio: That fraction.
        eps: The least that a unit's weight norm counts as.
        exclude: Names of layers or parameters to leave unclipped, as in ``named_modules()``; ``*`` is a wildcard.
            By default the module's last layer, which is taken to be the classifier.
    """

    def __init__(self, *, ratio: float = 0.01, eps: float = 1e-3, exclude: Sequence[str] | None = None) -> None:
        self.ratio = options.number("ratio", ratio)
        self.eps = options.number("eps", eps)
        self.exclude = None if exclude is None else options.names("exclude", exclude)
