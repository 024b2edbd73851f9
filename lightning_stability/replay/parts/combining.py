"""Making one output, one set of logs and one set of writes from those of a batch's micro-batches."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from lightning_stability.compat.logs import LogCall, set_step_value
from lightning_stability.replay.parts.judging import Measured
from lightning_stability.replay.parts.reductions import (
    GRADIENT,
    LOSS,
    Part,
    Reduction,
    Reductions,
    declared_reductions,
    merge,
)
from lightning_stability.replay.parts.writes import commit_writes
from lightning_stability.state.savepoint import Attributes
from lightning_stability.state.writes import Write
from lightning_stability.tensors.rows import CannotCut


@dataclass
class Combined:
    """What the micro-batches of a batch have given.

    Attributes:
        logs: The calls of ``self.log``, which are yet to be made.
        micro_batch: The most rows in one.
        reductions: By which its values were combined.
        writes: What the step has written in any micro-batch; and of those, the ``unproven`` ones, which may not add up.
        loss_guessed: How the loss reduces could not be measured, and is in doubt.
        lost: The rows that fit in no micro-batch.
    """

    output: Any
    logs: list[LogCall]
    micro_batch: int
    micro_batches: int
    reductions: Reductions
    writes: list[Write]
    unproven: list[Write]
    loss_guessed: bool
    lost: list[int] = field(default_factory=list)

    @property
    def irreducible_logs(self) -> set[str]:
        """The names of the logged values that could not be shown to add up."""
        failing = [path for path in self.reductions.misses if path[0] in ("logs", "batch_sizes")]
        return {path[1][0] for path in (*failing, *(path for path in self.reductions.guessed if path[0] == "logs"))}

    def refuse_unsafe_writes(self, undone: Attributes | None, *, buffers_too: bool = True) -> None:
        """A tensor that is written in place may be what the model learns from, as a queue of negatives is.

        And a whole batch that was tried may have written wherever its micro-batches do, so that must be ``undone``.
        """
        for write in self.unproven:
            if write.kind in ("tensor", "buffer"):
                raise CannotCut(f"what the step writes to {write.name} could not be shown to add up")
        for write in self.writes:
            is_saved_apart = write.kind == "metric" or (write.kind == "buffer" and buffers_too)
            if undone is not None and not (is_saved_apart or undone.holds(write.holder)):
                raise CannotCut(f"the step writes to {write.name}, which had not been saved")

    def with_loss(self, stand_in: Callable[[Tensor], Tensor]) -> Any:
        """The output, with what that function makes of its loss."""
        loss = self.output.get("loss") if isinstance(self.output, dict) else None
        return self.output | {"loss": stand_in(loss)} if isinstance(loss, Tensor) else self.output


class LossWeights:
    """Those of the parts' losses. What a mean divides by in all is known only at the end, and is estimated first."""

    def __init__(self, reduction: Reduction | None, rows: int) -> None:
        self.reduction, self._rows = reduction, rows
        self._estimate = self._total = 0.0
        self.trained = self.guessed = False

    def add(self, run: Part, loss: Tensor) -> float:
        self.guessed |= self.reduction is None and not run.is_plain_to_see(loss)
        reduction = self.reduction = self.reduction or run.guess(loss)
        if reduction.kind != "mean":
            return 1.0
        weight = run.weight(reduction, loss)
        self._estimate = self._estimate or self._rows * max(reduction.per_row, weight / run.rows) or 1.0
        self._total += weight
        self.trained |= reduction.site in run.scalar_ops and run.scalar_ops[reduction.site].trained
        return weight / self._estimate

    @property
    def correction(self) -> float:
        return self._estimate / self._total if self._total else 1.0


def combine_parts(passes: list[Part], measured: Measured, weights: LossWeights, count: int) -> Combined:
    """Make their writes, and return what a batch of ``count`` rows would have given."""
    known = declared_reductions(passes) | measured.known | ({LOSS: weights.reduction} if weights.reduction else {})
    reductions = Reductions(known, dict(measured.misses), noisy=measured.noisy)
    values = merge(reductions, [(run, run.values) for run in passes])
    if measured.sites:  # a loss term that joins later has not been measured
        new = {site for run in passes for site in run.terms()} - measured.sites
        reductions.guessed |= {("scalar_ops", site) for site in new}
    unproven, writes = commit_writes(passes, reductions), [write for run in passes for write in run.writes]
    ran = sum(run.rows for run in passes)
    logs = _logs_of(passes, values, None if ran == count else ran)
    in_doubt = GRADIENT not in measured.known and (weights.guessed or weights.trained or _has_rival_weights(passes))
    return Combined(values["output"], logs, passes[0].rows, len(passes), reductions, writes, unproven, in_doubt)


def _has_rival_weights(passes: list[Part]) -> bool:
    """Whether the loss may go by a count other than its rows, which only the gradients could have told."""
    if all(run.loss is None or run.is_plain_to_see(run.loss) for run in passes):
        return False
    by_site = [
        [(run.scalar_ops[site].divisor or 0, run.rows) for run in passes if site in run.scalar_ops]
        for site in passes[0].scalar_ops
    ]
    return any(len({count for count, _ in each}) > 1 < len({count / rows for count, rows in each}) for each in by_site)


def _logs_of(passes: list[Part], values: dict[str, Any], rows: int | None) -> list[LogCall]:
    """``rows`` is the size of a batch that has lost some."""
    calls = []
    for key, call in {key: call for run in passes for key, call in run.logs.items()}.items():
        size = values["batch_sizes"][key]
        options = call.options | {"batch_size": rows if size is None else round(float(size))}
        if isinstance(value := call.value, Metric):
            set_step_value(value, values["logs"][key])
        calls.append(call._replace(value=value if isinstance(value, Metric) else values["logs"][key], options=options))
    return calls
