"""Where a fit's snapshots are kept, what is said when that goes wrong, and getting at them once the device is lost."""

import os
import secrets

from lightning_stability.incidents.incident import compose
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.replay.runner import Runner
from lightning_stability.state.disk import local_folder
from lightning_stability.state.layers import LayerWrites
from lightning_stability.state.parts import Parts
from lightning_stability.state.snapshots import Snapshots
from lightning_stability.state.storage import Place, Storage


class Keeping:
    """``token`` is the same on all ranks, and tells this fit's files from any other's."""

    def __init__(
        self, runner: Runner, reporter: Reporter, writes: LayerWrites, place: Place, directory: str | None
    ) -> None:
        self._reporter, ranks = reporter, runner.ranks
        storage = Storage(place, directory or reporter.directory, self._unwritten)
        self.snapshots = Snapshots(runner.trainer, storage, writes, ranks)
        self.token = f"{int(ranks.sum([secrets.randbits(40) * (ranks.rank == 0)])[0]):010x}"
        shared = local_folder(reporter.directory) or storage.disk.directory  # the logs are likelier to be seen by all
        self.parts = Parts(self.snapshots, os.path.join(shared, f"parts-{self.token}"))
        if ranks.several and ranks.device.type != "cpu" and not writes.sharded:
            self.parts.stand_by()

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
