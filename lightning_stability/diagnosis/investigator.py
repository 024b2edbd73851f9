"""Saying why a batch was bad: the input or the operation, the rows, and the samples."""

import os
import re
import traceback
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from lightning_stability.diagnosis.batch import as_floating, leaves, name_indices, nonfinite_rows, row_count, row_labels
from lightning_stability.diagnosis.causes import explain
from lightning_stability.diagnosis.provenance import Provenance, is_users
from lightning_stability.diagnosis.replay import Batch
from lightning_stability.diagnosis.reproduction import save_fault
from lightning_stability.step.coordinator import GuardedStep
from lightning_stability.step.guard import Fault

_FIRST = 3  # of each kind are investigated; then the 10th, the 100th and so on, in case the cause has changed


@dataclass(frozen=True)
class Diagnosis:
    """What could be established.

    Attributes:
        cause: One line that is the same each time this cause strikes.
        where: The rows and samples this time.
        saved: The path of the file that reproduces it.
    """

    cause: str
    where: str = ""
    remedy: str | None = None
    saved: str | None = None

    @property
    def text(self) -> str:
        return f"{self.cause}, {self.where}" if self.where else self.cause


class Investigator:
    def __init__(self, step: GuardedStep, *, save_batches: bool) -> None:
        self._step = step
        self._save_batches = save_batches
        self._counts: Counter[str] = Counter()
        self._latest: dict[str, Diagnosis] = {}

    def diagnose(self, fault: Fault, *, inputs_may_be_nonfinite: bool) -> Diagnosis | None:
        """On all ranks together. A diagnosis that fails is no diagnosis, and nothing worse."""
        ranks, found = self._step.ranks, None
        self._counts[fault.kind] += 1
        count = self._counts[fault.kind]
        in_depth = count <= _FIRST or str(count).rstrip("0") == "1"
        if fault.rank in (None, ranks.rank):
            with suppress(Exception), ranks.solo():
                found = self._look(fault, in_depth=in_depth, inputs_may_be_nonfinite=inputs_may_be_nonfinite)
        if (first := ranks.first(found)) is not None:
            self._latest[fault.kind] = first[1]
            return first[1]
        if not in_depth and (earlier := self._latest.get(fault.kind)):
            return Diagnosis(earlier.cause, f"presumably: this is number {count} of its kind, and was not investigated")
        return None

    def _look(self, fault: Fault, *, in_depth: bool, inputs_may_be_nonfinite: bool) -> Diagnosis | None:
        batches = self._step.replayer.known_batches
        if fault.kind == "listed_exception":
            findings = ((batch, _raised_at(fault, batch)) for batch in batches[-1:])
        else:
            inputs = ((batch, None if inputs_may_be_nonfinite else _bad_input(batch)) for batch in batches)
            replays = ((batch, self._bad_operation(batch)) for batch in (batches if in_depth else ()))
            findings = (finding for source in (inputs, replays) for finding in source)
        batch, found = next(((batch, found) for batch, found in findings if found is not None), (None, None))
        if batch is not None and found is not None and in_depth and self._save_batches:
            with suppress(Exception):  # a full disk, or a batch that cannot be saved
                step = self._step
                whole = not step.sharding.sharded
                return replace(
                    found, saved=save_fault(step.trainer, batch, step.reporter.directory, with_weights=whole)
                )
        return found

    def _bad_operation(self, batch: Batch) -> Diagnosis | None:
        watch = Provenance(self._step.trainer.lightning_module, row_count(batch.data, batch.indices))
        outcome = self._step.replayer.replay(batch, watch)
        if outcome is None or outcome.sound:
            return None
        if watch.culprit is None:
            return _huge_input(batch)
        if watch.culprit.deliberate:
            return _bad_input(batch, masks_too=True) or Diagnosis("a non-finite constant or buffer reached the loss")
        cause, remedy = explain(watch.culprit)
        return Diagnosis(cause, _samples(batch, watch.culprit.rows), remedy)


def _bad_input(batch: Batch, *, masks_too: bool = False) -> Diagnosis | None:
    size = row_count(batch.data, batch.indices)
    for path, leaf in leaves(batch.data):
        values = as_floating(leaf)
        if values is None or values.isfinite().all():
            continue
        if not masks_too and (values.isfinite() | (values.real == -float("inf"))).all():
            continue  # -inf alone may be a mask; a replay will tell
        # In a list with one entry for each sample, as in detection, the position in that list is the row.
        places = [(start, part) for start, part in _indices_in(path) if start > len("batch")]
        rows: tuple[int, ...]
        if places and values.shape[:1] != (size,) and size and int(places[0][1]) < size:
            start, row = places[0]
            path, rows = f"{path[:start]}[i]{path[start + len(row) + 2 :]}", (int(row),)
        else:
            rows = nonfinite_rows(values, size)
        remedy = "mend or drop those samples, or look at the transform that makes this input."
        return Diagnosis(f"{path} held non-finite values", _samples(batch, rows), remedy)
    return None


def _indices_in(path: str) -> list[tuple[int, str]]:
    return [(match.start(), match[1]) for match in re.finditer(r"\[(\d+)\]", path)]


def _huge_input(batch: Batch) -> Diagnosis | None:
    """For what no operation's output shows, such as an overflow inside BatchNorm's running statistics."""
    for path, leaf in leaves(batch.data):
        if (values := as_floating(leaf)) is not None and (huge := values.abs() > 1e15).any():
            rows = nonfinite_rows(values.masked_fill(huge, float("inf")), row_count(batch.data, batch.indices))
            return Diagnosis(
                f"{path} held values too large to square", _samples(batch, rows), "normalise or drop them."
            )
    return None


def _raised_at(fault: Fault, batch: Batch) -> Diagnosis | None:
    if fault.error is None:
        return None
    lines = [line for line in traceback.extract_tb(fault.error.__traceback__) if is_users(line.filename)]
    place = f" at {os.path.basename(lines[-1].filename)}:{lines[-1].lineno}" if lines else ""
    return Diagnosis(f"{type(fault.error).__name__}{place}", _samples(batch, ()))


def _samples(batch: Batch, rows: Sequence[int]) -> str:
    """``for row 5 of the batch (dataset index 1207, batch['clip'][5]='a.wav')``, as far as that is known."""
    indices, shown = batch.indices, rows[:8]
    if isinstance(indices, list) and rows:
        indices = [indices[row] for row in shown if row < len(indices)]
    known = ", ".join(filter(None, [name_indices(indices), *row_labels(batch.data, shown)]))
    if not rows:
        return known and f"in the batch of {known}"
    more = f" and {len(rows) - len(shown)} more" if len(rows) > len(shown) else ""
    text = f"for row{'s' * (len(rows) > 1)} {', '.join(map(str, shown))}{more} of the batch"
    return f"{text} ({known})" if known else text
