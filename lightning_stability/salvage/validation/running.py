"""Running ``validation_step`` so that what it records can still be taken back."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from lightning.pytorch import Callback, Trainer

from lightning_stability.compat.callbacks import callbacks_of
from lightning_stability.compat.evaluation import ValidationLoop
from lightning_stability.replay.attempt import Attempt, StepFunction, attempt
from lightning_stability.replay.parts.measuring import rows_are_samples
from lightning_stability.replay.parts.running import PartRunner
from lightning_stability.replay.parts.tracking import WriteTracker
from lightning_stability.replay.rerun import CannotRerun, on_this_rank_alone
from lightning_stability.replay.subsets import Subsets
from lightning_stability.salvage.validation.batch import ValidationBatch
from lightning_stability.salvage.validation.stored import StoredValues
from lightning_stability.salvage.validation.watch import MetricWatch, probe_logs, spoiled
from lightning_stability.state.attributes import SavedAttributes
from lightning_stability.state.inventory import find_metrics
from lightning_stability.state.records import SavedRecords
from lightning_stability.state.saved import Saved, SavedState
from lightning_stability.state.savepoint import Depth, Savepoint, save_attributes, schedule_of
from lightning_stability.state.writes import Write
from lightning_stability.tensors.batches import leaves, row_count
from lightning_stability.tensors.devices import is_out_of_memory
from lightning_stability.tensors.rows import nonfinite_fields
from lightning_stability.tensors.tree import as_container
from lightning_stability.tensors.values import nonfinite_in
from lightning_stability.util.origin import is_of_the_loop

_STORED = "what it stores"


@dataclass
class ValidationAttempt(Attempt):
    """An attempt of ``validation_step``, and what was found in it.

    Attributes:
        spoiled: The names of what it has made non-finite.
        scores: Those of them that the module is judged by. The others may be NaN for a good reason.
        fields: By field, the rows of its batch that held non-finite values.
    """

    spoiled: set[str] = field(default_factory=set)
    scores: set[str] = field(default_factory=set)
    fields: dict[str, tuple[int, ...]] = field(default_factory=dict)


class ValidationRunner:
    """What the runs of one fit have in common.

    Attributes:
        communicates: The step has been seen to make a collective, or must.
    """

    metrics: MetricWatch

    def __init__(self, trainer: Trainer, loop: ValidationLoop, *, sharded: bool) -> None:
        self.trainer, self.loop = trainer, loop
        self.sharded = self.communicates = sharded
        self.stored = StoredValues()

    def call(self, step: StepFunction, batch: Any) -> ValidationAttempt:
        """Waits for nothing, and so does not tell what is spoiled."""
        run = ValidationAttempt(**vars(attempt(self.trainer, step, batch)))
        if run.error is not None and is_out_of_memory(run.error):  # fewer rows would mend that too, whichever they were
            raise run.error
        self.communicates |= run.communicated
        return run

    def measure(self, step: StepFunction, batch: Any, as_given: Any) -> ValidationAttempt:
        """``as_given`` is a copy that the step cannot have taken apart."""
        attributes = save_attributes(self.trainer.lightning_module, Depth.FULL) if self.stored.blamed else None
        run, data = self.call(step, batch), as_container(as_given)
        run.fields = nonfinite_fields(data, row_count(data, None), masks_too=True)
        if run.error is None:
            logs = probe_logs(call for call in run.logs if call.name not in self.loop.voided)
            logged, others = spoiled([logs, self.metrics.probe(lists=not run.fields, dropped=True)])
            made_its_own = attributes is not None and not run.fields and _hold_nan(attributes.writes(), run.output)
            others += [_STORED] if made_its_own or self.stored.blamed.intersection(run.fields) else []
            run.spoiled = {*logged, *others}
            run.scores = {*others, *(name for name in logged if name == logs[0].name or self.loop.is_score(name))}
        return run

    def rows_are_samples(self, step: StepFunction, subsets: Subsets, rows: list[int]) -> bool:
        """On this rank alone, leaving no trace."""
        with suppress(CannotRerun), on_this_rank_alone(self.trainer):
            return rows_are_samples(PartRunner(step, subsets, WriteTracker(self.trainer)), rows, None)
        return False

    @contextmanager
    def searching(self, batch: ValidationBatch) -> Iterator[tuple[StepFunction, Saved]]:
        """Gives the batch's step, outside the loop, and the state to go back to ahead of each further call of it.

        On this rank alone, leaving no trace. A search that fails has found nothing, and nothing worse.
        """
        with ExitStack() as stack:
            stack.callback((before := self.save()).restore)
            step = stack.enter_context(self.loop.step_outside_the_loop(batch.index, batch.loader))
            with suppress(CannotRerun, Exception), on_this_rank_alone(self.trainer):
                yield step, before

    def save_metrics(self) -> SavedState:
        records = SavedRecords(self.trainer)
        records.follow(find_metrics(self.trainer))
        records.save()
        return SavedState([records, self.metrics.save()])

    def save_outputs(self) -> SavedAttributes:
        """What hooks write to: the attributes of the module and of the user's callbacks, and the schedule."""
        module: object = self.trainer.lightning_module
        if self.sharded:  # its other attributes follow the shards as they come and go
            module = SimpleNamespace(**{name: value for name, value in vars(module).items() if type(value) is list})
        return SavedAttributes([module, *self.users_callbacks(), *schedule_of(self.trainer)])

    def users_callbacks(self) -> list[Callback]:
        return [c for c in callbacks_of(self.trainer) if not is_of_the_loop(type(c))]

    def save(self) -> SavedState:
        """All that a step may change; of a sharded model, which no step is run on again, only its metrics."""
        if self.sharded:
            return self.save_metrics()
        return SavedState([Savepoint(self.trainer).save(), self.metrics.save()])


def _hold_nan(writes: Iterable[Write], output: object) -> bool:
    return any("NaN" in nonfinite_in(leaf) for _, leaf in leaves([output, *(write.after for write in writes)]))
