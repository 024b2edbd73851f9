"""Guarding an optimizer that the module has taken out of Lightning's wrapper. A veto then ends its batch at once."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from lightning_stability.compat.pytorch import takes_step_hooks
from lightning_stability.engine.step import Window
from lightning_stability.state.inventory import with_base

if TYPE_CHECKING:
    from lightning_stability.engine.engine import GuardedStep


def guard_raw_steps(step: "GuardedStep", patches: ExitStack) -> None:
    """Hook each optimizer's own ``step``, for the calls that do not come through ``GuardedStep.optimizer_step``."""
    for optimizer in filter(takes_step_hooks, step.trainer.optimizers):
        _guard(step, optimizer, patches)


def _guard(step: "GuardedStep", optimizer: Optimizer, patches: ExitStack) -> None:
    under_way: tuple[Window, Optimizer] | None = None  # an update, and the optimizer that it began with

    def before(stepped: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        nonlocal under_way
        if step.in_optimizer_step or step.window is None or not step.active:
            return None
        if step.batch is None:
            step.window.stepped_in_a_hook = True
            return None
        if stepped is not optimizer and under_way is not None and under_way[0] is step.window:
            return None
        under_way = step.window, stepped
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return step.begin_update(step.window, optimizer, lambda: None)()
        return args[:1], {**kwargs, "closure": step.begin_update(step.window, optimizer, closure)}

    def after(stepped: Optimizer, *_: Any) -> None:
        nonlocal under_way
        if step.in_optimizer_step or step.window is None or step.batch is None or not step.active:
            return
        if stepped is optimizer or (under_way is not None and under_way[1] is stepped):
            step.window.unfinished, under_way = False, None
            step.rates.lift()

    for stepped in with_base(optimizer):
        patches.enter_context(stepped.register_step_pre_hook(before))
        patches.enter_context(stepped.register_step_post_hook(after))
