"""The one budget that all skipped steps count against, whichever guard has skipped them."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass

from lightning_stability.engine.guard import Fault
from lightning_stability.engine.stopping import Stopper
from lightning_stability.util.budget import Budget

_GENERAL_ADVICE = "check the data from this point on, and the loss for a log, root or division that can meet zero."
_NEVER_TRAINED = 10  # a run that ends with this many skips and no update has failed, whatever its budget
_HOPELESS_START = 100  # so has one that begins with this many, if it is known what would mend them


def default_max_skips(window: int) -> int:
    return 5 * window // 8


@dataclass(frozen=True)
class _Reason:
    key: str
    text: str
    remedy: str | None


class Skips:
    """Stops a run that skips too much, with the remedy for the commonest cause.

    Args:
        clock: Counts steps.
        chosen: The limit is the user's own, and holds even for a run that has yet to make an update.
    """

    def __init__(self, stopper: Stopper, budget: Budget, clock: Callable[[], int], *, chosen: bool = False) -> None:
        self._stopper = stopper
        self._clock = clock
        self._chosen = chosen
        self._reasons: deque[_Reason] = deque(maxlen=budget.limit + 1)
        self._count = 0
        self.budget = budget
        self.trained = False

    def spend(self, fault: Fault, cause: str | None = None, where: str = "", remedy: str | None = None) -> None:
        """Count a skip. ``cause`` is the same each time that it strikes, and ``where`` is about this time."""
        text = " ".join(filter(None, [fault.what, ", ".join(filter(None, [cause, where]))]))
        key = cause or fault.kind
        known = None if remedy else next((r for r in reversed(self._reasons) if r.key == key and r.remedy), None)
        self._reasons.append(known or _Reason(key, text, remedy))
        self._count += 1
        budget = self.budget
        if not budget.spend(self._clock()):
            self._stop(f"More than {budget.limit} of the last {budget.window} steps were skipped.", fault)
        elif self._count >= _HOPELESS_START and not (self.trained or self._chosen) and self._commonest().remedy:
            self._stop(f"The first {self._count} steps were skipped, and no update was ever made.", fault)

    @property
    def last_remedy(self) -> str | None:
        return self._reasons[-1].remedy if self._reasons else None

    def finish(self) -> None:
        if not self.trained and self._count >= _NEVER_TRAINED:
            why, reason = f"All {self._count} steps were skipped, so nothing was learned.", self._commonest()
            self._stopper.request("skip_budget", why, reason.remedy or _GENERAL_ADVICE, cause=reason.text, save=False)

    def _stop(self, why: str, fault: Fault) -> None:
        reason = self._commonest()
        advice = f"{reason.remedy or _GENERAL_ADVICE} If this much bad data is expected, raise NaNRollback's max_skips."
        self.budget.recent = []  # or a run resumed from the checkpoint would stop at its first fault
        self._stopper.request("skip_budget", why, advice, cause=reason.text, error=fault.error)

    def _commonest(self) -> _Reason:
        counts = Counter(reason.key for reason in self._reasons)
        return max(reversed(self._reasons), key=lambda reason: (counts[reason.key], reason.remedy is not None))
