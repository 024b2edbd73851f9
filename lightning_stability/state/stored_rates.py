"""A lowered learning rate across a checkpoint.

A checkpoint has the factor folded into the rates of its optimizers and schedulers, as if the user had configured the
lower ones, so that it goes on at them without our callbacks too. Ours take the factor out again as they resume.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, product
from operator import setitem
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_stability.compat.pytorch import scheduler_parts
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.incidents.sinks import say
from lightning_stability.state.learning_rates import LearningRates, as_floats, host_float, on_device
from lightning_stability.tensors.tree import own_attributes

# Where torch's schedulers keep learning rates.
_IN_A_GROUP = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_FOR_EACH_GROUP = ("base_lrs", "max_lrs", "min_lrs", "_last_lr")
_FOR_ALL_GROUPS = ("eta_min",)

_ROUNDED = 2 / 3  # a factor above this is what is left of rounding the advised learning rate
_MOST_SETTINGS, _DEEPEST = 64, 3

_OnHost = Callable[[Tensor], Tensor | None]


class _Place(NamedTuple):
    """Where a learning rate of a ``group`` is kept: ``holder[key]``."""

    name: str
    group: str
    holder: Any
    key: Any

    @property
    def value(self) -> Any:
        return self.holder[self.key]

    def write(self, lr: float) -> None:
        self.holder[self.key] = self.value.detach().fill_(lr) if isinstance(self.value, Tensor) else lr


class StoredRates:
    """Saves and restores the factors.

    A resumed run may have been configured with a lower learning rate, as advised. Lightning overwrites that with the
    checkpoint's, so the factor must stay; unless the user's own code writes it, and then the factor must go. It goes
    if a rate is lowered as training starts, or if one of the user's settings is lower and the schedule falls with it.

    Attributes:
        changed_settings: The ratios by which some have fallen since the checkpoint, until the schedule has moved.
    """

    def __init__(self, trainer: Trainer, lrs: LearningRates, reporter: Reporter, settings: dict[str, float]) -> None:
        self._trainer, self._lrs, self._reporter, self._settings = trainer, lrs, reporter, settings
        self._folded: dict[str, list[float]] | None = None  # by place: the scheduled value and the lowered one
        self._resumed: dict[str, Any] = {}
        self._started = False
        self.changed_settings: list[float] = []

    def state_dict(self) -> dict[str, Any]:
        lrs = self._lrs
        if lrs.scale == 1:
            return {"scale": 1.0, "lowered": None}
        with self.folded():
            settings = self._resumed["settings"] if self.changed_settings else self._settings
            return {"scale": lrs.scale, "spared": dict(lrs.spared), "lowered": self._folded, "settings": settings}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._resumed or state["scale"] == 1:  # each of our callbacks brings the same
            return
        say(f"[stability] The learning rate resumes at {state['scale']:.3g}x the scheduled one, as a rollback left it.")
        self._resumed, lrs = {**state, "lowered": state["lowered"] or {}}, self._lrs
        lrs.scale, lrs.spared = state["scale"], dict(state.get("spared", {}))
        lrs.pause(lrs.paused)
        for place, now, (scheduled, lowered) in self._known():
            if _same(now, lowered):  # or a hook has set it since
                place.write(scheduled)
        pairs = ((self._settings.get(name, then), then) for name, then in state.get("settings", {}).items())
        self.changed_settings = [now / then for now, then in pairs if now < then]

    def before_epoch(self) -> None:
        """No schedule has moved ahead of a resumed run's first, so a rate that has fallen by then was configured.

        Its scheduler, if that was left as it was, goes on from the lower rate too.
        """
        if self._resumed and not self._started:
            self._started = True
            fallen = {key: max(ratio, self._lrs.factor(key)) for key, ratio in self._moves().items() if ratio < 1}
            for place, now, (scheduled, _) in self._known():
                if place.group in fallen and _same(now, scheduled):
                    place.write(scheduled * fallen[place.group])
            if fallen:
                self._give_up(fallen)

    def before_update(self) -> None:
        """While there are ``changed_settings``."""
        if moves := self._moves():
            pairs = ((key, each, ratio) for key, ratio in moves.items() for each in sorted(self.changed_settings))
            self._give_up({key: each for key, each, ratio in pairs if each**1.5 < ratio < each**0.5})

    def _give_up(self, taken_over: dict[str, float]) -> None:
        """So much of each group's factor is now in the user's own rate."""
        self.changed_settings, lrs = [], self._lrs
        if taken_over:
            left = {key: lrs.factor(key) / ratio for key, ratio in taken_over.items()}
            lrs.set_factors(lrs.factors() | {key: 1.0 if each > _ROUNDED else each for key, each in left.items()})
            lrs.at_first = {key: lr * taken_over.get(key, 1.0) for key, lr in lrs.at_first.items()}
            outcome = "is dropped" if lrs.scale == 1 else f"is now {lrs.scale:.3g}"
            message = f"the learning rate is configured lower than it was, so the factor on it {outcome}."
            self._reporter.report("learning_rate", "rescale", message, {"lr_scale": lrs.scale})

    def _moves(self) -> dict[str, float]:
        """By lowered group, the ratio of its scheduled learning rate to the checkpoint's, if they differ."""
        rates = ((place.group, now, then) for place, now, (then, _) in self._known() if place.key == "lr")
        return {group: now / then for group, now, then in rates if now and then and not _same(now, then)}

    def _known(self) -> list[tuple[_Place, float, list[float]]]:
        """The places that the checkpoint has folded, each with its value now and the two that were stored."""
        places = [place for place in self._places() if place.name in self._resumed["lowered"]]
        values = zip(places, as_floats([place.value for place in places]), strict=True)
        return [(place, now, self._resumed["lowered"][place.name]) for place, now in values]

    @contextmanager
    def folded(self, on_host: _OnHost | None = None) -> Iterator[None]:
        """For the making of a checkpoint. If the device is lost, ``on_host`` gives the values that it held."""
        if self._folded is not None or self._lrs.scale == 1:
            yield
            return
        with self._lrs.lifted(), ExitStack() as undo:
            self._fold(undo, on_host)
            yield

    def close(self) -> None:
        """The factor stays folded in, for a checkpoint that is saved after the fit."""
        if self._folded is None and self._lrs.scale != 1:
            self._folded = {}
            with suppress(RuntimeError):  # the device may be lost
                self._lrs.lift()
                self._fold(ExitStack())

    def _fold(self, undo: ExitStack, on_host: _OnHost | None = None) -> None:
        """Into new objects, which a state dict may go on holding."""
        for _, held in self._schedulers():
            for key in (key for key in _FOR_EACH_GROUP if type(held.get(key)) is list):
                undo.callback(setitem, held, key, held[key])
                held[key] = list(held[key])
        pairs, made = {}, dict[int, Any]()
        for place in list(self._places()):
            own = place.value
            if (value := on_host(own) if on_host and on_device(own) else own) is not None:
                lowered = value * self._lrs.factor(place.group)
                if isinstance(place.holder, dict):
                    undo.callback(setitem, place.holder, place.key, own)
                place.holder[place.key] = made.setdefault(id(own), lowered) if isinstance(own, Tensor) else lowered
                pairs[place.name] = value, place.value
        floats = iter(as_floats([value for pair in pairs.values() for value in pair]))
        undo.callback(setattr, self, "_folded", None)
        self._folded = {name: [next(floats), next(floats)] for name in pairs}

    def _schedulers(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """The number of each one's optimizer, and its attributes."""
        for config, (i, optimizer) in product(self._trainer.lr_scheduler_configs, enumerate(self._trainer.optimizers)):
            if getattr(config.scheduler, "optimizer", None) is optimizer:
                yield from ((i, vars(part)) for part in scheduler_parts(config.scheduler))

    def _places(self) -> Iterator[_Place]:
        """Of the groups that are lowered."""
        places, groups = list[_Place](), [optimizer.param_groups for optimizer in self._trainer.optimizers]
        keys = [[f"{i}.{j}" for j in range(len(own))] for i, own in enumerate(groups)]
        for key, group in zip(chain(*keys), chain(*groups), strict=True):
            names = filter(group.__contains__, _IN_A_GROUP)
            places += (_Place(key if name == "lr" else f"{key}.{name}", key, group, name) for name in names)
        for k, (i, held) in enumerate(self._schedulers()):
            lowest = min(keys[i], key=self._lrs.factor)
            places += (_Place(f"scheduler {k}.{name}", lowest, held, name) for name in _FOR_ALL_GROUPS if name in held)
            for name in (name for name in _FOR_EACH_GROUP if type(held.get(name)) is list):
                each = enumerate(keys[i][: len(held[name])])
                places += (_Place(f"scheduler {k}.{name}.{j}", key, held[name], j) for j, key in each)
        return (p for p in places if self._lrs.factor(p.group) != 1 and isinstance(p.value, int | float | Tensor))


def _same(lr: float, other: float) -> bool:
    return math.isclose(lr, other, rel_tol=1e-6)  # one may have been through float32


def settings_of(trainer: Trainer) -> dict[str, float]:
    """The learning rates that ``configure_optimizers`` has given, and the module's own positive numbers."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    found = {f"group {i}": host_float(group.get("initial_lr", group.get("lr"))) for i, group in enumerate(groups)}
    module = trainer.lightning_module
    with suppress(Exception):  # a config may compute its values
        found.update(_floats({**vars(module), "hparams": module.hparams}, "", _DEEPEST))
    return dict([(name, value) for name, value in found.items() if 0 < value < math.inf][:_MOST_SETTINGS])


def _floats(holder: Mapping[Any, Any], path: str, depth: int) -> Iterator[tuple[str, float]]:
    for key, value in holder.items() if len(holder) <= _MOST_SETTINGS else ():
        if isinstance(key, str) and not key.startswith("_"):
            if isinstance(value, float):
                yield path + key, float(value)
            elif depth and (inner := value if isinstance(value, Mapping) else own_attributes(value)):
                yield from _floats(inner, f"{path}{key}.", depth - 1)
