"""Finding a divergence that never gets loud, because clipping tames it, the model saturates, or it collapses.

Cheap signs raise a suspicion. Training goes on while a few batches are gathered, and then trials decide. A run that
they clear goes on bit for bit as it would have.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, TypeVar

from lightning_stability.rollback.collapse import CollapseWatch
from lightning_stability.rollback.divergence import BRISK_GROWTH, SLIGHT_GROWTH
from lightning_stability.rollback.history import History, Suspicion
from lightning_stability.rollback.lr_search import (
    BY_HEART,
    NOTCH,
    ONCE,
    SLOWLY_BY_HEART,
    TRIAL_STEPS,
    TWICE,
    Baseline,
    Factors,
    Passes,
    Trial,
    data_is_shifting,
    has_recovered,
    is_overtaken,
    is_wasted,
)
from lightning_stability.rollback.trials import Trials
from lightning_stability.rollback.vitals import FADING
from lightning_stability.state.health import Scan
from lightning_stability.state.learning_rates import LearningRates
from lightning_stability.state.snapshots import Snapshot

T = TypeVar("T")

# After a sign has come to nothing, it is passed over for a while, since trials cost steps.
_RESTS = {"spiked": 8, "stalled": 100, "fading": 24, "dead": 100}  # steps, and four times as long each next time
_CLEARLY_WORSE, _GROWN_AGAIN = 0.25, 2.0  # a rise of the loss by this share, or this much more growth, ends the rest
_AMPLE_GAIN = 0.6  # of the loss, spares a run the search; merely learning how common each class is can gain nearly that
_MOST_CUTS = 2  # for a model that collapses each time: the fault is then elsewhere
_SETTLED = 24  # steps: the first losses say too little for a long trial


@dataclass
class _Rest:
    length: int
    until: int = 0
    cleared: Suspicion | None = None

    def start(self, now: int, cleared: Suspicion) -> None:
        self.until, self.length, self.cleared = now + self.length, 4 * self.length, cleared

    def is_over(self, now: int, signs: Suspicion) -> bool:
        if now >= self.until or (cleared := self.cleared) is None:
            return True
        worse = signs.loss > cleared.loss + _CLEARLY_WORSE * abs(cleared.loss)
        return worse or signs.growth > _GROWN_AGAIN * cleared.growth


@dataclass(frozen=True)
class Finding:
    """The run must go back, and on at these ``factors``, from a ``loss`` that they are to beat.

    ``kind`` becomes the incident's.
    """

    what: str
    factors: Factors
    loss: float
    trial_steps: int
    kind: str = "divergence"


@dataclass(frozen=True)
class CloseCall:
    """Short trials cannot tell. ``settle`` does, once there are batches for a long one."""

    settle: Callable[[], Finding | None]


class QuietDivergence:
    def __init__(self, lrs: LearningRates, history: History, watch: CollapseWatch, trials: Trials) -> None:
        self._lrs, self._history, self._watch, self._trials = lrs, history, watch, trials
        self._rests = {sign: _Rest(length) for sign, length in _RESTS.items()}
        self._steps_before = 0  # of trials, when the suspicion in hand was first examined

    def signs(self, scan: Scan, *, untried: bool = False) -> Suspicion | None:
        """Gradients fade in healthy runs too, so that counts only if weights grow briskly or the loss is up."""
        watch, trends = self._watch, self._history.trends.values()
        if (signs := self._history.suspicion(scan, in_any_case=not watch.well, untried=untried)) is None:
            return None
        dead = not watch.well and watch.dead_end is not None
        climbs = any(
            t.has_outgrown_its_start or (untried and t.has_only_climbed and t.is_high(t.median)) for t in trends
        )
        if climbs and not (dead or signs.reckless):
            return None
        if watch.well:
            return signs
        # One tensor that grows alone upsets the shares too, and no learning rate is behind that.
        if not (dead or signs.brisk or (signs.blocks_up and not self._history.one_outgrew_the_rest(scan))):
            return signs
        what = f"{watch.describe()} {signs.what}" if signs.brisk else watch.describe()
        mendable = watch.dead_end is not None and watch.dead_end.input_size is None and len(watch.cuts) < _MOST_CUTS
        return replace(signs, what=what, fading=not dead, dead=mendable)

    def worth_a_trial(self, signs: Suspicion) -> Suspicion | None:
        """Those signs that have not lately come to nothing."""
        now = self._history.clock
        fresh: dict[str, Any] = {
            name: getattr(signs, name) and rest.is_over(now, signs) for name, rest in self._rests.items()
        }
        fresh["stalled"] &= self._trials.could_beat(signs.loss)
        return replace(signs, **fresh) if any(fresh.values()) else None

    def examine(self, suspicion: Suspicion, *, may_keep_lr: bool) -> Finding | CloseCall | None:
        """Once the batches are gathered."""
        self._steps_before = self._trials.steps
        outcome = self._attempt(suspicion, partial(self._examine, suspicion, may_keep_lr))
        too_early = isinstance(outcome, CloseCall) and self._history.age < _SETTLED
        # It gets a second look, unless its signs are those of the first few steps, and will have passed by then.
        return None if too_early and not suspicion.reckless else outcome

    def _attempt(self, suspicion: Suspicion, experiment: Callable[[Snapshot], T]) -> T | None:
        failures = self._trials.failures
        outcome = self._trials.attempt_aside(experiment)
        if outcome is None and self._trials.failures == failures:
            for sign, rest in self._rests.items():
                if getattr(suspicion, sign):
                    rest.start(self._history.clock, suspicion)
        return outcome

    def _examine(self, suspicion: Suspicion, may_keep_lr: bool, present: Snapshot) -> Finding | CloseCall | None:
        if (start := self._history.hold_target()) is None:
            return None
        trials, scale, dead = self._trials, self._lrs.scale, suspicion.dead
        baseline = trials.baseline(start)
        if self._history.stood_out(product(self._history.trends, baseline.losses), start):
            return None
        # Weights from early in a warm-up need not bear the learning rate of its end.
        lrs = list(map(min, start.extras.lrs, self._lrs.lowered(self._lrs.scheduled())))
        repeats = suspicion.spiked and baseline.condemns(trials.train(start, lrs, baseline.condemns))
        fading = suspicion.fading and not suspicion.leapt  # an outlier kills some units at any learning rate
        if not (repeats or suspicion.stalled or fading or dead):
            return None
        reached = trials.own_losses()
        if not reached.complete or (
            not (repeats or dead or suspicion.reckless) and baseline.gain(reached) > _AMPLE_GAIN
        ):
            return None
        keep = may_keep_lr and not (repeats or dead or suspicion.fading)
        cut = trials.search(start, baseline, scale if keep else scale * NOTCH, may_keep_top=keep)
        if cut is None or cut.factors == self._lrs.factors():
            return None
        if not dead and data_is_shifting(suspicion.level, cut.best, baseline):
            return None
        brisk = suspicion.growth >= (SLIGHT_GROWTH if dead else BRISK_GROWTH)
        # To stand still is no better than the run if its loss rises as it learns, as a policy's does.
        shown = baseline.learned(cut.best) or repeats or dead
        # The present weights have just been trained on these batches, which flatters them. They must be behind even so.
        wasted = shown and is_wasted(reached, cut.best, baseline)
        if wasted and is_wasted(trials.losses_at(present), cut.best, baseline):
            mends = not dead or trials.train_long(start, cut.factors, Passes(TRIAL_STEPS, 1)).dead_end is None
            return self._finding(suspicion, cut.factors, reached, cut.best) if mends else None
        dead &= self._watch.fading >= FADING  # or it may be slow to start, and a lower learning rate would be slower
        if dead and brisk and (found := self._race(suspicion, baseline, cut.factors, start, present, BY_HEART)):
            return found
        ahead = has_recovered(reached, cut.best, baseline)
        # To be ahead of a few steps says little for a run that is losing ground, or that got there by leaps.
        telling = not (dead or suspicion.fading or suspicion.reckless or suspicion.loss > suspicion.level)
        if not brisk or (ahead and telling):
            return None
        return CloseCall(partial(self._attempt, suspicion, partial(self._settle, suspicion, baseline, cut.factors)))

    def _settle(self, suspicion: Suspicion, baseline: Baseline, factors: Factors, present: Snapshot) -> Finding | None:
        if (start := self._history.hold_target()) is None:
            return None
        own, long = self._trials.own_losses(), self._trials.train_long(start, factors, ONCE)
        if long.dead_end is None and is_overtaken(own, long, baseline):
            return self._finding(suspicion, factors, own, long)
        if self._watch.fading < FADING:
            return None
        passes = TWICE if self._watch.dead_end is None else SLOWLY_BY_HEART
        return self._race(suspicion, baseline, factors, start, present, passes)

    def _race(
        self,
        suspicion: Suspicion,
        baseline: Baseline,
        factors: Factors,
        start: Snapshot,
        present: Snapshot,
        passes: Passes,
    ) -> Finding | None:
        """Batches that come again flatter a trial. So the run, with its head start, makes the same passes."""
        lowered = self._trials.train_long(start, factors, passes)
        if not lowered.complete or lowered.dead_end is not None:
            return None  # no learning rate mends it
        own = self._trials.train_long(present, self._lrs.factors(), passes)
        if not is_overtaken(own, lowered, baseline):
            return None
        return self._finding(suspicion, factors, own, lowered, f" on {passes.batches} repeated batches")

    def _finding(self, suspicion: Suspicion, factors: Factors, run: Trial, trial: Trial, on: str = "") -> Finding:
        what = (
            f"{suspicion.what} A trial of {trial.length} steps from earlier weights, at a lower learning rate, reached "
            f"a loss of {trial.score:.3g}{on} where the run had {run.score:.3g}."
        )
        kind = "collapse" if suspicion.dead or suspicion.fading else "divergence"
        return Finding(what, factors, self._trials.own_losses().score, self._trials.steps - self._steps_before, kind)
