"""Finding what made a validation value non-finite, by loading its batch and running it again."""

from typing import Any

import torch

from lightning_stability.compat.loop import to_device
from lightning_stability.compat.steps import without_compiling
from lightning_stability.diagnosis.causes import explain
from lightning_stability.diagnosis.provenance import Provenance
from lightning_stability.replay.subsets import Source
from lightning_stability.salvage.policy import find_bad_rows
from lightning_stability.salvage.validation.batch import ValidationBatch
from lightning_stability.salvage.validation.reports import FROM_FINITE, Finding
from lightning_stability.salvage.validation.running import ValidationRunner
from lightning_stability.tensors.mending import mended
from lightning_stability.tensors.tree import as_container, deep_copy


def look_into(runner: ValidationRunner, batch: ValidationBatch, finding: Finding) -> None:
    """Complete the finding with its cause and its rows."""
    if batch.draw is None or (keys := batch.draw.keys()) is None:
        return
    trainer = runner.trainer
    with runner.searching(batch) as (step, before), without_compiling(using_graphs=False):  # or operations are hidden
        data = to_device(trainer, batch.draw.loader.fetch(keys), batch.loader)
        if batch.fields:  # what is still non-finite without those values is the step's own doing
            data = mended(data)
            if not runner.measure(step, deep_copy(data, torch.clone), None).spoiled.intersection(finding.names):
                _blame_the_input(batch, finding)
                return
            before.restore()
            finding.cause, finding.rows, finding.samples, finding.in_the_input = FROM_FINITE, (), (), False
        copy = deep_copy(data, torch.clone)
        watch = Provenance(trainer.lightning_module, batch.count, as_container(copy))

        def watched(given: Any) -> Any:
            with watch:
                return step(given)

        logs = runner.call(watched, copy).logs
        watch.inspect(call.value for call in logs if call.name in finding.names and torch.is_tensor(call.value))
        if (origin := watch.culprit) is not None and not origin.deliberate:
            finding.cause, finding.remedy = explain(origin)
        elif origin is not None:
            finding.cause = "a weight, a buffer or a constant was non-finite"
        source = Source(trainer, batch.loader)
        subsets = source.cut(data, batch.draw) if batch.fields else next(source.ways(data, batch.draw), None)
        if subsets is None:
            return

        def is_sound(rows: list[int]) -> bool:
            before.restore()
            return not runner.measure(step, subsets.of(rows), None).spoiled.intersection(finding.names)

        seen = () if origin is None or subsets.collated else origin.rows
        rows = [0] if subsets.count == 1 else origin and (seen or find_bad_rows(subsets.count, is_sound))
        if rows:
            finding.rows, finding.samples = list(rows), subsets.samples(rows, batch.split, "")


def _blame_the_input(batch: ValidationBatch, finding: Finding) -> None:
    if not batch.rows_left_out:  # or else it may be those that the value cannot do without
        finding.cause, finding.rows, finding.samples = batch.cause, batch.rows, batch.suspects
        finding.in_the_input = True
