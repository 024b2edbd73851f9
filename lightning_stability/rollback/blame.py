"""Telling bad weights from bad data, by running one batch on the present weights and on earlier ones."""

import enum
from collections.abc import Callable, Mapping
from contextlib import suppress

from lightning_stability.distributed.ranks import Ranks
from lightning_stability.replay.rerun import Outcome
from lightning_stability.rollback.divergence import LossTrend, worse_overall
from lightning_stability.state.health import Scan
from lightning_stability.state.snapshots import Snapshot, Snapshots


class Blame(enum.Flag):
    NONE = 0
    UNKNOWN = enum.auto()
    WEIGHTS = enum.auto()  # the earlier weights do much better
    OUTLIER = enum.auto()  # the batch is extreme on the earlier weights too


def compare(
    replay: Callable[[], Outcome | None],
    ranks: Ranks,
    snapshots: Snapshots,
    earlier: Snapshot,
    scan: Scan,
    trends: Mapping[int, LossTrend],
) -> Blame:
    present = None  # set aside first: a step may write to weights, as when it updates a teacher
    with suppress(OSError, RuntimeError, MemoryError):
        present = snapshots.set_aside(scan)
    if not all(ranks.gather(present is not None)) or present is None:
        return Blame.UNKNOWN
    try:
        if (now := replay()) is None:
            return Blame.UNKNOWN
        earlier.restore_model(scan)
        then = replay()
    finally:
        present.restore_model(scan)
    if then is None or not then.sound:
        return Blame.NONE
    before = {reading.optimizer: reading.loss for reading in then.readings if reading.loss is not None}
    pairs = [
        (trends[reading.optimizer], reading.loss, before[reading.optimizer])
        for reading in now.readings
        if reading.loss is not None and reading.optimizer in before
    ]
    worse = worse_overall(pairs)
    extreme = any(trends[index].is_high(loss) for index, loss in before.items())
    return (Blame.WEIGHTS if worse or not now.sound else Blame.NONE) | (Blame.OUTLIER if extreme else Blame.NONE)
