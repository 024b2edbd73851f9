"""Predicting from a batch's size whether it will fit, and in how many micro-batches. Sizes are numbers of elements.

Whole batches and micro-batches are learned apart. Where memory grows faster than a row's length, as in attention, a few
long rows fail though many short ones, with more elements, fit.
"""

import math
from itertools import pairwise
from typing import Any

_FIRST_WAIT = 8  # batches that are split before larger micro-batches are tried; a try that fails costs part of a pass
_LONGEST_WAIT = 64  # so that room which has come back is soon used, at under 2% of the steps
_GROWTH = 4  # of that wait, with each try
_STEP = 0.75  # down after a failure, and up in a try. Halving would settle on twice the micro-batches that are needed
_SHRUNK = 0.5  # of a micro-batch that has fit. Less is chance: an accumulation window holds a second set of gradients
_STRIKES = 2  # batches in which so small a micro-batch must fail; one may be a passing shortage


class Sizes:
    """What has fit, and what has not.

    Attributes:
        fits: The largest batch that has run whole.
        bound: Larger batches are split without a try.
        wary: Some batch has failed, so that every success is news.
        settled: An update has been made, so that the optimizer's state takes the room that it will keep.
        shrunk: The size of a micro-batch that has fit, and of a far smaller one that now keeps failing.
    """

    def __init__(self) -> None:
        self.fits = 0.0
        self.bound = self._fails = self._micro_batch = self._last_failed = math.inf
        self._floor = 0.0  # of the next batch's micro-batches: one with very long rows says little about the others
        self._wait = self._interval = 0
        self.wary = self.settled = False
        self._largest_fitted, self._its_row, self._strikes, self._struck = 0.0, 0.0, 0, False
        self.shrunk: tuple[float, float] | None = None

    @property
    def short_of_room(self) -> bool:
        return self._fails < math.inf

    def plan(self, size: float, rows: int) -> int:
        """The number of micro-batches for a batch above the ``bound``. Now and then it is lowered, to test for room."""
        self._micro_batch = max(self._micro_batch, self._floor)
        micro_batches, self._floor, self._struck = self.micro_batches(size, rows), _STEP * self._micro_batch, False
        self._wait -= 1
        if self._wait >= 0:
            return micro_batches
        self._wait = self._interval = min(max(_GROWTH * self._interval, _FIRST_WAIT), _LONGEST_WAIT)
        return min(math.floor(_STEP * micro_batches), math.ceil(rows / (math.ceil(rows / micro_batches) + 1)))

    def micro_batches(self, size: float, rows: int) -> int:
        """The fewest that are expected to fit: at least two, unless there is only one row."""
        most = max(1, math.floor(min(self._micro_batch, size) / size * rows + 1e-9))
        return min(rows, max(2, math.ceil(rows / most)))

    def whole_fitted(self, size: float) -> None:
        self.fits = max(self.fits, size)
        if size >= self._fails:
            self._fails = self._micro_batch = math.inf
            self._floor = self._strikes = 0
        if size >= self._last_failed:
            self._interval //= _GROWTH
        self._set_bound()

    def whole_failed(self, size: float) -> None:
        """If as large a batch has fit, size may not be the reason, and the next is tried whole again."""
        by_chance, self._struck = size <= self.fits, False
        self.fits = 0.0 if by_chance else self.fits
        if not self.short_of_room:
            self._wait = self._interval = self._interval if by_chance else max(self._interval, _FIRST_WAIT)
            self._micro_batch = max(self.fits, size / 2)
        self._fails = self._last_failed = min(self._fails, size)
        self.wary = True
        self._set_bound()

    def micro_batch_fitted(self, size: float, rows: int) -> None:
        if size > self._micro_batch and rows > 1:  # it was a try, so the next one need not wait
            self._micro_batch, self._wait = size, 0
        if size > _SHRUNK * self._largest_fitted:
            self._strikes = 0
        if size > self._largest_fitted and self.settled:
            self._largest_fitted, self._its_row = size, size / rows

    def micro_batch_failed(self, size: float, rows: int) -> None:
        if size <= self._micro_batch * (1 + 1e-9):
            self._micro_batch = size / rows * math.floor(_STEP * rows)
        if size <= _SHRUNK * self._largest_fitted and size / rows <= self._its_row and not self._struck:
            self._strikes, self._struck = self._strikes + 1, True
            self.shrunk = (self._largest_fitted, size) if self._strikes >= _STRIKES else self.shrunk

    def _set_bound(self) -> None:
        """Halfway between what fits and what does not, so that each failure halves the doubt."""
        self.bound = math.sqrt(max(self.fits, self._fails / 2) * self._fails)

    def state_dict(self) -> dict[str, Any]:
        learned = {"fits": self.fits, "fails": self._fails, "piece": max(self._micro_batch, self._floor)}
        return {**learned, "wait": self._wait, "interval": self._interval} if self.short_of_room else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self.fits, self._fails, self._micro_batch = state["fits"], state["fails"], state["piece"]
            self._wait, self._interval, self._last_failed = state["wait"], state["interval"], state["fails"]
            self.wary = True
            self._set_bound()


def divide(rows: list[int], micro_batches: int) -> list[list[int]]:
    """In order, and as evenly as can be. The larger come first, so that a failure comes early."""
    size, larger = divmod(len(rows), micro_batches)
    starts = [micro_batch * size + min(micro_batch, larger) for micro_batch in range(micro_batches + 1)]
    return [rows[start:end] for start, end in pairwise(starts) if end > start]


def to_configure(rows: int, micro_batch: int) -> tuple[int, int]:
    """A batch size of at most ``micro_batch`` rows, and how many of those make ``rows``: exactly, if that is cheap."""
    size = next((size for size in range(micro_batch, micro_batch // 2, -1) if rows % size == 0), micro_batch)
    return size, round(rows / size)
