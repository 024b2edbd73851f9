"""What differs between automatic and manual optimization."""

from contextlib import AbstractContextManager
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_stability.compat.loop import accumulating, refreshing_batch_norm
from lightning_stability.compat.patching import replaced


class Optimization:
    """Either Lightning runs backward, accumulates, and steps the optimizer and its schedulers; or the module does.

    Attributes:
        manual: The module does, in ``training_step``, with any number of optimizers.
        steps: Its ``completed`` is the Trainer's ``global_step``, without the five calls that it takes to ask for that.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop.epoch_loop
        self.follow_module()

    def follow_module(self) -> None:
        """Some modules change ``automatic_optimization`` as training or an epoch starts."""
        self.manual = not self._trainer.lightning_module.automatic_optimization
        automatic = self._loop.automatic_optimization.optim_progress.optimizer.step
        self._progress: Any = self._loop.manual_optimization.optim_step_progress if self.manual else automatic
        self.steps = self._progress.total

    @property
    def own_schedulers(self) -> Any:
        """The configs of the schedulers that the module steps by itself. ``setup_optimizers`` may replace them."""
        return self._trainer.lr_scheduler_configs if self.manual else ()

    def is_accumulating(self) -> bool:
        """Whether Lightning will make no update for the batch that is about to run."""
        return not self.manual and self._trainer.accumulate_grad_batches > 1 and accumulating(self._trainer)

    def step_goes_on(self, *, accumulating: bool, over: bool) -> bool:
        """After a batch. Unless the step is plainly ``over``, a module that leaves gradients behind is accumulating."""
        if self.manual:
            accumulating = not over and _has_gradients(*self._trainer.optimizers)
        return accumulating and not refreshing_batch_norm(self._trainer)

    def steps_on_nothing(self, optimizer: Optimizer) -> bool:
        """Whether an update that no backward pass came before would make Lightning's clipping fail.

        SWA's last epoch steps on what gradients are left from the one before, and a skip leaves none to clip.
        """
        return refreshing_batch_norm(self._trainer) and not _has_gradients(optimizer)

    def at_global_step(self, step: int) -> AbstractContextManager[None]:
        """Have ``global_step`` read ``step`` for a while."""
        return replaced(self.steps, "completed", step)

    def leave_batch(self) -> None:
        """Tidy up after an exception has cut a batch short, and any ``toggle_optimizer`` with it."""
        module = self._trainer.lightning_module
        module._current_fx_name = None
        if self.manual:
            self._loop.manual_optimization.on_run_end()
            for parameter, requires_grad in module._param_requires_grad_state.items():
                parameter.requires_grad = requires_grad  # type: ignore[attr-defined]
            module._param_requires_grad_state = {}

    def count_abandoned_update(self) -> None:
        """Advance ``global_step`` past an optimizer step that an exception cut short, as it does past any other."""
        if self.steps.ready > self.steps.completed:
            (self._loop.manual_optimization._on_after_step if self.manual else self._progress.increment_completed)()


def _has_gradients(*optimizers: Optimizer) -> bool:
    return any(p.grad is not None for each in optimizers for group in each.param_groups for p in group["params"])
