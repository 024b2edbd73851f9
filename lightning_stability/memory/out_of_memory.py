"""Batches that run out of memory: a rare one is skipped, and many stop the run."""

import gc
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lightning_stability.diagnosis.faults import Raised
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.engine.guard import Skip, Stop, Verdict
from lightning_stability.engine.step import Step
from lightning_stability.incidents.incident import Detail
from lightning_stability.memory.messages import DEVICE_FRAGMENTATION, SMALLER_BATCHES
from lightning_stability.memory.pools import Pools
from lightning_stability.replay.batch import Batch
from lightning_stability.tensors.batches import describe
from lightning_stability.util.budget import Budget
from lightning_stability.util.quoting import quote

_BUDGET_WINDOW = 100  # steps


@dataclass(frozen=True)
class OutOfMemory(Raised):
    """With the batch and the memory as they were then: by the end of its step, another batch may be in hand."""

    kind, numerical = "out_of_memory", False
    lines: dict[str, str]
    details: dict[str, Detail]
    in_the_update: bool

    @property
    def remedy(self) -> str:
        return "use smaller batches."

    def describe(self, *, with_lines: bool = False) -> str:
        lines = self.lines if with_lines or self.in_the_update else {}  # a rollback's message has nothing but this
        return " ".join(
            [f"It ran out of memory: {self.quote}.", *(f"{k.title()}: {text}." for k, text in lines.items())]
        )


class OutOfMemorySkips:
    """The budget of the steps that lose samples to a lack of memory.

    Attributes:
        why_whole: Why the batch in hand could not be run in pieces.
        lost_rows: The step in progress goes without some, on any rank.
    """

    def __init__(self, ranks: Ranks, pools: Pools, max_skips: int) -> None:
        self._ranks, self._pools = ranks, pools
        self._skips = Budget(max_skips, _BUDGET_WINDOW)
        self._last: tuple[str, str] | None = None  # the evidence and the advice
        self.trained = self.lost_rows = False
        self.why_whole: str | None = None

    def state_dict(self, clock: int) -> dict[str, Any]:
        return {"skip_ages": [clock - step for step in self._skips.recent], "trained": self.trained}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._skips.recent, self.trained = [-age for age in state["skip_ages"]], state["trained"]

    def fault(self, step: Step, batch: Batch | None, error: Exception) -> OutOfMemory:
        lines = {"batch": f"{step.where()}, {describe(batch.data)}" if batch else ""}
        details: dict[str, Detail] = {"batch": lines["batch"]}
        with suppress(Exception):
            self._pools.sample()
            lines["memory"] = self._pools.summary()
            details |= {f"{name}_bytes": size for name, size in self._pools.figures().items()}
        if self.why_whole is not None:
            lines["note"], self.why_whole = f"it could not be run in pieces, since {self.why_whole}", None
        return OutOfMemory(quote(error), lines, details, step.interrupted, error=error)

    def verdict(self, step: Step, fault: OutOfMemory, growth: str | None) -> Verdict:
        """``growth`` is what was seen growing before."""
        gc.collect()
        if self._pools.device is not None:
            with suppress(Exception):
                self._pools.device.release_cache()
        fragmented, growth = self._ranks.gather((self._pools.fragmented(), growth))[fault.rank or 0]
        evidence = fault.describe(with_lines=True) + ("" if fault.rank is None else f" It began on rank {fault.rank}.")
        advice = DEVICE_FRAGMENTATION if fragmented else SMALLER_BATCHES
        if growth is not None:
            evidence, advice = f"{evidence} Before that, {growth}", f"fix that growth. Or {advice}"
        if step.interrupted:  # and nothing has rolled it back
            why = "Memory ran out inside the optimizer's step, so some weights may have moved and others not."
            advice = f"add NaNRollback, which rolls such a step back. Or {advice}"
            return Stop(fault.kind, why, advice, evidence, fault.error, save=False)
        self._last = evidence, advice
        rank = {} if fault.rank is None else {"rank": fault.rank}
        return Skip(fault, {**fault.lines, "try_": advice}, {**fault.details, **rank, "first_batch": step.first_batch})

    def lose_rows(self, evidence: str, advice: str) -> None:
        self._last, self.lost_rows = (evidence, advice), True

    def spend(self, clock: int, error: Exception | None = None) -> Stop | None:
        self.lost_rows = False
        if self._skips.spend(clock) or self._last is None:
            return None
        self._skips.recent, (evidence, advice) = [], self._last  # or a resumed run would stop at its first
        why = f"More than {self._skips.limit} of the last {_BUDGET_WINDOW} steps ran out of memory."
        advice += " If this is expected, raise max_oom_skips."
        return Stop("out_of_memory_budget", why, advice, evidence, error)

    def finish(self) -> Stop | None:
        if self._last is None or self.trained:
            return None
        why = "Memory ran out, and no step was made, so nothing was learned."
        return Stop("out_of_memory_budget", why, self._last[1], self._last[0], save=False)
