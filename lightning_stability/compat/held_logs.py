"""Collecting a step's calls of ``self.log``, to make them later or never."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor
from torchmetrics import Metric

from lightning_stability.compat.evaluation import LogCall
from lightning_stability.compat.patching import overridden

__all__ = ["LogCall", "holding_logs", "make_logs", "set_step_value", "step_value"]


@contextmanager
def holding_logs(trainer: Trainer) -> Iterator[list[LogCall]]:
    """Those of the loop that is running."""
    results: Any = trainer._results
    held: list[LogCall] = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(fx: str, name: str, value: Any, **options: Any) -> None:
        held.append(LogCall(fx, name, value, options))
        mean = options["on_epoch"] and options["reduce_fx"] in ("mean", "avg", torch.mean)
        unknown = options["batch_size"] is None and results.batch_size is None and results.batch is not None
        if mean and unknown and isinstance(value, Tensor):  # now, as the step may go on to take its batch apart
            results.batch_size = extract_batch_size(results.batch)

    with overridden(results, "log", log):
        yield held


def make_logs(trainer: Trainer, calls: Iterable[LogCall]) -> None:
    results: Any = trainer._results
    for call in calls:
        results.log(call.hook, call.name, call.value, **call.options)


def step_value(metric: Metric) -> Any:
    """What a metric gave for its last batch, and what ``self.log(on_step=True)`` shows of it."""
    return metric._forward_cache


def set_step_value(metric: Metric, value: Any) -> None:
    metric._forward_cache = value
