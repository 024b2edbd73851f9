"""Saying why a batch was bad: the input or the operation, the rows, and the samples."""

import math
import os
import traceback
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

from lightning_stability.diagnosis.causes import MASK_FIRST, explain, explain_late_mask
from lightning_stability.diagnosis.provenance import Origin, Provenance
from lightning_stability.diagnosis.reproduction import MAX_BYTES, save_fault
from lightning_stability.engine.engine import GuardedStep
from lightning_stability.engine.guard import Fault
from lightning_stability.replay.batch import Batch
from lightning_stability.replay.samples import Collated
from lightning_stability.tensors.batches import (
    leaves,
    name_indices,
    nonfinite_rows,
    row_count,
    row_labels,
    sample_lists,
)
from lightning_stability.tensors.tree import as_container
from lightning_stability.tensors.values import as_floating
from lightning_stability.util.budget import is_milestone
from lightning_stability.util.origin import is_users

_MEND = "mend or drop those samples, or look at the transform that makes this input."
_MASK_OR_MEND = f"if they mark missing values, mask first: {MASK_FIRST} Otherwise {_MEND}"
_RECURRING = 10  # an input that is non-finite this often may be meant to be, which takes a replay to tell
_MOST_ROWS = 8


@dataclass(frozen=True)
class Diagnosis:
    """What could be established.

    Attributes:
        cause: One line that is the same each time this cause strikes.
        where: The rows and samples this time.
        saved: The path of the file that reproduces it.
        presumed: It was not looked into, and is the last cause found for its kind.
        input: The part of the batch whose non-finite values it is about.
        batch: The index of the batch in which it was found.
    """

    cause: str
    where: str = ""
    remedy: str | None = None
    saved: str | None = None
    presumed: bool = False
    input: str | None = None
    batch: int | None = None

    @property
    def text(self) -> str:
        return f"{self.cause}, {self.where}" if self.where else self.cause


class Investigator:
    def __init__(self, step: GuardedStep, *, save_batches: bool) -> None:
        self._step = step
        self._save_batches = save_batches
        self._counts: Counter[tuple[str, bool]] = Counter()
        self._latest: dict[tuple[str, bool], Diagnosis] = {}

    def diagnose(self, fault: Fault, batches: Sequence[Batch], *, inputs_may_be_nonfinite: bool) -> Diagnosis | None:
        """On all ranks together. A diagnosis that fails is no diagnosis, and nothing worse."""
        ranks, found = self._step.ranks, None
        if fault.rank in (None, ranks.rank):
            with suppress(Exception), ranks.solo():
                found = self._look(fault, batches, inputs_may_be_nonfinite)
        found_anywhere = [diagnosis for diagnosis in ranks.gather(found) if diagnosis is not None]
        return min(found_anywhere, key=lambda diagnosis: diagnosis.presumed, default=None)

    def _look(self, fault: Fault, batches: Sequence[Batch], inputs_may_be_nonfinite: bool) -> Diagnosis | None:
        plain = _plain_causes(fault, batches)
        sort = (fault.kind, bool(plain))
        self._counts[sort] += 1
        count = self._counts[sort]
        # A non-finite input may be harmless, like a missing label. Then only a replay can tell.
        doubtful = fault.kind != "listed_exception" and (
            len(plain) != 1 or inputs_may_be_nonfinite or fault.kind == "nonfinite_gradient"
        )
        if not is_milestone(count):  # later milestones are looked into in case the cause has changed
            return self._presume(sort, [replace(found, batch=batch.index) for batch, found in plain], doubtful)
        replaying = doubtful or (count >= _RECURRING and fault.kind == "nonfinite_loss")
        replayed = ((batch, found) for batch in batches if replaying and (found := self._bad_operation(batch)))
        for batch, found in chain(replayed, () if inputs_may_be_nonfinite and doubtful else plain):
            self._latest[sort] = found
            return replace(found, saved=self._save(batch), batch=batch.index)
        return None

    def _presume(self, sort: tuple[str, bool], plain: list[Diagnosis], doubtful: bool) -> Diagnosis | None:
        if (earlier := self._latest.get(sort)) is None:
            return next(iter(plain), None)
        for found in plain:
            if found.input is not None and found.input == earlier.input:
                return replace(earlier, where=found.where, batch=found.batch)
        if plain and not doubtful:
            return plain[0]
        note = f"presumably: this is number {self._counts[sort]} of its kind, and was not investigated"
        return replace(earlier, where=note, presumed=True)

    def _save(self, batch: Batch) -> str | None:
        if not self._save_batches:
            return None
        step, reporter = self._step, self._step.reporter
        with reporter.surviving("save a bad batch"):  # a full disk, or a batch that cannot be saved
            if path := save_fault(step.trainer, batch, reporter.directory, with_weights=not step.sharding.sharded):
                return path
            reporter.mention(
                "faults are at their cap",
                f"A bad batch was not saved: it would take {reporter.directory}/faults past its cap of "
                f"{MAX_BYTES // 2**20} MiB. Delete files there to make room.",
            )
        return None

    def _bad_operation(self, batch: Batch) -> Diagnosis | None:
        watch = Provenance(
            self._step.trainer.lightning_module,
            row_count(as_container(batch.data), batch.indices),
            as_container(batch.data),
        )
        outcome = self._step.replayer.replay(batch, watch)
        if outcome is None or outcome.sound:
            return None
        if watch.culprit is None:
            return _huge_input(batch)
        if watch.culprit.deliberate:
            return _given_value(batch, watch.culprit)
        cause, remedy = explain(watch.culprit)
        return Diagnosis(cause, _samples(batch, watch.culprit.rows), remedy)


