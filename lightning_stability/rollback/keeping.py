"""Where a fit's snapshots are kept, and what is said when that goes wrong."""

from lightning_stability.incidents.incident import compose
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.state.storage import Place, Storage


def storage_for(reporter: Reporter, place: Place, directory: str | None) -> Storage:
    def unwritten(cause: str) -> None:
        message = compose(
            f"could not write a snapshot to {storage.disk.directory}. It stays in host memory, as do later ones while "
            "that has room.",
            cause=cause,
            try_="free some space there, or choose another snapshot_dir.",
        )
        reporter.report_own("snapshot_failed", "alert", message, {})

    storage = Storage(place, directory or reporter.directory, unwritten)
    return storage
