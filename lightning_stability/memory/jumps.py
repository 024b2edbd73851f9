"""Telling a step up that happens once, as when an allocator starts to keep freed blocks, from the stairs of a leak."""

import math
from collections import deque

from lightning_stability.memory.trend import NOISE, START_UP, Rise

_REMEMBERED = 32  # jumps
_PEERS = 3  # other jumps of its size that make one a stair; fewer will do where there is no room to wait for them
_PERIODIC_PEERS = 2  # if they come at the ends of successive epochs or validations
_ALIKE = 2  # the factor within which two jumps are of one size


class Jumps:
    """The latest rises of the level from one reading to the next."""

    def __init__(self) -> None:
        self._recent: deque[tuple[int, float]] = deque(maxlen=_REMEMBERED)  # with their steps

    def observe(self, step: int, size: float) -> None:
        if step > START_UP and NOISE <= size < math.inf:
            self._recent.append((step, size))

    def one_offs(self, rise: Rise, room: float) -> list[tuple[int, float]]:
        """The steps and sizes of those in the course of that rise that have too few peers."""
        jumps = [(step, size) for step, size in self._recent if step > rise.began]

        def is_stair(size: float) -> bool:
            peers = sum(_ALIKE * other >= size for _, other in jumps) - 1
            return peers >= min(_PERIODIC_PEERS if rise.period else _PEERS, max(1, room // size))

        return [(step, size) for step, size in jumps if not is_stair(size)]