def _plain_causes(fault: Fault, batches: Sequence[Batch]) -> list[tuple[Batch, Diagnosis]]:
    """Those that can be seen without a replay."""
    if fault.kind == "listed_exception":
        return [(batch, found) for batch in batches[-1:] if (found := _raised_at(fault, batch))]
    remedy = _MASK_OR_MEND if fault.kind == "nonfinite_gradient" else _MEND  # something kept them out of the loss
    return [(batch, replace(found, remedy=remedy)) for batch in batches for found in _bad_inputs(batch).values()]


def _given_value(batch: Batch, origin: Origin) -> Diagnosis:
    found = _bad_inputs(batch, masks_too=True).get(origin.operation)
    if found is None or found.input is None:
        return Diagnosis("a non-finite constant, buffer or input reached the loss or a gradient")
    if origin.masked_at is None:
        return found
    cause, remedy = explain_late_mask(found.input, origin.masked_at)
    return replace(found, cause=cause, remedy=remedy)


def _bad_inputs(batch: Batch, *, masks_too: bool = False) -> dict[str, Diagnosis]:
    """By path. Unless ``masks_too``, an input whose only such values are -inf is passed over."""
    data, found = as_container(batch.data), {}
    size = row_count(data, batch.indices)
    lists = list(sample_lists(data, size))
    for path, leaf in leaves(data):
        values = as_floating(leaf)
        if values is None or (values.isfinite() | ((values.real == -math.inf) & (not masks_too))).all():
            continue
        name, rows = path, nonfinite_rows(values, size)
        if prefix := next((prefix for prefix in lists if path.startswith(f"{prefix}[")), None):
            row, _, rest = path[len(prefix) + 1 :].partition("]")
            name, rows = f"{prefix}[i]{rest}", (int(row),)
        found[path] = Diagnosis(f"{name} held non-finite values", _samples(batch, rows), _MEND, input=name)
    return found


def _huge_input(batch: Batch) -> Diagnosis | None:
    """For what no operation's output shows, such as an overflow inside BatchNorm's running statistics."""
    for path, leaf in leaves(as_container(batch.data)):
        if (values := as_floating(leaf)) is not None and (huge := values.abs() > 1e15).any():
            rows = nonfinite_rows(
                values.masked_fill(huge, float("inf")), row_count(as_container(batch.data), batch.indices)
            )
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
    indices, shown = batch.indices, rows[:_MOST_ROWS]
    if isinstance(indices, list) and rows:
        indices = [indices[row] for row in shown if row < len(indices)]
    hedge = " if collate_fn keeps the order" if rows and isinstance(batch.indices, Collated) else ""
    labels = row_labels(as_container(batch.data), set(rows), row_count(as_container(batch.data), batch.indices))
    more = f" and {len(rows) - len(shown)} more" if len(rows) > len(shown) else ""
    samples = name_indices(indices) + (more if isinstance(indices, list) else "") + hedge
    known = ", ".join(filter(None, [samples, *labels]))
    if not rows:
        return known and f"in the batch of {known}"
    text = f"for row{'s' * (len(rows) > 1)} {', '.join(map(str, shown))}{more} of the batch"
    return f"{text} ({known})" if known else text
