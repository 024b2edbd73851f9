"""``AMPOverflowGuard`` during a fit."""

from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from torch import nn

from lightning_stability.amp.loss_scale import ClimbBack, Fallback, SkipShare
from lightning_stability.amp.precision import (
    FirstOverflow,
    doubtful_setting,
    faint_share,
    impossible_setting,
    lost_share,
)
from lightning_stability.amp.rounding import RoundedUpdates
from lightning_stability.compat.logs import logs_this_step
from lightning_stability.compat.precision import autocasting_to, loss_scale_of, scaler_of
from lightning_stability.diagnosis.investigator import Diagnosis
from lightning_stability.engine.bad_batches import BadBatches, raised
from lightning_stability.engine.engine import GuardedStep
from lightning_stability.engine.guard import Fault, Guard
from lightning_stability.engine.skips import Skips, default_max_skips
from lightning_stability.engine.step import Window
from lightning_stability.incidents.incident import compose
from lightning_stability.rollback.guard import RollbackGuard
from lightning_stability.state.health import Health
from lightning_stability.tensors.norms import Reading
from lightning_stability.util.budget import Budget

Wider = Literal["auto", "bf16", "fp32", "none"]

_UNDERFLOW_SHARE = 0.2
_WIDEN = 'normalise that module\'s inputs, run it outside autocast, or use precision="bf16-mixed".'
_SKIP_WINDOW = 400  # steps, as in NaNRollback


def wider_dtype(choice: Wider, trainer: Trainer) -> torch.dtype:
    if choice == "auto":
        choice = "bf16" if _bf16_helps(trainer.strategy.root_device, trainer.lightning_module) else "fp32"
    return torch.bfloat16 if choice == "bf16" else torch.float32


def _bf16_helps(device: torch.device, module: nn.Module) -> bool:
    if device.type == "cpu":
        return True
    if any(isinstance(part, nn.RNNBase) for part in module.modules()):
        return False  # under autocast, cuDNN runs them in fp16 whatever was asked for, and other libraries may too
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    backend = torch.get_device_module(device)
    if device.type in ("cuda", "xpu"):
        return bool(backend.is_bf16_supported(including_emulation=False))
    return torch.bfloat16 in getattr(backend, "get_amp_supported_dtype", tuple)()


