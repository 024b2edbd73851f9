"""Telling a forward pass that outgrows fp16 from a bad batch, and training in a wider precision for a while."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

import torch
from lightning.pytorch import Trainer
from torch import nn

from lightning_stability.amp.loss_scale import Fallback
from lightning_stability.amp.precision import FirstOverflow
from lightning_stability.compat.precision import autocasting_to
from lightning_stability.diagnosis.faults import Diagnosis, Fault
from lightning_stability.engine.bad_batches import BadBatches
from lightning_stability.incidents.incident import compose
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.replay.rerun import Change, Outcome
from lightning_stability.replay.runner import Runner

_WIDEN = 'normalise that module\'s inputs, run it outside autocast, or use precision="bf16-mixed".'
Wider = Literal["auto", "bf16", "fp32", "none"]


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


@dataclass(frozen=True)
class ForwardOverflow(Fault):
    kind = "forward_overflow"
    symptom: Fault

    def describe(self) -> str:
        return self.symptom.describe()


class WiderPrecision:
    """``plan`` says when to leave fp16, and when to try it again."""

    def __init__(self, runner: Runner, reporter: Reporter, bad_batches: BadBatches, choice: Wider) -> None:
        self._runner, self._reporter, self._bad_batches = runner, reporter, bad_batches
        self._dtype = wider_dtype(choice, runner.trainer)
        self._name = "bf16" if self._dtype is torch.bfloat16 else "fp32"
        self._fits = True  # in memory
        self._patch = ExitStack()
        self.allowed = choice != "none"
        self.plan = Fallback()

    def apply(self) -> None:
        """Put the precision in place that the plan has."""
        self.close()
        self._bad_batches.scale_may_help = not self.plan.wide
        if self.plan.wide:
            self._patch.enter_context(autocasting_to(self._runner.trainer, self._dtype))

    def close(self) -> None:
        self._patch.close()

    def explain(self, fault: Fault) -> Fault:
        """The fault as a forward overflow, if that is what it was."""
        if (place := self._overflow_place()) is None:
            return fault
        diagnosis = Diagnosis(f"values outgrew fp16 in {place}; no loss scale can help", remedy=_WIDEN)
        return ForwardOverflow(fault, error=fault.error, rank=fault.rank, diagnosis=diagnosis)

    def overflowed(self, diagnosis: Diagnosis, now: int) -> None:
        if self.plan.overflowed(now) and self.allowed and self._fits:
            self.plan.stay_wide(now)
            self.apply()
            message = compose(
                f"training goes on in {self._name}, since fp16 keeps overflowing. It will be tried again in "
                f"{self.plan.retry_at - now} steps.",
                cause=diagnosis.cause,
                try_=_WIDEN,
            )
            self._reporter.report("forward_overflow", "fallback", message, {"precision": self._name})

    def retry_fp16(self, now: int) -> None:
        """After each step in the wider precision."""
        if now < self.plan.retry_at:
            return
        outcome = self._runner.replay_batch(Change(dtype=torch.float16))  # a trial that costs no batch
        if outcome is not None and not outcome.is_sound():
            self.plan.stay_wide(now)
            return
        self.plan.wide = False
        self.apply()
        self._reporter.report("fp16_retry", "switchback", "training goes back to fp16.", {"precision": "fp16"})

    def _overflow_place(self) -> str | None:
        runner, ranks = self._runner, self._runner.ranks
        # Where some batch has a non-finite loss in any precision, the gradients of the step can still tell.
        for passes in (Outcome.is_sound, Outcome.allows_update):
            wide = runner.replay_step(Change(dtype=self._dtype), passes)
            self._fits = wide is not None or not (runner.possible and runner.ran_out_of_memory)
            if wide is None:
                all_seen = not ranks.any(bool(runner.batches.forgotten))
                unexplained = not self._bad_batches.nonfinite_input() and all_seen
                step = "cannot be replayed" if self._fits else f"ran out of memory when replayed in {self._name}"
                return f"a step that {step}, or its batch was bad" if unexplained else None
            if passes(wide):
                narrow = runner.replay_step(Change(watch := FirstOverflow(runner.trainer.lightning_module)), passes)
                if narrow is None or passes(narrow):
                    return None
                return ranks.first_text(watch.place) or "the loss, or the backward pass"
            if not wide.allows_update():
                break
        return None
