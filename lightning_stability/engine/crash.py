"""Saving a run's work when an error that nobody survives is about to end it."""

from time import monotonic

from lightning_stability.compat.checkpoints import dump_last_checkpoint
from lightning_stability.compat.loop import make_progress_resumable
from lightning_stability.distributed.lockstep import without_collectives
from lightning_stability.engine.services import Services
from lightning_stability.engine.step import Step
from lightning_stability.incidents.incident import compose
from lightning_stability.util.quoting import add_note, our_notes, quote
from lightning_stability.util.text import printable

_WORTH_STEPS, _WORTH_SECONDS = 20, 60.0  # with less of both, a run has hardly begun, and its user is still debugging
_NAME, _WHAT = "last_good.ckpt", "the last good state"


class _NeedsOtherRanks(BaseException):
    """No ``except Exception`` on the way can swallow it."""


class Crash:
    """The state is known to be good only where some guard checks it, and can undo the step that has raised."""

    def __init__(self, services: Services) -> None:
        self._services, self._trainer = services, services.trainer
        self._began = self._trainer.global_step, monotonic()

    def save(self, error: Exception, step: Step | None, *, together: bool) -> str | None:
        """Return the checkpoint's path. Unless all ranks have raised and are here ``together``, this one is alone."""
        services, ranks = self._services, self._services.ranks
        steps, seconds = self._trainer.global_step - self._began[0], monotonic() - self._began[1]
        worth = steps >= _WORTH_STEPS or (steps > 0 and seconds >= _WORTH_SECONDS)
        if not services.settings.rolls_back or type(error).__name__ == "TrialPruned":  # Optuna's way to end a trial
            return None
        if not (ranks.all(worth) if together else worth):
            return None
        half_done = step is not None and (step.interrupted or services.sharding.sharded)
        if not together:
            return None if half_done or services.sharding.sharded else self._save_alone(error)
        path, saved = None, "nothing, since the state is not whole. Resume from your last checkpoint."
        if not ranks.any(half_done) and self._is_good():
            path, saved = services.stopper.save(_NAME, _WHAT)
        message = compose(
            "training ended with an exception.",
            cause=quote(error),
            note=" ".join(our_notes(error)) or None,
            saved=saved,
            try_="see the traceback. If only bad samples raise it, add its type to NaNRollback's skip_exceptions.",
        )
        services.reporter.report("exception", "stop", message, {"checkpoint": path, "cause": type(error).__name__})
        add_note(error, printable(f"Saved {saved}"))
        ranks.gather(None)  # a launcher kills all ranks when one exits
        return path

    def _is_good(self) -> bool:
        """A state that is broken is rolled back, if it can be."""
        services = self._services
        services.undo.restore()
        make_progress_resumable(self._trainer)
        services.stopper.request(*services.hooks.each("settle"))
        stop = services.stopper.requested
        return (stop is None or stop[1].save) and not services.health.scan().broken

    def _save_alone(self, error: Exception) -> str | None:
        """Under DDP each rank has it all. The others wait in their next collective meanwhile."""
        services = self._services
        try:
            with services.ranks.solo(), without_collectives(_NeedsOtherRanks):
                if not self._is_good():
                    return None
                checkpoint, path = dump_last_checkpoint(self._trainer), services.stopper.path(_NAME)
                self._trainer.strategy.checkpoint_io.save_checkpoint(checkpoint, path)
        except (_NeedsOtherRanks, Exception) as failure:
            why = quote(failure) if isinstance(failure, Exception) else "a checkpoint needs the other ranks"
            add_note(error, printable(f"Saved nothing: {why}."))
            return None
        add_note(error, printable(f"Saved {_WHAT}; resume with ckpt_path={path!r}"))
        return path
