"""Ending a hopeless run."""

import posixpath
from dataclasses import dataclass

from lightning.pytorch import Trainer

from lightning_stability.errors import StabilityError
from lightning_stability.reporting.incident import compose
from lightning_stability.reporting.reporter import Reporter


@dataclass(frozen=True)
class _Request:
    step: int
    kind: str
    why: str
    advice: str
    cause: str | None
    error: Exception | None
    save: bool


class Stopper:
    """A stop is asked for at any time, and carried out at the next point from which Lightning can resume."""

    def __init__(self, trainer: Trainer, reporter: Reporter) -> None:
        self._trainer = trainer
        self._reporter = reporter
        self._request: _Request | None = None

    def request(
        self,
        kind: str,
        why: str,
        advice: str,
        *,
        cause: str | None = None,
        error: Exception | None = None,
        save: bool = True,
    ) -> None:
        """Ask for a stop. With ``save``, the caller has seen to it that the present state is the last good one."""
        self._request = self._request or _Request(self._reporter.step, kind, why, advice, cause, error, save)

    def for_rate(self, problem: str, *, save: bool) -> None:
        advice = (
            "check what the rate is computed from. A negative number to a fractional power is complex, as in a Noam "
            "schedule with a model size of -1; a decay that runs past its last step turns negative."
        )
        self.request("invalid_learning_rate", problem, advice, save=save)

    def raise_if_requested(self) -> None:
        if self._request is None:
            return
        request, self._request = self._request, None
        path, saved = None, None
        if request.save:
            path = posixpath.join(self._reporter.directory, "last_good.ckpt")
            try:
                self._trainer.save_checkpoint(path, weights_only=False)
                saved = f"the last good state; resume with ckpt_path={path!r}"
            except Exception as failure:
                path, saved = None, f"nothing: {failure!r}. The module still holds the last good state."
        message = compose(f"stopped training. {request.why}", cause=request.cause, saved=saved, try_=request.advice)
        incident = self._reporter.report(request.kind, "stop", message, {"checkpoint": path}, step=request.step)
        raise StabilityError(incident.message, path) from request.error
