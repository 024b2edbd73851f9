"""The step of a fit that is only watched. It is measured as a guarded one is, and then runs as if it were not.

The first fault of each kind is replayed for its cause, which takes two copies of the weights in host memory. There is
no replay if the step uses an iterator or a file, or with ``replay=False``.

Under fp16, gradients that overflow for their loss scale nearly always leave an infinite norm in some layer. If they
are all NaN or finite at a scale that has worked, a replay at the lowest scale tells whether the batch is to blame.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch.optim import Optimizer

from lightning_stability.compat.loop import edits_gradients
from lightning_stability.compat.pytorch import local
from lightning_stability.diagnosis.faults import Fault, NonFiniteGradient, NonFiniteLoss
from lightning_stability.engine.bad_batches import BadBatches
from lightning_stability.engine.engine import Engine
from lightning_stability.engine.guard import Skip
from lightning_stability.engine.services import Services
from lightning_stability.engine.step import Step
from lightning_stability.engine.stopping import stop_for_lr
from lightning_stability.incidents.incident import compose
from lightning_stability.replay.batch import Batch
from lightning_stability.state.attributes import SavedAttributes
from lightning_stability.state.inventory import buffer_slots, filled, weight_slots
from lightning_stability.state.saved import OnRestore, SavedState
from lightning_stability.state.writes import copy_of
from lightning_stability.tensors.gradient_stats import GradientStats
from lightning_stability.tensors.values import overwrite
from lightning_stability.util.origin import is_users_module

_MAY_BE_A_BUG = "if a replay without the non-finite values had raised it too, it would have been raised as a bug."
_THE_END = "Nothing more is reported."
_SINKING = "the GradScaler dropped the step, and lowered its scale from {:g}. As that sinks, small gradients vanish."


class WatchingEngine(Engine):
    """No step of it ever has a ``fault``, so none is prevented or undone."""

    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self._health, self._may_replay = services.health, services.settings.replay
        self._runner.allowed = False
        self._found: Fault | None = None  # in the step in progress
        self._weights = SavedState()  # those that it was met with
        self._explained: set[str] = set()  # the kinds of fault that have been told

    def _run_surviving(self, step: Step, batch: Batch, run: Callable[[], Any]) -> Any:
        try:
            return run()
        except Exception as error:
            self._mode.leave_batch()
            with self._reporter.surviving("tell whether that batch would have been skipped"), self._ranks.solo():
                step.raised_in = batch.index
                if (fault := self._hooks.first("classify_error", step, error)) is not None:
                    self._report(step, fault, _MAY_BE_A_BUG if fault.numerical else None)
            raise

    def end_batch(self, original: Callable[..., Any]) -> None:
        """A non-finite loss stays in the epoch's means."""
        original()
        self._signals.release()

    def judge(self, step: Step, optimizer: Optimizer | None, *, record: bool) -> None:
        if not record:
            return
        stats, _ = self._measure(step, optimizer)
        if not (stats.finite or self._found or self._reporter.tally.ruined) and self._bad_batches is not None:
            with self._reporter.surviving("look into a bad batch"):
                self._look_into(step, stats, self._bad_batches)
        for hook in self._hooks["adjust"]:
            hook(stats)
        step.gradient_stats.append(stats)
        if stats.loss_scale is not None and not math.isfinite(stats.norm):
            step.overflows.append(stats)

    def _look_into(self, step: Step, stats: GradientStats, bad_batches: BadBatches) -> None:
        """Ahead of the update, which may well ruin the weights."""
        self._found = bad_batches.judge(step, stats)
        if step.ignored and not stats.finite:  # only a replay could tell that from a routine overflow
            self._found = NonFiniteLoss(step.ignored[0].loss)
        step.ignored = []
        if self._found is None:
            return
        scan = self._health.scan()
        for slot in buffer_slots(self._trainer.lightning_module):  # this very step may have spoiled those
            scan.broken.pop(slot.name, None)
        if damage := scan.describe() if scan.broken else self._hooks.first("damage", scan):
            what = f"would have rolled back to a snapshot. {self._found.describe()} Before that, {damage}. {_THE_END}"
            kind = "nonfinite_state" if scan.broken else "divergence"
            self._reporter.report(kind, "alert", what, {"would": "rollback"})
            self._found, self._reporter.tally.ruined = None, True
        elif self._may_replay and self._found.kind not in self._explained:
            self._weights = self._save_weights()

    def _let_through(self, step: Step, optimizer: Optimizer, *, final: bool) -> None:
        step.loss, step.measured = None, len(step.losses)
        if problem := self._lrs.check(optimizer):
            self._stopper.request(stop_for_lr(problem, save=False))

    def _accept(self, step: Step) -> None:
        fault, self._found, tally = self._found, None, self._reporter.tally
        if fault is None and step.overflows and not tally.ruined:
            with self._reporter.surviving("look into a bad batch"):
                fault = self._behind_the_overflow(step)
        if fault is None:
            super()._accept(step)
            return
        tally.steps += 1
        tally.steps_left_out += bool(step.overflows)
        with self._reporter.surviving("look into a bad batch"):
            if (scan := self._health.scan()).broken:
                self._report(step, fault, f"it was not skipped, and now {scan.describe()}. {_THE_END}")
                tally.ruined = True
            elif step.overflows:
                self._report(step, fault, _SINKING.format(step.overflows[0].loss_scale))
            elif not (isinstance(fault, NonFiniteGradient) and edits_gradients(self._trainer)):  # which mended them
                self._report(step, fault)
        self._weights = SavedState()

    def _behind_the_overflow(self, step: Step) -> Fault | None:
        """Once a replay has shown such gradients to be the batch's fault, later ones are taken to be."""
        if self._bad_batches is None:
            return None
        stats, has_worked = step.overflows[0], max(1.0, self._bad_batches.working_loss_scale)
        if any(map(math.isinf, stats.norms)) or (stats.loss_scale or 0) > has_worked:
            return None
        if NonFiniteGradient.kind in self._explained:
            return NonFiniteGradient()
        with self._replaying(NonFiniteGradient.kind):
            return self._bad_batches.examine_overflow(step)

    def _report(self, step: Step, fault: Fault, note: str | None = None) -> None:
        if not fault.numerical:
            verdict = self._hooks.first("on_fault", step, fault)
        else:
            assert self._bad_batches is not None
            with self._replaying(fault.kind):
                verdict = self._bad_batches.on_fault(step, fault)
            self._explained.add(fault.kind)
        if isinstance(verdict, Skip):
            fault = verdict.fault
            began = f" It began{self._ranks.naming(fault.rank)}." if self._ranks.naming(fault.rank) else ""
            act = "split" if fault.kind == "out_of_memory" else "skip"
            deed = f"tried {step.where()} in micro-batches" if act == "split" else f"skipped {step.where()}"
            message = compose(f"{deed}. {fault.describe()}{began}", **{**verdict.lines, "note": note})
            self._reporter.would(fault.kind, act, message, verdict.details, alone=step.raised_in is not None)

    @contextmanager
    def _replaying(self, kind: str) -> Iterator[None]:
        """For the first fault of that kind alone: with replays, and with the weights from before its update."""
        wanted = self._may_replay and kind not in self._explained
        allowed = wanted and self._ranks.all(not self._runner.obstacles.prevent_replays())
        now = SavedState([self._save_weights(), _save_global_generators()] if allowed else [])
        try:
            self._runner.allowed = allowed
            if allowed:
                self._weights.restore()
            yield
        finally:
            self._runner.allowed = False
            now.restore()

    def _save_weights(self) -> SavedState:
        """Frozen ones too, since a step may move a teacher."""
        parts = (local(tensor) for _, tensor in filled(weight_slots(self._trainer)))
        return SavedState(OnRestore(partial(overwrite, part, copy_of(part))) for part in parts)


def _save_global_generators() -> SavedAttributes:
    """Those that the user's files keep in variables, as in ``rng = np.random.default_rng()``."""
    files = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    values = (value for file in filter(is_users_module, files) for value in list(file.values()))
    found = {str(id(each)): each for each in values if type(each).__name__ in ("Generator", "RandomState", "Random")}
    return SavedAttributes([SimpleNamespace(**found)])
