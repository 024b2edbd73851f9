"""Finding a divergence that never gets loud, because clipping tames it, the model saturates, or it collapses.

Cheap signs raise a suspicion. Training goes on while a few batches are gathered, and then trials decide. A run that
they clear goes on bit for bit as it would have.
"""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from lightning_stability.rollback.collapse import CollapseWatch
from lightning_stability.rollback.divergence import BRISK_GROWTH, SLIGHT_GROWTH
from lightning_stability.rollback.escalation import Breakdown, Trouble
from lightning_stability.rollback.history import History
from lightning_stability.rollback.lr_search import NOTCH, TRIAL_STEPS, Baseline, Factors, Trial
from lightning_stability.rollback.rules import Evidence
from lightning_stability.rollback.trials import LONG_TRIAL_STEPS, Passes, Trials
from lightning_stability.rollback.vitals import FADING
from lightning_stability.state.learning_rates import LearningRates
from lightning_stability.state.snapshots import Snapshot

# After a sign has come to nothing, it is passed over for a while, since trials cost steps.
_RESTS = {"spiked": 8, "stalled": 100, "fading": 24, "dead": 100}  # steps, and four times as long each next time
_CLEARLY_WORSE, _GROWN_AGAIN = 0.25, 2.0  # a rise of the loss by this share, or this much more growth, ends the rest
_AMPLE_GAIN = 0.6  # of the loss, spares a run the search; merely learning how common each class is can gain nearly that
_SETTLED = 24  # steps: the first losses say too little for a long trial

_ONCE, _TWICE = Passes(LONG_TRIAL_STEPS, 1), Passes(LONG_TRIAL_STEPS, 2)
# A collapsed model has the loss of a plateau, which a sound one may take long to leave. It soon fits a few batches.
_BY_HEART, _SLOWLY_BY_HEART = Passes(4, 8), Passes(4, 16)


@dataclass
class _Rest:
    length: int
    until: int = 0
    cleared: Evidence | None = None

    def start(self, now: int, cleared: Evidence) -> None:
        self.until, self.length, self.cleared = now + self.length, 4 * self.length, cleared

    def is_over(self, now: int, signs: Evidence) -> bool:
        if now >= self.until or (cleared := self.cleared) is None:
            return True
        worse = signs.loss > cleared.loss + _CLEARLY_WORSE * abs(cleared.loss)
        return worse or signs.growth > _GROWN_AGAIN * cleared.growth


@dataclass(frozen=True)
class _CloseCall:
    """Short trials cannot tell whether these ``factors`` are better. A long one can, once there are batches for it."""

    baseline: Baseline
    factors: Factors


