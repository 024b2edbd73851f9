"""Letting a killed run recover as if it had never been killed.

A checkpoint may come between a divergence and its rollback. So while there is any doubt about the state, the checkpoint
gets a note, and the snapshot that a rollback would restore is left beside it. The resumed run takes up both.

It does not undo a plateau scheduler's cuts from before the kill.
"""

import posixpath
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from lightning_stability.incidents.folders import first_of
from lightning_stability.replay.runner import Runner
from lightning_stability.rollback.checkpoints import Checkpoint, Checkpoints, exists, folder_beside
from lightning_stability.rollback.collapse import CollapseWatch
from lightning_stability.rollback.divergence import Growth
from lightning_stability.rollback.history import Extras, History
from lightning_stability.rollback.messages import Messages
from lightning_stability.rollback.recovery import Recovery
from lightning_stability.state.health import Health, Scan
from lightning_stability.state.saved import SavedState, SavedValues
from lightning_stability.state.snapshot_files import file_of, load_snapshot, read_snapshot, write_snapshot
from lightning_stability.state.snapshots import NO_ROOM

_SOME_GROWTH = 1.1  # of a weight since the snapshot; with less, the checkpoint's own state is as good to go back to

_Note = dict[str, Any]


class Resuming:
    """Only ``take_up`` is a collective: a checkpoint may be saved from a signal handler, or after an exception.

    Attributes:
        scan: Of the present state, as far as it is known.
    """

    def __init__(
        self,
        runner: Runner,
        health: Health,
        history: History,
        watch: CollapseWatch,
        recovery: Recovery,
        messages: Messages,
        checkpoints: Checkpoints,
        token: str,
    ) -> None:
        self._signals, self._trainer, self._ranks, self._health = runner.signals, runner.trainer, runner.ranks, health
        self._history, self._watch, self._recovery, self._messages = history, watch, recovery, messages
        self._checkpoints, self._token = checkpoints, token
        self.scan: Scan | None = None
        self._noted: tuple[int, Scan | None, _Note | None] = (-1, None, None)
        self._inherited: _Note | None = None  # until the first step takes it up
        self._failed = False
        checkpoints.watch(self._save)

    # Saving.

    def note(self) -> _Note | None:
        """For the checkpoint that is being made. Its ``file`` is filled in once it is known where that goes."""
        if self._inherited is not None:
            return self._inherited
        if self._noted[0] != self._history.clock or self._noted[1] is not self.scan:
            self._noted = self._history.clock, self.scan, self._new_note()
        return self._noted[2]

    def before_the_end(self, directory: str, *, interrupted: bool) -> None:
        """The snapshots are about to go, and a checkpoint may still be saved: on an exception, or by the user."""
        if interrupted:
            self.scan = None
            with suppress(Exception), self._ranks.solo():  # the device may be lost
                self.scan = self._health.scan(optimizers=False)
        savers = self._trainer.checkpoint_callbacks
        whole = [saver for saver in savers if not getattr(saver, "save_weights_only", False)]
        coming = interrupted and any(getattr(saver, "save_on_exception", False) for saver in whole)
        self._checkpoints.settle(self._trusted())
        if (note := self.note()) is not None and note["file"] is None and (coming or note["why"]):
            folder = next(filter(None, (getattr(saver, "dirpath", None) for saver in savers)), None)
            first = first_of(directory)
            self._leave_snapshot(note, folder_beside(posixpath.join(folder, "last.ckpt") if folder else first))
        elif not interrupted and not (note and note["why"]):  # it has ended well, and leaves nothing to be settled
            self.scan = None
            if not self._trainer.should_stop:  # or it may be out of time, and about to be resumed
                self._checkpoints.settle(self._history.clock)
            self._checkpoints.forget()

    def _new_note(self) -> _Note | None:
        history, target, scan = self._history, self._history.target, self.scan
        if target is None or scan is None or target.clock == history.clock:
            return None
        why, watch = self._recovery.doubts(scan), self._watch
        grown = Growth(target.scan.sizes, scan.sizes).factor >= _SOME_GROWTH
        moved = scan.sizes != target.scan.sizes  # if no weight has, the snapshot has no better ones
        faded = any(watch.vitals[index].has_faded(last.norms) for index, (*_, last) in history.latest().items())
        may_collapse = not watch.well or (faded and moved and not watch.given_up)
        if not (why or grown or history.concerned or may_collapse):
            return None
        carried = {"history": history.carried(), "suspicion": self._recovery.carried()}
        return {"why": why, "step": target.global_step, "file": None, **carried}

    def _trusted(self) -> int:
        """The time of the newest snapshot that is known to be good."""
        target = self._history.target
        return -1 if target is None else min(target.clock, self._history.good_until(before_the_climb=True))

    def _save(self, write: Callable[[], Any], path: str, whole: bool) -> None:
        note = self.note() if whole else None
        stem = None if note is None else self._leave_snapshot(note, folder_beside(path))
        write()
        precaution = note is not None and note is not self._inherited and not note["why"]
        self._checkpoints.add(Checkpoint(path, self._history.clock, stem, whole, precaution=precaution))
        self._checkpoints.settle(self._trusted())

    def _leave_snapshot(self, note: _Note, folder: str) -> str | None:
        """Write the snapshot that the note speaks of, unless it is there, and return the stem of its files."""
        if note is self._inherited or (target := self._history.target) is None:
            return cast(str | None, note["file"])
        # The checkpoint has these as they are, or the model gets them elsewhere. Once one changes, new files are due.
        frozen = {saved.name for saved in target.weights.everything() if self.scan and saved.still_holds(self.scan)}
        stem = posixpath.join(folder, f"snapshot-{target.clock}-{self._token}" + f"-{len(frozen)}" * bool(frozen))
        try:
            if not exists(file_of(stem, self._ranks.rank)):
                write_snapshot(self._trainer, target, _plain(target.extras), stem, frozen)
        except Exception as error:  # the checkpoint matters more
            if not self._failed:
                self._messages.not_left_beside(target.global_step, folder, repr(error))
            self._failed = True
            return None
        note["file"] = stem
        return stem

    # Resuming.

    def inherit(self, note: _Note | None, checkpoints: list[dict[str, Any]]) -> None:
        self._inherited = note
        self._checkpoints.resume(checkpoints, None if note is None else note["file"])

    def take_up(self) -> None:
        """Just after the first snapshot of the resumed state."""
        if (note := self._inherited) is None:
            return
        self._signals.hold()
        self._inherited = None
        if (problem := self._add_to_the_snapshots(note["file"])) is None:
            self._history.take_up(note["history"])
            self._recovery.take_up(note["suspicion"])
        else:
            self._messages.cannot_go_back(note["step"], note["why"], problem)

    def _add_to_the_snapshots(self, stem: str | None) -> str | None:
        """By way of the model, so that it is checked, shared out and stored like any other. Return any problem."""
        snapshots = self._history.snapshots
        if stem is None or not snapshots.kept:
            return "the snapshot was not written" if snapshots.kept else "this run has no snapshots"
        # The files may have been moved together with the checkpoint.
        beside = posixpath.join(folder_beside(self._trainer.ckpt_path or "."), posixpath.basename(stem))
        found = [each for each in (beside, stem) if exists(file_of(each, 0))]
        if problem := self._ranks.first_text(None if found else f"{file_of(beside, 0)} is missing"):
            return problem
        present = snapshots.kept[-1]
        try:
            try:
                stored = read_snapshot(found[0], self._ranks)
                extras = _revived(stored["notes"], self._history.new_extras())
                load_snapshot(self._trainer, stored, self._ranks.device)
            except Exception as error:  # a damaged file may raise anything
                problem = str(error) or repr(error)
            if (problem := self._ranks.first_text(problem)) is not None:
                return problem
            if (scan := self._health.scan(resumed=True)).broken:
                return f"in the snapshot, {scan.describe()}"
            snapshots.take(stored["clock"], stored["global_step"], scan, extras)
        except NO_ROOM as error:
            return str(error)
        finally:
            present.restore()
        snapshots.keep([snapshots.kept[-1], present])
        return None


