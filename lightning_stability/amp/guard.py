"""``AMPOverflowGuard`` during a fit."""

from dataclasses import asdict
from typing import Any

import torch

from lightning_stability.amp.fallback import ForwardOverflow, Wider, WiderPrecision
from lightning_stability.amp.loss_scale import ClimbBack, Fallback, SkipShare
from lightning_stability.amp.precision import doubtful_setting, faint_share, impossible_setting, lost_share
from lightning_stability.amp.rounding import RoundedUpdates
from lightning_stability.compat.precision import scaler_of
from lightning_stability.diagnosis.faults import Fault, NumericalError
from lightning_stability.engine.bad_batches import BadBatches
from lightning_stability.engine.guard import Guard, Stop, Verdict
from lightning_stability.engine.skips import SkipBudget
from lightning_stability.engine.step import Step
from lightning_stability.incidents.incident import compose
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.replay.rerun import Change
from lightning_stability.replay.runner import Runner
from lightning_stability.state.health import Health
from lightning_stability.state.saved import OnRestore, Saved
from lightning_stability.tensors.gradient_stats import GradientStats
from lightning_stability.util.quoting import quote

_UNDERFLOW_SHARE = 0.2  # of the gradients; a few tensors that underflow are usual, and harmless
_UNDERFLOW_EVERY, _UNDERFLOW_FIRST = 100, 10  # steps; by the first look, the scaler has found its scale


