"""Saying why a batch was bad: the input or the operation, the rows, and the samples.

Rows are those of the tensor that went wrong, along its first dimension of the batch's size. If the step has reordered
its samples, they are not the batch's. A batch that was run in pieces gets a cause without a row.
"""

import math
import os
import re
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from lightning_stability.diagnosis.causes import MASK_FIRST, explain, explain_late_mask
from lightning_stability.diagnosis.faults import (
    Diagnosis,
    Fault,
    FaultFile,
    ListedError,
    NonFiniteGradient,
    NonFiniteLoss,
    Samples,
)
from lightning_stability.diagnosis.provenance import Origin, Provenance
from lightning_stability.replay.batch import Batch
from lightning_stability.replay.rerun import Change
from lightning_stability.replay.runner import Runner
from lightning_stability.tensors.batches import (
    leaves,
    nonfinite_rows,
    row_count,
)
from lightning_stability.tensors.rows import nonfinite_fields
from lightning_stability.tensors.tree import as_container
from lightning_stability.tensors.values import as_floating
from lightning_stability.util.budget import is_milestone
from lightning_stability.util.origin import is_users

_FIX = "fix or drop those samples, or look at the transform that makes this input."
_MASK_OR_FIX = f"if they mark missing values, mask first: {MASK_FIRST} Otherwise {_FIX}"
_RECURRING = 10  # an input that is non-finite this often may be meant to be, which takes a replay to tell
_HUGE = 1e15  # the squares of a few such numbers are near the end of single precision


class Investigator:
    def __init__(self, runner: Runner, save: Callable[[Batch], FaultFile | None] = lambda batch: None) -> None:
        self._runner = runner
        self._save = save
        self._counts: Counter[tuple[str, bool]] = Counter()
        self._latest: dict[tuple[str, bool], Diagnosis] = {}

    def diagnose(self, fault: Fault, batches: Sequence[Batch], *, inputs_may_be_nonfinite: bool) -> Diagnosis | None:
        """On all ranks together. A diagnosis that fails is no diagnosis, and nothing worse."""
        ranks, found = self._runner.ranks, None
        with self._runner.alone(), suppress(Exception):
            if fault.rank in (None, ranks.rank):
                found = self._look(fault, batches, inputs_may_be_nonfinite)
        found_anywhere = [diagnosis for diagnosis in ranks.gather(found) if diagnosis is not None]
        return min(found_anywhere, key=lambda diagnosis: bool(diagnosis.presumed), default=None)

    def _look(self, fault: Fault, batches: Sequence[Batch], inputs_may_be_nonfinite: bool) -> Diagnosis | None:
        plain = _plain_causes(fault, batches)
        sort = (fault.kind, bool(plain))
        self._counts[sort] += 1
        count = self._counts[sort]
        # A non-finite input may be harmless, like a missing label. Then only a replay can tell.
        doubtful = not isinstance(fault, ListedError) and (
            len(plain) != 1 or inputs_may_be_nonfinite or isinstance(fault, NonFiniteGradient)
        )
        if not is_milestone(count):  # later milestones are looked into in case the cause has changed
            return self._presume(sort, [replace(found, batch=batch.index) for batch, found in plain], doubtful)
        replaying = doubtful or (count >= _RECURRING and isinstance(fault, NonFiniteLoss))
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
                return replace(earlier, samples=found.samples, batch=found.batch)
        if plain and not doubtful:
            return plain[0]
        return replace(earlier, samples=Samples(), presumed=self._counts[sort])

    def _bad_operation(self, batch: Batch) -> Diagnosis | None:
        data = as_container(batch.data)
        split = self._runner.in_pieces is not None and self._runner.in_pieces.splits(batch)  # rows are then the piece's
        watch = Provenance(
            self._runner.trainer.lightning_module, None if split else row_count(data, batch.indices), data
        )
        outcome = self._runner.replay([batch], Change(watch))
        if outcome is None or outcome.is_sound():
            return None
        if watch.culprit is None:
            return _huge_input(batch)
        if watch.culprit.deliberate:
            return _given_value(batch, watch.culprit)
        cause, remedy = explain(watch.culprit)
        return Diagnosis(cause, Samples.of(batch, watch.culprit.rows), remedy)


def _plain_causes(fault: Fault, batches: Sequence[Batch]) -> list[tuple[Batch, Diagnosis]]:
    """Those that can be seen without a replay."""
    if isinstance(fault, ListedError):
        return [(batch, found) for batch in batches[-1:] if (found := _raised_at(fault, batch))]
    remedy = _MASK_OR_FIX if isinstance(fault, NonFiniteGradient) else _FIX  # something kept them out of the loss
    return [(batch, replace(found, remedy=remedy)) for batch in batches for found in _bad_inputs(batch).values()]


def _given_value(batch: Batch, origin: Origin) -> Diagnosis:
    inputs = _bad_inputs(batch, masks_too=True)
    patterns = {name: re.escape(name).replace(r"\[i\]", r"\[\d+\]") for name in inputs}
    found = next((inputs[name] for name in inputs if re.fullmatch(patterns[name], origin.operation)), None)
    if found is None or found.input is None:
        return Diagnosis("a non-finite constant, buffer or input reached the loss or a gradient")
    if origin.masked_at is None:
        return found
    cause, remedy = explain_late_mask(found.input, origin.masked_at)
    return replace(found, cause=cause, remedy=remedy)


def _bad_inputs(batch: Batch, *, masks_too: bool = False) -> dict[str, Diagnosis]:
    data = as_container(batch.data)
    fields = nonfinite_fields(data, row_count(data, batch.indices), masks_too=masks_too)
    return {
        name: Diagnosis(f"{name} held non-finite values", Samples.of(batch, rows), _FIX, input=name)
        for name, rows in fields.items()
    }


def _huge_input(batch: Batch) -> Diagnosis | None:
    """For what no operation's output shows, such as an overflow inside BatchNorm's running statistics."""
    for path, leaf in leaves(data := as_container(batch.data)):
        if (values := as_floating(leaf)) is not None and (huge := values.abs() > _HUGE).any():
            rows = nonfinite_rows(values.masked_fill(huge, math.inf), row_count(data, batch.indices))
            return Diagnosis(
                f"{path} held values too large to square", Samples.of(batch, rows), "normalise or drop them."
            )
    return None


def _raised_at(fault: Fault, batch: Batch) -> Diagnosis | None:
    if fault.error is None:
        return None
    lines = [line for line in traceback.extract_tb(fault.error.__traceback__) if is_users(line.filename)]
    place = f" at {os.path.basename(lines[-1].filename)}:{lines[-1].lineno}" if lines else ""
    return Diagnosis(f"{type(fault.error).__name__}{place}", Samples.of(batch, ()))
