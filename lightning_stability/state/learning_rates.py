"""Lowering learning rates behind the back of any scheduler. One that is kept on the device is not read on each step."""

import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from operator import methodcaller
from typing import Any, TypeGuard

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_stability.compat.pytorch import version_of
from lightning_stability.tensors.norms import read

_ROUNDING = 1e-12
"""A schedule that ends at zero may land this far below it."""

_PAUSED = 1e-9  # not zero, which some optimizers divide by

_LR, _FLOATS = methodcaller("get", "lr"), {float}


class LearningRates:
    """Keeps every learning rate at ``scale`` times what its schedule asks for.

    Some schedulers overwrite it and would undo a cut; others build on it and would compound one. So the groups hold
    the lowered values, where loggers can see them, and are lifted back to the scheduled ones around any code that is
    expected to set one. At a scale of 1 nothing is ever written.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.scale = 1.0
        self.paused = False  # updates are made at next to no learning rate, which the groups hold only meanwhile
        self.altered = False  # by a scale or a pause. If not, nothing need be lifted or lowered
        self._possible: dict[Optimizer, tuple[float, list[Any]]] = {}
        self._lifted = False
        self._lowered: dict[str, list[Any]] | None = None  # by group: the scheduled value and the lowered one
        self._factor = 1.0  # between those two
        self._probed: list[tuple[int, int]] | None = None  # those on the device, as last known to be possible
        self.any_on_device = False

    def rescale(self, scale: float) -> None:
        """Change the scale. It reaches the groups at once, or when they are next lowered if they are lifted."""
        with self.lifted():
            self.scale = scale
        self.pause(self.paused)

    def pause(self, paused: bool) -> None:
        self.paused, self.altered = paused, paused or self.scale != 1 or self._lowered is not None
        self._lifted &= self.altered

    @contextmanager
    def lifted(self) -> Iterator[None]:
        was_lifted = self._lifted
        self.lift()
        yield
        if not was_lifted:
            self.lower()

    def scheduled(self) -> list[float]:
        """What the schedule asks for now, for each group that has a learning rate."""
        with self.lifted():
            return as_floats([group["lr"] for _, group in self._groups()])

    def configured(self) -> list[float]:
        """Those that the user wrote, as far as schedulers keep them."""
        pairs = zip(self._groups(), self.scheduled(), strict=True)
        return [float(group.get("max_lr") or group.get("initial_lr") or lr) for (_, group), lr in pairs]

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """For replays and trials, in which the module or ``write`` may set any learning rates."""
        with self.lifted(), ExitStack() as stack:
            for _, group in self._groups():
                if isinstance(group["lr"], Tensor):
                    stack.callback(write_lr, group, _copied(group["lr"]))
                stack.callback(group.__setitem__, "lr", group["lr"])
            yield

    def write(self, lrs: Sequence[float]) -> None:
        for (_, group), lr in zip(self._groups(), lrs, strict=False):
            write_lr(group, lr)

    def refresh(self) -> None:
        """Lower any that was set since the groups were lowered."""
        self.lift()
        self.lower()

    def lower(self, further: float = 1.0) -> None:
        self._lifted = False
        if self.scale * further == 1.0 or self._lowered is not None:
            return
        self._lowered, self._factor = {}, self.scale * further
        for key, group in self._groups():
            scheduled = _copied(group["lr"])
            write_lr(group, scheduled * self.scale * further)
            self._lowered[key] = [scheduled, _copied(group["lr"])]

    def lower_for_update(self) -> None:
        """Only the optimizer sees that of a pause: the user's code might build on it, or put a floor under it."""
        if self.paused:
            self.lift()
        self.lower(_PAUSED if self.paused else 1.0)

    def lift(self) -> None:
        self._lifted = True
        if self._lowered is None:
            return
        for key, group in self._groups():
            if key not in self._lowered:
                # A new group. Fine-tuning callbacks give it another group's learning rate, or a tenth of that.
                lr = as_floats([group["lr"]])[0]
                ratios = (lr / low for low in as_floats([pair[1] for pair in self._lowered.values()]) if low)
                if any(math.isclose(ratio, power, rel_tol=1e-6) for ratio in ratios for power in (1, 0.1, 0.01)):
                    write_lr(group, lr / self._factor)
            elif (lifted := _lifted(_copied(group["lr"]), self._lowered[key], self._factor)) is not None:
                write_lr(group, lifted)
        self._lowered = None

    def probes(self, optimizer: Optimizer) -> list[Tensor]:
        """For each that is on the device, a number that is finite if it is possible. Measure it, then ``check``."""
        lrs = _device_lrs(optimizer)
        self._probed = _stamps(lrs)
        return [(lr.detach() + _ROUNDING).sqrt() for lr in lrs]

    def doubt_probes(self) -> None:
        self._probed = None

    def check(self, optimizer: Optimizer) -> str | None:
        """Just before an update: describe an impossible one, and put the last possible ones back for a checkpoint."""
        lrs = list(map(_LR, optimizer.param_groups))
        if not self.altered and set(map(type, lrs)) == _FLOATS and min(lrs) >= 0 and sum(lrs) < math.inf:
            self._possible[optimizer] = 1.0, lrs  # as on nearly every step
            return None
        self.any_on_device = self.any_on_device or (Tensor in map(type, lrs) and any(map(on_device, lrs)))
        probed = self.any_on_device and self._probed == _stamps(_device_lrs(optimizer))
        self.refresh()
        problem = impossible_lr(self._trainer, optimizer, may_wait=not probed)
        if problem is None:
            lrs = list(map(_LR, optimizer.param_groups))
            self._possible[optimizer] = self.scale, list(map(_copied, lrs)) if Tensor in map(type, lrs) else lrs
        elif optimizer in self._possible:
            scale, lrs = self._possible[optimizer]
            with self.lifted():
                for group, lr in zip(optimizer.param_groups, lrs, strict=False):
                    if isinstance(lr, float | Tensor):
                        write_lr(group, lr / scale)
        self.lower_for_update()
        if self.any_on_device:
            self._probed = _stamps(_device_lrs(optimizer))
        return problem

    def leave_device(self, on_host: Callable[[Tensor], Tensor | None]) -> None:
        """The device is lost. Go on with the scheduled values that are known in place of those that it holds."""
        for i, optimizer in enumerate(self._trainer.optimizers):
            for j, group in enumerate(optimizer.param_groups):
                if on_device(group.get("lr")) and (lr := on_host(group["lr"])) is not None:
                    group["lr"] = lr
                    if self._lowered is not None:
                        self._lowered[f"{i}.{j}"] = [lr.item()] * 2
        self.refresh()

    def state_dict(self) -> dict[str, Any]:
        lowered = self._lowered and {key: as_floats(pair) for key, pair in self._lowered.items()}
        return {"scale": self.scale, "lowered": lowered}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale = self._factor = state["scale"]
        self._lowered = state["lowered"]
        self.lower()
        self.pause(self.paused)

    def _groups(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Those that have a learning rate. Groups that share a tensor for it count as one."""
        seen = set()
        for i, optimizer in enumerate(self._trainer.optimizers):
            for j, group in enumerate(optimizer.param_groups):
                lr = group.get("lr")
                if isinstance(lr, numbers.Real):
                    yield f"{i}.{j}", group
                elif isinstance(lr, Tensor) and lr.is_floating_point() and id(lr) not in seen:
                    seen.add(id(lr))
                    yield f"{i}.{j}", group


def _lifted(lr: Any, known: list[Any], factor: float) -> Any:
    """What the schedule asks for, given a group's ``lr``; ``None`` if that is ``lr`` itself.

    One that was set at an unexpected time, and is nearer the lowered value than the scheduled one, is derived from it.
    """
    scheduled, lowered = known
    if isinstance(lr, Tensor):
        derived = torch.where(lr * lr < scheduled * lowered, lr / factor, lr)
        return torch.where(lr == lowered, scheduled, derived)
    scheduled, lowered = float(scheduled), float(lowered)
    return scheduled if lr == lowered else lr / factor if lr * lr < scheduled * lowered else None


def _device_lrs(optimizer: Optimizer) -> list[Tensor]:
    return [lr for group in optimizer.param_groups if on_device(lr := group.get("lr"))]


def _stamps(lrs: list[Tensor]) -> list[tuple[int, int]]:
    return [(id(lr), version_of(lr)) for lr in lrs]


def _copied(lr: Any) -> Any:
    """A learning rate's present value: on the device if it is there, and otherwise as a number."""
    if isinstance(lr, Tensor):
        return lr.detach().clone() if on_device(lr) else lr.item()
    return float(lr) if isinstance(lr, numbers.Real) else lr


def as_floats(lrs: Sequence[Any]) -> list[float]:
    """With one wait at most."""
    values = iter(read([lr.detach().float().reshape(()) for lr in lrs if on_device(lr)]))
    return [next(values) if on_device(lr) else _copied(lr) for lr in lrs]


def write_lr(group: dict[str, Any], lr: Any) -> None:
    if not isinstance(group["lr"], Tensor):
        group["lr"] = float(lr)
    elif isinstance(lr, Tensor):
        group["lr"].detach().copy_(lr)
    else:
        group["lr"].detach().fill_(lr)


def on_device(lr: object) -> TypeGuard[Tensor]:
    """Whether reading or comparing it would make the host wait."""
    return isinstance(lr, Tensor) and not lr.is_cpu and lr.is_floating_point()


def impossible_lr(trainer: Trainer, optimizer: Optimizer, *, may_wait: bool = True) -> str | None:
    """Describe the optimizer's first complex, non-finite or negative learning rate, if it has one."""
    for index, group in enumerate(optimizer.param_groups):
        lr = group.get("lr")
        if isinstance(lr, Tensor) and lr.numel() == 1 and (may_wait or not on_device(lr)):
            lr = lr.item()
        if (problem := _problem(lr)) is None:
            continue
        name = f" ({group['name']!r})" if "name" in group else ""
        schedulers = [
            type(config.scheduler).__name__
            for config in trainer.lr_scheduler_configs
            if getattr(config.scheduler, "optimizer", None) is optimizer
        ]
        source = f"its scheduler is {' and '.join(schedulers)}" if schedulers else "it has no scheduler"
        return (
            f"The learning rate of parameter group {index}{name} of {type(optimizer).__name__} is {problem} "
            f"({lr}); {source}."
        )
    return None


def _problem(lr: Any) -> str | None:
    if not isinstance(lr, numbers.Real):  # some optimizers set their own
        return "complex" if isinstance(lr, numbers.Complex) else None
    if -_ROUNDING <= float(lr) < math.inf:
        return None
    return "NaN" if math.isnan(lr) else "negative" if lr < 0 else "infinite"


def host_float(lr: Any) -> float:
    """NaN for one that is missing, complex, or on the device, where reading it would make the host wait."""
    readable = isinstance(lr, numbers.Real) or (isinstance(lr, Tensor) and lr.is_cpu and lr.is_floating_point())
    return float(_copied(lr)) if readable else math.nan
