"""Telling bad weights from bad data, by running one batch on the present weights and on earlier ones."""

import enum
from collections.abc import Mapping
from contextlib import suppress

from lightning_stability.replay.runner import Runner
from lightning_stability.rollback.divergence import LossTrend, worse_overall
from lightning_stability.state.attributes import SavedAttributes
from lightning_stability.state.health import Scan
from lightning_stability.state.saved import SavedState
from lightning_stability.state.snapshots import NO_ROOM, Snapshot, Snapshots


class Blame(enum.Flag):
    NONE = 0
    UNKNOWN = enum.auto()
    WEIGHTS = enum.auto()  # the earlier weights do much better
    OUTLIER = enum.auto()  # the batch is extreme on the earlier weights too


def compare(
    runner: Runner, snapshots: Snapshots, earlier: Snapshot, scan: Scan, trends: Mapping[int, LossTrend]
) -> Blame:
    attributes = SavedAttributes(runner.trainer.lightning_module.modules())
    present = None  # saved first: a step may write to weights, as when it updates a teacher
    with suppress(*NO_ROOM):
        present = snapshots.save_weights(scan)
    if not runner.ranks.all(present is not None) or present is None:
        return Blame.UNKNOWN
    try:
        if (now := runner.replay_batch()) is None:
            return Blame.UNKNOWN
        earlier.weights.restore()
        then = runner.replay_batch()
    finally:
        SavedState([attributes, present]).restore()
    if then is None or not then.is_sound():
        return Blame.NONE
    before = {stats.optimizer: stats.loss for stats in then.gradient_stats if stats.loss is not None}
    later = [(stats.optimizer, stats.loss) for stats in now.gradient_stats if stats.optimizer in before]
    worse = worse_overall([(trends[index], loss, before[index]) for index, loss in later if loss is not None])
    extreme = any(trends[index].is_high(loss) for index, loss in before.items())
    return (Blame.WEIGHTS if worse or not now.is_sound() else Blame.NONE) | (Blame.OUTLIER if extreme else Blame.NONE)
