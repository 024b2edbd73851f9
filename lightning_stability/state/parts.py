"""Collecting the parts of a snapshot without a collective, for the rank whose device has failed.

The other ranks are then stuck, waiting for it. But their host memory is sound, so each has a thread that looks for a
request in a folder, and answers with a file.

That needs a folder that all ranks see, which on several machines means a shared log directory.
"""

import os
import shutil
import threading
import time
from contextlib import suppress

from torch import Tensor

from lightning_stability.state.snapshot_files import file_of, kept_here, load_tensors, save_tensors
from lightning_stability.state.snapshots import Snapshot, Snapshots

_LOOK_EVERY = 1.0  # seconds between looks for a request
_PATIENCE = 90.0  # seconds for the answers; a network drive may take a minute to show a new file
_SLOWEST_DISK = 50e6  # bytes a second, for which more is allowed
_REQUEST = "request"


class NothingSaved(Exception):
    """It shows as its words alone, which go into a message."""

    def __repr__(self) -> str:
        return str(self)


class Parts:
    """``folder`` is this fit's own, and is made only for a request."""

    def __init__(self, snapshots: Snapshots, folder: str) -> None:
        self._snapshots, self._folder, self._rank = snapshots, folder, snapshots.replicas.ranks.rank
        self._stem, self._over = os.path.join(folder, "part"), threading.Event()
        self._asked = False
        self._thread = threading.Thread(target=self._stand_by, name="stability-parts", daemon=True)

    def stand_by(self) -> None:
        self._thread.start()

    def collect(self, snapshot: Snapshot) -> dict[str, Tensor]:
        """By name, the tensors that the other ranks keep. Of several ranks that ask, the first gets them."""
        copies = [*snapshot.weights.dealt, *snapshot.moments]
        if not (owners := {copy.owner for copy in copies if copy.owner is not None}):
            return {}
        size = sum(copy.tensor.nbytes for copy in copies if copy.owner is not None)
        deadline = time.monotonic() + _PATIENCE + size / _SLOWEST_DISK
        os.makedirs(os.path.dirname(self._folder), exist_ok=True)
        try:
            os.mkdir(self._folder)
        except FileExistsError:
            while os.path.exists(self._folder) and time.monotonic() < deadline:
                time.sleep(_LOOK_EVERY / 10)  # a launcher kills all ranks when one exits
            raise NothingSaved("another rank's device failed first, and that rank saves the state") from None
        self._asked = True
        save_tensors(snapshot.clock, os.path.join(self._folder, _REQUEST))
        parts, waiting = dict[str, Tensor](), owners - {self._rank}
        while waiting:
            for name in os.listdir(self._folder):
                for rank in [rank for rank in waiting if name == os.path.basename(file_of(self._stem, rank))]:
                    if isinstance(answer := load_tensors(file_of(self._stem, rank)), str):
                        raise NothingSaved(f"rank {rank} could not hand over its part of the snapshot: {answer}")
                    parts |= answer
                    waiting.remove(rank)
            if waiting and time.monotonic() > deadline:
                raise NothingSaved(
                    f"rank {min(waiting)} keeps a part of the snapshot, and did not hand it over in {self._folder}. "
                    "Resume from your last checkpoint"
                )
            time.sleep(_LOOK_EVERY / 10)
        return parts

    def close(self) -> None:
        self._over.set()
        if self._asked:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _stand_by(self) -> None:
        request = os.path.join(self._folder, _REQUEST)
        while not os.path.exists(request):
            if self._over.wait(_LOOK_EVERY):
                return
        if self._asked:
            return
        try:
            clock = load_tensors(request)
            [snapshot] = [snapshot for snapshot in self._snapshots.kept if snapshot.clock == clock]
            dealt = [copy for copy in (*snapshot.weights.dealt, *snapshot.moments) if copy.owner is not None]
            save_tensors(kept_here(dealt), file_of(self._stem, self._rank))
        except Exception as error:
            with suppress(Exception):
                save_tensors(repr(error), file_of(self._stem, self._rank))
