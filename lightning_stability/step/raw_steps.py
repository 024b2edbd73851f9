"""Guarding an optimizer that the module has taken out of Lightning's wrapper. A veto then ends its batch at once."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from lightning_stability.step import seam

if TYPE_CHECKING:
    from lightning_stability.step.coordinator import GuardedStep


def guard_raw_steps(step: "GuardedStep", patches: ExitStack) -> None:
    """Hook each optimizer's own ``step``, for the calls that do not come through ``GuardedStep.optimizer_step``."""

    def before(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if step.in_optimizer_step or step.window is None or step.batch is None or not step.active:
            return None
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return step.begin_update(step.window, optimizer, lambda: None)()
        return args[:1], {**kwargs, "closure": step.begin_update(step.window, optimizer, closure)}

    def after(*_: Any) -> None:
        if not step.in_optimizer_step and step.window is not None and step.batch is not None and step.active:
            step.window.unfinished = False
            step.rates.lift()

    for optimizer in filter(seam.takes_step_hooks, step.trainer.optimizers):
        patches.enter_context(optimizer.register_step_pre_hook(before))
        patches.enter_context(optimizer.register_step_post_hook(after))
