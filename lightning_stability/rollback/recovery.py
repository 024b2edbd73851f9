"""When the learning rate is lowered, by how much, and when it is given back."""

from lightning_stability.compat.logs import logs_this_step
from lightning_stability.engine.engine import GuardedStep
from lightning_stability.engine.step import Window
from lightning_stability.incidents.incident import Detail, compose
from lightning_stability.rollback.escalation import BLIND_CUT, RatePlan, Trouble
from lightning_stability.rollback.history import GoodState
from lightning_stability.rollback.lr_search import NOTCH, TRIAL_STEPS
from lightning_stability.rollback.patience import Patience
from lightning_stability.rollback.trials import RateTrials
from lightning_stability.state.snapshots import Snapshot

_LONGEST_WAIT = 100  # steps to wait for a bad stretch of data to pass


class RateKeeper:
    """After a rollback that the rate may be behind, the run idles until enough batches are at hand to measure one."""

    def __init__(
        self, step: GuardedStep, good: GoodState, trials: RateTrials, patience: Patience, *, allowed: bool
    ) -> None:
        self._step = step
        self._rates = step.rates
        self._good = good
        self._trials = trials
        self._patience = patience
        self.allowed = allowed
        self.plan = RatePlan()
        self._configured = step.rates.configured()
        self._gathering_since: int | None = None

    def follow(self, plan: RatePlan) -> None:
        self.plan, self._gathering_since = plan, None
        if not self.allowed:  # the checkpoint may be from a run that was idling, and about to measure a rate
            plan.failed = None
        self._idle(plan.failed is not None)

    @property
    def busy(self) -> bool:
        return self._gathering_since is not None or self.plan.failed is not None

    def after_rollback(self, trouble: Trouble, *, returned: bool, proven: bool) -> str | None:
        """Lower the rate if it is under suspicion, and return a sentence that says so."""
        self._gathering_since = None
        plan, rates = self.plan, self._rates
        plan.begin(returned=returned, proven=proven)
        if not self.allowed:
            return None
        measurable = self._trials.possible()
        untried = measurable and trouble is Trouble.DIVERGENCE and not proven
        if not (returned or untried or plan.failed is not None):
            return None
        plan.suspect(rates.scale, trouble)
        if not measurable:
            self._set((plan.failed or rates.scale) * BLIND_CUT)
            return f"The trouble has returned, so the learning rate is now {rates.scale:.3g}x the scheduled one."
        self._idle(True)
        self._start_gathering()
        return f"Training idles for {TRIAL_STEPS} ordinary batches, on which a learning rate is then measured."

    def adopt(self, scale: float, *, returned: bool, proven: bool) -> None:
        """Go on at a scale that was measured before the rollback."""
        self.plan.begin(returned=returned, proven=proven)
        self.plan.suspect(self._rates.scale, Trouble.DIVERGENCE)
        self._set(scale)

    def accepted(self, window: Window) -> None:
        plan, clock = self.plan, self._good.clock
        if self._gathering_since is None:
            if plan.failed is not None or (self.allowed and self._rates.scale < 1 and clock >= plan.due):
                self._look_again()
        elif self._gather(window, patient=clock - self._gathering_since < _LONGEST_WAIT):
            self._gathering_since = None
            self._measure()
        if self._rates.scale != 1 and logs_this_step(self._step.trainer):
            self._step.reporter.log_metrics({"lr_scale": self._rates.scale})

    def finish(self) -> None:
        if self._rates.idle:
            message = compose(
                "the fit ended before a learning rate could be measured. It has idled since the last rollback, so the "
                "weights are those that were restored.",
                try_=f"train for longer, as measuring takes {TRIAL_STEPS} ordinary steps; or configure a lower rate.",
            )
            self._step.reporter.report("learning_rate", "alert", message, {})

    def advice(self, scale: float) -> str:
        factor = f"multiply the learning rate by {scale:.3g}"
        if len(self._configured) == 1:
            return f"next time, configure a learning rate of {self._configured[0] * scale:.3g} ({factor})."
        rates = ", ".join(f"{rate * scale:.3g}" for rate in self._configured[:4])
        return f"next time, {factor} in every group, to {rates}{' and so on' * (len(self._configured) > 4)}."

    def details(self, scale: float) -> dict[str, Detail]:
        return {"suggested_lr": self._configured[0] * scale} if self._configured else {}

    def _idle(self, idle: bool) -> None:
        self._rates.idle = idle
        if idle:
            self._patience.pause()
        else:
            self._patience.resume()

    def _start_gathering(self) -> None:
        self._gathering_since = self._good.clock
        self._trials.start_gathering()

    def _gather(self, window: Window, *, patient: bool) -> bool:
        start = self._good.hold_target() if patient and self.plan.failed is not None else None
        if start is not None and self._good.stood_out([(r.optimizer, r.loss) for r in window.readings], start):
            return False
        return self._trials.gather(window)

    def _look_again(self) -> None:
        if self._trials.possible():
            self._start_gathering()
        elif self.plan.failed is not None:  # resumed in the middle of idling
            self._change(self.plan.failed * BLIND_CUT, "No trial could be made.")
        elif self.plan.owed is not None:
            self._change(self.plan.owed, "The trouble has not come back.")
        else:
            self.plan.wait(self._good.clock)

    def _measure(self) -> None:
        plan, trials, before = self.plan, self._trials, self._trials.steps
        found = None
        # Idle steps leave the weights as they are, but not the optimizer's moments or BatchNorm's statistics.
        with trials.set_aside() if plan.failed is None else trials.from_the_target() as start:
            found = None if start is None else self._find_scale(start)
        if found is not None:
            self._change(*found, trial_steps=trials.steps - before)
        elif plan.failed is not None:
            plan.doubt()
            self._change(plan.failed * BLIND_CUT, "Trials could not tell which rate is best.")
        else:
            plan.wait(self._good.clock)

    def _find_scale(self, start: Snapshot) -> tuple[float, str] | None:
        plan, trials = self.plan, self._trials
        baseline = trials.baseline(start)
        scale, scheduled = self._rates.scale, self._rates.scheduled()
        if plan.owed is not None and not plan.tested:
            trial = trials.train(start, scheduled, baseline.breaks, plan.owed)
            if trial.complete and not baseline.breaks(trial):
                return plan.owed, "The rate from before the trouble did no harm in a trial."
        if plan.failed is not None:
            ruled_out = plan.tested or plan.owed is not None
            top = plan.failed * NOTCH if ruled_out else plan.failed
            choice = trials.search(start, baseline, top, may_keep_top=not ruled_out)
        elif plan.owed is None and baseline.is_beaten_by(
            trials.train(start, self._good.coming_rates(), baseline.rules_out, min(1.0, 10 * scale))
        ):
            choice = trials.search(start, baseline, 1.0, may_keep_top=True)
            choice = choice if choice is not None and choice.scale > 1.5 * scale else None
        else:
            return None
        if choice is None:
            return None
        if choice.best.score > baseline.score - baseline.tolerance:
            plan.doubt()
        outcome = f"from {baseline.score:.3g} to {choice.best.score:.3g}"
        return choice.scale, f"The best of several {TRIAL_STEPS}-step trials took the loss {outcome}."

    def _set(self, scale: float) -> None:
        self.plan.settle(scale, self._good.clock)
        self._idle(False)
        self._rates.rescale(scale)

    def _change(self, scale: float, why: str, *, trial_steps: int = 0) -> None:
        self._set(scale)
        details: dict[str, Detail] = {"lr_scale": scale, "trial_steps": trial_steps}
        if scale == 1:
            message = f"the learning rate is back at the scheduled one. {why}"
        else:
            passing = self.plan.owed is not None
            advice = "it is raised again if the trouble passes. If not: " * passing + self.advice(scale)
            message = compose(f"the learning rate is now {scale:.3g}x the scheduled one. {why}", try_=advice)
            details |= self.details(scale)
        self._step.reporter.report("learning_rate", "rescale", message, details)
        self._step.reporter.log_metrics({"lr_scale": scale})
