"""Ending a hopeless run."""

import posixpath
from contextlib import suppress
from typing import Any

from lightning.pytorch import Trainer

from lightning_stability.compat.checkpoints import dump_last_checkpoint
from lightning_stability.compat.sweeps import error_for_a_hopeless_run
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.engine.guard import Stop, Verdict
from lightning_stability.errors import StabilityError
from lightning_stability.incidents.incident import compose
from lightning_stability.incidents.lines import unused
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.util.quoting import quote


class Stopper:
    """A stop is asked for at any time, and carried out at the next point from which Lightning can resume."""

    def __init__(self, trainer: Trainer, reporter: Reporter, ranks: Ranks) -> None:
        self._ranks = ranks
        self._trainer = trainer
        self._reporter = reporter
        self.requested: tuple[int, Stop] | None = None  # with its step
        self._paths: dict[str, str] = {}  # of this fit's own checkpoints, by name

    def request(self, *verdicts: Verdict | None) -> None:
        """Of these, the first stop counts, unless one is waiting already."""
        for verdict in verdicts:
            if isinstance(verdict, Stop) and self._reporter.watching:
                deed = compose(f"stopped training. {verdict.why}", cause=verdict.cause, try_=verdict.advice)
                self._reporter.would(verdict.kind, "stop", deed, {})
            elif isinstance(verdict, Stop) and self.requested is None:
                self.requested = self._reporter.step, verdict

    def save(self, name: str, what: str) -> tuple[str | None, str]:
        """Save a checkpoint from all ranks; return its path if that worked, and a phrase for the message."""
        path = self.path(name)
        # In two stages, and without `Trainer.save_checkpoint`'s barrier: either may fail on the first rank alone.
        checkpoint: dict[str, Any] = {}
        stages = (
            lambda: checkpoint.update(dump_last_checkpoint(self._trainer)),
            lambda: self._trainer.strategy.save_checkpoint(checkpoint, path),
        )
        for stage in stages:
            failure = None
            try:
                stage()
            except Exception as error:
                failure = quote(error)
            if problem := self._ranks.first_text(failure):
                return None, f"nothing: {problem}. The module still holds {what}."
        return path, f"{what}; resume with ckpt_path={path!r}"

    def path(self, name: str) -> str:
        """A fit may replace its own checkpoint, but not that of another in the same folder. The first rank chooses."""
        if name not in self._paths:
            path = posixpath.join(self._reporter.directory, name)
            with suppress(Exception):  # a folder that cannot be read will fail the save too, which says why
                path = unused(path)
            self._paths[name] = self._ranks.gather(path)[0]
        return self._paths[name]

    def raise_if_requested(self) -> None:
        if self.requested is None:
            return
        (step, stop), self.requested = self.requested, None
        path, saved = self.save("last_good.ckpt", "the last good state") if stop.save else (None, None)
        message = compose(f"stopped training. {stop.why}", cause=stop.cause, saved=saved, try_=stop.advice)
        incident = self._reporter.report(stop.kind, "stop", message, {"checkpoint": path}, step=step)
        self._ranks.gather(None)  # a launcher kills all ranks when one exits, so wait until the incident is written
        hopeless = stop.kind in ("skip_budget", "rollback_budget")
        error = error_for_a_hopeless_run(self._trainer) if hopeless else StabilityError
        raise error(incident.message, path) from stop.error


def stop_for_lr(problem: str, *, save: bool) -> Stop:
    advice = (
        "check what the learning rate is computed from. A negative number to a fractional power is complex, as in a "
        "Noam schedule with a model size of -1; a decay that runs past its last step turns negative."
    )
    return Stop("invalid_learning_rate", problem, advice, save=save)
