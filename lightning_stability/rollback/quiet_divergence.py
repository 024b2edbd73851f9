"""Finding a divergence that never gets loud, because clipping tames it or the model saturates.

Cheap signs raise a suspicion. Training goes on while a few batches are gathered, and then trials decide. A run that
they clear goes on bit for bit as it would have.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from lightning_stability.rollback.divergence import due_gain
from lightning_stability.rollback.history import History, Suspicion
from lightning_stability.rollback.lr_search import NOTCH, TRIAL_STEPS, data_is_shifting, has_recovered, is_wasted
from lightning_stability.rollback.trials import Trials
from lightning_stability.state.health import Scan
from lightning_stability.state.learning_rates import LearningRates
from lightning_stability.state.snapshots import Snapshot

# After a sign has come to nothing, it is passed over for a while, since trials cost steps.
_REST_AFTER_A_SPIKE, _REST_AFTER_A_STALL = 8, 100  # steps, and four times as long each next time
_CLEARLY_WORSE, _GROWN_AGAIN = 0.25, 2.0  # a rise of the loss by this share, or this much more growth, ends the rest
_AMPLE_GAIN = 1.25  # times the gain that is due for the growth: a run that has got so far needs no search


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
    """The learning rate is too high, and trials have found a better ``scale``."""

    what: str
    scale: float
    trial_steps: int


class QuietDivergence:
    def __init__(self, lrs: LearningRates, history: History, trials: Trials) -> None:
        self._lrs, self._history, self._trials = lrs, history, trials
        self._close_calls = 0
        self._spikes, self._stalls = _Rest(_REST_AFTER_A_SPIKE), _Rest(_REST_AFTER_A_STALL)

    def signs(self, scan: Scan) -> Suspicion | None:
        """Those that have not lately come to nothing."""
        if (signs := self._history.suspicion(scan)) is None:
            return None
        now = self._history.clock
        spiked = signs.spiked and self._spikes.is_over(now, signs)
        stalled = signs.stalled and self._trials.could_beat(signs.loss) and self._stalls.is_over(now, signs)
        return replace(signs, spiked=spiked, stalled=stalled) if spiked or stalled else None

    def examine(self, suspicion: Suspicion, *, may_keep_lr: bool) -> Finding | None:
        """Once the batches are gathered."""
        close_calls, failures = self._close_calls, self._trials.failures
        finding = self._trials.attempt_aside(partial(self._examine, suspicion, may_keep_lr))
        cleared = finding is None and self._trials.failures == failures
        if cleared and (close_calls, self._close_calls) != (0, 1):  # the first close call gets a second look
            for rest, raised in ((self._spikes, suspicion.spiked), (self._stalls, suspicion.stalled)):
                if raised:
                    rest.start(self._history.clock, suspicion)
        return finding

    def _examine(self, suspicion: Suspicion, may_keep_lr: bool, present: Snapshot) -> Finding | None:
        if (start := self._history.hold_target()) is None:
            return None
        trials, scale, before = self._trials, self._lrs.scale, self._trials.steps
        baseline = trials.baseline(start)
        if self._history.stood_out(product(self._history.trends, baseline.losses), start):
            return None
        # Weights from early in a warm-up need not bear the learning rate of its end.
        lrs = [min(then, now * scale) for then, now in zip(start.extras.lrs, self._lrs.scheduled(), strict=False)]
        repeats = suspicion.spiked and baseline.condemns(trials.train(start, lrs, baseline.condemns, 1.0))
        if not repeats and not suspicion.stalled:
            return None
        reached = trials.losses_at(present)
        if not reached.complete or (not repeats and baseline.gain(reached) > _AMPLE_GAIN * due_gain(suspicion.growth)):
            return None
        keep = may_keep_lr and not repeats
        choice = trials.search(start, baseline, scale if keep else scale * NOTCH, may_keep_top=keep)
        if choice is None or choice.scale == scale or data_is_shifting(suspicion.level, choice.best, baseline):
            return None
        if is_wasted(reached, choice.best, baseline):
            proof = f"The loss is {reached.score:.3g}, where {TRIAL_STEPS} steps from before then reach"
            proof += f" {choice.best.score:.3g}."
        elif repeats and not has_recovered(reached, choice.best, baseline):
            proof = "A trial at the same learning rate spiked again, and one at a lower one did not."
        else:
            self._close_calls += reached.score > choice.best.score + baseline.noise
            return None
        return Finding(f"{suspicion.what} {proof}", choice.scale, trials.steps - before)
