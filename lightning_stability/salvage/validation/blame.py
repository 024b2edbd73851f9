"""Finding the samples behind an error in ``validation_step``, which is about to end the run."""

from contextlib import suppress
from typing import Any

from lightning_stability.compat.loop import to_device
from lightning_stability.compat.steps import without_compiling
from lightning_stability.replay.naming import name_samples
from lightning_stability.replay.subsets import Source
from lightning_stability.salvage.policy import find_bad_rows
from lightning_stability.salvage.validation.batch import ValidationBatch
from lightning_stability.salvage.validation.running import ValidationRunner
from lightning_stability.util.quoting import add_note
from lightning_stability.util.text import printable

_ADVICE = "and with no other sample of the batch. Fix or drop it: skip_exceptions does not reach into validation_step."


def name_the_sample(runner: ValidationRunner, batch: ValidationBatch, arrived: Any, error: Exception) -> None:
    """In a note on the error, which must come through even if the state can no longer be saved."""
    with suppress(Exception), runner.searching(batch) as (step, before), without_compiling():
        data = to_device(runner.trainer, arrived, batch.loader)
        if (subsets := Source(runner.trainer, batch.loader).proven(data, batch.draw)) is None:
            return

        def is_sound(rows: list[int]) -> bool:
            before.restore()
            return type(runner.call(step, subsets.of(rows)).error) is not type(error)

        if is_sound(list(range(subsets.count))):  # it was a hook's error
            return
        rows = [0] if subsets.count == 1 and batch.index else find_bad_rows(subsets.count, is_sound)
        if named := name_samples(subsets.samples(rows or [], batch.split, "")):
            add_note(error, printable(f"The error comes with {named}, {_ADVICE}"))
