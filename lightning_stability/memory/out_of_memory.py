"""Batches that run out of memory: a rare one is skipped, and many stop the run."""

import gc
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lightning_stability.engine.engine import GuardedStep
from lightning_stability.engine.guard import Fault
from lightning_stability.engine.step import Window
from lightning_stability.incidents.incident import Detail, compose
from lightning_stability.memory import messages
from lightning_stability.memory.pools import Pools
from lightning_stability.tensors.batches import describe
from lightning_stability.tensors.devices import is_out_of_memory
from lightning_stability.util.budget import Budget

_WINDOW = 100  # steps


class OutOfMemory:
    def __init__(self, step: GuardedStep, pools: Pools, max_skips: int) -> None:
        self._step = step
        self._pools = pools
        self._skips = Budget(max_skips, _WINDOW)
        self._last_skip: tuple[str, str] | None = None
        self.evidence: tuple[dict[str, str], dict[str, Detail]] | None = None  # of the window in progress
        self.trained = False

    def state_dict(self, clock: int) -> dict[str, Any]:
        return {"skip_ages": [clock - step for step in self._skips.recent], "trained": self.trained}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._skips.recent, self.trained = [-age for age in state["skip_ages"]], state["trained"]

    def excuse(self, error: Exception) -> Fault | None:
        if not is_out_of_memory(error):
            return None
        step = self._step
        if self.evidence is None:  # under accumulation, another batch is in hand by the time the window closes
            lines = {"batch": f"{step.where()}, {describe(step.batch.data)}" if step.batch else ""}
            details: dict[str, Detail] = {"batch": lines["batch"]}
            with suppress(Exception):
                self._pools.sample()
                lines["memory"] = self._pools.summary()
                details |= {f"{name}_bytes": size for name, size in self._pools.figures().items()}
            self.evidence = (lines, details)
        words = " ".join(str(error).split())[:400].rstrip(".")
        what = f"It ran out of memory: {type(error).__name__}: {words}."
        if step.window is not None and step.window.unfinished:  # a rollback's message has nothing but this
            what = _with_evidence(what, self.evidence[0])
        return Fault("out_of_memory", what, error)

    def answer(self, window: Window, fault: Fault, clock: int, growth: str | None) -> bool:
        """Skip the window, or stop; False leaves it to a rollback. ``growth`` is what was seen growing before."""
        step = self._step
        gc.collect()
        if self._pools.device is not None:
            with suppress(Exception):
                self._pools.device.release_cache()
        own = self.evidence or ({}, {}), self._pools.fragmented(), growth
        (lines, details), fragmented, growth = step.ranks.gather(own)[fault.rank or 0]
        if fault.rank is not None:
            details = {**details, "rank": fault.rank}
            fault = replace(fault, what=f"{fault.what} It began on rank {fault.rank}.")
        advice = messages.DEVICE_FRAGMENTATION if fragmented else messages.SMALLER_BATCHES
        evidence = fault.what if window.unfinished else _with_evidence(fault.what, lines)
        if growth is not None:
            evidence, advice = f"{evidence} Before that, {growth}", f"fix that growth. Or {advice}"
        if window.unfinished:
            if any(guard.restores_state for guard in step.guards):
                return False
            why = "Memory ran out inside the optimizer's step, so some weights may have moved and others not."
            advice = f"add NaNRollback, which rolls such a step back. Or {advice}"
            step.stopper.request(fault.kind, why, advice, cause=evidence, error=fault.error, save=False)
            return True
        kept = " An update made earlier in the batch stands." if window.updates_kept else ""
        message = compose(f"skipped {step.where()}. {fault.what}{kept}", **lines, try_=advice)
        step.reporter.report(fault.kind, "skip", message, {**details, "first_batch": window.first_batch})
        self._last_skip = (evidence, advice)
        if not self._skips.spend(clock):
            why = f"More than {self._skips.limit} of the last {_WINDOW} steps ran out of memory."
            self._skips.recent = []  # or a resumed run would stop at its first
            advice += " If this is expected, raise max_oom_skips."
            step.stopper.request("out_of_memory_budget", why, advice, cause=evidence, error=fault.error)
        return True

    def finish(self) -> None:
        if self._last_skip is not None and not self.trained:
            why = "Memory ran out, and no step was made, so nothing was learned."
            evidence, advice = self._last_skip
            self._step.stopper.request("out_of_memory_budget", why, advice, cause=evidence, save=False)


def _with_evidence(what: str, lines: dict[str, str]) -> str:
    return " ".join([what, *(f"{label.title()}: {text}." for label, text in lines.items())])
