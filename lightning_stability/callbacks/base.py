"""The wiring that all our callbacks share: passing Lightning's hooks to the guarded fit, and checkpoint state.

A checkpoint holds each guard's state under its class name, with ``"format": 1``; ``Stabilizer`` nests those under its
own. A later format is refused only where the state is needed: to resume a fit, or to evaluate under ``16-mixed``.
"""

import copy
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_stability.callbacks.namespaces import EitherCallback, release_of
from lightning_stability.compat.callbacks import callbacks_of, without_hook
from lightning_stability.compat.launchers import register, send_to_launcher
from lightning_stability.compat.loop import missing_api, why_unsupported
from lightning_stability.compat.sweeps import sweep_to_hand_on
from lightning_stability.engine.fit import GuardedFit
from lightning_stability.engine.guard import Guard, listeners
from lightning_stability.engine.services import Services, Settings
from lightning_stability.errors import StabilityError
from lightning_stability.incidents.incident import Incident
from lightning_stability.incidents.summary import Summary, summary_of
from lightning_stability.state.stored_rates import settings_of
from lightning_stability.util import options

_FORMAT = 1
_CLAIMS = threading.Lock()
# Lightning calls these in every step, and none of our callbacks has a use for them.
_UNUSED = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
# The attributes that a copy of a callback goes without: it takes no part in a fit that is under way.
_OF_A_FIT = ("_driven", "_trainer", "_joined", "_stateful", "_patches", "_of_the_last_fit")


class Driver(EitherCallback):
    """An entry of ours in the Trainer's list. The first one sets up the fit for them all, and passes it the hooks."""

    _on_incident: Callable[[Incident], object] | None
    _driven: GuardedFit | None = None
    _of_the_user: Mapping[str, float] = {}
    _also_of_a_fit: tuple[str, ...] = ()
    _watch_only: bool = False

    def _parts(self) -> Sequence["GuardCallback"]:
        raise NotImplementedError

    def _drive(self, trainer: Trainer) -> GuardedFit:
        """With the handlers and settings of all our callbacks, even of those that join it later or never."""
        drivers, parts, settings = _drivers(trainer), _parts_of(trainer), Settings(of_the_user=dict(self._of_the_user))
        settings.handlers, settings.replay = handlers_of(trainer), replays_allowed(trainer)
        for part in parts:
            if part._applies_to(trainer):
                part._configure(settings)
        if only_watching(trainer):
            settings.watching, settings.skips_steps = True, False
        earlier = next(filter(None, (part.summary for part in parts if part._applies_to(trainer))), None)
        fit = self._driven = GuardedFit(trainer, self, settings, earlier)
        fit.on_close.append(partial(setattr, self, "_driven", None))
        for driver in () if fit.services.mode.manual else drivers:  # by hand, a module may call the hooks itself
            for hook in filter(driver._ignores, _UNUSED):
                fit.patches.enter_context(without_hook(driver, hook))
        return fit

    @property
    def summary(self) -> Summary | None:
        """What all our callbacks in its Trainer have done to the run so far, or in the latest fit, if there was one."""
        for part in self._parts():
            if part._joined is not None:
                reporter = part._joined[0].services.reporter
                return reporter.tally.summary(reporter.counts)
        states = (part._readable_state() or part._of_the_last_fit for part in self._parts())
        return next(map(summary_of, filter(None, states)), None)

    def on_after_setup(self, *args: Any, **kwargs: Any) -> None:
        """The one hook that Fabric calls by itself, in ``fabric.setup``."""
        raise TypeError(
            f"{type(self).__name__} needs Lightning's Trainer. Fabric leaves the training loop to you, so it would "
            "guard nothing. Use Trainer(callbacks=[...]), or take it out of Fabric's callbacks."
        )

    def _ignores(self, hook: str) -> bool:
        return not listeners([self], hook, Driver)

    def _fit_in(self, trainer: Trainer) -> GuardedFit | None:
        """The fit that it drives, unless the hook is another Trainer's."""
        return self._driven if self._driven is not None and self._driven.trainer is trainer else None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._of_the_user = settings_of(trainer)  # a checkpoint is about to overwrite the learning rates

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if (fit := self._driven) is not None and fit.stopper.requested:
            fit.stopper.raise_if_requested()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (fit := self._driven) is not None:
            if fit.stopper.requested:
                fit.stopper.raise_if_requested()
            for hook in fit.hooks["after_batch"]:
                hook()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if fit := self._fit_in(trainer):
            fit.start_validation()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if fit := self._fit_in(trainer):
            fit.end_validation()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if fit := self._fit_in(trainer):
            fit.finish()
            fit.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if fit := self._fit_in(trainer):
            fit.fail(exception)
            fit.close()

    def __getstate__(self) -> dict[str, Any]:
        turned_off = (hook for hook in _UNUSED if getattr(self, hook) is None)
        dropped = {*_OF_A_FIT, *self._also_of_a_fit, *turned_off}
        return {name: value for name, value in vars(self).items() if name not in dropped} | sweep_to_hand_on()


def _drivers(trainer: Trainer) -> list[Driver]:
    return [listed for listed in callbacks_of(trainer) if isinstance(listed, Driver)]


