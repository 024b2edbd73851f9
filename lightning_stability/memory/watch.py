"""From a rising floor to a few alerts: suspect, confirm, report, and keep quiet until things are much worse."""

import math
from dataclasses import dataclass
from enum import Enum, auto

from lightning_stability.memory.trend import NOISE, SOON, Rise, Trend

_EASY, _CLOSE = 8, 2  # steps between readings
_YOUNG = 64  # steps
_LEAD = 16  # steps; the limit is near when it is this close, whatever the margin


class Event(Enum):
    SUSPECTED = auto()  # the time to note the size of everything
    CONFIRMED = auto()  # the time to compare; the caller answers with `reported`, or lets the watch go on
    NEAR = auto()


@dataclass(frozen=True)
class Growth:
    """What is known of a rise.

    Attributes:
        rate: Bytes a step.
        total: Bytes gained in all.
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
        self.stride = _CLOSE  # the steps until it wants its next reading
        self._used = 0.0
        self._trend = Trend()
        self._inquiry: _Inquiry | None = None
        self._epoch_began = self._epoch_length = self._step = 0
        self._top = self._bar = -math.inf  # the highest level yet, and the level below which nothing is news
        self._dismissed = self._rest_until = 0
        self._episodes = 0
        self._alerted: tuple[float, float] | None = None  # the level and room at the last alert, while growth lasts
        self._room_at_suspicion = math.inf
        self._lasts_until = 0
        self._told_near = False

    @property
    def inquiring(self) -> bool:
        return self._inquiry is not None

    def boundary(self, *, epoch: bool) -> None:
        self._trend.boundary(epoch=epoch)
        if epoch:
            self._epoch_length, self._epoch_began = self._step - self._epoch_began, self._step

    def observe(
        self, step: int, used: float, room: float, margin: float = 0, horizon: float = math.inf
    ) -> Event | None:
        """Take a reading. The limit is near with ``margin`` bytes left, and ignored if over ``horizon`` steps off."""
        hurry = step < _YOUNG or (used - self._used) * SOON > room * (step - self._step)
        self._step, self._used, self.stride = step, used, _CLOSE if hurry else _EASY
        rise = self._trend.observe(step, used, room)
        level = self._trend.level
        self._top = max(self._top, level)
        if rise is not None:
            self._lasts_until = max(self._lasts_until, step + max(SOON, 4 * rise.wait) + self._epoch_length)
        if self._alerted is not None and self.growth is not None:
            if step > self._lasts_until or level < self._alerted[0] - self.growth.total:
                self._end_episode(self.growth)
            elif not self._told_near and room <= margin + _lead(self.growth.rate, self.growth.period):
                self._told_near = True
                return Event.NEAR
        if self._inquiry is not None:
            return self._follow(self._inquiry, level, room)
        if rise is None or step < self._rest_until or level < self._bar + NOISE or room > horizon * rise.rate:
            return None
        if self._alerted is not None and (self._told_near or room > self._alerted[1] / 2):
            return None
        self._inquiry = _Inquiry(rise, step, level, self._trend.level_step, self._due(rise, room), rise.amount)
        self._room_at_suspicion = room
        return Event.SUSPECTED

    def reported(self, room: float) -> None:
        """The confirmed growth was worth an alert."""
        room = min(room, self._room_at_suspicion)  # or room that comes and goes would look halved each time
        self._inquiry, self._alerted, self._dismissed = None, (self._trend.level, room), 0

    def _due(self, rise: Rise, room: float) -> int:
        wait, epoch = rise.wait, self._epoch_length
        if 0 < epoch <= 1.5 * wait:  # compare like with like: some things are emptied every epoch
            wait = max(1, round(wait / epoch)) * epoch
        if not rise.period:
            wait = min(wait, max(4, int(room / rise.rate / 4)))
        return self._step + wait

    def _follow(self, inquiry: _Inquiry, level: float, room: float) -> Event | None:
        rise, steps, gained = inquiry.rise, self._step - inquiry.step, level - inquiry.level
        if self._step < inquiry.due:
            if rise.period and not rise.tentative and not self._told_near and room <= _lead(rise.rate, rise.period):
                self.growth, self._told_near = Growth(rise.rate, inquiry.total, 0, steps, rise.period), True
                return Event.NEAR  # the jump that would confirm it would not fit
            return None
        if not rise.period:  # readings are not evenly spaced, so the level may lag more at one end
            gained *= steps / max(1, self._trend.level_step - inquiry.level_step)
        if gained < rise.rate * steps / 2:
            self._inquiry = None
            self._rest_until = self._step + steps * (2**self._dismissed - 1)  # searches cost time
            self._dismissed = min(self._dismissed + 1, 4)
            return None
        rate = gained / steps if rise.tentative else (rise.rate * rise.span + gained) / (rise.span + steps)
        self.growth = Growth(rate, inquiry.total + gained, gained, steps, rise.period)
        rise = Rise(rise.amount, rate, steps, rise.wait, rise.period)
        self._lasts_until = max(self._lasts_until, self._step + max(SOON, 4 * rise.wait) + self._epoch_length)
        self._inquiry = _Inquiry(
            rise, self._step, level, self._trend.level_step, self._due(rise, room), self.growth.total
        )
        return Event.CONFIRMED

    def _end_episode(self, growth: Growth) -> None:
        """Growth has stopped. Each time that happens, it takes more to be news again."""
        self._bar = self._top + growth.total * (2**self._episodes - 1)
        self._episodes += 1
        self._alerted, self._told_near = None, False


def _lead(rate: float, period: int) -> float:
    return rate * max(_LEAD, 1.25 * period)
