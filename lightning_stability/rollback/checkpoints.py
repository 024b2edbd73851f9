"""The checkpoints that a run has written: which are good, which a rollback gives up, and the snapshots beside them.

A checkpoint whose state is not yet trusted names a snapshot, which lies in a folder ``stability`` beside it, for as
long as some checkpoint needs it.

One that showed no sign of trouble stops needing it once the fit trusts a later snapshot, or runs to its end with no
such sign. The files stay if the fit was killed or stopped early, or if the checkpoint is removed behind Lightning's
back.
"""

import os
import posixpath
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import fsspec
from lightning.pytorch import Trainer

from lightning_stability.compat.checkpoints import route_checkpoints, stop_linking_last
from lightning_stability.incidents import lines
from lightning_stability.state.disk import local_folder

_REMEMBERED = 16  # checkpoints, across a resume


@dataclass
class Checkpoint:
    """``snapshot`` is the stem of the files beside it: a ``precaution``, if this fit left them with no sign of trouble.

    It is ``whole`` unless it has only weights.
    """

    path: str
    clock: int
    snapshot: str | None = None
    whole: bool = True
    given_up: bool = False
    precaution: bool = False


class Checkpoints:
    """Hears of each through the strategy, whoever saves it. It makes no collective.

    Attributes:
        broken: The state is, for good, and the run is about to stop. No checkpoint of it may replace a good one.
    """

    def __init__(self, trainer: Trainer, clock: Callable[[], int]) -> None:
        self._trainer, self._clock = trainer, clock
        self.broken = False
        self._known: dict[str, Checkpoint] = {}  # by path, oldest first
        self._patches = ExitStack()

    def watch(self, save: Callable[[Callable[[], Any], str, bool], None]) -> None:
        """From now on ``save`` gets the function that writes each, its path, and whether it is whole."""

        def save_unless_broken(write: Callable[[], Any], path: Any, whole: bool) -> None:
            if self.broken:
                stop_linking_last(self._trainer, self._patches)  # it would point to the file that is not written
            else:
                save(write, _absolute(path), whole)

        route_checkpoints(self._trainer, save_unless_broken, self._remove, self._patches)

    def state_dict(self) -> list[dict[str, Any]]:
        entries = map(asdict, list(self._known.values())[-_REMEMBERED:])
        return [{key: value for key, value in entry.items() if key != "precaution"} for entry in entries]

    def resume(self, state: Iterable[dict[str, Any]], snapshot: str | None) -> None:
        """From a checkpoint, which does not list itself. Others may have been removed or replaced since."""
        if (source := self._trainer.ckpt_path) is None:
            return
        self._known = {entry["path"]: Checkpoint(**entry) for entry in state if exists(entry["path"])}
        self.add(Checkpoint(_absolute(source), self._clock(), snapshot))

    def add(self, checkpoint: Checkpoint) -> None:
        overwritten = self._known.pop(checkpoint.path, None)
        self._known[checkpoint.path] = checkpoint
        self._release(overwritten)

    def settle(self, trusted: int) -> None:
        """The run is known to have been good at that time, so checkpoints up to then need no precaution."""
        for each in list(self._known.values()):
            if each.precaution and each.clock <= trusted and not each.given_up:
                self._known[each.path] = replace(each, snapshot=None, precaution=False)
                self._release(each)

    def give_up(self, after: int) -> list[str]:
        """The run is back at that time. Return those that were written since, newest first."""
        lost = [each for each in reversed(self._known.values()) if each.clock > after and not each.given_up]
        for each in lost:
            each.given_up = True
        return [each.path for each in lost if exists(each.path)]

    def newest_good(self, until: int) -> str | None:
        """The path of the last whole one that was written by that time, and that is still there."""
        good = (each for each in reversed(self._known.values()) if each.clock <= until and not each.given_up)
        savers = [each for each in self._trainer.checkpoint_callbacks if getattr(each, "save_on_exception", False)]
        doomed = {_absolute(getattr(saver, "last_model_path", "")) for saver in savers}  # a stop writes over them
        return next((each.path for each in good if each.whole and each.path not in doomed and exists(each.path)), None)

    def forget(self) -> None:
        self._known.clear()

    def close(self) -> None:
        self._patches.close()

    def _remove(self, remove: Callable[[], Any], file: Any) -> None:
        if not self.broken:
            remove()
            self._release(self._known.pop(_absolute(file), None))

    def _release(self, gone: Checkpoint | None) -> None:
        """Delete its snapshot, unless another checkpoint needs that."""
        if gone is None or gone.snapshot is None or not self._trainer.is_global_zero:
            return
        if all(each.snapshot != gone.snapshot for each in self._known.values()):
            with suppress(Exception):  # a file too many does no harm
                # Only beside it: the folder may be a copy of a run's, whose own files must stay.
                filesystem, folder = fsspec.url_to_fs(folder_beside(gone.path))
                prefix, files = f"{posixpath.basename(gone.snapshot)}-rank", filesystem.ls(folder, detail=False)
                stale = [file for file in files if posixpath.basename(file).startswith(prefix)]
                for file in stale:
                    filesystem.rm_file(file)
                if len(stale) == len(files) and local_folder(gone.path) is not None:
                    os.rmdir(folder)


def folder_beside(checkpoint: str | os.PathLike[str]) -> str:
    return posixpath.join(posixpath.dirname(_absolute(checkpoint)), "stability")


def _absolute(path: str | os.PathLike[str]) -> str:
    local = local_folder(os.fspath(path))
    return os.fspath(path) if local is None else os.path.realpath(local).replace(os.sep, "/")


def exists(url: str) -> bool:
    with suppress(Exception):  # it may be out of reach
        return lines.exists(url)
    return False
