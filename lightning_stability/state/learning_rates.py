"""Lowering learning rates behind the back of any scheduler. One that is kept on the device is not read on each step."""

import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_stability.compat.pytorch import version_of
from lightning_stability.tensors.norms import read

ROUNDING = 1e-12
"""A schedule that ends at zero may land this far below it."""

_IDLE = 1e-9  # not zero, which some optimizers divide by


class RateScale:
    """Keeps every learning rate at ``scale`` times what its schedule asks for.

    Some schedulers overwrite the rate and would undo a cut; others build on it and would compound one. So the groups
    hold the lowered rates, where loggers can see them, and are lifted back to the scheduled ones around any code that
    is expected to set a rate. At a scale of 1 nothing is ever written.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.scale = 1.0
        self.idle = False  # updates are made at next to no rate, which the groups hold only meanwhile
        self._possible: dict[Optimizer, tuple[float, list[Any]]] = {}
        self._lifted = False
        self._lowered: dict[str, list[Any]] | None = None  # by group: the scheduled rate and the lowered one
        self._factor = 1.0  # between those two
        self._probed: list[tuple[int, int]] | None = None  # the rates on the device, as last known to be possible
        self.any_on_device = False

    def rescale(self, scale: float) -> None:
        """Change the scale. It reaches the groups at once, or when they are next lowered if they are lifted."""
        with self.lifted():
            self.scale = scale

    @contextmanager
    def lifted(self) -> Iterator[None]:
        was_lifted = self._lifted
        self.lift()
        yield
        if not was_lifted:
            self.lower()

    def scheduled(self) -> list[float]:
        """What the schedule asks for now, for each group that has a rate."""
        with self.lifted():
            return _floats([group["lr"] for _, group in self._groups()])

    def configured(self) -> list[float]:
        """The rates that the user wrote, as far as schedulers keep them."""
        pairs = zip(self._groups(), self.scheduled(), strict=True)
        return [float(group.get("max_lr") or group.get("initial_lr") or rate) for (_, group), rate in pairs]

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """For replays and trials, in which the module or ``write`` may set any rates."""
        with self.lifted():
            groups = [group for _, group in self._groups()]
            held = [(group["lr"], _copied(group["lr"])) for group in groups]
            try:
                yield
            finally:
                for group, (rate, value) in zip(groups, held, strict=True):
                    group["lr"] = rate
                    if isinstance(rate, Tensor):
                        _write(group, value)

    def write(self, rates: Sequence[float]) -> None:
        for (_, group), rate in zip(self._groups(), rates, strict=False):
            _write(group, rate)

    def refresh(self) -> None:
        """Lower any rate that was set since the groups were lowered."""
        self.lift()
        self.lower()

    def lower(self, further: float = 1.0) -> None:
        self._lifted = False
        if self.scale * further == 1.0 or self._lowered is not None:
            return
        self._lowered, self._factor = {}, self.scale * further
        for key, group in self._groups():
            scheduled = _copied(group["lr"])
            _write(group, scheduled * self.scale * further)
            self._lowered[key] = [scheduled, _copied(group["lr"])]

    def lower_for_update(self) -> None:
        """Only the optimizer sees the idle rate: the user's code might build on it, or put a floor under it."""
        if self.idle:
            self.lift()
        self.lower(_IDLE if self.idle else 1.0)

    def lift(self) -> None:
        self._lifted = True
        if self._lowered is None:
            return
        for key, group in self._groups():
            if key not in self._lowered:
                # A new group. Fine-tuning callbacks give it another group's rate, or a tenth of that.
                rate = _floats([group["lr"]])[0]
                ratios = (rate / low for low in _floats([pair[1] for pair in self._lowered.values()]) if low)
                if any(math.isclose(ratio, power, rel_tol=1e-6) for ratio in ratios for power in (1, 0.1, 0.01)):
                    _write(group, rate / self._factor)
            elif (lifted := _lifted(_copied(group["lr"]), self._lowered[key], self._factor)) is not None:
                _write(group, lifted)
        self._lowered = None

    def probes(self, optimizer: Optimizer) -> list[Tensor]:
        """For each rate on the device, a number that is finite if the rate is possible. Measure it, then ``check``."""
        rates = _device_rates(optimizer)
        self._probed = _stamps(rates)
        return [(rate.detach() + ROUNDING).sqrt() for rate in rates]

    def doubt_probes(self) -> None:
        self._probed = None

    def check(self, optimizer: Optimizer) -> str | None:
        """Just before an update: describe an impossible rate, and put the last possible ones back for a checkpoint."""
        rates = [group.get("lr") for group in optimizer.param_groups]
        self.any_on_device = self.any_on_device or (Tensor in map(type, rates) and any(map(on_device, rates)))
        probed = self.any_on_device and self._probed == _stamps(_device_rates(optimizer))
        self.refresh()
        problem = impossible_rate(self._trainer, optimizer, may_wait=not probed)
        if problem is None:
            rates = [group.get("lr") for group in optimizer.param_groups]
            self._possible[optimizer] = self.scale, list(map(_copied, rates)) if Tensor in map(type, rates) else rates
        elif optimizer in self._possible:
            scale, rates = self._possible[optimizer]
            with self.lifted():
                for group, rate in zip(optimizer.param_groups, rates, strict=False):
                    if isinstance(rate, float | Tensor):
                        _write(group, rate / scale)
        self.lower_for_update()
        if self.any_on_device:
            self._probed = _stamps(_device_rates(optimizer))
        return problem

    def leave_device(self, on_host: Callable[[Tensor], Tensor | None]) -> None:
        """The device is lost. Go on with the scheduled rates that are known in place of those that it holds."""
        for i, optimizer in enumerate(self._trainer.optimizers):
            for j, group in enumerate(optimizer.param_groups):
                if on_device(group.get("lr")) and (rate := on_host(group["lr"])) is not None:
                    group["lr"] = rate
                    if self._lowered is not None:
                        self._lowered[f"{i}.{j}"] = [rate.item()] * 2
        self.refresh()

    def state_dict(self) -> dict[str, Any]:
        lowered = self._lowered and {key: _floats(pair) for key, pair in self._lowered.items()}
        return {"scale": self.scale, "lowered": lowered}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale = self._factor = state["scale"]
        self._lowered = state["lowered"]
        self.lower()

    def _groups(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Those that have a rate. Groups share a tensor that was given to the optimizer, and then count as one."""
        seen = set()
        for i, optimizer in enumerate(self._trainer.optimizers):
            for j, group in enumerate(optimizer.param_groups):
                rate = group.get("lr")
                if isinstance(rate, numbers.Real):
                    yield f"{i}.{j}", group
                elif isinstance(rate, Tensor) and rate.is_floating_point() and id(rate) not in seen:
                    seen.add(id(rate))
                    yield f"{i}.{j}", group


def _lifted(rate: Any, known: list[Any], factor: float) -> Any:
    """What the schedule asks for, given a group's ``rate``; ``None`` if that is the rate itself.

    One that was set at an unexpected time, and is nearer the lowered rate than the scheduled one, is derived from it.
    """
    scheduled, lowered = known
    if isinstance(rate, Tensor):
        derived = torch.where(rate * rate < scheduled * lowered, rate / factor, rate)
        return torch.where(rate == lowered, scheduled, derived)
    scheduled, lowered = float(scheduled), float(lowered)
    return scheduled if rate == lowered else rate / factor if rate * rate < scheduled * lowered else None


def _device_rates(optimizer: Optimizer) -> list[Tensor]:
    return [rate for group in optimizer.param_groups if on_device(rate := group.get("lr"))]


def _stamps(rates: list[Tensor]) -> list[tuple[int, int]]:
    return [(id(rate), version_of(rate)) for rate in rates]


def _copied(rate: Any) -> Any:
    """A rate's present value: on the device if it is there, and otherwise as a number."""
    if isinstance(rate, Tensor):
        return rate.detach().clone() if on_device(rate) else rate.item()
    return float(rate) if isinstance(rate, numbers.Real) else rate


def _floats(rates: Sequence[Any]) -> list[float]:
    """With one wait at most."""
    values = iter(read([rate.detach().float().reshape(()) for rate in rates if on_device(rate)]))
    return [next(values) if on_device(rate) else _copied(rate) for rate in rates]


def _write(group: dict[str, Any], rate: Any) -> None:
    if not isinstance(group["lr"], Tensor):
        group["lr"] = float(rate)
    elif isinstance(rate, Tensor):
        group["lr"].detach().copy_(rate)
    else:
        group["lr"].detach().fill_(rate)


def on_device(rate: object) -> TypeGuard[Tensor]:
    """Whether reading or comparing it would make the host wait."""
    return isinstance(rate, Tensor) and not rate.is_cpu and rate.is_floating_point()


def impossible_rate(trainer: Trainer, optimizer: Optimizer, *, may_wait: bool = True) -> str | None:
    """Describe the optimizer's first complex, non-finite or negative learning rate, if it has one."""
    for index, group in enumerate(optimizer.param_groups):
        rate = group.get("lr")
        if type(rate) is float and 0.0 <= rate < math.inf:  # as on nearly every step
            continue
        if isinstance(rate, Tensor) and rate.numel() == 1 and (may_wait or not on_device(rate)):
            rate = rate.item()
        if (problem := _problem(rate)) is None:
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
            f"({rate}); {source}."
        )
    return None


def _problem(rate: Any) -> str | None:
    if not isinstance(rate, numbers.Real):  # some optimizers set their own rate
        return "complex" if isinstance(rate, numbers.Complex) else None
    if -ROUNDING <= float(rate) < math.inf:
        return None
    return "NaN" if math.isnan(rate) else "negative" if rate < 0 else "infinite"
