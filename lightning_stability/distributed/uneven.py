"""Keeping the ranks' synced logs in step when some rank has done without a batch.

The other ranks' synced ``on_step`` logs for that batch are dropped.
"""

from itertools import takewhile

from lightning_stability.compat.logs import SyncedLogs
from lightning_stability.distributed.ranks import Ranks


class UnevenLogs:
    """Each ``self.log(sync_dist=True)`` is a collective, at once or at the epoch's end, and ranks match them by order.

    Attributes:
        holding: Since the ranks agreed on such a step, until its last hook has run.
        happened: In this fit.
    """

    def __init__(self, logs: SyncedLogs, ranks: Ranks) -> None:
        self._logs, self._ranks = logs, ranks
        self.holding = self.happened = False

    def begin(self) -> None:
        self.holding = self.happened = True
        self._keep_common()

    def after_batch(self, *, step_is_over: bool) -> None:
        if self.holding and step_is_over:
            self.holding = False
            self._keep_common()
            self._logs.release()
        self._logs.sort_names()  # a rank that missed a name's first batch has made it later than the others

    def _keep_common(self) -> None:
        by_rank = self._ranks.gather(self._logs.waiting_names())
        common = takewhile(lambda names: len(set(names)) == 1, zip(*by_rank, strict=False))
        del self._logs.waiting[len(list(common)) :]
