"""The evidence of a quiet divergence or a collapse, and what follows from it where no trial can put it to the test."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from lightning_stability.rollback.divergence import SUSPICIOUS_GROWTH
from lightning_stability.rollback.vitals import FADED, FADING

_HUGE_GROWTH, _SOON = 10.0, 64  # within so many steps, needs no leap of the loss: a warm-up smooths that out
_AT_ONCE = 16  # steps. Weights that triple so soon while the loss rises are ruined, though the loss may come down again

_STORED = "what loss level growth brisk spiked stalled blocks_up leapt fading dead reckless"


@dataclass(frozen=True)
class Evidence:
    """How the run stands against the snapshot that a rollback would restore. It is the same on all ranks."""

    what: str  # all this in words
    loss: float  # the median of the last block
    level: float  # that of the last calm one
    growth: float  # of the weight tensor that has grown most
    brisk: bool  # that growth is large, and others share in it
    spiked: bool  # weights have grown fast, while the loss has spiked along with the gradient norm
    stalled: bool  # weights have grown fast, while the loss has hardly fallen
    blocks_up: int  # for how many blocks, up to two, the loss has been well above the snapshot's
    leapt: bool  # the loss has leapt within one step, as an outlier makes it
    fading: bool  # the gradients show the signs of a collapse
    dead: bool  # the output does not depend on the input, and a lower learning rate may mend that
    reckless: bool = False  # each step has moved a weight by most of an ordinary size

    # Trials need none of these, so a checkpoint does not carry them.
    moving_target: bool = False  # the loss has climbed as it does after one, and nothing worse shows
    age: int = 0  # the updates that the weights have had
    halved: bool = False  # every loss has, since the first step
    jumped: bool = False  # a loss has risen within a few steps, and not by a steady climb
    precedented: bool = False  # as high a loss has come and gone twice
    new_data: bool = False  # the data has changed since the run was last calm
    rivals_are_well: bool = False  # there are several losses, which need never fall, and no signs of a collapse
    faded_by: float = 0.0  # in both of the last two blocks, as ``Vitals`` counts it
    dead_for: int = 0  # steps
    has_own_alert: bool = False  # as a dead end has, and a collapse that is given up on
    lr_proven: bool = False  # the run has been calm for a while at this learning rate
    lr_lowered: bool = False
    returned: bool = False  # the run is on probation after a divergence

    def stored(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STORED.split()}

    @property
    def tripled(self) -> bool:
        return self.growth >= SUSPICIOUS_GROWTH

    @property
    def collapsed(self) -> bool:
        """Fading under brisk growth, or losing what was learned, tells a collapse from a model that never worked."""
        return self.dead and ((self.brisk and self.faded_by >= FADING) or (self.dead_for > 0 and self.blocks_up == 2))

    @property
    def thrown_up(self) -> bool:
        """Whether updates raised the loss. It also climbs as a new term is ramped in, or as the data gets harder."""
        runs_away = self.growth >= _HUGE_GROWTH and self.age <= _SOON
        return self.brisk and (self.jumped or runs_away) and not self.lr_proven

    @property
    def fading_early(self) -> bool:
        """A run that has already come far may overshoot on its way, and lose units that it no longer needs."""
        return self.age <= _SOON and not self.halved and self.faded_by >= FADING and self.tripled

    @property
    def just_begun(self) -> bool:
        return self.age <= _AT_ONCE and not self.halved


class Action(Enum):
    LEAVE = auto()
    ALERT = auto()  # once in a run
    GIVE_UP = auto()  # alert, and do nothing more about this collapse
    ROLL_BACK = auto()
    CUT = auto()  # roll back, and lower the learning rate blindly


# Strong evidence leads to a rollback, and weaker evidence to one alert. Most must last for two blocks.
# An action, the kind of its incident, and when it is taken. The first that applies holds.
RULES: list[tuple[Action, str, Callable[[Evidence], bool]]] = [
    (Action.LEAVE, "", lambda e: e.moving_target or e.new_data),
    (Action.LEAVE, "", lambda e: e.precedented and not e.dead),  # one spike that passed may be what ruined it
    (Action.CUT, "collapse", lambda e: e.collapsed),
    # A leap that kills many units leaves the rest to learn slowly, so the loss does come down again.
    (Action.CUT, "collapse", lambda e: e.fading_early and e.thrown_up),
    # A tenth of a rate that has ruined the run may be too high still, and then it soon begins to do the same.
    (Action.CUT, "collapse", lambda e: e.fading_early and e.returned and e.lr_lowered),
    (Action.CUT, "divergence", lambda e: e.tripled and e.thrown_up and e.blocks_up == 2),
    (Action.CUT, "divergence", lambda e: e.tripled and e.thrown_up and e.blocks_up > 0 and e.just_begun),
    (Action.CUT, "divergence", lambda e: e.spiked and e.just_begun and not e.lr_proven),
    (Action.ROLL_BACK, "divergence", lambda e: e.stalled and e.returned and not e.rivals_are_well),
    (Action.GIVE_UP, "collapse", lambda e: e.collapsed),
    (Action.LEAVE, "", lambda e: e.has_own_alert),
    (Action.ALERT, "collapse", lambda e: e.stalled and e.faded_by >= FADED),
    (Action.ALERT, "divergence", lambda e: e.thrown_up and e.blocks_up == 2),
    (Action.ALERT, "divergence", lambda e: e.spiked and e.just_begun),
]


def judge(evidence: Evidence, *, lower_lr: bool) -> tuple[Action, str]:
    """The action, and the kind of its incident. Without ``lower_lr``, going back would only repeat the trouble."""
    barred = () if lower_lr else (Action.CUT, Action.ROLL_BACK)
    found = ((action, kind) for action, kind, applies in RULES if action not in barred and applies(evidence))
    return next(found, (Action.LEAVE, ""))
