"""Noticing that the loss is far higher after a resume than it was before: the data has changed, or its encoding."""

import statistics
from collections.abc import Iterable, Mapping

from lightning_stability.rollback.divergence import LossTrend

_STEPS = 16  # in which it must stay high
_FAR = 0.5  # of the loss's scale, above any level that it lately had


class ResumedLoss:
    """A learning rate that is too high cannot raise the first loss, so that one must be high too."""

    def __init__(self, trends: Mapping[int, LossTrend]) -> None:
        self._before, self._limits = {}, {}
        for index, trend in trends.items():
            if trend.level is not None and trend.previous_median is not None:  # or it is one batch's loss
                level = self._before[index] = max(trend.level, trend.median, trend.previous_median)
                self._limits[index] = level + _FAR * max(trend.scale, abs(level))
        self._losses: dict[int, list[float]] = {index: [] for index in self._limits}
        self._steps = 0

    def observe(self, losses: Iterable[tuple[int, float | None]]) -> bool:
        """Take in a step's loss for each optimizer, and return whether enough has been seen."""
        for index, loss in losses:
            if loss is not None and index in self._losses:
                self._losses[index].append(loss)
        self._steps += 1
        return self._steps >= _STEPS

    def rise(self) -> tuple[float, float] | None:
        """The loss before and after, if it has been high throughout. Adversaries take turns, so all must have been."""
        rises = []
        for index, losses in self._losses.items():
            if not losses or min(losses[0], sorted(losses)[len(losses) // 4]) <= self._limits[index]:
                return None
            rises.append((self._before[index], statistics.median(losses)))
        return max(rises, key=lambda pair: pair[1] - pair[0], default=None)
