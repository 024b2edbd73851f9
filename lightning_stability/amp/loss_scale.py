"""Decisions about fp16: when to raise the loss scale early, when to leave fp16, and when to warn."""

from dataclasses import dataclass, field

from lightning_stability.util.budget import Budget

_COLLAPSE = 16.0  # a scale this far below one that worked lately has been through a bad patch
_MEMORY = 2000  # steps; GradScaler's own default for one doubling
_USUAL_SCALE = 2.0**16  # GradScaler's own default to start from
_SAFE_LOAD = 1024.0  # a scaled norm that is far below fp16's 65504
_GROWTH = 2  # of the scale in one raise, as by GradScaler's default
_CLEAN_STEPS = 4  # in a row before a raise, so that one small norm does not provoke an overflow
_BACKOFF = 4  # of the load aimed for after a premature raise, so that the next stops short of it

_OVERFLOWS_ALLOWED, _OVERFLOW_STEPS = 2, 50  # a rare forward overflow costs only its batch, so fp16 stays
_FIRST_RETRY = 100  # steps; a trial costs a replay, so the wait then doubles

_SHARE_STEPS = 100  # enough for the scaler's routine overflows to be a small share
_ALERT_SHARE, _CLEAR_SHARE = 0.25, 0.1  # apart, so that a share that hovers gives one alert


@dataclass
class ClimbBack:
    """Raises a collapsed scale as soon as the gradients have room for it, and otherwise leaves it to the GradScaler.

    The load is the scaled gradient norm. The scale is never raised past one that has worked, nor to a load much above
    one that has, so a lasting rise in the gradients does not provoke new overflows.
    """

    home: float = 0.0
    home_load: float = 0.0
    age: int = 0
    climbing: bool = False
    norms: list[float] = field(default_factory=list)

    def overflowed(self, scale: float, *, at_floor: bool) -> None:
        if self.climbing and self.norms:  # a raise was premature
            self.home_load = min(self.home_load, scale * max(self.norms)) / _BACKOFF
        if at_floor and not self.home:  # nothing has worked yet, so aim for a usual scale
            self.home, self.home_load = _USUAL_SCALE, _SAFE_LOAD
        self.norms = []

    def succeeded(self, scale: float, norm: float) -> float | None:
        """Take in a step that was made at ``scale``; return a higher scale for the next, if one is due."""
        self.age += 1
        if scale >= self.home or self.age > _MEMORY:
            self.home_load = max(self.home_load, scale * norm) if scale == self.home else scale * norm
            self.home, self.age, self.climbing = scale, 0, False
        self.climbing = self.climbing or scale * _COLLAPSE <= self.home
        self.norms = [*self.norms, norm][-_CLEAN_STEPS:]
        if self.climbing and len(self.norms) == _CLEAN_STEPS and scale * max(self.norms) <= self.home_load:
            return min(self.home, _GROWTH * scale)
        return None


@dataclass
class Fallback:
    """Leaves fp16 when forward overflows are frequent, and tries it again at intervals that double."""

    wide: bool = False
    retry_at: int = 0
    interval: int = _FIRST_RETRY
    recent: list[int] = field(default_factory=list)

    def overflowed(self, now: int) -> bool:
        """Note a forward overflow; return whether that makes it time to fall back."""
        budget = Budget(_OVERFLOWS_ALLOWED, _OVERFLOW_STEPS, self.recent)
        exhausted, self.recent = not budget.spend(now), budget.recent
        return exhausted

    def stay_wide(self, now: int) -> None:
        self.wide, self.recent = True, []
        self.retry_at, self.interval = now + self.interval, 2 * self.interval


@dataclass
class SkipShare:
    """The share of the recent steps that made no update. One alert for each time it stays high."""

    skipped: list[bool] = field(default_factory=list)
    alerted: bool = False
    any_update: bool = False

    @property
    def share(self) -> float:
        return sum(self.skipped) / len(self.skipped) if self.skipped else 0.0

    def observe(self, skipped: bool) -> bool:
        """Take in a step, and return whether an alert is due."""
        if not skipped and not self.any_update:  # the scaler's search for its first scale is no trouble
            self.any_update, self.skipped = True, []
        self.skipped = [*self.skipped, skipped][-_SHARE_STEPS:]
        high = len(self.skipped) == _SHARE_STEPS and self.share > (_CLEAR_SHARE if self.alerted else _ALERT_SHARE)
        due, self.alerted = high and not self.alerted, high
        return due
