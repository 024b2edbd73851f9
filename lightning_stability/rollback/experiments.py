"""What trials are made to find out: whether a quiet divergence is real, and which learning rate to go on with.

A divergence stays quiet if clipping tames it, the model saturates, or it collapses. Training goes on while a few
batches are gathered to test its signs. A run that the trials clear goes on bit for bit as it would have.
"""

from dataclasses import KW_ONLY, dataclass
from itertools import product

from lightning_stability.rollback.collapse import CollapseWatch
from lightning_stability.rollback.divergence import BRISK_GROWTH, SLIGHT_GROWTH
from lightning_stability.rollback.escalation import Breakdown, LRPlan, Trouble
from lightning_stability.rollback.evidence import Examiner
from lightning_stability.rollback.history import History
from lightning_stability.rollback.lr_search import NOTCH, TRIAL_STEPS, Baseline, Factors, Trial
from lightning_stability.rollback.rules import Evidence
from lightning_stability.rollback.trials import LONG_TRIAL_STEPS, Laps, Trials
from lightning_stability.rollback.vitals import FADING
from lightning_stability.state.learning_rates import LearningRates
from lightning_stability.state.snapshots import Snapshot

_BOLD_RAISE = 10.0  # a lowered learning rate is searched anew only if this many times as much still learns
_WORTHWHILE_RAISE = 1.5  # a smaller one is within the noise of a search
_AMPLE_GAIN = 0.6  # of the loss, spares a run the search; merely learning how common each class is can gain nearly that
_SETTLED = 24  # steps: the first losses say too little for a long trial

_ONCE, _TWICE = Laps(LONG_TRIAL_STEPS, 1), Laps(LONG_TRIAL_STEPS, 2)
# A collapsed model has the loss of a plateau, which a sound one may take long to leave. It soon fits a few batches.
_BY_HEART, _SLOWLY_BY_HEART = Laps(4, 8), Laps(4, 16)


def find_scale(plan: LRPlan, trials: Trials, lrs: LearningRates, start: Snapshot) -> tuple[Factors, str] | None:
    """The factors to go on with after a pause, or in place of lowered ones, and the reason for them."""
    baseline, cut = trials.baseline(start), None
    if plan.owed is not None and not plan.tested:
        trial = trials.train(start, lrs.lowered(lrs.scheduled(), lrs.factors(plan.owed)), baseline.breaks)
        if trial.complete and not baseline.breaks(trial):
            return lrs.factors(plan.owed), "The learning rate from before the trouble did no harm in a trial."
    if plan.failed is not None:
        ruled_out = plan.tested or plan.owed is not None
        cut = trials.search(start, baseline, plan.failed * (NOTCH if ruled_out else 1), may_keep_top=not ruled_out)
    elif plan.owed is None:
        top = 1.0 if plan.collapsed is None else plan.collapsed * NOTCH
        bold = trials.train_at(start, lrs.factors(min(top, _BOLD_RAISE * lrs.scale)), baseline.rules_out)
        if baseline.is_beaten_by(bold):
            cut = trials.search(start, baseline, top, may_keep_top=plan.collapsed is None)
        cut = cut if cut is not None and min(cut.factors.values()) > _WORTHWHILE_RAISE * lrs.scale else None
    if cut is None:
        return None
    if cut.best.score > baseline.score - baseline.tolerance or not baseline.learned(cut.best):
        plan.doubt()
        return cut.factors, "No trial learned anything, so this is the least cut that keeps the loss from rising."
    outcome = f"from {baseline.score:.3g} to {cut.best.score:.3g}"
    return cut.factors, f"The best of several {TRIAL_STEPS}-step trials took the loss {outcome}."


