"""Finding out whether the ranks that share this one's batch have met the same trouble in loading it.

That must be known ahead of the forward pass, and a rank that has met none must not be asked to make a collective.
"""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from lightning_stability.compat.collectives import collective_counts
from lightning_stability.distributed.hotline import Hotline
from lightning_stability.distributed.ranks import Ranks

_PATIENCE_SECONDS = 60.0  # with a rank that is still loading
_MOST_KEPT = 32  # statements; a rank can run ahead only until its next forward pass


class Sharers:
    def __init__(self, ranks: Ranks) -> None:
        self.others = ranks.sharing_with(ranks.rank) - {ranks.rank}
        self._any, self._hotline = ranks.share_batches, Hotline(ranks)
        self._said: deque[str] = deque(maxlen=_MOST_KEPT)
        self._count = 0
        self._hotline.sources["loading"] = self._status

    @contextmanager
    def connected(self) -> Iterator[None]:
        """On all ranks together."""
        with self._hotline.connected() if self._any else nullcontext():
            yield

    def all_say(self, statement: str) -> bool:
        """Wait until the others have said the same. False once one has said otherwise, or has gone on without."""
        self._count += 1
        self._said.append(own := f"{self._count} {statement}")
        counts, waiting, deadline = collective_counts(), set(self.others), time.monotonic() + _PATIENCE_SECONDS
        with suppress(RuntimeError), self._hotline.asking():
            while waiting and time.monotonic() < deadline:
                for rank, status in self._hotline.statuses(waiting).items():
                    theirs = status["loading"]
                    ahead = any(count > counts.get(group, count) for group, count in theirs["counts"].items())
                    if own in theirs["said"]:
                        waiting.remove(rank)
                    elif ahead or any(said.startswith(f"{self._count} ") for said in theirs["said"]):
                        return False
        return not waiting

    def _status(self) -> dict[str, Any]:
        counts = collective_counts()  # first, so that they never run ahead of what was said
        return {"counts": counts, "said": list(self._said)}
