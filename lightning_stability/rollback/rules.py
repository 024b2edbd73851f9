"""The evidence that the weights, and not the data, are behind a trouble; and the one table that says what follows."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from lightning_stability.rollback.divergence import SLIGHT_GROWTH, SUSPICIOUS_GROWTH, TELLING_GROWTH
from lightning_stability.rollback.vitals import FADED, FADING

_HUGE_GROWTH, _SOON = 10.0, 64  # within so many steps, needs no leap of the loss: a warm-up smooths that out
_AT_ONCE = 16  # steps. Weights that triple so soon while the loss rises are ruined, though the loss may come down again

_STORED = "what loss level growth brisk spiked stalled blocks_up leapt fading dead reckless"  # all that trials need


@dataclass(frozen=True)
class Evidence:
    """How the run stands against its past. It is the same on all ranks. What was not looked for keeps its default."""

    what: str  # all this in words
    advice: str | None = None  # if it is not the usual
    growth: float = 1.0  # of the weight tensor that has grown most
    reckless: bool = False  # each step has moved a weight by most of an ordinary size
    moving_target: bool = False  # the loss has climbed as it does after one, and nothing worse shows
    precedents: int = 0  # how often, up to twice, as high a loss has come and gone
    lr_proven: bool = False  # the run has been calm for a while at this learning rate

    # Damage, a high loss or a bad batch.
    broken: bool = False  # the state is not finite
    runaway: bool = False  # a weight has grown beyond all doubt
    interrupted: bool = False  # an update was cut short
    high_for: int = 0  # steps for which a loss has been high
    bad_batch: bool = False  # a loss or a gradient was not finite
    long_run: bool = False  # of bad batches, which may be the weights' doing even if they look normal

    # A replay of that batch on earlier weights.
    replayed: bool = False  # it was made, or is known to be impossible
    worse: bool = False  # the earlier weights do much better
    outlier: bool = False  # the batch is extreme on those too
    unreplayed_growth: float = 0.0  # beyond an ordinary size, if none could be made

    # The end of a block, against the snapshot that a rollback would restore.
    loss: float = 0.0  # the block's median
    level: float = 0.0  # that of the last calm one
    brisk: bool = False  # the growth is large, and other tensors share in it
    spiked: bool = False  # weights have grown fast, while the loss has spiked along with the gradient norm
    stalled: bool = False  # weights have grown fast, while the loss has hardly fallen
    fading: bool = False  # the gradients show the signs of a collapse
    dead: bool = False  # the output does not depend on the input, and a lower learning rate may mend that
    blocks_up: int = 0  # for how many blocks, up to two, the loss has been well above the snapshot's
    leapt: bool = False  # the loss has leapt within one step, as an outlier makes it
    alone: bool = False  # one tensor has grown, as by a stray write
    untried: bool = False  # no trial can be made
    age: int = 0  # the updates that the weights have had
    halved: bool = False  # every loss has, since the first step
    jumped: bool = False  # a loss has risen within a few steps, and not by a steady climb
    steady: bool = False  # the gradient norms are as usual, as on a straight way to large targets
    new_data: bool = False  # the data has changed since the run was last calm
    rivals_are_well: bool = False  # there are several losses, which need never fall, and no signs of a collapse
    faded_by: float = 0.0  # in both of the last two blocks, as ``Vitals`` counts it
    dead_for: int = 0  # steps
    has_own_alert: bool = False  # as a dead end has, and a collapse that is given up on

    # Earlier recoveries.
    may_cut: bool = False  # the learning rate may be lowered
    lr_lowered: bool = False
    on_probation: bool = False  # the last rollback was so recent that a divergence would be its trouble returning
    returned: bool = False  # and that one was for a divergence too
    affordable: bool = False  # a rollback would not end the run

    def stored(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STORED.split()}

    @property
    def tripled(self) -> bool:
        return self.growth >= SUSPICIOUS_GROWTH

    @property
    def grown(self) -> bool:
        """Whether the growth could explain a high loss, or else a bad batch that comes with no other sign."""
        return self.tripled if self.high_for else self.bad_batch and self.growth >= TELLING_GROWTH

    @property
    def may_pass(self) -> bool:
        """Whether a high loss may well go by itself. At a rate that has worked, one step is too few to tell."""
        if self.bad_batch or self.growth >= TELLING_GROWTH:
            return False
        if self.outlier:  # one that did no harm says little of the next
            return self.precedents == 2
        return self.precedents > 0 or (self.high_for == 1 and self.lr_proven)

    @property
    def weights_to_blame(self) -> bool:
        return (self.worse or self.unreplayed_growth >= TELLING_GROWTH) and not self.may_pass

    @property
    def by_accident(self) -> bool:
        """Whether a collapse, if trials confirm one, has another cause than the learning rate."""
        return (self.alone or (self.leapt and self.lr_proven) or self.growth < SLIGHT_GROWTH) and not self.on_probation

    @property
    def collapsed(self) -> bool:
        """Fading under brisk growth, or losing what was learned, tells a collapse from a model that never worked."""
        return self.dead and ((self.brisk and self.faded_by >= FADING) or (self.dead_for > 0 and self.blocks_up == 2))

    @property
    def thrown_up(self) -> bool:
        """Whether updates raised the loss. It also climbs as a new term is ramped in, or as the data gets harder."""
        runs_away = self.growth >= _HUGE_GROWTH and self.age <= _SOON and not self.steady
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
    REPLAY = auto()  # and judge again
    TRIAL = auto()  # gather batches, and let trials decide
    ALERT = auto()  # once in a run
    GIVE_UP = auto()  # alert, and do nothing more about this collapse
    RESTORE = auto()  # roll back, for an accident
    ROLL_BACK = auto()  # with the learning rate under suspicion
    CUT = auto()  # roll back, and lower the learning rate blindly


# An action, the kind of its incident, and when it is taken. The first that applies holds.
RULES: list[tuple[Action, str, Callable[[Evidence], bool]]] = [
    # Damage needs no other proof.
    (Action.RESTORE, "nonfinite_state", lambda e: e.broken and not e.high_for),
    (Action.ROLL_BACK, "nonfinite_state", lambda e: e.broken),
    (Action.ROLL_BACK, "divergence", lambda e: e.runaway),
    (Action.RESTORE, "interrupted_update", lambda e: e.interrupted),
    (Action.LEAVE, "", lambda e: e.moving_target),
    # A high loss or a bad batch is put to the test of a replay.
    (Action.REPLAY, "", lambda e: (e.grown or e.long_run) and not e.replayed),
    (Action.RESTORE, "divergence", lambda e: e.weights_to_blame and e.outlier),
    (Action.ROLL_BACK, "divergence", lambda e: e.weights_to_blame),
    # Going back over a few reckless updates loses little, so it is the test where no replay can be made.
    (Action.RESTORE, "divergence", lambda e: e.long_run and e.reckless and e.affordable and not e.on_probation),
    (Action.ROLL_BACK, "divergence", lambda e: e.long_run and e.reckless and e.affordable),
    # Quieter signs are put to the test of trials.
    (Action.TRIAL, "", lambda e: (e.spiked or e.stalled or e.fading or e.dead) and not e.untried),
    # Without trials, strong evidence leads to a rollback, and weaker evidence to one alert. Most must last two blocks.
    (Action.LEAVE, "", lambda e: e.new_data or not e.untried),
    (Action.LEAVE, "", lambda e: e.precedents == 2 and not e.dead),  # one spike that passed may be what ruined it
    (Action.CUT, "collapse", lambda e: e.collapsed),
    # A leap that kills many units leaves the rest to learn slowly, so the loss does come down again.
    (Action.CUT, "collapse", lambda e: e.fading_early and e.thrown_up),
    # A tenth of a rate that has ruined the run may be too high still, and then it soon begins to do the same.
    (Action.CUT, "collapse", lambda e: e.fading_early and e.returned and e.lr_lowered),
    (Action.CUT, "divergence", lambda e: e.tripled and e.thrown_up and e.blocks_up == 2),
    (Action.CUT, "divergence", lambda e: e.tripled and e.thrown_up and e.blocks_up > 0 and e.just_begun),
    (Action.CUT, "divergence", lambda e: e.spiked and e.just_begun and not e.lr_proven),
    # With no cut to follow, going back would only repeat the trouble.
    (Action.ROLL_BACK, "divergence", lambda e: e.stalled and e.returned and e.may_cut and not e.rivals_are_well),
    (Action.GIVE_UP, "collapse", lambda e: e.collapsed),
    (Action.LEAVE, "", lambda e: e.has_own_alert),
    (Action.ALERT, "collapse", lambda e: e.stalled and e.faded_by >= FADED),
    (Action.ALERT, "divergence", lambda e: e.thrown_up and e.blocks_up == 2),
    (Action.ALERT, "divergence", lambda e: e.spiked and e.just_begun),
]


def judge(evidence: Evidence) -> tuple[Action, str]:
    """The action, and the kind of its incident."""
    allowed = (rule for rule in RULES if evidence.may_cut or rule[0] is not Action.CUT)
    return next(((action, kind) for action, kind, applies in allowed if applies(evidence)), (Action.LEAVE, ""))
