"""The one budget that all skipped steps count against, whichever guard has skipped them."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from lightning_stability.diagnosis.faults import Fault
from lightning_stability.engine.guard import Stop
from lightning_stability.util.budget import Budget

_GENERAL_ADVICE = "check the data from this point on, and the loss for a log, root or division that can meet zero."
_NEVER_TRAINED = 10  # a run that ends with this many skips and no update has failed, whatever its budget
_HOPELESS_START = 100  # so has one that begins with this many, if it is known what would fix them
BUDGET_WINDOW = 400  # steps


def default_max_skips(window: int) -> int:
    return 5 * window // 8


class _Reason(NamedTuple):
    key: str
    text: str
    remedy: str | None
    salvaged: bool


class SkipBudget:
    """Stops a run that skips too much, with the remedy for the commonest cause.

    Attributes:
        clock: Counts steps. The guard that keeps the budget in its checkpoint sets its own.
        trained: An update has been made.
    """

    def __init__(self, max_skips: int, window: int) -> None:
        self._chosen = max_skips != default_max_skips(window)  # the user's own holds even before the first update
        self._reasons: deque[_Reason] = deque(maxlen=max_skips + 1)
        self._count = 0
        self.budget = Budget(max_skips, window)
        self._without_data = defaultdict[int, Budget](lambda: Budget(max_skips, window))  # by rank
        self.clock: Callable[[], int] = int
        self.trained = False

    def spend(self, fault: Fault, *, salvaged: bool = False) -> Stop | None:
        """``salvaged``: no step was skipped, but samples were left out that count as one."""
        found, budget = fault.diagnosis, self.budget
        key, text = (found.cause, f"{fault.describe()} {found.describe()}") if found else (fault.kind, fault.describe())
        known = None if fault.remedy else next((r for r in reversed(self._reasons) if r.key == key and r.remedy), None)
        self._reasons.append(known._replace(salvaged=salvaged) if known else _Reason(key, text, fault.remedy, salvaged))
        self._count += 1
        if not budget.spend(self.clock()):
            why = f"More than {budget.limit} of the last {budget.window} steps were skipped."
            if by_salvage := sum(reason.salvaged for reason in self._reasons):
                why = (
                    f"More than {budget.limit} of the last {budget.window} steps count as lost: "
                    f"{budget.limit + 1 - by_salvage} steps were skipped, and the samples that others went without "
                    f"count as {by_salvage}."
                )
        elif self._count >= _HOPELESS_START and not (self.trained or self._chosen) and self._commonest().remedy:
            why = f"The first {self._count} steps were skipped, and no update was ever made."
        else:
            return None
        reason = self._commonest()
        advice = f"{reason.remedy or _GENERAL_ADVICE} If this much bad data is expected, raise NaNRollback's max_skips."
        budget.recent = []  # or a run resumed from the checkpoint would stop at its first fault
        return Stop("skip_budget", why, advice, reason.text, fault.error)

    def spend_for_ranks(self, ranks: Iterable[int], fault: Fault) -> Stop | None:
        """These ranks have lost all their samples of a step that the others have made. To each, that is a skip."""
        for rank in ranks:
            if not (budget := self._without_data[rank]).spend(self.clock()):
                why = (
                    f"Rank {rank} has no data left: it lost all its samples in more than {budget.limit} of the last "
                    f"{budget.window} steps."
                )
                advice = "check that rank's share of the data, and the disk that it reads from."
                cause = fault.describe() if fault.diagnosis is None else fault.diagnosis.describe()
                return Stop("skip_budget", why, advice, cause, fault.error)
        return None

    @property
    def last_remedy(self) -> str | None:
        return self._reasons[-1].remedy if self._reasons else None

    def finish(self) -> Stop | None:
        if self.trained or self._count < _NEVER_TRAINED:
            return None
        why, reason = f"All {self._count} steps were skipped, so nothing was learned.", self._commonest()
        return Stop("skip_budget", why, reason.remedy or _GENERAL_ADVICE, reason.text, save=False)

    def _commonest(self) -> _Reason:
        counts = Counter(reason.key for reason in self._reasons)
        return max(reversed(self._reasons), key=lambda reason: (counts[reason.key], reason.remedy is not None))
