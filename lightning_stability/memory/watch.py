"""From a rising floor to a few alerts: suspect, confirm, report, and keep quiet until things are much worse."""

import math
from collections import deque
from dataclasses import dataclass, replace
from enum import Enum, auto

from lightning_stability.memory.trend import NOISE, SOON, START_UP, Rise, Trend

USUAL_STRIDE = 8  # steps between readings; every second step cost over 1% of a 10 ms step
_SHORT_STRIDE = 2  # steps between readings while there may be few steps left to see a rise in
_YOUNG = 64  # steps that get the short stride, since a fast leak ends a run early

_LEAD = 16  # steps; the limit is near when it is this close, whatever the margin
_LEAD_PERIODS = 1.25  # or when the next jump, with some to spare, would not fit

_CONFIRMING_SHARE = 0.5  # of the rate that was suspected: with less, the rise is levelling off
_ONE_OFF_SHARE = 0.25  # of what a wait has gained: with more from jumps that have not recurred, it proves nothing
_EPOCH_WAIT = 1.5  # a wait may grow this much to become whole epochs: some things are emptied every epoch
_WAIT_SHARE_OF_ROOM = 0.25  # the most that a wait may use up, so that the alert is still early
_SHORTEST_WAIT = 4  # steps; two readings at the short stride
_MOST_DOUBLINGS = 4  # of the pause after a false suspicion: searches cost time, but a leak may begin late

_REMEMBERED_JUMPS = 32
_PEERS = 3  # other jumps of its size that make one a stair; fewer will do where there is no room to wait for them
_PERIODIC_PEERS = 2  # if they come at the ends of successive epochs or validations
_ALIKE = 2  # the factor within which two jumps are of one size

_REPEAT_SHARE = 0.5  # of the room at the last alert: the same growth is news again only when that is left
_QUIET_WAITS = 4  # without a rise before growth counts as over, since a slow one shows only now and then


class Event(Enum):
    SUSPECTED = auto()  # the time to note the size of everything
    CONFIRMED = auto()  # the time to compare; the caller answers with `reported`, or lets the watch go on
    NEAR = auto()


@dataclass(frozen=True)
class Growth:
    """What is known of a rise.

    Attributes:
        rate: Bytes a step.
        total: Bytes gained in all, but for jumps that have not recurred.
        recent: Bytes gained since the event before this one.
        steps: Steps since that event.
        period: The steps between jumps, or 0 if it rises on every step.
    """

    rate: float
    total: float
    recent: float
    steps: int
    period: int

    def steps_left(self, room: float) -> int:
        return int(max(0.0, room) / self.rate)


@dataclass
class _Inquiry:
    rise: Rise
    step: int
    level: float
    level_step: int
    due: int
    total: float


