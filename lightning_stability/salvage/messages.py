"""The words for samples that are left out."""

from collections.abc import Sequence

from lightning_stability.diagnosis.faults import Diagnosis, Fault, Raised
from lightning_stability.incidents.bad_samples import BadSample
from lightning_stability.incidents.incident import compose
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.salvage.arrivals import Arrival
from lightning_stability.salvage.search import Findings
from lightning_stability.tensors.batches import name_indices
from lightning_stability.util.text import first

_MOST_NAMED = 8  # samples or batches in a message
_LONGEST_NAME = 80  # characters
_FIX = "fix or drop the samples that bad_samples.jsonl lists."

FIXED_SIZE = Diagnosis(
    "the batch was short of the samples that were left out",
    remedy="nothing: from now on a batch that is this short is filled with repeats of its other samples.",
)
ONE_ROW = Diagnosis(
    "the batch had one row, and BatchNorm needs two to train",
    remedy="give the DataLoader drop_last=True, if this is the epoch's last batch.",
)


class ShortBatch(Raised):
    kind, numerical = "short_batch", False


class LeftOut(Fault):
    kind, numerical = "bad_samples", False

    def describe(self) -> str:
        return "Samples were left out of its batches."

    @property
    def remedy(self) -> str:
        return _FIX


def report_arrival(reporter: Reporter, arrival: Arrival, where: str) -> None:
    filled = " Other samples filled the gap, since the batch must keep its size." * arrival.filled

    def report(kind: str, what: str, why: str, cause: str | None = None) -> None:
        message = compose(f"left {what} out of {where}, which {why}.{filled}", cause=cause, try_=_FIX)
        reporter.report_own(kind, "salvage", message, {"cause": cause.partition(": ")[0]} if cause else {})

    if arrival.unreadable:
        report("unreadable_sample", _name(arrival.unreadable), "could not be read", arrival.unreadable[0].cause)
    if arrival.retried:
        message = compose(f"loaded {where} a second time, and lost nothing.", cause=arrival.retried)
        reporter.report_own("unreadable_sample", "salvage", message, {"cause": arrival.retried.partition(": ")[0]})
    if arrival.rows:
        named, cause = _name(arrival.nonfinite), f"{arrival.fields[0]} held non-finite values"
        report(
            "nonfinite_input",
            _name_rows(arrival.rows) + (named and f" ({named})"),
            "would have spoiled the step",
            cause,
        )
    if arrival.excluded:
        report("known_bad_sample", name_indices(arrival.excluded), "had kept failing")


def report_declined(reporter: Reporter, where: str) -> None:
    message = compose(
        f"training_step gave no loss to train on for {where}, which counts for nothing.",
        try_="nothing, if that is meant. Unguarded, DDP would fail for want of that rank's gradients.",
    )
    reporter.report_own("no_loss", "salvage", message, {})


def describe_findings(findings: list[Findings]) -> str:
    """Such as ``row 3 of batch 8, the whole of batch 9 (dataset index 67)``; empty if nothing is left out."""
    parts = [
        f"{_name_rows(found.rows) if found.kept else 'the whole'} of batch {found.batch.index}"
        for found in findings
        if found.share < 1
    ]
    named = _name([sample for found in findings for sample in found.name("")])
    return ", ".join(first(parts, _MOST_NAMED)) + (named and f" ({named})")


def _name_rows(rows: Sequence[int]) -> str:
    return f"row{'s' * (len(rows) > 1)} {', '.join(first(list(map(str, rows)), _MOST_NAMED))}"


def _name(samples: list[BadSample]) -> str:
    indices = [sample.index for sample in samples if sample.index is not None]
    names = first([repr(sample.name[-_LONGEST_NAME:]) for sample in samples if sample.name is not None], _MOST_NAMED)
    return ", ".join(filter(None, [name_indices(indices or None), *names]))
