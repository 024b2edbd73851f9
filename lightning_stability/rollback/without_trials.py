"""What the signs of a quiet divergence or a collapse lead to, where no trial can put them to the test."""

from lightning_stability.rollback.collapse import CollapseWatch
from lightning_stability.rollback.divergence import SUSPICIOUS_GROWTH
from lightning_stability.rollback.escalation import BLIND_CUT, Trouble
from lightning_stability.rollback.history import History, Suspicion
from lightning_stability.rollback.messages import Breakdown, Messages
from lightning_stability.rollback.quiet_divergence import Finding
from lightning_stability.rollback.vitals import FADED, FADING
from lightning_stability.state.learning_rates import LearningRates

_HUGE_GROWTH, _SOON = 10.0, 64  # within so many steps, needs no leap of the loss: a warm-up smooths that out
_AT_ONCE = 16  # steps. Weights that triple so soon while the loss rises are ruined, though the loss may come down again


class WithoutTrials:
    """Strong evidence leads to a rollback, and weaker evidence to one alert. Most must last for two blocks."""

    def __init__(
        self, lrs: LearningRates, history: History, watch: CollapseWatch, messages: Messages, *, lower_lr: bool
    ) -> None:
        self._lrs, self._history, self._watch, self._messages = lrs, history, watch, messages
        self._lower_lr = lower_lr

    def judge(self, signs: Suspicion, *, returned: bool) -> Breakdown | None:
        watch, fading = self._watch, min(self._watch.fading, self._watch.faded_before)
        if self._history.good_until(before_the_climb=True) < watch.new_data_at:
            return None
        if self._history.rise_is_precedented(2) and not signs.dead:  # one spike that passed may be what ruined it
            return None
        # Fading under brisk growth, or the loss of what was learned, tells a collapse from a model that never worked.
        collapsed = signs.dead and ((signs.brisk and fading >= FADING) or (watch.dead_for > 0 and signs.blocks_up == 2))
        young = self._history.age <= _SOON
        # A loss also climbs as a new term is ramped in, or as the data gets harder.
        runs_away = signs.growth >= _HUGE_GROWTH and young
        up = signs.brisk and (watch.jumped or runs_away) and not self._history.lr_is_proven()
        stayed_up = up and signs.blocks_up == 2
        # A run that has already come far may overshoot on its way, and lose units that it no longer needs.
        behind = not all(trend.has_halved for trend in self._history.trends.values())
        leapt = behind and self._history.age <= _AT_ONCE and (signs.spiked or (up and signs.blocks_up > 0))
        # A leap that kills many units leaves the rest to learn slowly, so the loss does come down again.
        maimed = behind and up and fading >= FADING and signs.growth >= SUSPICIOUS_GROWTH and young
        # A tenth of a rate that has ruined the run may be too high still, and then it soon begins to do the same.
        again = returned and self._lrs.scale < 1 and fading >= FADING and signs.growth >= SUSPICIOUS_GROWTH and young
        if self._lower_lr:
            if collapsed or maimed or (again and behind):
                return self._cut("collapse", signs)
            if (stayed_up or leapt) and signs.growth >= SUSPICIOUS_GROWTH and not self._history.lr_is_proven():
                return self._cut("divergence", signs)
            rivals = len(self._history.trends) > 1  # their losses need never fall
            if signs.stalled and returned and not (rivals and watch.well):
                return Breakdown("divergence", signs.what, Trouble.DIVERGENCE)
        faded = fading >= FADED and signs.stalled
        # Any other dead end has an alert of its own.
        if collapsed or (
            watch.dead_end is None and not watch.given_up and (stayed_up or faded or (leapt and signs.spiked))
        ):
            if not watch.blamed_the_lr:
                self._messages.left_unproven("collapse" if collapsed or faded else "divergence", signs.what)
            watch.blamed_the_lr = True
            watch.given_up |= collapsed
        return None

    def _cut(self, kind: str, signs: Suspicion) -> Breakdown:
        finding = Finding(signs.what, self._lrs.factors(self._lrs.scale * BLIND_CUT), signs.loss, 0, kind)
        return Breakdown(kind, signs.what, Trouble.DIVERGENCE, finding=finding)
