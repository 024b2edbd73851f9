"""Putting the samples that have failed in training on the list, and among those that are remembered.

A batch that goes whole is listed by its non-finite rows; or else by all its samples, once the same weights have done
well on other data. Those are not passed over, since some may be sound.
"""

from collections import deque

from lightning_stability.diagnosis.faults import Fault
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.incidents.bad_samples import BadSample
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.salvage.arrivals import Arrivals
from lightning_stability.salvage.search import BatchVerdict

_MOST_IN_DOUBT = 8  # steps in a row; where more fail as a whole, it is hardly for their samples


class Listing:
    """All ranks are told the same.

    Attributes:
        in_doubt: By step, the samples of batches that have failed as a whole, as all do if the weights are at fault.
    """

    def __init__(self, ranks: Ranks, reporter: Reporter, arrivals: Arrivals) -> None:
        self._ranks, self._reporter, self._arrivals = ranks, reporter, arrivals
        self.in_doubt: deque[tuple[int, list[BadSample]]] = deque(maxlen=_MOST_IN_DOUBT)

    def add(self, samples: list[BadSample]) -> None:
        samples = _each_once(samples)
        self._arrivals.remember(samples)
        self._reporter.list_samples(samples)

    def add_findings(self, findings: list[BatchVerdict], fault: Fault) -> bool:
        """On all ranks together. Return whether any sample was found to be bad."""
        cause = fault.describe().rstrip(".") if fault.diagnosis is None else fault.diagnosis.cause
        own = (
            [sample for found in findings if found.rows for sample in found.name(cause)],
            [sample for found in findings if not found.rows for sample in found.name(cause)],
            [name for found in findings for name in found.fields],
        )
        bad, whole, fields = (
            [x for part in parts for x in part] for parts in zip(*self._ranks.gather(own), strict=True)
        )
        self.add(bad)
        self._arrivals.harmful.update(fields)
        if whole:
            self.in_doubt.append((self._rollbacks, whole))
        return bool(bad)

    def settle(self) -> None:
        """The same weights have done well on other data. Some of these may be sound, so none is remembered."""
        for rollbacks, samples in self.in_doubt:
            if rollbacks == self._rollbacks:
                self._reporter.list_samples(_each_once(samples))
        self.in_doubt.clear()

    @property
    def _rollbacks(self) -> int:
        return self._reporter.counts.get("rollback", 0)


def _each_once(samples: list[BadSample]) -> list[BadSample]:
    return list({(sample.split, sample.index, sample.name): sample for sample in samples}.values())