def _parts_of(trainer: Trainer) -> list["GuardCallback"]:
    return [part for driver in _drivers(trainer) for part in driver._parts()]


def has_part(trainer: Trainer, kind: type) -> bool:
    return any(isinstance(part, kind) for part in _parts_of(trainer))


def handlers_of(trainer: Trainer) -> list[Callable[[Incident], object]]:
    found = [each._on_incident for each in (*_parts_of(trainer), *_drivers(trainer)) if each._on_incident is not None]
    return [handler for index, handler in enumerate(found) if handler not in found[:index]]


def only_watching(trainer: Trainer) -> bool:
    """Whether a ``Stabilizer`` has said so, which then holds for all our callbacks."""
    return any(driver._watch_only for driver in _drivers(trainer))


def replays_allowed(trainer: Trainer) -> bool:
    return all(part._replay for part in _parts_of(trainer))


class GuardCallback(Driver):
    """Adds one guard to the fit, on its own or as a part of a ``Stabilizer``."""

    _trainer: "weakref.ref[Trainer] | None" = None  # of the latest fit
    _joined: tuple[GuardedFit, Guard] | None = None
    _of_the_last_fit: Mapping[str, Any] = {}  # its state, if the Trainer goes on from there without a checkpoint
    _stateful: Mapping[str, Callable[[], object]] = {}  # what else goes into a checkpoint of that fit, by key
    _copied_from = 0  # the `id` of the callback that it was unpickled from

    def __init__(self, on_incident: Callable[[Incident], object] | None, *, replay: bool = True) -> None:
        self._on_incident = options.handler(on_incident)
        self._replay = options.flag("replay", replay)
        self._state: dict[str, Any] = {}  # between fits: loaded from a checkpoint, or left by the last fit
        register(self)

    @cached_property
    def _patches(self) -> defaultdict[Trainer, ExitStack]:
        """For each Trainer, what to undo when its ``fit``, ``validate``, ``test`` or ``predict`` ends in any way."""
        return defaultdict(ExitStack)

    def _parts(self) -> Sequence["GuardCallback"]:
        return [self]

    def _applies_to(self, trainer: Trainer) -> bool:
        return True

    def _configure(self, settings: Settings) -> None:
        """Say what its guard needs of the engine."""

    def _make_guard(self, services: Services) -> Guard:
        raise NotImplementedError

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._applies_to(trainer):
            self._state = {}  # or later checkpoints would carry a learning rate that is out of date
            return
        drivers = _drivers(trainer)
        fit = next((driver._driven for driver in drivers if driver._driven), None)
        self._join(fit := fit or next(driver for driver in drivers if self in driver._parts())._drive(trainer))
        fit.stopper.raise_if_requested()

    def _join(self, fit: GuardedFit) -> None:
        if state := self._readable_state():
            fit.load_state_dict(state)
        elif self._of_the_last_fit:  # the optimizers are new, so the guards start afresh
            fit.load_summary(self._of_the_last_fit)
        guard = self._make_guard(fit.services)
        fit.add(guard, None if fit.services.settings.watching else state.get("guard"))
        self._joined = fit, guard
        fit.on_close.append(partial(self._leave, fit.trainer))

    def _leave(self, trainer: Trainer) -> None:
        self._state, self._joined, self._stateful = self.state_dict(), None, {}
        send_to_launcher(trainer, self, self._copied_from)
        self._release(trainer)

    def _release(self, trainer: Trainer) -> None:
        self._patches.pop(trainer, ExitStack()).close()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        within_its_fit = stage != "fit" and self._joined is not None and self._joined[0].trainer is trainer
        if not within_its_fit:  # a hook may call `trainer.validate`
            self._release(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._release(trainer)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        name = type(self).__name__
        with _CLAIMS:
            if self._serves_another(trainer):
                raise RuntimeError(
                    f"This {name} is guarding another fit, which has not ended. Give each Trainer that runs at the "
                    "same time a callback of its own."
                )
            goes_on = self._trainer is not None and self._trainer() is trainer and trainer.global_step > 0
            self._trainer = weakref.ref(trainer)
        if self._joined is not None:  # the last fit never got to its end
            self._joined[0].close()
        for earlier in list(self._patches):
            self._release(earlier)
        self._of_the_last_fit, self._state = (self._state or self._of_the_last_fit) if goes_on else {}, {}
        if sum(isinstance(part, type(self)) for part in _parts_of(trainer)) > 1:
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

    def state_dict(self) -> dict[str, Any]:
        if self._joined is None:
            return copy.deepcopy(self._state)
        fit, guard = self._joined
        others = {key: state_dict() for key, state_dict in self._stateful.items()}
        return {"format": _FORMAT, **fit.state_dict(), "guard": guard.state_dict(), **others}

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
        return {**super().__getstate__(), "_state": self.state_dict(), "_copied_from": id(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        register(self)

    def _serves_another(self, trainer: Trainer) -> bool:
        """Whether its fit is under way in another Trainer, which what happens in this one must not disturb."""
        owner = None if self._trainer is None else self._trainer()
        return owner is not None and owner is not trainer and owner.state.fn == "fit" and not owner.state.stopped
