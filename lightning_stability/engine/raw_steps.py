"""Guarding an optimizer that the module has taken out of Lightning's wrapper. A fault then ends its batch at once."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.optim import Optimizer

from lightning_stability.compat.callbacks import callbacks_of
from lightning_stability.engine.engine import Engine
from lightning_stability.engine.services import Services
from lightning_stability.engine.step import Step
from lightning_stability.state.inventory import with_base


def guard_raw_steps(engine: Engine, services: Services, optimizer: Optimizer, patches: ExitStack) -> None:
    """Hook the optimizer's own ``step``, for the calls that do not come through ``Engine.optimizer_step``."""
    under_way: tuple[Step, Optimizer] | None = None  # an update, and the optimizer that it began with

    def before(stepped: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        nonlocal under_way
        if engine.updating or not callbacks_of(services.trainer):  # as in a replay
            return None
        if (step := engine.step) is None or services.batches.current is None:
            if step is not None:
                step.updated_in_a_hook = True
            services.lrs.lower()
            return None
        if stepped is not optimizer and under_way is not None and under_way[0] is step:
            return None
        under_way = step, stepped
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return engine.begin_update(step, optimizer, lambda: None)()
        return args[:1], {**kwargs, "closure": engine.begin_update(step, optimizer, closure)}

    def after(stepped: Optimizer, *_: Any) -> None:
        nonlocal under_way
        if under_way is not None and under_way[0] is engine.step and stepped in (optimizer, under_way[1]):
            under_way[0].interrupted, under_way = False, None
        if services.lrs.altered and under_way is None and not engine.updating:
            services.lrs.lift()

    for stepped in with_base(optimizer):
        patches.enter_context(stepped.register_step_pre_hook(before))
        patches.enter_context(stepped.register_step_post_hook(after))
