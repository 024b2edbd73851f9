"""Finding a rising floor in a series of memory readings, at every time scale, in constant memory.

A floor is the lowest reading of a stretch, so spikes and anything that is freed again leave it alone.
"""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

MIB = 2**20

NOISE = 8 * MIB  # a smaller rise is never looked into
NOTABLE = 32 * MIB  # a steady rise of this much is, however far off the limit is
LONG = 180  # steps; start-up can climb steadily for less than this
SOON = 500  # steps; a limit this close cannot wait for a long look
START_UP = 16  # steps; what memory does in these says nothing about the rest of the run

_SHARE_OF_ROOM = 0.1  # a rise that takes this much of the room left matters, however small it is
_STEADY_SHARE = 0.5  # of its share of a rise, from each part: one jump lacks it, as does a climb that levels off
_NEW_SHARE = 0.5  # of a rise must be above the recent height: climbing back to that is only a sawtooth
_JUMP_SHARE = 0.6  # of each cycle's rise: with most of it at the boundary, growth comes once a cycle
_WAIT_SHARE = 0.5  # of a rise's length: it must go on for that much longer, which a passing climb does not
_FLOORS = 7  # at each scale: every other one bounds three parts to compare
_SCALES = 24  # stretches of up to 2**23 steps, which keeps the memory constant
_RECENT = 4  # readings in a level, so that a spike leaves it alone
_LONG_CYCLE_FLOORS = 3  # two rises show growth that lasts, if the cycles are long
_CYCLE_FLOORS = 4  # and three do if they are jumps, however short the cycles
_SHORT_CYCLE_WAIT = 2  # cycles to wait where one is shorter than start-up, and so has few readings


@dataclass(frozen=True)
class Rise:
    """A floor that has gone up steadily.

    Attributes:
        began: The step at which the stretch that was looked at begins.
        amount: Bytes gained in that stretch.
        rate: Bytes a step, leaving out the start of that stretch.
        span: The steps that the rate was measured over.
        wait: The steps that it takes to see whether the rise goes on.
        period: The steps between jumps, if it comes once an epoch or validation; otherwise 0.
        tentative: It rests on a single jump, and may well be a one-off.
    """

    began: int
    amount: float
    rate: float
    span: int
    wait: int
    period: int = 0
    tentative: bool = False


class _Floor(NamedTuple):
    step: int  # where its stretch ends
    value: float
    ceiling: float = -math.inf  # how high memory had been shortly before the stretch
    jump: float = 0.0  # the change across the boundary that began the stretch


class Trend:
    """Floors of stretches of 2, 4, 8, ... steps, and of the openings of epochs and of the times after validation.

    Attributes:
        level: The floor of the last few readings.
        level_step: When memory that is rising was at ``level``.
    """

    def __init__(self) -> None:
        self.level = 0.0
        self.level_step = 0
        self._scales: defaultdict[int, deque[_Floor]] = defaultdict(partial(deque, maxlen=_FLOORS))
        self._open: dict[int, _Floor] = {}  # by scale: the floor so far of the stretch in progress
        self._epochs, self._validations = _Cycles(), _Cycles()
        self._recent: deque[float] = deque(maxlen=_RECENT)
        self._recent_steps: deque[int] = deque(maxlen=_RECENT)
        self._high = self._last_epoch_high = -math.inf
        self._step = 0

    def boundary(self, *, epoch: bool) -> None:
        """An epoch, or else a validation within an epoch, has ended since the last reading."""
        if not self._recent:
            return
        (self._epochs if epoch else self._validations).begin(self._step, self.level, self._recent[-1])
        if epoch:
            self._last_epoch_high, self._high = self._high, -math.inf

    def observe(self, step: int, used: float, room: float) -> Rise | None:
        """Take a reading, and return the rise that it completes, if that is worth looking into."""
        previous, self._step = self._step, step
        self._recent.append(used)
        self._recent_steps.append(step)
        self.level, self.level_step = min(self._recent), self._recent_steps[0]
        found = None
        floor = _Floor(step, used, max(self._high, self._last_epoch_high))
        for scale in range(1, _SCALES):
            if (earlier := self._open.pop(scale, None)) is not None:
                floor = _Floor(step, min(earlier.value, floor.value), earlier.ceiling)
            if step >> scale == previous >> scale:
                self._open[scale] = floor
                break
            floors = self._scales[scale]
            floors.append(floor)
            if found is None and len(floors) == _FLOORS and floor.value - floors[0].value >= NOISE:
                found = _steady_rise(floors, room)
        if step > START_UP:
            self._high = max(self._high, self.level)
        by_epoch, by_validation = self._epochs.observe(step, used, room), self._validations.observe(step, used, room)
        return found or by_epoch or by_validation