@dataclass
class Suspicion:
    """Signs that are to be tested, until ``examine`` leaves them no longer ``undecided``."""

    lrs: LearningRates
    history: History
    watch: CollapseWatch
    trials: Trials
    examiner: Examiner
    evidence: Evidence
    _: KW_ONLY
    by_accident: bool  # if it is a collapse, the learning rate is not behind it
    may_keep_lr: bool
    undecided: bool = False
    _close_call: tuple[Baseline, Factors] | None = None  # that short trials cannot decide, and a long one can

    def examine(self) -> Breakdown | None:
        """Make trials on the batches that have been gathered, and return the breakdown that they confirm, if any."""
        failures, first_look = self.trials.failures, self._close_call is None
        found = self.trials.attempt_aside(self._short_trials if first_look else self._long_trial)
        close = first_look and self._close_call is not None
        if not (found or close) and self.trials.failures == failures:
            self.examiner.rest(self.evidence)
        # A close call gets a second look, unless its signs are those of the first steps, and will have passed by then.
        self.undecided = close and (self.history.age >= _SETTLED or self.evidence.reckless) and self.trials.gather_on()
        return found

    def _short_trials(self, present: Snapshot) -> Breakdown | None:
        if (start := self.history.hold_target()) is None:
            return None
        signs, trials, scale, dead = self.evidence, self.trials, self.lrs.scale, self.evidence.dead
        baseline = trials.baseline(start)
        if self.history.stood_out(product(self.history.trends, baseline.losses), start):
            return None
        # Weights from early in a warm-up need not bear the learning rate of its end.
        lrs = list(map(min, start.extras.lrs, self.lrs.lowered(self.lrs.scheduled())))
        repeats = signs.spiked and baseline.condemns(trials.train(start, lrs, baseline.condemns))
        ruined = repeats or dead
        fading = signs.fading and not signs.leapt  # an outlier kills some units at any learning rate
        reached = trials.own_losses()
        if not (ruined or signs.stalled or fading) or not reached.complete:
            return None
        if not (ruined or signs.reckless) and baseline.gain(reached) > _AMPLE_GAIN:
            return None
        keep = self.may_keep_lr and not (ruined or signs.fading)
        cut = trials.search(start, baseline, scale if keep else scale * NOTCH, may_keep_top=keep)
        if cut is None or cut.factors == self.lrs.factors():
            return None
        if not dead and baseline.data_is_shifting(signs.level, cut.best):
            return None
        # To stand still is no better than the run if its loss rises as it learns, as a policy's does.
        wasted = (ruined or baseline.learned(cut.best)) and baseline.is_wasted(reached, cut.best)
        # The present weights have just been trained on these batches, which flatters them. They must be behind even so.
        if wasted and baseline.is_wasted(trials.train(present, None), cut.best):
            mends = not dead or trials.train_at(start, cut.factors, passes=Laps(TRIAL_STEPS, 1)).dead_end is None
            return self._found(cut.factors, reached, cut.best) if mends else None
        if signs.growth < (SLIGHT_GROWTH if dead else BRISK_GROWTH):
            return None
        dead &= self.watch.fading >= FADING  # or it may be slow to start, and a lower learning rate would be slower
        if dead and (found := self._race(baseline, cut.factors, start, present, _BY_HEART)):
            return found
        # To be ahead of a few steps says little for a run that is losing ground, or that got there by leaps.
        telling = not (dead or signs.fading or signs.reckless or signs.loss > signs.level)
        if not (telling and baseline.has_recovered(reached, cut.best)):
            self._close_call = baseline, cut.factors
        return None

    def _long_trial(self, present: Snapshot) -> Breakdown | None:
        if (start := self.history.hold_target()) is None or self._close_call is None:
            return None
        baseline, factors = self._close_call
        own, long = self.trials.own_losses(), self.trials.train_at(start, factors, passes=_ONCE)
        if long.dead_end is None and baseline.is_overtaken(own, long):
            return self._found(factors, own, long)
        passes = _TWICE if self.watch.dead_end is None else _SLOWLY_BY_HEART
        return self._race(baseline, factors, start, present, passes) if self.watch.fading >= FADING else None

    def _race(
        self, baseline: Baseline, factors: Factors, start: Snapshot, present: Snapshot, passes: Laps
    ) -> Breakdown | None:
        """Batches that come again flatter a trial. So the run, with its head start, makes the same passes."""
        lowered = self.trials.train_at(start, factors, passes=passes)
        if not lowered.complete or lowered.dead_end is not None:
            return None  # no learning rate mends it
        own = self.trials.train_at(present, self.lrs.factors(), passes=passes)
        on = f" on {passes.batches} repeated batches"
        return self._found(factors, own, lowered, on) if baseline.is_overtaken(own, lowered) else None

    def _found(self, factors: Factors, run: Trial, trial: Trial, on: str = "") -> Breakdown:
        signs, trials = self.evidence, self.trials
        what = (
            f"{signs.what} A trial of {trial.length} steps from earlier weights, at a lower learning rate, reached "
            f"a loss of {trial.score:.3g}{on} where the run had {run.score:.3g}."
        )
        kind = "collapse" if signs.dead or signs.fading else "divergence"
        if kind == "collapse" and self.by_accident:
            return Breakdown(kind, what, Trouble.ACCIDENT)
        return Breakdown(kind, what, factors=factors, loss=trials.own_losses().score, trial_steps=trials.steps)
