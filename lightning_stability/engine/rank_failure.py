"""Ending all ranks when one has raised for good. Left alone, they would wait for it until their time-out.

That covers an exception in a hook, a loader or validation too, from ``on_train_start`` to ``on_train_end``. Each
``on_exception`` hook then gets only as far as its first collective, and another fit needs new processes. If a rank is
killed, the incident may name another, whose collective has failed for that reason.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning.pytorch import Trainer

from lightning_stability.compat.callbacks import tolerate_broken_collectives
from lightning_stability.compat.collectives import collective_counts
from lightning_stability.compat.loop import raise_after_teardown
from lightning_stability.diagnosis.sites import chain
from lightning_stability.distributed.hotline import Hotline, Status
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.errors import StabilityError
from lightning_stability.incidents.incident import compose
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.incidents.sinks import say
from lightning_stability.util.quoting import our_notes, quote, quote_traceback
from lightning_stability.util.text import printable

_SAME_ERROR_SECONDS = 10.0  # for the others to raise by themselves, as all do for a bug that is in every batch
_INCIDENT_SECONDS = 5.0  # for the first rank to write the incident; a launcher kills all ranks when one exits
_HEAD_START_SECONDS = 1.0  # for the rank with the real error to exit first, since that is the one a launcher shows
_FRAMES_TOLD = 12  # the innermost of a traceback; the others are Lightning's loops


class RankFailure:
    """If all ranks raise by themselves after the same collectives, nothing is done: another fit can follow."""

    def __init__(self, trainer: Trainer, ranks: Ranks, hotline: Hotline, reporter: Reporter) -> None:
        self._trainer, self._ranks, self._hotline, self._reporter = trainer, ranks, hotline, reporter
        self._failed_after: dict[str, int] | None = None  # so many collectives, by process group
        self._failing = self._reported = False
        self.stop: StabilityError | None = None  # to raise in place of a broken collective's error
        hotline.sources["failure"] = self._status

    def fail(self, error: Exception) -> None:
        """As the error leaves the fit. Only the first call counts."""
        if self._failing:
            return
        self._failing = True
        hotline, rank = self._hotline, self._ranks.rank
        if (ending := hotline.look_for_ending()) is not None:  # so this error is only that of a broken collective
            tolerate_broken_collectives(self._trainer, self._tell_of_hook)
            message = self._report(ending)
            time.sleep(_HEAD_START_SECONDS)
            stop = self.stop = StabilityError(message)
            stop.add_note(f"This is rank {rank}. On rank {ending['rank']}:\n{ending['traceback']}")
            raise_after_teardown(self._trainer, stop, error)
            return
        counts = self._failed_after = collective_counts()

        def is_apart(status: Status) -> bool:
            """That rank is waiting for this one, or has failed where their next collectives would not match."""
            leads = [count - counts.get(group, count) for group, count in status["counts"].items()]
            return any(lead > 0 or (lead < 0 and status["failed"]) for lead in leads)

        others = set(range(self._ranks.size)) - {rank}
        with hotline.asking():
            if self._wait_until("failed", others, _SAME_ERROR_SECONDS, unless=is_apart) and hotline.ending is None:
                return
        tolerate_broken_collectives(self._trainer, self._tell_of_hook)
        ending = hotline.end(self._notice(error))
        if rank == 0 or not self._wait_until("reported", {0}, _INCIDENT_SECONDS):
            self._report(ending, alone=ending["rank"] == rank)

    def _wait_until(
        self, flag: str, ranks: set[int], seconds: float, unless: Callable[[Status], bool] = lambda status: False
    ) -> bool:
        deadline = time.monotonic() + seconds
        while ranks and time.monotonic() < deadline:
            statuses = {rank: status["failure"] for rank, status in self._hotline.statuses(ranks).items()}
            if any(map(unless, statuses.values())):
                return False
            ranks = ranks - {rank for rank, status in statuses.items() if status[flag]}
        return not ranks

    def _tell_of_hook(self, owner: object, error: RuntimeError) -> None:
        hook = f"{type(owner).__name__}.on_exception"
        say(f"[stability] {hook} did not finish on rank {self._ranks.rank}, as the run had ended: {quote(error)}")

    def _notice(self, error: Exception) -> Status:
        return {
            "rank": self._ranks.rank,
            "step": self._reporter.step,
            "cause": printable(quote(error)),
            "notes": printable(" ".join(our_notes(error))),
            "traceback": quote_traceback(chain(error), -_FRAMES_TOLD),
        }

    def _report(self, ending: Status, *, alone: bool = False) -> str:
        message = compose(
            f"stopped training. Rank {ending['rank']} raised an exception, and the others cannot go on without it.",
            cause=ending["cause"],
            note=ending["notes"] or None,
            try_="see that rank's traceback. Resume from your last checkpoint.",
        )
        details = {"rank": ending["rank"], "cause": ending["cause"], "checkpoint": None}
        incident = self._reporter.report("rank_failed", "stop", message, details, step=ending["step"], alone=alone)
        self._reported = True
        with suppress(RuntimeError):  # the store's host may have gone by now
            self._hotline.publish()
        return incident.message

    def _status(self) -> dict[str, Any]:
        counts = collective_counts()  # first, or they might include what this rank does after it has failed
        final = self._failed_after
        return {"counts": final or counts, "failed": final is not None, "reported": self._reported}