class _Cycles:
    """The floor just after each boundary. That shows growth once a cycle within a few cycles, however long they are."""

    def __init__(self) -> None:
        self._floors: deque[_Floor] = deque(maxlen=_CYCLE_FLOORS)
        self._opening: list[float] | None = None
        self._began = 0
        self._before = 0.0
        self._cut_short = False

    def begin(self, step: int, level: float, last: float) -> None:
        if not self._floors:
            self._floors.append(_Floor(0, level))  # the first cycle opened with start-up, so its end stands in
        self._cut_short = self._close()
        self._opening, self._began, self._before = [], step, last

    def observe(self, step: int, used: float, room: float) -> Rise | None:
        closed, self._cut_short = self._cut_short, False
        if self._opening is not None:
            self._opening.append(used)
            closed = (len(self._opening) == _RECENT and self._close()) or closed
        return self._rise(room) if closed else None

    def _close(self) -> bool:
        opening, self._opening = self._opening, None
        if opening:
            self._floors.append(_Floor(self._began, min(opening), jump=opening[0] - self._before))
        return bool(opening)

    def _rise(self, room: float) -> Rise | None:
        for count in range(len(self._floors), 1, -1):
            floors = list(self._floors)[-count:]
            amount, steps = floors[-1].value - floors[0].value, floors[-1].step - floors[0].step
            if amount < NOISE or steps <= 0 or not _is_steady(floors):
                continue
            cycle = round(steps / (count - 1))
            jumps = all(b.jump >= _JUMP_SHARE * (b.value - a.value) for a, b in pairwise(floors))
            urgent = amount >= _SHARE_OF_ROOM * room and (jumps or steps >= LONG)
            lasting = (count >= _LONG_CYCLE_FLOORS and steps >= LONG) or (count >= _CYCLE_FLOORS and jumps)
            if urgent or (lasting and amount >= NOTABLE):
                base = floors[1] if count > 2 else floors[0]
                span = max(1, floors[-1].step - base.step)
                rate = (floors[-1].value - base.value) / span
                wait = cycle if cycle >= START_UP else _SHORT_CYCLE_WAIT * cycle
                return Rise(floors[0].step, amount, rate, span, wait, period=cycle * jumps, tentative=count == 2)
        return None


def _steady_rise(floors: deque[_Floor], room: float) -> Rise | None:
    first, last = floors[0], floors[-1]
    amount = last.value - max(first.value, first.ceiling)
    if amount < max(NOISE, _NEW_SHARE * (last.value - first.value)) or not _is_steady(list(floors)[::2]):
        return None
    steps, span = last.step - first.step, max(1, last.step - floors[2].step)
    rate = (last.value - floors[2].value) / span
    large = amount >= _SHARE_OF_ROOM * room
    lasting, urgent = steps >= LONG and (large or amount >= NOTABLE), large and room <= SOON * rate
    if lasting or urgent:
        return Rise(first.step, amount, rate, span, wait=max(1, int(_WAIT_SHARE * steps)))
    return None


def _is_steady(floors: Sequence[_Floor]) -> bool:
    """Whether each part had enough of its share of the rise."""
    rate = (floors[-1].value - floors[0].value) / max(1, floors[-1].step - floors[0].step)
    return all(b.value - a.value >= _STEADY_SHARE * rate * max(1, b.step - a.step) for a, b in pairwise(floors))