class OverflowGuard(Guard):
    """For any 16-bit precision. Only ``16-mixed`` has a scale to look after, and a wider precision to go to."""

    order = 1

    def __init__(self, step: GuardedStep, min_scale: float, fallback: Wider) -> None:
        self._step = step
        self._trainer = step.trainer
        self._scaler = scaler_of(step.trainer)
        self._mixed = step.trainer.precision == "16-mixed" and not step.sharding.fsdp1  # which casts the weights itself
        self._may_fall_back = fallback != "none"
        self._wider = wider_dtype(fallback, step.trainer)
        self._wider_name = "bf16" if self._wider is torch.bfloat16 else "fp32"
        self._health = Health()
        self._skips = Skips(step.stopper, Budget(default_max_skips(_SKIP_WINDOW), _SKIP_WINDOW), lambda: self._clock)
        self._own_bad_batches = BadBatches(step, self._health, self._skips)
        self._climb, self._fallback, self._share = ClimbBack(), Fallback(), SkipShare()
        self._clock = 0
        self._underflow_reported = False
        self._rounding = RoundedUpdates(step)
        self._wider_fits = True
        self._widened = ExitStack()
        self._replayer = step.replayer
        self._floor = step.replayer.lowest_loss_scale = min_scale

    @cached_property
    def _bad_batches(self) -> BadBatches:
        """With ``NaNRollback`` beside it, that finds the bad batches, and this only tells which were overflows."""
        beside = (guard.bad_batches for guard in self._step.guards if isinstance(guard, RollbackGuard))
        return next(beside, self._own_bad_batches)

    @cached_property
    def _alone(self) -> bool:
        return self._bad_batches is self._own_bad_batches

    def start(self, state: dict[str, Any] | None) -> None:
        self._health.learn_design(self._trainer.lightning_module)
        if state:
            self._clock, self._skips.budget.recent = state["clock"], state["skips"]
            self._climb, self._share = ClimbBack(**state["climb"]), SkipShare(**state["share"])
            self._fallback = Fallback(**state["fallback"]) if self._mixed and self._may_fall_back else Fallback()
            self._skips.trained = self._share.any_update
            self._underflow_reported = state["underflow_reported"]
            self._rounding.checked = state.get("rounding_checked", False)
            if self._fallback.wide:
                self._widened.enter_context(autocasting_to(self._trainer, self._wider))
        if problem := impossible_setting(self._trainer, scaled=self._scaler is not None):
            self._step.stopper.request("invalid_precision_setting", *problem, save=False)
        elif doubt := doubtful_setting(self._trainer):
            self._step.reporter.report("invalid_precision_setting", "alert", compose(doubt[0], try_=doubt[1]), {})
        if self._scaler is not None and (scale := self._scaler.get_scale()) < self._floor:
            self._scaler.load_state_dict({**self._scaler.state_dict(), "scale": self._floor})
            self._climb.overflowed(self._floor, at_floor=True)
            message = (
                f"the loss scale had sunk to {scale:g} before this fit. It is lifted to {self._floor:g} to recover."
            )
            self._step.reporter.report("collapsed_loss_scale", "alert", message, {"loss_scale": scale})

    def state_dict(self) -> dict[str, Any]:
        return {
            "clock": self._clock,
            "skips": list(self._skips.budget.recent),
            "climb": asdict(self._climb),
            "fallback": asdict(self._fallback),
            "share": asdict(self._share),
            "underflow_reported": self._underflow_reported,
            **({"rounding_checked": True} if self._rounding.checked else {}),
        }

    def rewind(self, state: dict[str, Any]) -> None:
        self._rounding.start_again()

    def judge(self, reading: Reading) -> Fault | None:
        if self._fallback.wide and not reading.finite:  # nothing overflows here for the scale's sake
            return self._bad_batches.judge(reading, scaled=False)
        return self._bad_batches.judge(reading) if self._alone else None

    def adjust(self, reading: Reading) -> None:
        if self._rounding.due and reading.parameters:
            self._rounding.before_update()

    def excuse(self, error: Exception) -> Fault | None:
        assert self._step.window is not None
        if self._mixed and not self._fallback.wide and "Half without overflow" in str(error):  # `masked_fill(m, -1e9)`
            return Fault("numerical_exception", raised(error), error)
        return self._bad_batches.excuse(error, self._step.window, self._damage) if self._alone else None

    def examine(self, window: Window) -> Fault | None:
        fault = self._bad_batches.examine(window, always=True)
        if window.overflows and fault is None:
            self._step.take_back.hold_schedulers(window)
        return fault

    def accepted(self, window: Window) -> None:
        if self._alone:
            self._bad_batches.accepted(window)
        if self._rounding.due:
            self._rounding.after_update()
        scaled = [reading for reading in window.readings if reading.loss_scale is not None and reading.parameters]
        if self._fallback.wide:
            if scaled:
                self._set_scale(scaled[0].loss_scale)  # kept as it is, for the return to fp16
            self._retry_fp16()
        elif window.overflows:
            self._overflowed(window.overflows[-1].loss_scale or 0.0)
        elif scaled:
            self._set_scale(self._climb.succeeded(scaled[0].loss_scale or 0.0, max(r.norm for r in scaled)))
            self._sample_underflow(scaled)
        self._count(window, skipped=bool(window.overflows))

    def rejected(self, window: Window, fault: Fault) -> bool:
        if not fault.numerical:
            return False
        self._count(window, skipped=True)
        if self._scaler is not None and (scale := self._scaler.get_scale()) <= self._floor:
            self._climb.overflowed(scale, at_floor=True)
        if self._alone and (damage := "an update was cut short" if window.unfinished else self._damage()):
            why = f"{fault.what} The state is broken: {damage}."
            advice = "add NaNRollback, which restores earlier weights, and resume from a checkpoint."
            self._step.stopper.request("nonfinite_state", why, advice, error=fault.error, save=False)
        elif place := self._overflow_place():
            self._forward_overflow(window, fault, place)
        elif self._alone:
            self._bad_batches.skip(window, fault)
        else:
            return False
        return True

    def finish(self) -> None:
        self._skips.finish()

    def close(self) -> None:
        self._widened.close()

    def _damage(self) -> str | None:
        scan = self._health.scan(self._trainer)
        return scan.describe() if scan.broken else None

    # The loss scale.

    def _set_scale(self, scale: float | None) -> None:
        if scale is not None and (tensor := loss_scale_of(self._trainer)) is not None:
            tensor.fill_(scale)

    def _overflowed(self, scale: float) -> None:
        """The GradScaler has skipped the update and lowered its scale by itself."""
        assert self._scaler is not None
        at_floor = self._scaler.get_scale() <= self._floor
        self._climb.overflowed(scale, at_floor=at_floor)
        self._set_scale(self._floor if at_floor else None)

    def _sample_underflow(self, readings: list[Reading]) -> None:
        due = self._clock % 100 == 10 and not self._underflow_reported and not self._climb.climbing
        if not due or max(map(faint_share, readings)) < _UNDERFLOW_SHARE:
            return
        narrow = self._replayer.last_batch(
            loss_scale=(readings[0].loss_scale or 1) / self._trainer.accumulate_grad_batches
        )
        with autocasting_to(self._trainer, torch.float32):
            wide = self._replayer.last_batch()
        if narrow is None or wide is None or not (narrow.sound and wide.sound):
            return
        share = max(map(lost_share, narrow.readings, wide.readings), default=0)
        share = min(self._step.ranks.gather(share))
        if share >= _UNDERFLOW_SHARE:
            self._underflow_reported = True
            message = compose(
                f"{share:.0%} of the gradients underflow to zero in fp16 at a loss scale of "
                f"{readings[0].loss_scale:g}, so those weights are not learning.",
                try_='use precision="bf16-mixed", a higher initial scale, or a loss that is not so small.',
            )
            self._step.reporter.report("gradient_underflow", "alert", message, {"share": share})

    # The precision.

    def _overflow_place(self) -> str | None:
        """Where the batch in hand outgrew fp16, if that is what happened."""
        if not self._mixed or self._fallback.wide:
            return None
        # Where some batch has a non-finite loss in any precision, the gradients of the step can still tell.
        for passes in (attrgetter("sound"), attrgetter("fit_for_an_update")):
            with autocasting_to(self._trainer, self._wider):
                wide = self._replayer.window(passes=passes)
            self._wider_fits = wide is not None or not (self._replayer.possible and self._replayer.ran_out_of_memory)
            if wide is None:
                all_seen = not any(self._step.ranks.gather(bool(self._replayer.forgotten)))
                unexplained = not self._bad_batches.nonfinite_input() and all_seen
                step = (
                    "cannot be replayed"
                    if self._wider_fits
                    else f"ran out of memory when replayed in {self._wider_name}"
                )
                return f"a step that {step}, or its batch was bad" if unexplained else None
            if passes(wide):
                watch = FirstOverflow(self._trainer.lightning_module)
                narrow = self._replayer.window(watch, passes)
                if narrow is None or passes(narrow):
                    return None
                return self._step.ranks.first_text(watch.place) or "the loss, or the backward pass"
            if not wide.fit_for_an_update:
                break
        return None

    def _forward_overflow(self, window: Window, fault: Fault, place: str) -> None:
        cause = f"values outgrew fp16 in {place}; no loss scale can help"
        self._bad_batches.skip(window, replace(fault, kind="forward_overflow"), Diagnosis(cause, remedy=_WIDEN))
        if self._fallback.overflowed(self._clock) and self._may_fall_back and self._wider_fits:
            self._fallback.stay_wide(self._clock)
            self._widened.enter_context(autocasting_to(self._trainer, self._wider))
            message = compose(
                f"training goes on in {self._wider_name}, since fp16 keeps overflowing. It will be tried again in "
                f"{self._fallback.retry_at - self._clock} steps.",
                cause=cause,
                try_=_WIDEN,
            )
            self._step.reporter.report("forward_overflow", "fallback", message, {"precision": self._wider_name})

    def _retry_fp16(self) -> None:
        if not self._fallback.retry_due(self._clock):
            return
        with autocasting_to(self._trainer, torch.float16):
            outcome = self._replayer.last_batch()  # a trial that costs no batch
        if outcome is not None and not outcome.sound:
            self._fallback.stay_wide(self._clock)
            return
        self._fallback.wide = False
        self._widened.close()
        self._step.reporter.report("fp16_retry", "switchback", "training goes back to fp16.", {"precision": "fp16"})

    # The books.

    def _count(self, window: Window, *, skipped: bool) -> None:
        self._clock += 1
        reporter = self._step.reporter
        if self._share.observe(skipped):
            message = compose(
                f"{self._share.share:.0%} of the last 100 steps made no update, for overflows or bad batches.",
                try_='look at any skip incidents. With none, use precision="bf16-mixed" or a longer growth_interval.',
            )
            reporter.report("frequent_overflows", "alert", message, {"share": self._share.share})
        if logs_this_step(self._trainer):
            scale = {}
            if self._scaler is not None:  # asking the scaler would wait for the device, so a good step gives its own
                used = window.readings[-1].loss_scale if window.readings and not skipped else None
                scale["loss_scale"] = used or self._scaler.get_scale()
            reporter.log_metrics(
                {**scale, "overflow_rate": self._share.share, "precision_fallback": self._fallback.wide}
            )
