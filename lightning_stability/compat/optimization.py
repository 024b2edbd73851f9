"""What differs between automatic and manual optimization. ``optimization_of`` chooses once for a fit."""

from contextlib import AbstractContextManager
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_stability.compat.loop import accumulating, refreshing_batch_norm
from lightning_stability.compat.patching import replaced


class Automatic:
    """Lightning runs backward, accumulates, and steps the optimizer and its schedulers.

    Attributes:
        steps: Its ``completed`` is the Trainer's ``global_step``, without the five calls that it takes to ask for that.
        own_schedulers: The configs of the schedulers that the module steps by itself.
    """

    manual = False
    own_schedulers: Any = ()

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._progress: Any = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step
        self.steps = self._progress.total

    def may_update(self) -> bool:
        """Whether the batch that is about to run may step an optimizer."""
        return self._trainer.accumulate_grad_batches == 1 or not accumulating(self._trainer)

    def ends_step(self, may_update: bool, over: bool) -> bool:
        """Whether the batch that has just run was the last of those that accumulate."""
        return may_update or refreshing_batch_norm(self._trainer)

    def steps_on_nothing(self, optimizer: Optimizer) -> bool:
        """Whether an update that no backward pass came before would make Lightning's clipping fail.

        SWA's last epoch steps on what gradients are left from the one before, and a skip leaves none to clip.
        """
        return refreshing_batch_norm(self._trainer) and not has_gradients(optimizer)

    def at_global_step(self, step: int) -> AbstractContextManager[None]:
        """Have ``global_step`` read ``step`` for a while."""
        return replaced(self.steps, "completed", step)

    def leave_batch(self) -> None:
        """Tidy up after an exception has cut a batch short."""
        self._trainer.lightning_module._current_fx_name = None

    def count_abandoned_update(self) -> None:
        """Advance ``global_step`` past an optimizer step that an exception cut short, as it does past any other."""
        if self.steps.ready > self.steps.completed:
            self._progress.increment_completed()


class Manual(Automatic):
    """The module does all that in ``training_step``, with any number of optimizers."""

    manual = True

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._loop = trainer.fit_loop.epoch_loop.manual_optimization
        self.steps = self._loop.optim_step_progress.total

    @property
    def own_schedulers(self) -> Any:
        return self._trainer.lr_scheduler_configs  # which `setup_optimizers` may replace during the fit

    def may_update(self) -> bool:
        return True

    def ends_step(self, may_update: bool, over: bool) -> bool:
        """Unless it is plainly ``over``, the module is accumulating if it has left gradients behind."""
        return over or refreshing_batch_norm(self._trainer) or not has_gradients(*self._trainer.optimizers)

    def leave_batch(self) -> None:
        """And any ``toggle_optimizer`` with it."""
        super().leave_batch()
        self._loop.on_run_end()
        module = self._trainer.lightning_module
        for parameter, requires_grad in module._param_requires_grad_state.items():
            parameter.requires_grad = requires_grad  # type: ignore[attr-defined]
        module._param_requires_grad_state = {}

    def count_abandoned_update(self) -> None:
        if self.steps.ready > self.steps.completed:
            self._loop._on_after_step()


Optimization = Automatic | Manual


def optimization_of(trainer: Trainer) -> Optimization:
    return (Automatic if trainer.lightning_module.automatic_optimization else Manual)(trainer)


def follow_switch(mode: Optimization, trainer: Trainer) -> None:
    """Some modules change ``automatic_optimization`` as training or an epoch starts. All who hold ``mode`` follow."""
    if type(chosen := optimization_of(trainer)) is not type(mode):
        mode.__class__, mode.__dict__ = type(chosen), vars(chosen)


def has_gradients(*optimizers: Optimizer) -> bool:
    return any(p.grad is not None for each in optimizers for group in each.param_groups for p in group["params"])
