"""Checking learning rates, and lowering them behind the back of any scheduler."""

import math
import numbers
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

_IDLE = 1e-9  # not zero, which some optimizers divide by
_ROUNDING = 1e-12  # a schedule that ends at zero may land just below it


def impossible_rate(trainer: Trainer, optimizer: Optimizer) -> str | None:
    """Describe the optimizer's first complex, non-finite or negative learning rate, if it has one."""
    for index, group in enumerate(optimizer.param_groups):
        rate = group.get("lr")
        if type(rate) is float and 0.0 <= rate < math.inf:  # as on nearly every step
            continue
        if isinstance(rate, Tensor) and rate.numel() == 1 and (rate.is_cpu or rate.is_complex()):
            rate = rate.item()
        if isinstance(rate, numbers.Real):
            if -_ROUNDING <= float(rate) < math.inf:
                continue
            problem = "NaN" if math.isnan(rate) else "negative" if rate < 0 else "infinite"
        elif isinstance(rate, numbers.Complex):
            problem = "complex"
        else:
            continue  # some optimizers set their own rate, and some keep it on the device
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
        self._lowered: dict[str, list[float]] | None = None  # by group: the scheduled rate and the lowered one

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
            return [float(group["lr"]) for _, group in self._groups()]

    def configured(self) -> list[float]:
        """The rates that the user wrote, as far as schedulers keep them."""
        pairs = zip(self._groups(), self.scheduled(), strict=True)
        return [float(group.get("max_lr") or group.get("initial_lr") or rate) for (_, group), rate in pairs]

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """For trials, which may ``write`` any rates meanwhile."""
        with self.lifted():
            groups = [group for _, group in self._groups()]
            held = [(group["lr"], float(group["lr"])) for group in groups]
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
        self._lowered = {}
        for key, group in self._groups():
            scheduled = float(group["lr"])
            _write(group, scheduled * self.scale * further)
            self._lowered[key] = [scheduled, float(group["lr"])]

    def lower_for_update(self) -> None:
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
                ratios = (float(group["lr"]) / lowered for _, lowered in self._lowered.values() if lowered)
                if any(math.isclose(ratio, power) for ratio in ratios for power in (1, 0.1, 0.01)):
                    _write(group, float(group["lr"]) / self.scale)
                continue
            scheduled, lowered = self._lowered[key]
            rate = float(group["lr"])
            if rate == lowered:
                _write(group, scheduled)
            elif rate * rate < scheduled * lowered:
                # Set at an unexpected time, and nearer the lowered rate than the scheduled one: derived from it.
                _write(group, rate / self.scale)
        self._lowered = None

    def check(self, optimizer: Optimizer) -> str | None:
        """Just before an update: describe an impossible rate, and put the last possible ones back for a checkpoint."""
        self.refresh()
        problem = impossible_rate(self._trainer, optimizer)
        if problem is None:
            self._possible[optimizer] = self.scale, [group.get("lr") for group in optimizer.param_groups]
        elif optimizer in self._possible:
            scale, rates = self._possible[optimizer]
            with self.lifted():
                for group, rate in zip(optimizer.param_groups, rates, strict=False):
                    if isinstance(rate, float):
                        group["lr"] = rate / scale
        self.lower_for_update()
        return problem

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "lowered": self._lowered}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale, self._lowered = state["scale"], state["lowered"]
        self.lower()

    def _groups(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for i, optimizer in enumerate(self._trainer.optimizers):
            for j, group in enumerate(optimizer.param_groups):
                rate = group.get("lr")
                if isinstance(rate, numbers.Real) or (isinstance(rate, Tensor) and rate.is_floating_point()):
                    yield f"{i}.{j}", group


def _write(group: dict[str, Any], rate: float) -> None:
    if isinstance(group["lr"], Tensor):
        group["lr"].detach().fill_(rate)
    else:
        group["lr"] = rate