class OverflowGuard(Guard):
    """For any 16-bit precision. Only ``16-mixed`` has a scale to look after, and a wider precision to go to.

    Args:
        health: Only where nothing can roll back. This guard then stops a broken run, and keeps the skip budget.
    """

    order = 4

    def __init__(
        self,
        runner: Runner,
        reporter: Reporter,
        bad_batches: BadBatches,
        health: Health | None,
        fallback: Wider,
    ) -> None:
        self._runner, self._reporter, self._bad_batches, self._health = runner, reporter, bad_batches, health
        trainer = self._trainer = runner.trainer
        self._scaler, self._floor = scaler_of(trainer), runner.lowest_loss_scale
        self._mixed = trainer.precision == "16-mixed"
        self._wider = WiderPrecision(runner, reporter, bad_batches, fallback)
        self._rounding = RoundedUpdates(trainer, runner.ranks, runner.lrs, reporter)
        self._skips = SkipBudget(0, 1) if health is None else bad_batches.skips  # if not its own, only stored
        self._skips.clock = lambda: self._clock
        self._climb, self._share = ClimbBack(), SkipShare()
        self._clock = 0
        self._underflow_reported = False
        bad_batches.examines_every_overflow = True

    def start(self, state: dict[str, Any] | None) -> Stop | None:
        if state:
            self._clock, self._skips.budget.recent = state["clock"], state["skips"]
            self._climb, self._share = ClimbBack(**state["climb"]), SkipShare(**state["share"])
            self._skips.trained = self._share.any_update
            self._underflow_reported = state["underflow_reported"]
            self._rounding.checked = state.get("rounding_checked", False)
            if self._mixed and self._wider.allowed:
                self._wider.plan = Fallback(**state["fallback"])
                self._wider.apply()
        problem = impossible_setting(self._trainer, scaled=self._scaler is not None)
        if not problem and (doubt := doubtful_setting(self._trainer)):
            self._reporter.report("invalid_precision_setting", "alert", compose(doubt[0], try_=doubt[1]), {})
        if self._scaler is not None and (scale := self._scaler.get_scale()) < self._floor:
            self._scaler.load_state_dict({**self._scaler.state_dict(), "scale": self._floor})
            self._climb.overflowed(self._floor, at_floor=True)
            message = (
                f"the loss scale had sunk to {scale:g} before this fit. It is lifted to {self._floor:g} to recover."
            )
            self._reporter.report("collapsed_loss_scale", "alert", message, {"loss_scale": scale})
        return Stop("invalid_precision_setting", *problem, save=False) if problem else None

    def state_dict(self) -> dict[str, Any]:
        return {
            "clock": self._clock,
            "skips": list(self._skips.budget.recent),
            "climb": asdict(self._climb),
            "fallback": asdict(self._wider.plan),
            "share": asdict(self._share),
            "underflow_reported": self._underflow_reported,
            **({"rounding_checked": True} if self._rounding.checked else {}),
        }

    def save(self) -> Saved:
        return OnRestore(self._rounding.start_again)

    def close(self) -> None:
        self._wider.close()

    def adjust(self, stats: GradientStats) -> None:
        if self._rounding.due and stats.parameters:
            self._rounding.before_update()

    def accepted(self, step: Step) -> None:
        if self._rounding.due:
            self._rounding.after_update()
        scaled = [stats for stats in step.gradient_stats if stats.loss_scale is not None and stats.parameters]
        if self._wider.plan.wide:
            if scaled:
                self._set_scale(scaled[0].loss_scale)  # kept as it is, for the return to fp16
            self._wider.retry_fp16(self._clock)
        elif step.overflows and self._scaler is not None:  # which has skipped the update and lowered its scale
            at_floor = self._scaler.get_scale() <= self._floor
            self._climb.overflowed(step.overflows[-1].loss_scale or 0.0, at_floor=at_floor)
            self._set_scale(self._floor if at_floor else None)
        elif scaled:
            self._set_scale(self._climb.succeeded(scaled[0].loss_scale or 0.0, max(r.norm for r in scaled)))
            if self._clock % _UNDERFLOW_EVERY == _UNDERFLOW_FIRST:
                self._look_for_underflow(scaled)
        self._count(step, skipped=bool(step.overflows))

    def classify_error(self, step: Step, error: Exception) -> Fault | None:
        overflowed = "Half without overflow" in str(error)  # `masked_fill(m, -1e9)`
        return NumericalError(quote(error), error=error) if overflowed and self._in_fp16 else None

    def examine_overflow(self, step: Step) -> None:
        """It is the loss scale's. Step schedulers wait for the optimizers that made no update."""
        updated = {stats.optimizer for stats in step.gradient_stats if stats.finite}
        step.held = [self._trainer.optimizers[r.optimizer] for r in step.overflows if r.optimizer not in updated]

    def on_fault(self, step: Step, fault: Fault) -> Verdict | None:
        if not fault.numerical:
            return None
        self._count(step, skipped=True)
        if self._scaler is not None and (scale := self._scaler.get_scale()) <= self._floor:
            self._climb.overflowed(scale, at_floor=True)
        if self._health is not None and (step.interrupted or (scan := self._health.scan()).broken):
            damage = "an update was cut short" if step.interrupted else scan.describe()
            advice = "add NaNRollback, which restores earlier weights, and resume from a checkpoint."
            why = f"{fault.describe()} The state is broken: {damage}."
            return Stop("nonfinite_state", why, advice, error=fault.error, save=False)
        return self._bad_batches.on_fault(step, self._wider.explain(fault)) if self._in_fp16 else None

    def skipped(self, step: Step, fault: Fault) -> None:
        if isinstance(fault, ForwardOverflow) and fault.diagnosis is not None:
            self._wider.overflowed(fault.diagnosis, self._clock)

    @property
    def _in_fp16(self) -> bool:
        return self._mixed and not self._wider.plan.wide

    def _set_scale(self, scale: float | None) -> None:
        if scale is not None and self._scaler is not None:
            self._scaler.update(new_scale=float(scale))

    def _look_for_underflow(self, gradient_stats: list[GradientStats]) -> None:
        if self._underflow_reported or self._climb.climbing or max(map(faint_share, gradient_stats)) < _UNDERFLOW_SHARE:
            return
        scale = gradient_stats[0].loss_scale or 1.0
        narrow = self._runner.replay_batch(Change(loss_scale=scale / self._trainer.accumulate_grad_batches))
        wide = self._runner.replay_batch(Change(dtype=torch.float32))
        if narrow is None or wide is None or not (narrow.is_sound() and wide.is_sound()):
            return
        share = min(
            self._runner.ranks.gather(max(map(lost_share, narrow.gradient_stats, wide.gradient_stats), default=0))
        )
        if share >= _UNDERFLOW_SHARE:
            self._underflow_reported = True
            message = compose(
                f"{share:.0%} of the gradients underflow to zero in fp16 at a loss scale of {scale:g}, so those "
                "weights are not learning.",
                try_='use precision="bf16-mixed", a higher initial scale, or a loss that is not so small.',
            )
            self._reporter.report("gradient_underflow", "alert", message, {"share": share})

    def _count(self, step: Step, *, skipped: bool) -> None:
        self._clock += 1
        share = self._share
        if share.observe(skipped):
            message = compose(
                f"{share.share:.0%} of the last {len(share.skipped)} steps made no update, for overflows or "
                "bad batches.",
                try_='look at any skip incidents. With none, use precision="bf16-mixed" or a longer growth_interval.',
            )
            self._reporter.report("frequent_overflows", "alert", message, {"share": share.share})
        if step.logged:
            metrics = {"overflow_rate": share.share, "precision_fallback": self._wider.plan.wide}
            if self._scaler is not None:  # asking the scaler would wait for the device, so a good step gives its own
                used = step.gradient_stats[-1].loss_scale if step.gradient_stats and not skipped else None
                metrics = {"loss_scale": used or self._scaler.get_scale(), **metrics}
            self._reporter.log_metrics(metrics)
