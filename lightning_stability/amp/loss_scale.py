"""Decisions about fp16: when to raise the loss scale early, when to leave fp16, and when to warn."""

from dataclasses import dataclass, field

from lightning_stability.util.budget import Budget

_COLLAPSE = 16.0  # a scale this far below one that worked lately has been through a bad patch
_MEMORY = 2000  # steps; GradScaler's own default for one doubling
_SAFE_LOAD = 1024.0  # a scaled norm that is far below fp16's 65504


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
            self.home_load = min(self.home_load, scale * max(self.norms)) / 4
        if at_floor and not self.home:  # nothing has worked yet, so aim for a usual scale
            self.home, self.home_load = 2.0**16, _SAFE_LOAD
        self.norms = []

    def succeeded(self, scale: float, norm: float) -> float | None:
        """Take in a step that was made at ``scale``; return a higher scale for the next, if one is due."""
        self.age += 1
        if scale >= self.home or self.age > _MEMORY:
            self.home_load = max(self.home_load, scale * norm) if scale == self.home else scale * norm
            self.home, self.age, self.climbing = scale, 0, False
        self.climbing = self.climbing or scale * _COLLAPSE <= self.home
        self.norms = [*self.norms[-3:], norm]
        if self.climbing and len(self.norms) == 4 and scale * max(self.norms) <= self.home_load:
            return min(self.home, 2 * scale)
        return None


@dataclass
class Fallback:
    """Leaves fp16 after three forward overflows in 50 steps, and tries it again at intervals that double."""

    wide: bool = False
    retry_at: int = 0
    interval: int = 100
    recent: list[int] = field(default_factory=list)

    def overflowed(self, now: int) -> bool:
        """Note a forward overflow; return whether that makes it time to fall back."""
        budget = Budget(2, 50, self.recent)
        exhausted, self.recent = not budget.spend(now), budget.recent
        return exhausted

    def stay_wide(self, now: int) -> None:
        self.wide, self.recent = True, []
        self.retry_at, self.interval = now + self.interval, 2 * self.interval

    def retry_due(self, now: int) -> bool:
        return self.wide and now >= self.retry_at


@dataclass
class SkipShare:
    """The share of the last 100 steps that made no update. One alert for each time it stays high."""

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
        self.skipped = [*self.skipped[-99:], skipped]
        high = len(self.skipped) == 100 and self.share > (0.1 if self.alerted else 0.25)
        due, self.alerted = high and not self.alerted, high
        return due
