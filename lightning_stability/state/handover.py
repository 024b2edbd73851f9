"""Collecting the parts of a snapshot without a collective, for the rank whose device has failed.

The other ranks are then stuck, waiting for it. But their host memory is sound, so each has a thread that looks for a
request in a folder, and answers with a file.

That needs a folder that all ranks see, which on several machines means a shared log directory.
"""

import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from torch import Tensor

from lightning_stability.state.snapshot_files import file_of, kept_here, load_tensors, save_tensors
from lightning_stability.state.snapshots import NO_ROOM, Snapshot, Snapshots

_LOOK_EVERY = 1.0  # seconds between looks for a request
_PATIENCE = 90.0  # seconds for the answers; a network drive may take a minute to show a new file
_SLOWEST_DISK = 50e6  # bytes a second, for which more is allowed


class NothingSaved(Exception):
    """It shows as its words alone, which go into a message."""

    def __repr__(self) -> str:
        return str(self)


class Handover:
    """``folder`` is this fit's own, and is made only for a request."""

    def __init__(self, snapshots: Snapshots, rank: int, folder: str) -> None:
        self._snapshots, self._rank, self._folder = snapshots, rank, folder
        self._request, self._stem = os.path.join(folder, "request"), os.path.join(folder, "part")
        self._over, self._asked = threading.Event(), False

    def stand_by(self) -> None:
        threading.Thread(target=self._answer, name="stability-parts", daemon=True).start()

    def collect(self, snapshot: Snapshot) -> dict[str, Tensor]:
        """By name, the tensors that the other ranks keep. Of several ranks that ask, the first gets them."""
        owned = [(copy.owner, copy.tensor.nbytes) for copy in snapshot.copies() if copy.owner is not None]
        if not owned:
            return {}
        deadline = time.monotonic() + _PATIENCE + sum(size for _, size in owned) / _SLOWEST_DISK
        try:
            os.makedirs(self._folder)
        except FileExistsError:
            _happens(lambda: not os.path.exists(self._folder), deadline)  # a launcher kills all ranks when one exits
            raise NothingSaved("another rank's device failed first, and that rank saves the state") from None
        self._asked = True
        save_tensors(snapshot.clock, self._request)
        parts: dict[str, Tensor] = {}
        for rank in sorted({owner for owner, _ in owned} - {self._rank}):
            parts |= self._part_of(rank, deadline)
        return parts

    def close(self) -> None:
        self._over.set()
        if self._asked:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _part_of(self, rank: int, deadline: float) -> dict[str, Tensor]:
        file = file_of(self._stem, rank)
        if not _happens(lambda: os.path.basename(file) in os.listdir(self._folder), deadline):
            raise NothingSaved(
                f"rank {rank} keeps a part of the snapshot, and did not hand it over in {self._folder}. "
                "Resume from your last checkpoint"
            )
        if isinstance(answer := load_tensors(file), str):
            raise NothingSaved(f"rank {rank} could not hand over its part of the snapshot: {answer}")
        return dict(answer)

    def _answer(self) -> None:
        while not os.path.exists(self._request):
            if self._over.wait(_LOOK_EVERY):
                return
        if self._asked:
            return
        file, snapshots = file_of(self._stem, self._rank), self._snapshots
        try:
            snapshot = snapshots.kept[snapshots.clocks.index(load_tensors(self._request))]
            save_tensors(kept_here(copy for copy in snapshot.copies() if copy.owner is not None), file)
        except Exception as error:
            with suppress(*NO_ROOM):
                save_tensors(repr(error), file)


def _happens(condition: Callable[[], bool], deadline: float) -> bool:
    """Wait for it, and return whether it came in time."""
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(_LOOK_EVERY / 10)
    return met
