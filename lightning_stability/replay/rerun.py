"""Running a batch again, to measure it, without leaving a trace."""

import math
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_stability.compat.loop import at_global_step, call_training_step
from lightning_stability.compat.patching import replaced
from lightning_stability.compat.precision import loss_scale_of
from lightning_stability.compat.pytorch import takes_step_hooks
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.replay.batch import Batch, TorchRandomState
from lightning_stability.state.attributes import mark_attributes
from lightning_stability.state.inventory import parameter_slots, private_optimizers, with_base
from lightning_stability.state.optimizers import StepUndo
from lightning_stability.state.schedulers import mark_schedulers
from lightning_stability.state.undo import Undo
from lightning_stability.tensors.devices import is_out_of_memory
from lightning_stability.tensors.norms import Reading, add_loss, measure, parameters_of


@dataclass
class Outcome:
    """A reading for each optimizer step that the batch would have made, and the exception that ended it, if any."""

    readings: list[Reading] = field(default_factory=list)
    error: type[Exception] | None = None  # not the exception itself, whose traceback holds the activations
    unsound_rank: int | None = None
    unfit_elsewhere: bool = False
    impossible: bool = False  # the replay itself failed, and says nothing about the batch
    out_of_memory: bool = False

    @property
    def sound(self) -> bool:
        alone = self.error is None and all(reading.finite and reading.buffers_finite for reading in self.readings)
        return alone and self.unsound_rank is None

    @property
    def fit_for_an_update(self) -> bool:
        """Whatever the loss was."""
        alone = self.error is None and all(math.isfinite(r.norm) and r.buffers_finite for r in self.readings)
        return alone and not self.unfit_elsewhere

    def agreed(self, ranks: Ranks) -> "Outcome":
        """The outcome on all ranks: their mean losses, and unsound if any is. Gradient norms stay this rank's."""
        if not ranks.several:
            return self
        own = self.sound, self.fit_for_an_update, self.error is not None, [reading.loss for reading in self.readings]
        sound, fit, raised, by_rank = zip(*ranks.gather(own), strict=True)
        losses = zip(*by_rank, strict=False)
        readings = [
            replace(reading, loss=None if None in each else sum(filter(None, each)) / len(each))
            for reading, each in zip(self.readings, losses, strict=False)
        ]
        unsound_rank = None if all(sound) else sound.index(False)
        return Outcome(readings, Exception if any(raised) else None, unsound_rank, not all(fit))


class _RawStep(BaseException):
    """Ends a replay at the step of an optimizer that was taken out of Lightning's wrapper."""


