"""The words for samples that are left out."""

from lightning_stability.diagnosis.faults import Diagnosis, Fault, Raised
from lightning_stability.incidents.incident import compose
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.replay.naming import in_brackets, name_rows, name_samples, some
from lightning_stability.salvage.fetching import advice_on
from lightning_stability.salvage.losses import Arrival
from lightning_stability.salvage.search import BatchVerdict
from lightning_stability.tensors.batches import name_indices
from lightning_stability.util.text import printable

FIX_THE_DATA = "fix or drop the samples that bad_samples.jsonl lists."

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
        return FIX_THE_DATA


def report_arrival(reporter: Reporter, arrival: Arrival, where: str) -> None:
    filled = " Other samples filled the gap, since the batch must keep its size." * arrival.filled
    if arrival.blank and arrival.split != "train":
        filled = " The whole batch went with it, since another loader's rows may be paired with these."

    def report(kind: str, what: str, why: str, cause: str | None = None) -> None:
        message = compose(f"left {what} out of {where}, which {why}.{filled}", cause=cause, try_=FIX_THE_DATA)
        reporter.report_own(kind, "salvage", message, {"cause": cause.partition(": ")[0]} if cause else {})

    if arrival.unreadable:
        report("unreadable_sample", name_samples(arrival.unreadable), "could not be read", arrival.unreadable[0].cause)
    if arrival.unended:
        what, cause = name_samples(arrival.unended) or "a shard", arrival.unended[0].cause
        message = compose(f"read {what} as far as it goes.", cause=cause, try_="compare it with its source.")
        reporter.report_own("unreadable_sample", "alert", message, {"cause": cause})
    if arrival.retried:
        message = compose(f"loaded {where} a second time, and lost nothing.", cause=arrival.retried)
        reporter.report_own("unreadable_sample", "salvage", message, {"cause": arrival.retried.partition(": ")[0]})
    if arrival.rows:
        rows, cause = name_rows(arrival.rows), f"{arrival.fields[0]} held non-finite values"
        report("nonfinite_input", rows + in_brackets(arrival.nonfinite), "would have spoiled the step", cause)
    if arrival.death:
        message = compose(
            "replaced a DataLoader's workers, since one has died. No batch was lost.",
            cause=arrival.death[1],
            try_="SIGKILL usually means too little memory, SIGBUS a full /dev/shm, and SIGSEGV a decoder that has "
            "crashed. A sample that kills a second worker is left out.",
        )
        reporter.report_own("worker_died", "restart", message, {"cause": f"A DataLoader worker {arrival.death[0]}"})
    if arrival.excluded:
        report("known_bad_sample", name_indices(arrival.excluded), "had kept failing")


def blame(found: BatchVerdict, error: Exception) -> str | None:
    """A note for an error that ends the run."""
    named = name_samples(found.name(""))
    note = f"The error comes with {named}, and with no other sample of the batch. {advice_on(error)}"
    return printable(note) if named else None


def report_declined(reporter: Reporter, where: str) -> None:
    message = compose(
        f"training_step gave no loss to train on for {where}, which counts for nothing.",
        try_="nothing, if that is meant. Unguarded, DDP would fail for want of that rank's gradients.",
    )
    reporter.report_own("no_loss", "salvage", message, {})


def describe_findings(findings: list[BatchVerdict]) -> str:
    """Such as ``row 3 of batch 8, the whole of batch 9 (dataset index 67)``; empty if nothing is left out."""
    parts = [
        f"{name_rows(found.rows) if found.kept else 'the whole'} of batch {found.batch.index}"
        for found in findings
        if found.share < 1
    ]
    return some(parts) + in_brackets([sample for found in findings for sample in found.name("")])
