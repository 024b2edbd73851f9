"""The guarded step. Every batch of a Trainer with any of our callbacks runs through here, top to bottom.

1. ``start_batch`` and ``run_batch`` set the marks to undo to, and run Lightning's own step.
2. ``backward`` keeps each loss on the device.
3. ``optimizer_step`` measures once the gradients are there, and the guards judge. A fault vetoes the update.
4. ``_close_window`` takes a bad batch back, and tells the guards the outcome.
5. ``step_schedulers`` counts real updates only.

``survival.py`` deals with exceptions, and ``raw_steps.py`` with optimizers that are stepped past Lightning.
The methods that ``seam.install`` routes Lightning's loop to get the original as their first argument.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_stability.compat.callbacks import callbacks_of, hold_weight_averaging
from lightning_stability.compat.loop import (
    accumulating,
    batch_index,
    count_abandoned_step,
    edits_gradients,
    install,
    leave_batch,
    loader_iterator,
    refreshing_batch_norm,
    step_schedulers_counting,
)
from lightning_stability.compat.precision import loss_scale_of, mark_scaler, scaler_of
from lightning_stability.distributed.agreement import Agreement
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.distributed.sharding import Sharding
from lightning_stability.engine.forward import ForwardShield
from lightning_stability.engine.guard import Fault, Guard
from lightning_stability.engine.raw_steps import guard_raw_steps
from lightning_stability.engine.step import StepHabits, Window
from lightning_stability.engine.stopping import Stopper
from lightning_stability.engine.survival import survives, survives_on_this_rank
from lightning_stability.engine.undo import TakeBack
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.incidents.sinks import say
from lightning_stability.replay.batch import Batch
from lightning_stability.replay.runner import Replayer
from lightning_stability.replay.signals import HeldSignals
from lightning_stability.state.learning_rates import RateScale, impossible_rate
from lightning_stability.state.optimizers import StepUndo
from lightning_stability.state.undo import Undo
from lightning_stability.tensors.norms import Reading, add_loss, measure, parameters_of


class _Veto(BaseException):
    """Leaves ``optimizer.step`` from inside its closure. No ``except Exception`` on the way can swallow it."""


def _has_gradients(*optimizers: Optimizer) -> bool:
    return any(parameter.grad is not None for parameter in parameters_of(*optimizers))


class GuardedStep:
    """Shared by all our callbacks in one Trainer, from ``on_train_start`` to the end of the fit."""

    def __init__(self, trainer: Trainer, founder: object) -> None:
        self.trainer = trainer
        self.guards: list[Guard] = []
        self.ranks = Ranks(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)
        self.sharding = Sharding(trainer.strategy.model or trainer.lightning_module, trainer.world_size)
        self.sharding.reshard()
        self.reporter = Reporter(trainer, self.ranks)
        self.stopper = Stopper(trainer, self.reporter, self.ranks)
        self.forward = ForwardShield(trainer, self.sharding, partial(survives_on_this_rank, self))
        self.rates = RateScale(trainer)
        self.signals = HeldSignals(trainer)
        self.replayer = Replayer(trainer, self.ranks, lambda: self.forward.self_contained, self._aside)
        self._patches = ExitStack()
        self.take_back = TakeBack(trainer, self.rates, self._patches, sharded=self.sharding.sharded)
        self._founder = founder
        self._automatic = trainer.lightning_module.automatic_optimization
        self._agreement = Agreement(self.ranks, self.sharding) if self.ranks.several else None
        self._habits = StepHabits(trainer.optimizers)
        self.window: Window | None = None
        self._windows = 0
        self._held = False  # this batch made no update, so step schedulers wait
        self._held_this_epoch = 0
        self._doubtful_loss: Tensor | None = None  # this batch's, unless it is known to be finite or taken back
        self.in_optimizer_step = False
        if self.ranks.several and self._automatic and not self.sharding.sharded:
            self._patches.enter_context(self.take_back.synced_logs.held(self._one_rank_may_have_raised))
        install(trainer, self, self._patches)
        guard_raw_steps(self, self._patches)

    @property
    def active(self) -> bool:
        """False in a replay, and while a Tuner callback has swapped the Trainer's callbacks for its own."""
        return not self.replayer.busy and self._founder in callbacks_of(self.trainer)

    @property
    def batch(self) -> Batch | None:
        """The batch in hand; ``None`` between batches."""
        return self.replayer.batch

    def add(self, guard: Guard) -> None:
        self.guards = sorted([*self.guards, guard], key=lambda member: member.order)
        self.take_back.enabled |= guard.vetoes

    def state_dict(self) -> dict[str, Any]:
        """What belongs to no one guard. Each of our callbacks stores it, so that any of them can resume alone."""
        return {"rates": self.rates.state_dict(), "counts": dict(self.reporter.counts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.rates.scale != (scale := state["rates"]["scale"]):
            say(f"[stability] The learning rate resumes at {scale:.3g}x the scheduled one, as a rollback left it.")
        self.rates.load_state_dict(state["rates"])
        self.reporter.counts.update(state["counts"])

    def check_start(self) -> None:
        """Stop a run that is hopeless before its first batch."""
        for optimizer in self.trainer.optimizers:
            if problem := impossible_rate(self.trainer, optimizer):
                self.stopper.for_rate(problem, save=False)
        self.stopper.raise_if_requested()

    # 1. The batch.

    def start_epoch(self, original: Callable[..., None], fetcher: Any) -> None:
        self.replayer.follow(None)  # or the last epoch's workers would outlive their iterator's replacement
        original(fetcher)
        self.replayer.follow(loader_iterator(fetcher))

    def start_batch(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if not self.trainer.training:
            return
        self._held = False
        if self.reporter.unlogged:
            self.reporter.flush_metrics()
        if new_epoch := batch_index(self.trainer) == 0:
            self._held_this_epoch = 0
        self.take_back.mark_records(self._windows if self.window is None else None, new_epoch=new_epoch)

    def run_batch(self, original: Callable[..., Any], *args: Any) -> Any:
        trainer = self.trainer
        if self.window is None:
            for guard in self.guards:
                guard.before_window()
            self.window = Window(first_batch=batch_index(trainer))
            self._windows += 1
        window = self.window
        steps_now = self._automatic and not accumulating(trainer)
        if steps_now or not self._automatic:
            self.rates.lift()  # the module may set a rate, or step a scheduler
        self.take_back.mark_model()
        self.replayer.begin(args[-1])
        self.reporter.pinned_step = trainer.global_step
        try:
            outputs = self._run_surviving(window, original, args)
            if self.take_back.layer_writes.any:
                self.take_back.layer_writes.after_step()
            if self.take_back.frozen.watching:
                self.take_back.after_watched_batch()
            if steps_now or refreshing_batch_norm(trainer) or self._ends_manual_window(window):
                self._close_window(window)
        finally:
            self.reporter.pinned_step = None
            replayable = self.replayer.end(window_is_open=self.window is not None)
            self.rates.lower()
        if (self.window is not None or window.lost) and self.take_back.cleans_means and not window.vetoed:
            self._doubtful_loss = window.loss_of(index := batch_index(trainer))
            if self.window is not None and not replayable and not self.sharding.sharded:
                window.probe(index, parameters_of(*trainer.optimizers))
        if window.discarded or outputs is None:
            communicates = self.forward.code_has_collectives
            self.take_back.shield_hooks(
                has_outputs=outputs is not None, agreed=window.discarded, may_communicate=communicates
            )
        elif window.held and not self._automatic:
            self.take_back.hold_schedulers_in_hooks(window)
        return {"loss": torch.full((), math.nan, device=self.ranks.device)} if outputs is None else outputs

    def _run_surviving(self, window: Window, original: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        try:
            outputs = original(*args)
            return None if self.forward.stood_in or window.raised_somewhere else outputs
        except _Veto:
            leave_batch(self.trainer)
        except Exception as error:
            leave_batch(self.trainer)
            if not survives(self, window, error):
                raise
        count_abandoned_step(self.trainer)
        return None

    def end_batch(self, original: Callable[[], None]) -> None:
        """After the last hook that may have logged the batch's loss."""
        if self._doubtful_loss is not None and self.trainer.training:
            loss, self._doubtful_loss = self._doubtful_loss, None
            self.take_back.clean_means(loss)
        original()
        if self.signals.holding:
            self.signals.release()

    def training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Only with several ranks, where an exception must be caught further in."""
        if self.take_back.enabled:
            return self.forward.training_step(original, *args, **kwargs)
        return original(*args, **kwargs)

    def _one_rank_may_have_raised(self) -> bool:
        """From the first forward pass of a window until the ranks have agreed on it."""
        return self.take_back.enabled and self.active and self.window is not None and not self.window.readings

    # 2 and 3. The update.

    def backward(self, original: Callable[..., Tensor], loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (window := self.window) is not None:
            own = add_loss(None, loss, constant=self._automatic)
            window.loss = own if window.loss is None else add_loss(window.loss, own, constant=True)
            window.losses.append((-1 if (batch := self.replayer.batch) is None else batch.index, own))
        return original(loss, *args, **kwargs)

    def optimizer_step(
        self, original: Callable[..., Any], optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        window = self.window
        if window is None or self.replayer.batch is None:
            return original(optimizer, closure, *args, **kwargs)
        self.in_optimizer_step = True
        try:
            result = original(optimizer, self.begin_update(window, optimizer, closure), *args, **kwargs)
            window.unfinished = False
            while window.stateless:  # fused SGD leaves its momentum uninitialised if its first step overflows
                optimizer.state.get(window.stateless.pop(), {}).pop("momentum_buffer", None)
        except _Veto:
            result = None  # the rest of the batch runs as usual, but makes no update
        finally:
            self.in_optimizer_step = False
            self.rates.lift()
        return result

    def begin_update(self, window: Window, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Prepare for an update, and return the closure that may veto it."""
        window.steps += 1
        self.rates.lower_for_update()  # LBFGS reads its rate ahead of the closure
        window.undoable = (
            self.take_back.enabled and self._habits.needs_undo(optimizer, window.steps) and not window.vetoed
        )
        if window.undoable:
            window.undos.append(StepUndo(optimizer))
        evaluations = 0

        def guarded_closure() -> Any:
            nonlocal evaluations
            evaluations += 1
            if evaluations == 2:
                self._habits.saw_second_evaluation(optimizer)
            if self.rates.idle:
                self.rates.refresh()
            result = closure()
            self._judge(window, optimizer, record=evaluations == 1)
            if window.fault is not None and evaluations == 1 and self._module_may_mend(window, window.fault):
                window.fault, window.suspect = None, True
                return result
            if not window.losses and refreshing_batch_norm(self.trainer) and not _has_gradients(optimizer):
                raise _Veto  # SWA's last epoch steps on what gradients are left, and a skip leaves none to clip
            self._let_through(window, optimizer, final=not self.in_optimizer_step)
            return result

        return guarded_closure

    def _judge(self, window: Window, optimizer: Optimizer | None, *, record: bool) -> None:
        if window.vetoed:
            return
        reading = self._measure(window, optimizer)
        if not reading.buffers_finite:
            self.rates.doubt_probes()
        if self.take_back.frozen.watching:
            self.take_back.frozen.note_trained(reading.parameters)
        for guard in self.guards:
            window.fault = window.fault or guard.judge(reading)
        if window.fault is not None:
            return
        if reading.loss_scale is not None and optimizer is not None and not reading.finite:
            window.restore_scaler = window.restore_scaler or mark_scaler(self.trainer)
            window.stateless = [p for p in reading.parameters if not optimizer.state.get(p)]
        if self._agreement is not None:
            self.take_back.synced_logs.release(finite_only=bool(window.lost))
            if optimizer is not None:
                self.forward.note_gradients()
        for guard in self.guards:
            guard.adjust(reading)
        if record:
            window.record(reading)

    def _measure(self, window: Window, optimizer: Optimizer | None) -> Reading:
        optimizers = self.trainer.optimizers
        index = optimizers.index(optimizer) if optimizer in optimizers else 0
        watched = self.take_back.buffers.checked()
        if self.rates.any_on_device and optimizer is not None:
            watched = [*watched, *self.rates.probes(optimizer)]
        subject = index, optimizer, window.loss, watched, loss_scale_of(self.trainer)
        if self._agreement is None:
            return measure(*subject)
        own = window.own_fault
        reading, raised = self._agreement.measure(*subject, raised=own is not None)
        if raised and (first := self.ranks.first(own and replace(own, error=None))):
            window.raised_somewhere = True  # all ranks go without outputs, so that their hooks fail alike
            window.fault = replace(first[1], rank=first[0], error=own.error if own else None)
        return reading

    def _module_may_mend(self, window: Window, fault: Fault) -> bool:
        """Some modules zero their own NaN gradients before each update, and train well."""
        own_step = self.in_optimizer_step and scaler_of(self.trainer) is None and not window.discarded
        return fault.kind == "nonfinite_gradient" and own_step and edits_gradients(self.trainer)

    def before_update(self, original: Callable[..., None], model: Any, optimizer: Optimizer) -> None:
        """``on_before_optimizer_step`` and Lightning's clipping: the last code that may set a rate or a gradient."""
        if self.rates.idle and self.in_optimizer_step:
            self.rates.refresh()
        original(model, optimizer)
        window = self.window
        if window is not None and self.in_optimizer_step:
            if window.suspect:
                window.suspect = False
                self._judge(window, optimizer, record=True)
            self._let_through(window, optimizer, final=True)

    def _let_through(self, window: Window, optimizer: Optimizer, *, final: bool) -> None:
        window.loss, window.measured = None, len(window.losses)
        if problem := self.rates.check(optimizer):
            self.stopper.for_rate(problem, save=self._windows > 1)
            window.discarded = True
        if window.vetoed:
            raise _Veto
        if final:
            window.unfinished = not window.undoable

    # 4. The outcome.

    def _ends_manual_window(self, window: Window) -> bool:
        """A module that optimizes by hand is accumulating if it has left gradients behind without a step."""
        if self._automatic:
            return False
        over = window.steps or window.stepped_in_a_hook or window.vetoed
        return bool(over) or not _has_gradients(*self.trainer.optimizers)

    def _close_window(self, window: Window) -> None:
        if not window.steps:
            self._judge(window, None, record=True)
        for guard in () if window.discarded else self.guards:
            window.fault = window.fault or guard.examine(window)
        if window.vetoed or window.lost:
            self.signals.hold()  # on all ranks, though only one may go on to a replay
        if window.vetoed:
            self.take_back.discard(window)
        if (fault := window.fault) is not None:
            if fault.numerical:
                self.replayer.be_watchful()
            if not any(guard.repair(window, fault) for guard in self.guards):
                any(guard.rejected(window, fault) for guard in self.guards)
                for guard in self.guards:
                    guard.skipped(fault)
        else:
            for guard in self.guards:
                if not window.discarded:
                    guard.accepted(window)
        window.fault = window.own_fault = None  # an exception's traceback leads back to the window, and holds the batch
        self.window = None
        self.take_back.unmark()
        if window.discarded:
            hold_weight_averaging(self.trainer)
        if window.discarded or window.held:
            self._held = True
            self._held_this_epoch += batch_index(self.trainer) - window.first_batch + 1

    # 5. The schedule.

    def step_schedulers(self, original: Callable[..., None], interval: str, *args: Any, **kwargs: Any) -> None:
        self.rates.lift()
        if interval == "step" and self._held_this_epoch:
            batches = None if self._held else batch_index(self.trainer) + 1 - self._held_this_epoch
            with step_schedulers_counting(self.trainer, batches):
                original(interval, *args, **kwargs)
        else:
            original(interval, *args, **kwargs)
        self.rates.lower()

    # Between batches.

    def dump_checkpoint(self, original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
        # A signal handler may save while any rank is in a batch that is not yet judged, and has spoiled buffers.
        spoiled = {} if self.batch is None else self.take_back.spoiled_buffers()
        in_a_batch, any_spoiled = map(
            any, zip(*self.ranks.gather((self.batch is not None, bool(spoiled))), strict=True)
        )
        if not any_spoiled:
            self.settle(in_a_batch=in_a_batch)
        checkpoint = original(*args, **kwargs)
        weights = checkpoint.get("state_dict", {})
        weights.update({name: copy for name, copy in spoiled.items() if name in weights})
        return checkpoint

    def settle(self, *, in_a_batch: bool = False) -> None:
        """Make the state fit to be validated or saved, even in the middle of an accumulation window."""
        self.sharding.reshard()
        window, held = self.window, self.signals.holding
        if window is not None and not in_a_batch and self.take_back.marked:
            self._judge(window, None, record=False)
            if window.vetoed:
                self.take_back.discard(window)
        for guard in self.guards:
            guard.settle()
        if not held:
            self.signals.release()

    def interrupt(self, *, epoch_ends: bool) -> None:
        """Validation or an epoch's end comes between batches. What those record must outlast any later undo."""
        self.settle()
        if not epoch_ends:
            self.take_back.pause()
            return
        self.take_back.unmark()
        if self.window is not None and self.window.vetoed:
            self._close_window(self.window)

    def before_epoch_end_hook(self) -> None:
        """A module that optimizes by hand may step a scheduler as a training or validation epoch ends."""
        if not self._automatic:
            self.rates.lift()

    def after_epoch_end_hook(self) -> None:
        self.rates.lower()

    def finish(self) -> None:
        self.ranks.deliver()
        for guard in self.guards:
            guard.finish()

    def close(self) -> None:
        self.rates.lower()
        self.replayer.follow(None)
        self._patches.close()
        for guard in self.guards:
            guard.close()

    # For the guards.

    @contextmanager
    def _aside(self) -> Iterator[Undo]:
        """Around a replay or a trial. Yields marks that cover the frozen parameters which training writes to."""
        self.signals.hold()
        with self.rates.borrowed(), self.signals.checkpoints_deferred():
            yield self.take_back.for_a_replay()

    @contextmanager
    def rewinding(self) -> Iterator[None]:
        """Around a rollback. The window in progress, if there is one, belongs to the state that is given up."""
        self.signals.hold()
        if self.window is not None:
            self.take_back.discard(self.window)
        yield
        self.take_back.buffers.mark()

    def where(self) -> str:
        """The batches of the window in progress, in words."""
        last = batch_index(self.trainer)
        first = last if self.window is None else min(last, self.window.first_batch)
        batches = f"batch {last}" if first == last else f"batches {first} to {last}"
        return f"{batches} of epoch {self.trainer.current_epoch}"