def _plain(extras: Extras) -> dict[str, Any]:
    """As values that a file can hold."""
    return {
        "trends": extras.trends,
        "guards": {saved.name: saved.values for saved in extras.guards if isinstance(saved, SavedValues)},
        "patience": [(type(saved.watcher).__name__, saved.values) for saved in extras.patience],
        "age": extras.age,
        "scheduled": list(map(float, extras.scheduled)),
        "lrs": list(map(float, extras.lrs)),
    }


def _revived(notes: dict[str, Any], present: Extras) -> Extras:
    """The reverse of ``_plain``. A guard or a watcher that the notes lack goes back to where the resume found it."""
    known = notes["guards"]
    guards = SavedState(
        saved._replace(values=known[saved.name]) if isinstance(saved, SavedValues) and saved.name in known else saved
        for saved in present.guards
    )
    for saved, (name, values) in zip(present.patience, notes["patience"], strict=False):
        if name == type(saved.watcher).__name__:  # what has not changed stays the same object, and counts as unmoved
            saved.values |= {key: value for key, value in values.items() if float(value) != float(saved.values[key])}
    lrs = notes["lrs"] if "lrs" in notes else [lr * notes["scale"] for lr in notes["scheduled"]]
    return Extras(notes["trends"], guards, present.patience, notes["age"], notes["scheduled"], lrs)
