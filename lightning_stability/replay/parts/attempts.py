"""One run of a step on some rows, of which nothing counts until it is committed."""

import itertools
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_stability.compat.held_logs import LogCall, holding_logs, step_value
from lightning_stability.compat.loop import as_training_step
from lightning_stability.compat.patching import replaced
from lightning_stability.compat.pytorch import BATCH_NORMS, collectives_made
from lightning_stability.replay.parts.divisors import Divisors
from lightning_stability.replay.parts.laws import Pass
from lightning_stability.replay.subsets import Subsets
from lightning_stability.state.forward import Savepoint
from lightning_stability.tensors.rows import CannotCut

Step = Callable[[Any], Any]


@dataclass
class Attempts:
    """Each starts from the savepoint. Its logs are held, and what it writes is noted and undone.

    Attributes:
        apart: There are other ranks, and they take no part.
        eager: Leave compiled code, which hides what a mean divides by.
        setting: Is entered around each forward and backward pass.
    """

    trainer: Trainer
    step: Step
    rows: Subsets
    savepoint: Savepoint
    apart: bool
    eager: bool = False
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext

    def run(self, part: list[int], backward: Callable[[Pass], object] = lambda run: None) -> Pass:
        """If this raises, the savepoint must be restored."""
        module: Any = self.trainer.lightning_module
        data = self.rows.of(part)
        collectives = collectives_made() if self.apart else 0
        divisors = Divisors(module.stability_weight(data) if hasattr(module, "stability_weight") else None)
        with self.savepoint.taking_back() as writes, self.setting(), ExitStack() as stack:
            if len(part) == 1:
                _let_single_values_through(module, stack)
            if self.eager:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            with holding_logs(self.trainer) as held, divisors:
                values = {"output": _users(self.step, data)}
            if self.apart and collectives_made() > collectives:
                raise CannotCut("the step communicates with the other ranks")
            numbers = defaultdict[str, Iterator[int]](itertools.count)
            logs = {(call.name, next(numbers[call.name])): call for call in held}
            values["logs"] = {key: _shown(call) for key, call in logs.items()}
            values["batch_sizes"] = {key: call.options["batch_size"] for key, call in logs.items()}
            run = Pass(len(part), values, logs, divisors.found, writes)
            _users(backward, run)
        run.drop_graphs()
        return run

    @staticmethod
    def came_from_the_step(error: Exception) -> bool:
        """Or from its backward pass, as opposed to our bookkeeping."""
        return any(frame.f_code is _users.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))


def _shown(call: LogCall) -> Any:
    """A metric's value for one batch is shown only if it is logged on each step."""
    if isinstance(call.value, Metric):
        return step_value(call.value) if call.options["on_step"] else None
    return call.value


def _users(function: Callable[[Any], Any], argument: Any) -> Any:
    """Marks the user's code in a traceback."""
    return function(argument)


def training_step_of(trainer: Trainer, others: tuple[Any, ...]) -> Step:
    """``others`` are the arguments that follow the batch."""

    def step(data: Any) -> Any:
        with as_training_step(trainer):
            return as_mapping(trainer.lightning_module.training_step(data, *others))

    return step


def as_mapping(output: Any) -> Any:
    return {"loss": output} if isinstance(output, Tensor) else dict(output) if isinstance(output, Mapping) else output


def _let_single_values_through(module: nn.Module, stack: ExitStack) -> None:
    """BatchNorm refuses to train on one value for each channel. It uses its running statistics for that."""

    def check(norm: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs and inputs[0].numel() == norm.num_features:
            stack.enter_context(replaced(norm, "training", False))

    for part in module.modules():
        if isinstance(part, BATCH_NORMS) and part.training:
            stack.enter_context(part.register_forward_pre_hook(check))
