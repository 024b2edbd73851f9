"""Finding out whether the ranks that share this one's batch have met the same trouble in loading it.

That must be known ahead of the forward pass, and a rank that has met none must not be asked to make a collective.
"""

from collections import deque
from contextlib import AbstractContextManager, nullcontext, suppress

from lightning_stability.compat.collectives import collective_counts
from lightning_stability.distributed.hotline import Hotline, Status, leads
from lightning_stability.distributed.ranks import Ranks

_PATIENCE_SECONDS = 60.0  # with a rank that is still loading
_MOST_KEPT = 32  # statements; a rank can run ahead only until its next forward pass


class Sharers:
    def __init__(self, ranks: Ranks) -> None:
        self.others = ranks.sharing_with(ranks.rank) - {ranks.rank}
        self._any, self._hotline = ranks.share_batches, Hotline(ranks)
        self._said: deque[tuple[int, str]] = deque(maxlen=_MOST_KEPT)  # numbered
        self._hotline.sources["said"] = lambda: list(self._said)

    def connected(self) -> AbstractContextManager[None]:
        """On all ranks together."""
        return self._hotline.connected() if self._any else nullcontext()

    def all_say(self, statement: str) -> bool:
        """Wait until the others have said the same. False once one has said otherwise, or has gone on without."""
        number, counts = self._said[-1][0] + 1 if self._said else 0, collective_counts()
        self._said.append((number, statement))

        def agrees(status: Status) -> bool | None:
            if (theirs := dict(status["said"]).get(number)) is not None:
                return bool(theirs == statement)
            return False if any(lead > 0 for lead in leads(status["counts"], counts)) else None

        with suppress(RuntimeError):
            return not self._hotline.wait_for(self.others, agrees, _PATIENCE_SECONDS)
        return False
