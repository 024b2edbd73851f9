"""Taking and keeping a fit's snapshots, saying when that goes wrong, and getting at them once the device is lost."""

import os
import secrets

from lightning_stability.incidents.incident import compose
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.replay.runner import Runner
from lightning_stability.rollback.escalation import choose_eviction
from lightning_stability.state.disk import local_folder
from lightning_stability.state.health import Scan
from lightning_stability.state.layers import LayerWrites
from lightning_stability.state.parts import Parts
from lightning_stability.state.snapshots import NotTaken, Snapshots
from lightning_stability.state.storage import Place, Storage


class Keeping:
    """``token`` is the same on all ranks, and tells this fit's files from any other's."""

    def __init__(
        self, runner: Runner, reporter: Reporter, writes: LayerWrites, place: Place, directory: str | None, most: int
    ) -> None:
        self._reporter, ranks = reporter, runner.ranks
        self.most, self._failing = most, False
        storage = Storage(place, directory or reporter.directory, self._unwritten)
        self.snapshots = Snapshots(runner.trainer, storage, writes, ranks)
        self.token = f"{int(ranks.sum([secrets.randbits(40) * (ranks.rank == 0)])[0]):010x}"
        shared = local_folder(reporter.directory) or storage.disk.directory  # the logs are likelier to be seen by all
        self.parts = Parts(self.snapshots, os.path.join(shared, f"parts-{self.token}"))
        if ranks.several and ranks.device.type != "cpu" and not writes.sharded:
            self.parts.stand_by()

    def take(self, clock: int, scan: Scan, extras: object, *, calm_until: int) -> bool:
        """Return whether a snapshot was taken. Only the first failure in a row is reported."""
        snapshots, failure = self.snapshots, None
        evicted = choose_eviction(snapshots.clocks, calm_until) if len(snapshots.kept) >= self.most else None
        try:
            snapshots.take(clock, scan, extras, in_place_of=evicted)
        except NotTaken as error:
            failure = str(error)
        if failure and not self._failing:
            effect = "would go further back" if snapshots.kept else "is not possible"
            message = compose(
                f"could not take a snapshot. Until one succeeds, a rollback {effect}.",
                cause=failure,
                try_="free some memory or disk space, or lower max_snapshots.",
            )
            self._reporter.report("snapshot_failed", "alert", message, {})
        self._failing = failure is not None
        return failure is None

    def close(self) -> None:
        self.parts.close()
        self.snapshots.close()

    def _unwritten(self, cause: str) -> None:
        message = compose(
            f"could not write a snapshot to {self.snapshots.storage.disk.directory}. It stays in host memory, as do "
            "later ones while that has room.",
            cause=cause,
            try_="free some space there, or choose another snapshot_dir.",
        )
        self._reporter.report_own("snapshot_failed", "alert", message, {})