class Watch:
    """Follows one pool of memory. Every decision is a function of the numbers given to ``observe``."""

    def __init__(self) -> None:
        self.growth: Growth | None = None
        self.stride = _SHORT_STRIDE  # the steps until it wants its next reading
        self.inquiry: _Inquiry | None = None  # the rise that waits to be confirmed
        self._used = 0.0
        self._trend = Trend()
        self._jumps: deque[tuple[int, float]] = deque(maxlen=_REMEMBERED_JUMPS)  # of the highest level: step and size
        self._epoch_began = self._epoch_length = self._step = 0
        self._top = self._bar = -math.inf  # the highest level yet, and the level below which nothing is news
        self._dismissed = self._rest_until = 0
        self._episodes = 0
        self._alerted: tuple[float, float] | None = None  # the level and room at the last alert, while growth lasts
        self._room_at_suspicion = math.inf
        self._lasts_until = 0
        self._told_near = False

    def boundary(self, *, epoch: bool) -> None:
        self._trend.boundary(epoch=epoch)
        if epoch:
            self._epoch_length, self._epoch_began = self._step - self._epoch_began, self._step

    def observe(
        self, step: int, used: float, room: float, margin: float = 0, horizon: float = math.inf
    ) -> Event | None:
        """Take a reading. The limit is near with ``margin`` bytes left, and ignored if over ``horizon`` steps off."""
        hurry = step < _YOUNG or (used - self._used) * SOON > room * (step - self._step)
        self._step, self._used, self.stride = step, used, _SHORT_STRIDE if hurry else USUAL_STRIDE
        rise = self._trend.observe(step, used, room)
        level = self._trend.level
        if step > START_UP and NOISE <= level - self._top < math.inf:
            self._jumps.append((step, level - self._top))
        self._top = max(self._top, level)
        if rise is not None:
            self._prolong_episode(rise)
        if self._alerted is not None and self.growth is not None:
            if step > self._lasts_until or level < self._alerted[0] - self.growth.total:
                self._end_episode(self.growth)
            elif not self._told_near and room <= margin + _lead(self.growth.rate, self.growth.period):
                self._told_near = True
                return Event.NEAR
        if self.inquiry is not None:
            return self._follow(self.inquiry, level, room)
        if rise is None or not self._is_news(level, room) or room > horizon * rise.rate:
            return None
        self._inquire(rise, room, rise.amount)
        self._room_at_suspicion = room
        return Event.SUSPECTED

    def reported(self, room: float) -> None:
        """The confirmed growth was worth an alert."""
        room = min(room, self._room_at_suspicion)  # or room that comes and goes would look halved each time
        self.inquiry, self._alerted, self._dismissed = None, (self._trend.level, room), 0

    def _is_news(self, level: float, room: float) -> bool:
        if self._step < self._rest_until or level < self._bar + NOISE:
            return False
        return self._alerted is None or (not self._told_near and room <= _REPEAT_SHARE * self._alerted[1])

    def _inquire(self, rise: Rise, room: float, total: float) -> None:
        wait, epoch = rise.wait, self._epoch_length
        if 0 < epoch <= _EPOCH_WAIT * wait:
            wait = max(1, round(wait / epoch)) * epoch
        if not rise.period:
            wait = min(wait, max(_SHORTEST_WAIT, int(_WAIT_SHARE_OF_ROOM * room / rise.rate)))
        self.inquiry = _Inquiry(rise, self._step, self._trend.level, self._trend.level_step, self._step + wait, total)

    def _follow(self, inquiry: _Inquiry, level: float, room: float) -> Event | None:
        rise, steps, gained = inquiry.rise, self._step - inquiry.step, level - inquiry.level
        if self._step < inquiry.due:
            if rise.period and not rise.tentative and not self._told_near and room <= _lead(rise.rate, rise.period):
                self.growth, self._told_near = Growth(rise.rate, inquiry.total, 0, steps, rise.period), True
                return Event.NEAR  # the jump that would confirm it would not fit
            return None
        if self._used - level > max(gained, NOISE) and self._trend.level_step <= inquiry.due:
            return None  # a jump that the level does not show yet
        one_offs = self._one_offs(rise, room)
        if sum(size for step, size in one_offs if step > inquiry.step) > _ONE_OFF_SHARE * max(gained, NOISE):
            self._inquire(rise, room, inquiry.total + gained)  # the next wait shows whether they recur
            return Event.SUSPECTED
        if not rise.period:  # readings are not evenly spaced, so the level may lag more at one end
            gained *= steps / max(1, self._trend.level_step - inquiry.level_step)
        if gained < _CONFIRMING_SHARE * rise.rate * steps:
            self.inquiry = None
            self._rest_until = self._step + steps * (2**self._dismissed - 1)
            self._dismissed = min(self._dismissed + 1, _MOST_DOUBLINGS)
            return None
        rate = gained / steps if rise.tentative else (rise.rate * rise.span + gained) / (rise.span + steps)
        total = max(gained, inquiry.total + gained - sum(size for _, size in one_offs))
        self.growth = Growth(rate, total, gained, steps, rise.period)
        self._prolong_episode(rise)
        self._inquire(replace(rise, rate=rate, span=steps, tentative=False), room, inquiry.total + gained)
        return Event.CONFIRMED

    def _one_offs(self, rise: Rise, room: float) -> list[tuple[int, float]]:
        """Return its jumps that have too few peers to be a leak's stairs, as when an allocator starts to keep more."""
        jumps = [(step, size) for step, size in self._jumps if step > rise.began]

        def is_stair(size: float) -> bool:
            peers = sum(_ALIKE * other >= size for _, other in jumps) - 1
            return peers >= min(_PERIODIC_PEERS if rise.period else _PEERS, max(1, room // size))

        return [(step, size) for step, size in jumps if not is_stair(size)]

    def _prolong_episode(self, rise: Rise) -> None:
        quiet = max(SOON, _QUIET_WAITS * rise.wait) + self._epoch_length
        self._lasts_until = max(self._lasts_until, self._step + quiet)

    def _end_episode(self, growth: Growth) -> None:
        """Growth has stopped. Each time that happens, it takes more to be news again."""
        self._bar = self._top + growth.total * (2**self._episodes - 1)
        self._episodes += 1
        self._alerted, self._told_near = None, False


def _lead(rate: float, period: int) -> float:
    return rate * max(_LEAD, _LEAD_PERIODS * period)
