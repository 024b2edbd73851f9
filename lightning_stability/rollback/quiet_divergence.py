"""Finding a divergence that never gets loud, because clipping tames it or the model saturates.

Cheap signs raise a suspicion. Training goes on while a few batches are gathered, and then trials decide. A run that
they clear goes on bit for bit as it would have.
"""

from dataclasses import dataclass, replace
from itertools import product

from lightning_stability.engine.step import Window
from lightning_stability.rollback.divergence import due_gain
from lightning_stability.rollback.history import GoodState, Suspicion
from lightning_stability.rollback.lr_search import NOTCH, TRIAL_STEPS, data_is_shifting, has_recovered, is_wasted
from lightning_stability.rollback.trials import RateTrials
from lightning_stability.state.health import Scan
from lightning_stability.state.learning_rates import RateScale
from lightning_stability.state.snapshots import Snapshot


@dataclass
class _Pause:
    """After a sign has come to nothing, it is passed over for a while, and for four times as long the next time.

    The pause ends early if the loss gets clearly worse, or the growth doubles.
    """

    length: int
    until: int = 0
    cleared: Suspicion | None = None

    def start(self, now: int, cleared: Suspicion) -> None:
        self.until, self.length, self.cleared = now + self.length, 4 * self.length, cleared

    def is_over(self, now: int, signs: Suspicion) -> bool:
        if now >= self.until or (cleared := self.cleared) is None:
            return True
        return signs.loss > cleared.loss + 0.25 * abs(cleared.loss) or signs.growth > 2 * cleared.growth


@dataclass(frozen=True)
class Finding:
    what: str
    scale: float
    trial_steps: int


class QuietDivergence:
    def __init__(self, rates: RateScale, good: GoodState, trials: RateTrials) -> None:
        self._rates = rates
        self._good = good
        self._trials = trials
        self._suspicion: Suspicion | None = None
        self._may_keep_rate = True
        self._close_calls = 0
        self._spikes, self._stalls = _Pause(8), _Pause(100)

    @property
    def busy(self) -> bool:
        return self._suspicion is not None

    def review(self, scan: Scan, *, may_keep_rate: bool) -> Suspicion | None:
        """Look for the signs. Return them only if no trial can follow them up."""
        if self.busy or (signs := self._good.suspicion(scan)) is None:
            return None
        now = self._good.clock
        spiked = signs.spiked and self._spikes.is_over(now, signs)
        stalled = signs.stalled and self._trials.could_beat(signs.loss) and self._stalls.is_over(now, signs)
        if not (spiked or stalled):
            return None
        if not self._trials.possible():
            return signs
        self._suspicion, self._may_keep_rate = replace(signs, spiked=spiked, stalled=stalled), may_keep_rate
        self._good.hold_target()
        self._trials.start_gathering()
        return None

    def accepted(self, window: Window) -> Finding | None:
        """With a finding, the snapshot to go back to is still held."""
        if self._suspicion is None or not self._trials.gather(window):
            return None
        suspicion, self._suspicion = self._suspicion, None
        finding, examined, close_calls = None, False, self._close_calls
        with self._trials.set_aside() as present:
            if (start := self._good.hold_target()) is not None and present is not None:
                finding = self._examine(suspicion, start, present)
            examined = (close_calls, self._close_calls) != (0, 1)  # the first close call is worth a second look
        if finding is None:
            self._good.release_target()
        if finding is None and examined:
            for pause, raised in ((self._spikes, suspicion.spiked), (self._stalls, suspicion.stalled)):
                if raised:
                    pause.start(self._good.clock, suspicion)
        return finding

    def drop(self) -> None:
        self._suspicion = None

    def _examine(self, suspicion: Suspicion, start: Snapshot, present: Snapshot) -> Finding | None:
        trials, rates, scale = self._trials, self._rates.scheduled(), self._rates.scale
        before = trials.steps
        baseline = trials.baseline(start)
        if self._good.stood_out(product(self._good.losses_are_from, baseline.losses), start):
            return None
        # Weights from early in a warm-up need not bear the rate of its end.
        rates_then = [min(then, now * scale) for then, now in zip(start.extras.rates, rates, strict=False)]
        repeats = suspicion.spiked and baseline.condemns(trials.train(start, rates_then, baseline.condemns, 1.0))
        if not repeats and not suspicion.stalled:
            return None
        reached = trials.losses_at(present)
        if not reached.complete or (not repeats and baseline.gain(reached) > 1.25 * due_gain(suspicion.growth)):
            return None
        keep = self._may_keep_rate and not repeats
        choice = trials.search(start, baseline, scale if keep else scale * NOTCH, may_keep_top=keep)
        if choice is None or choice.scale == scale or data_is_shifting(suspicion.level, choice.best, baseline):
            return None
        if is_wasted(reached, choice.best, baseline):
            proof = f"The loss is {reached.score:.3g}, where {TRIAL_STEPS} steps from before then reach"
            proof += f" {choice.best.score:.3g}."
        elif repeats and not has_recovered(reached, choice.best, baseline):
            proof = "A trial at the same rate spiked again, and one at a lower rate did not."
        else:
            self._close_calls += reached.score > choice.best.score + baseline.noise
            return None
        return Finding(f"{suspicion.what} {proof}", choice.scale, trials.steps - before)