class QuietDivergence:
    """Tests one ``suspicion`` at a time, from ``begin`` until ``examine`` leaves it no longer ``undecided``."""

    def __init__(self, lrs: LearningRates, history: History, watch: CollapseWatch, trials: Trials) -> None:
        self._lrs, self._history, self._watch, self._trials = lrs, history, watch, trials
        self._rests = {sign: _Rest(length) for sign, length in _RESTS.items()}

    def worth_a_trial(self, evidence: Evidence) -> Evidence | None:
        """Those signs that have not lately come to nothing."""
        now = self._history.clock
        fresh: dict[str, Any] = {
            sign: getattr(evidence, sign) and rest.is_over(now, evidence) for sign, rest in self._rests.items()
        }
        fresh["stalled"] &= self._trials.could_beat(evidence.loss)
        return replace(evidence, **fresh) if any(fresh.values()) else None

    def begin(self, suspicion: Evidence, *, may_keep_lr: bool, by_accident: bool) -> None:
        """If it is a collapse ``by_accident``, the learning rate is not behind it."""
        self.suspicion, self._may_keep_lr, self.by_accident = suspicion, may_keep_lr, by_accident
        self._close_call: _CloseCall | None = None

    def examine(self) -> Breakdown | None:
        """Once the batches are gathered."""
        failures, self.undecided = self._trials.failures, False
        outcome = self._trials.attempt_aside(self._experiment)
        if isinstance(outcome, _CloseCall):
            # It gets a second look, unless its signs are those of the first few steps, and will have passed by then.
            settled = self._history.age >= _SETTLED or self.suspicion.reckless
            self._close_call, self.undecided = outcome, settled and self._trials.gather_on()
            return None
        if outcome is None and self._trials.failures == failures:
            for sign, rest in self._rests.items():
                if getattr(self.suspicion, sign):
                    rest.start(self._history.clock, self.suspicion)
        return outcome

    def _experiment(self, present: Snapshot) -> Breakdown | _CloseCall | None:
        if (start := self._history.hold_target()) is None:
            return None
        if self._close_call is None:
            return self._short_trials(start, present)
        return self._long_trial(self._close_call, start, present)

    def _short_trials(self, start: Snapshot, present: Snapshot) -> Breakdown | _CloseCall | None:
        suspicion, trials, scale, dead = self.suspicion, self._trials, self._lrs.scale, self.suspicion.dead
        baseline = trials.baseline(start)
        if self._history.stood_out(product(self._history.trends, baseline.losses), start):
            return None
        # Weights from early in a warm-up need not bear the learning rate of its end.
        lrs = list(map(min, start.extras.lrs, self._lrs.lowered(self._lrs.scheduled())))
        repeats = suspicion.spiked and baseline.condemns(trials.train(start, lrs, baseline.condemns))
        ruined = repeats or dead
        fading = suspicion.fading and not suspicion.leapt  # an outlier kills some units at any learning rate
        reached = trials.own_losses()
        if not (ruined or suspicion.stalled or fading) or not reached.complete:
            return None
        if not (ruined or suspicion.reckless) and baseline.gain(reached) > _AMPLE_GAIN:
            return None
        keep = self._may_keep_lr and not (ruined or suspicion.fading)
        cut = trials.search(start, baseline, scale if keep else scale * NOTCH, may_keep_top=keep)
        if cut is None or cut.factors == self._lrs.factors():
            return None
        if not dead and baseline.data_is_shifting(suspicion.level, cut.best):
            return None
        brisk = suspicion.growth >= (SLIGHT_GROWTH if dead else BRISK_GROWTH)
        # To stand still is no better than the run if its loss rises as it learns, as a policy's does.
        wasted = (ruined or baseline.learned(cut.best)) and baseline.is_wasted(reached, cut.best)
        # The present weights have just been trained on these batches, which flatters them. They must be behind even so.
        if wasted and baseline.is_wasted(trials.losses_at(present), cut.best):
            mends = not dead or trials.train_long(start, cut.factors, Passes(TRIAL_STEPS, 1)).dead_end is None
            return self._found(cut.factors, reached, cut.best) if mends else None
        call = _CloseCall(baseline, cut.factors)
        dead &= self._watch.fading >= FADING  # or it may be slow to start, and a lower learning rate would be slower
        if dead and brisk and (found := self._race(call, start, present, _BY_HEART)):
            return found
        ahead = baseline.has_recovered(reached, cut.best)
        # To be ahead of a few steps says little for a run that is losing ground, or that got there by leaps.
        telling = not (dead or suspicion.fading or suspicion.reckless or suspicion.loss > suspicion.level)
        return None if not brisk or (ahead and telling) else call

    def _long_trial(self, call: _CloseCall, start: Snapshot, present: Snapshot) -> Breakdown | None:
        own, long = self._trials.own_losses(), self._trials.train_long(start, call.factors, _ONCE)
        if long.dead_end is None and call.baseline.is_overtaken(own, long):
            return self._found(call.factors, own, long)
        if self._watch.fading < FADING:
            return None
        return self._race(call, start, present, _TWICE if self._watch.dead_end is None else _SLOWLY_BY_HEART)

    def _race(self, call: _CloseCall, start: Snapshot, present: Snapshot, passes: Passes) -> Breakdown | None:
        """Batches that come again flatter a trial. So the run, with its head start, makes the same passes."""
        lowered = self._trials.train_long(start, call.factors, passes)
        if not lowered.complete or lowered.dead_end is not None:
            return None  # no learning rate mends it
        own = self._trials.train_long(present, self._lrs.factors(), passes)
        if not call.baseline.is_overtaken(own, lowered):
            return None
        return self._found(call.factors, own, lowered, f" on {passes.batches} repeated batches")

    def _found(self, factors: Factors, run: Trial, trial: Trial, on: str = "") -> Breakdown:
        suspicion, trials = self.suspicion, self._trials
        what = (
            f"{suspicion.what} A trial of {trial.length} steps from earlier weights, at a lower learning rate, reached "
            f"a loss of {trial.score:.3g}{on} where the run had {run.score:.3g}."
        )
        kind = "collapse" if suspicion.dead or suspicion.fading else "divergence"
        if kind == "collapse" and self.by_accident:
            return Breakdown(kind, what, Trouble.ACCIDENT)
        return Breakdown(kind, what, factors=factors, loss=trials.own_losses().score, trial_steps=trials.steps)