def replay(
    trainer: Trainer, undo: Undo, batch: Batch, loss_scale: float, watch: AbstractContextManager[Any] | None
) -> Outcome:
    """Run forward and backward on ``batch`` with its own random state, and update nothing.

    The caller has switched the guarded step off. Callbacks are not called. A GradScaler's own scale gives way to
    ``loss_scale``.
    """
    if not batch.replayable:
        return Outcome(impossible=True)
    outcome, strategy = Outcome(), trainer.strategy
    real_backward = strategy.backward
    inspect = getattr(watch, "inspect", lambda tensors: None)  # a watch may want to see the losses and gradients
    loss: Tensor | None = None
    scale = loss_scale_of(trainer)
    replay_scale = None if scale is None else torch.full_like(scale, loss_scale)
    loss_factor = 1.0 if scale is None else loss_scale / float(scale)

    def backward(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        nonlocal loss
        inspect([tensor])
        loss = add_loss(loss, tensor)
        if trainer.world_size == 1:
            return real_backward(tensor * loss_factor, *args, **kwargs)
        backward_unseen_by_ddp(trainer, tensor * (1.0 if scale is None else loss_scale))
        return tensor.detach()

    def only_measure(optimizer: Optimizer, closure: Callable[[], Any] = lambda: None, **_: Any) -> Any:
        nonlocal loss
        result = closure()
        index = trainer.optimizers.index(optimizer)
        inspect(p.grad for p in parameters_of(optimizer) if p.grad is not None)
        outcome.readings.append(measure(index, optimizer, loss, undo.buffers.checked(), replay_scale))
        loss = None
        return result

    def refuse(optimizer: Optimizer, *_: Any) -> None:
        only_measure(optimizer)
        raise _RawStep

    with rehearsal(trainer, undo, backward, only_measure, refuse), ExitStack() as stack:
        if watch is not None:  # compiled code would hide its operations
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(at_global_step(trainer, batch.global_step))
        arguments = batch.fresh_arguments()
        batch.random_state.restore()
        try:
            with watch or nullcontext():
                returned = returned_loss(call_training_step(trainer, arguments))
                if trainer.lightning_module.automatic_optimization and returned is not None:
                    backward(returned, trainer.optimizers[0])
            if trainer.lightning_module.automatic_optimization:
                only_measure(trainer.optimizers[0])
            elif loss is not None:
                outcome.readings.append(measure(0, None, loss, [], None))
        except _RawStep:
            pass
        except Exception as error:
            if is_out_of_memory(error):
                raise
            outcome.error = type(error)
            outcome.impossible = "use_reentrant=True" in str(error)  # such checkpointing refuses `autograd.grad`
    return outcome


def returned_loss(output: Any) -> Any:
    return output.get("loss") if isinstance(output, Mapping) else output


@contextmanager
def rehearsal(
    trainer: Trainer,
    undo: Undo,
    backward: Callable[..., Tensor],
    step: Callable[..., Any],
    before_raw_step: Callable[..., None],
) -> Iterator[None]:
    """Leave no trace, call no callbacks, and send the module's backward passes and optimizer steps elsewhere."""
    with no_trace(trainer, undo), ExitStack() as stack:
        stack.enter_context(replaced(trainer, "callbacks", []))
        stack.enter_context(replaced(trainer.strategy, "backward", backward))
        stack.enter_context(replaced(trainer.strategy, "optimizer_step", step))
        for optimizer in filter(takes_step_hooks, trainer.optimizers):
            for stepped in with_base(optimizer):
                stack.enter_context(stepped.register_step_pre_hook(partial(before_raw_step, optimizer)))
        stack.enter_context(torch.enable_grad())
        yield


def backward_unseen_by_ddp(trainer: Trainer, loss: Tensor) -> None:
    """DDP hooks the accumulation of gradients, which ``autograd.grad`` never reaches."""
    parameters = [p for slot in parameter_slots(trainer) if (p := slot.get()) is not None and p.requires_grad]
    gradients = torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient is not None:
            parameter.grad = gradient.clone() if parameter.grad is None else parameter.grad + gradient


@contextmanager
def no_trace(trainer: Trainer, undo: Undo) -> Iterator[None]:
    """Put back all that running the module may change, other than its trained weights and the Trainer's optimizers."""
    undo.records.mark()
    undo.buffers.mark()
    schedulers = mark_schedulers(trainer)
    put_attributes_back = mark_attributes(trainer.lightning_module)
    private_steps = [StepUndo(optimizer) for optimizer in private_optimizers(trainer)]
    parameters = [tensor for slot in parameter_slots(trainer) if (tensor := slot.get()) is not None]
    gradients = [(parameter, parameter.grad, parameter.requires_grad) for parameter in parameters]
    streams = TorchRandomState(trainer.strategy.root_device), random.getstate(), np.random.get_state()
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient, requires_grad in gradients:
            parameter.requires_grad, parameter.grad = requires_grad, gradient
        for private_step in private_steps:
            private_step.restore()
        put_attributes_back()
        for mark in schedulers:
            mark.restore()
        undo.buffers.restore()
        undo.records.restore(mute=False)
        streams[0].restore()
        random.setstate(streams[1])
        np.random.set_state(streams[2])
