"""Quantiles of an endless stream of positive numbers, in bounded memory and time."""

import math
from bisect import bisect_left, bisect_right, insort
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate

_CAPACITY = 1024


class Recent:
    """The last ``maxlen`` numbers, also kept ``ordered``, so that no step has to sort them."""

    def __init__(self, values: Iterable[float], maxlen: int | None) -> None:
        self.maxlen = maxlen
        self._values = deque(values, maxlen)
        self.ordered = sorted(self._values)

    def __iter__(self) -> Iterator[float]:
        return iter(self._values)

    def append(self, value: float) -> None:
        if len(self._values) == self.maxlen:
            del self.ordered[bisect_left(self.ordered, self._values[0])]
        self._values.append(value)
        insort(self.ordered, value)


@dataclass
class QuantileSketch:
    """Sorted values with their counts. When there are too many, they are rounded to a coarser logarithmic grid."""

    values: list[float] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    grid: float = 0.0  # the spacing of the logarithms; 0 while values are exact

    def add(self, value: float) -> None:
        value = self._rounded(value)
        index = bisect_left(self.values, value)
        if index < len(self.values) and self.values[index] == value:
            self.counts[index] += 1
        else:
            self.values.insert(index, value)
            self.counts.insert(index, 1)
        while len(self.values) > _CAPACITY:
            self.grid = 2 * self.grid or 1e-3
            merged: Counter[float] = Counter()
            for old, count in zip(self.values, self.counts, strict=True):
                merged[self._rounded(old)] += count
            self.values, self.counts = list(merged), list(merged.values())

    def quantile_with(self, value: float, fraction: float) -> float:
        """The quantile, interpolated as NumPy does, as if ``value`` had been added."""
        index = bisect_left(self.values, value)
        values = [*self.values[:index], value, *self.values[index:]]
        totals = list(accumulate([*self.counts[:index], 1, *self.counts[index:]]))
        rank = fraction * (totals[-1] - 1)
        low, high = (values[bisect_right(totals, whole)] for whole in (math.floor(rank), math.ceil(rank)))
        return low + (high - low) * (rank % 1)

    def _rounded(self, value: float) -> float:
        return math.exp(self.grid * math.floor(math.log(value) / self.grid + 0.5 - 1e-6)) if self.grid else value
