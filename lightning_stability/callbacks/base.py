"""The wiring that all our callbacks share: joining the guarded step, and checkpoint state."""

import copy
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_stability.callbacks.namespaces import EitherCallback, release_of
from lightning_stability.compat.callbacks import callbacks_of
from lightning_stability.compat.loop import missing_api, why_unsupported
from lightning_stability.engine.device_loss import is_lost, stop_for_lost_device
from lightning_stability.engine.engine import GuardedStep
from lightning_stability.engine.guard import Guard
from lightning_stability.engine.trace import TraceGuard
from lightning_stability.errors import StabilityError
from lightning_stability.incidents.incident import Incident
from lightning_stability.util import options

_FORMAT = 1
_CLAIMS = threading.Lock()


class GuardGroup(EitherCallback):
    """A callback that hands its hooks on to several of ours."""

    _parts: list["GuardCallback"]
    _on_incident: Callable[[Incident], object] | None


def _members(trainer: Trainer) -> Iterator[tuple[Callback, "GuardCallback"]]:
    """Each of our callbacks in this Trainer, after the entry of its list that it is, or is part of."""
    for listed in callbacks_of(trainer):
        if isinstance(listed, GuardCallback | GuardGroup):
            yield from ((listed, part) for part in (listed._parts if isinstance(listed, GuardGroup) else [listed]))


def _found_step(trainer: Trainer, founder: Callback) -> GuardedStep:
    """A step with the handlers and settings of all our callbacks, even of those that join it later or never."""
    step = GuardedStep(trainer, founder)
    members = [member for _, member in _members(trainer)]
    groups = [listed for listed in callbacks_of(trainer) if isinstance(listed, GuardGroup)]
    for handler in [member._on_incident for member in members] + [group._on_incident for group in groups]:
        if handler is not None and handler not in step.reporter.handlers:
            step.reporter.handlers.append(handler)
    step.replayer.allowed = all(member._replay for member in members)
    return step


class GuardCallback(EitherCallback):
    """Adds one guard to the Trainer's guarded step. The first such callback founds that step, and drives it."""

    _trainer: "weakref.ref[Trainer] | None" = None  # of the latest fit

    def __init__(self, on_incident: Callable[[Incident], object] | None, *, replay: bool = True) -> None:
        self._on_incident = options.handler(on_incident)
        self._replay = options.flag("replay", replay)
        self._state: dict[str, Any] = {}  # between fits: loaded from a checkpoint, or left by the last fit
        self._step: GuardedStep | None = None
        self._guard: Guard | None = None
        self._founded: GuardedStep | None = None

    def _applies_to(self, trainer: Trainer) -> bool:
        return True

    def _make_guard(self, step: GuardedStep) -> Guard:
        raise NotImplementedError

    def _as_listed(self, trainer: Trainer) -> Callback:
        """This callback, or the ``Stabilizer`` that it is part of."""
        return next(listed for listed, member in _members(trainer) if member is self)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self._claim(trainer)
        self._leave()
        self._state = {}
        name = type(self).__name__
        if sum(isinstance(member, type(self)) for _, member in _members(trainer)) > 1:
            raise ValueError(
                f"The Trainer has {name} twice; Stabilizer includes one. Give yours to Stabilizer as an argument, or "
                "turn that part of Stabilizer off."
            )
        if not self._applies_to(trainer):
            return
        if absent := missing_api(trainer):
            raise RuntimeError(
                f"{name} cannot work with {release_of(trainer)}, which lacks {', '.join(absent)}. Install a release "
                "of Lightning from 2.4 to 2.6, or upgrade lightning-stability."
            )
        if (reason := why_unsupported(trainer)) is not None:
            raise ValueError(f"{name} cannot guard this Trainer: {reason}.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._applies_to(trainer):
            self._state = {}  # or later checkpoints would carry a rate that is out of date
            return
        state = self._readable_state()
        step = next(filter(None, (member._step for _, member in _members(trainer))), None)
        if step is None:
            step = self._founded = _found_step(trainer, self._as_listed(trainer))
            if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
                step.add(TraceGuard(step))
        self._step = step
        if state:
            step.load_state_dict(state)
        guard = self._make_guard(step)
        guard.start(state.get("guard"))
        self._guard = guard
        step.add(guard)
        step.check_start()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._founded is not None:
            self._founded.after_epoch_end_hook()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._founded is not None:
            self._founded.stopper.raise_if_requested()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._founded is not None:
            self._founded.stopper.raise_if_requested()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._founded is not None and not self._serves_another(trainer):
            self._founded.interrupt(epoch_ends=False)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._founded is not None and not self._serves_another(trainer):
            self._founded.before_epoch_end_hook()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._founded is not None and not self._serves_another(trainer):
            self._founded.after_epoch_end_hook()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._founded is not None:
            self._founded.interrupt(epoch_ends=True)
            self._founded.stopper.raise_if_requested()
            self._founded.before_epoch_end_hook()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._founded is not None:
            self._founded.finish()
            self._founded.stopper.raise_if_requested()
        self._leave()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._serves_another(trainer):
            return
        if self._founded is not None and not isinstance(exception, StabilityError):
            with suppress(Exception):
                if is_lost(self._founded.ranks.device, exception):
                    stop_for_lost_device(self._founded, exception)
                elif not self._founded.ranks.several:
                    self._founded.settle()  # for a checkpoint saved on exception; other ranks are out of reach
        self._leave()

    def state_dict(self) -> dict[str, Any]:
        if self._step is None or self._guard is None:
            return copy.deepcopy(self._state)
        return {"format": _FORMAT, **self._step.state_dict(), "guard": self._guard.state_dict()}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Find this callback's state, whether it was saved on its own or as part of a ``Stabilizer``."""
        if (states := checkpoint.get("callbacks")) is not None and not self._serves_another(trainer):
            holders = [states, *(state for state in states.values() if isinstance(state, dict))]
            self.load_state_dict(next((held[self.state_key] for held in holders if self.state_key in held), {}))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = copy.deepcopy(state_dict)

    def _readable_state(self) -> dict[str, Any]:
        """The format is checked only where the state is needed, so that any checkpoint can be evaluated."""
        if self._state and self._state.get("format") != _FORMAT:
            raise StabilityError(
                f"This checkpoint holds {type(self).__name__} state in format {self._state.get('format')!r}, and this "
                f"release reads format {_FORMAT}. Upgrade lightning-stability."
            )
        return self._state

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the options and the state, but takes no part in a fit that is under way."""
        return {
            **vars(self),
            "_state": self.state_dict(),
            "_step": None,
            "_guard": None,
            "_founded": None,
            "_trainer": None,
        }

    def _leave(self) -> None:
        founded = self._founded
        if founded is not None:
            founded.close()
            founded.reporter.sum_up()
        self._state = self.state_dict()
        self._step = self._guard = self._founded = None
        if founded is not None:
            founded.signals.release()

    def _claim(self, trainer: Trainer) -> None:
        with _CLAIMS:
            if self._serves_another(trainer):
                raise RuntimeError(
                    f"This {type(self).__name__} is guarding another fit, which has not ended. Give each Trainer that "
                    "runs at the same time a callback of its own."
                )
            self._trainer = weakref.ref(trainer)

    def _serves_another(self, trainer: Trainer) -> bool:
        """Whether its fit is under way in another Trainer, which what happens in this one must not disturb."""
        owner = None if self._trainer is None else self._trainer()
        return owner is not None and owner is not trainer and owner.state.fn == "fit" and not owner.state.stopped
