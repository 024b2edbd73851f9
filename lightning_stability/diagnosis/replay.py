"""Running a batch again, to measure it, without leaving a trace."""

import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_stability.state.inventory import parameter_slots
from lightning_stability.state.schedulers import mark_schedulers
from lightning_stability.state.undo import Undo
from lightning_stability.step import seam
from lightning_stability.step.measure import Reading, add_loss, measure


class TorchRandomState:
    """torch's random streams on the host and on one device. Cheap enough to take for every batch."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._host = torch.get_rng_state()
        self._on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        torch.set_rng_state(self._host)
        if self._on_device is not None:
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)


@dataclass
class Batch:
    """The batch in hand: the arguments of ``training_step``, and the random state that it began with."""

    arguments: Mapping[str, Any]
    random_state: TorchRandomState
    outcome: "Outcome | None" = None

    @property
    def data(self) -> object:
        return self.arguments.get("batch")

    @property
    def replayable(self) -> bool:
        """A step that takes ``dataloader_iter`` would draw new data."""
        return "batch" in self.arguments


@dataclass
class Outcome:
    """A reading for each optimizer step that the batch would have made, and the exception that ended it, if any."""

    readings: list[Reading] = field(default_factory=list)
    error: type[Exception] | None = None  # not the exception itself, whose traceback holds the activations

    @property
    def sound(self) -> bool:
        return self.error is None and all(reading.finite and reading.buffers_finite for reading in self.readings)


class _RawStep(BaseException):
    """Ends a replay at the step of an optimizer that was taken out of Lightning's wrapper."""


def replay(trainer: Trainer, batch: Batch, loss_scale: float, watch: AbstractContextManager[Any] | None) -> Outcome:
    """Run forward and backward on ``batch`` with its own random state, and update nothing.

    The caller has switched the guarded step off. Callbacks are not called. A GradScaler's own scale gives way to
    ``loss_scale``.
    """
    outcome, strategy = Outcome(), trainer.strategy
    real_backward = strategy.backward
    loss: Tensor | None = None
    scale = seam.loss_scale(trainer)
    replay_scale = None if scale is None else torch.full_like(scale, loss_scale)
    loss_factor = 1.0 if scale is None else loss_scale / float(scale)

    def backward(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        nonlocal loss
        loss = add_loss(loss, tensor)
        return real_backward(tensor * loss_factor, *args, **kwargs)

    def only_measure(optimizer: Optimizer, closure: Callable[[], Any] = lambda: None, **_: Any) -> Any:
        nonlocal loss
        result = closure()
        index = trainer.optimizers.index(optimizer)
        outcome.readings.append(measure(index, optimizer, loss, undo.buffers.checked(), replay_scale))
        loss = None
        return result

    def refuse(optimizer: Optimizer, *_: Any) -> None:
        only_measure(optimizer)
        raise _RawStep

    with _no_trace(trainer) as undo, ExitStack() as stack:
        stack.enter_context(seam.replaced(trainer, "callbacks", []))
        stack.enter_context(seam.replaced(strategy, "backward", backward))
        stack.enter_context(seam.replaced(strategy, "optimizer_step", only_measure))
        for optimizer in trainer.optimizers:
            stack.enter_context(optimizer.register_step_pre_hook(refuse))
        stack.enter_context(torch.enable_grad())
        if watch is not None:  # compiled code would hide its operations
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        batch.random_state.restore()
        try:
            with watch or nullcontext():
                output = seam.call_training_step(trainer, batch.arguments)
                returned = output.get("loss") if isinstance(output, Mapping) else output
                if trainer.lightning_module.automatic_optimization and returned is not None:
                    backward(returned, trainer.optimizers[0])
            if trainer.lightning_module.automatic_optimization:
                only_measure(trainer.optimizers[0])
            elif loss is not None:
                outcome.readings.append(measure(0, None, loss, [], None))
        except _RawStep:
            pass
        except Exception as error:
            outcome.error = type(error)
    return outcome


@contextmanager
def _no_trace(trainer: Trainer) -> Iterator[Undo]:
    module = trainer.lightning_module
    undo = Undo(trainer)
    undo.survey()
    undo.mark_records()
    undo.buffers.mark()
    schedulers = mark_schedulers(trainer)
    attributes = [_Attributes(part) for part in module.modules()]
    parameters = [tensor for slot in parameter_slots(trainer) if (tensor := slot.get()) is not None]
    gradients = [(parameter, parameter.grad, parameter.requires_grad) for parameter in parameters]
    streams = TorchRandomState(trainer.strategy.root_device), random.getstate(), np.random.get_state()
    for parameter in parameters:
        parameter.grad = None
    try:
        yield undo
    finally:
        for parameter, gradient, requires_grad in gradients:
            parameter.requires_grad, parameter.grad = requires_grad, gradient
        for saved in attributes:
            saved.restore()
        for mark in schedulers:
            mark.restore()
        undo.buffers.restore()
        undo.restore_records(mute=False)
        streams[0].restore()
        random.setstate(streams[1])
        np.random.set_state(streams[2])


class _Attributes:
    """A module's own attributes and the contents of its containers: counters, hidden states, lists of outputs."""

    def __init__(self, module: nn.Module) -> None:
        containers = [vars(module), *(v for v in vars(module).values() if isinstance(v, list | dict | set | deque))]
        self._saved: list[tuple[Any, Any]] = [
            (container, dict(container) if isinstance(container, dict) else list(container)) for container in containers
        ]

    def restore(self) -> None:
        for container, saved in self._saved:
            if isinstance(container, dict):
                for key in container.keys() - saved.keys():
                    del container[key]
                for key, value in saved.items():
                    if container.get(key) is not value:
                        container[key] = value
            else:
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(saved)
