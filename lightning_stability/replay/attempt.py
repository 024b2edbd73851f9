"""The one way to call a training or validation step so that it does not count yet."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_stability.compat.logs import LogCall, holding_logs, make_logs
from lightning_stability.compat.loop import as_training_step
from lightning_stability.compat.pytorch import collectives_made
from lightning_stability.replay.batch import Batch

StepFunction = Callable[[Any], Any]
"""From a batch to the step's output."""


@dataclass
class Attempt:
    """One call of a step. A ``Savepoint`` undoes what it has written.

    Attributes:
        error: What the user's code raised. An error of ours is never put here.
        logs: Its calls of ``self.log``, which are held back, since some are collectives.
        communicated: It has made a collective, which the other ranks can match only once.
    """

    batch: Any
    output: Any = None
    error: Exception | None = None
    logs: list[LogCall] = field(default_factory=list)
    communicated: bool = False

    def commit(self, trainer: Trainer) -> Any:
        """Make its logs and return its output, or else raise its error."""
        if self.error is not None:
            raise self.error
        make_logs(trainer, self.logs)
        return self.output


def attempt(trainer: Trainer, step: StepFunction, batch: Any) -> Attempt:
    """Waits for no device."""
    made, several = Attempt(batch), trainer.world_size > 1
    collectives = collectives_made() if several else 0
    with holding_logs(trainer, made.logs):
        try:
            made.output = step(batch)
        except Exception as error:
            made.error = error
    made.communicated = several and collectives_made() > collectives
    return made


def training_step_of(trainer: Trainer, batch: Batch) -> StepFunction:
    """With that batch's other arguments, such as its index. The output is a mapping, if there is a loss."""
    others = [value for name, value in batch.tree.build().items() if name != "batch"]

    def step(data: Any) -> Any:
        with as_training_step(trainer):
            return as_mapping(trainer.lightning_module.training_step(data, *others))

    return step


def as_mapping(output: Any) -> Any:
    return {"loss": output} if isinstance(output, Tensor) else dict(output) if isinstance(output, Mapping) else output
