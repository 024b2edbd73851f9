"""Lightning's training loop."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_stability.compat.logs import SyncedLogs
from lightning_stability.compat.patching import overridden, replaced

if TYPE_CHECKING:
    from lightning_stability.engine.engine import GuardedStep

_LOOP = "fit_loop.epoch_loop"
_RELIED_ON = {  # by their owner's path from the Trainer
    "fit_loop": "_should_accumulate min_epochs",
    _LOOP: "_batches_that_stepped _results batch_idx min_steps on_run_start update_lr_schedulers",
    f"{_LOOP}._results": "batch log",
    f"{_LOOP}.automatic_optimization": "run optim_progress.optimizer.step.total.completed",
    f"{_LOOP}.manual_optimization": "_on_after_step on_run_end run optim_step_progress.total.completed",
    "_signal_connector": "teardown",
    "_checkpoint_connector": "_loaded_checkpoint dump_checkpoint resume_end",
    "_logger_connector": "_callback_metrics _logged_metrics _progress_bar_metrics on_batch_start on_batch_end "
    "should_update_logs",
    "lightning_module": "_current_fx_name _param_requires_grad_state",
    "precision_plugin": "_after_closure forward_context train_step_context",
    "strategy": "backward optimizer_step training_step",
}


def missing_api(trainer: Trainer) -> list[str]:
    """What the seam relies on, and the Trainer's release of Lightning lacks."""
    absent = []
    for path in (f"{owner}.{name}" for owner, names in _RELIED_ON.items() for name in names.split()):
        try:
            attrgetter(path)(trainer)
        except AttributeError as error:
            absent.append(f"{type(error.obj).__name__}.{error.name}" if error.name else f"Trainer.{path}")
    return list(dict.fromkeys(absent))


def install(trainer: Trainer, step: "GuardedStep", patches: ExitStack) -> None:
    """Route the training loop through ``step`` until ``patches`` is closed. The module itself is never patched."""
    loop = trainer.fit_loop.epoch_loop
    routes: list[tuple[object, str, Callable[..., Any]]] = [
        (loop, "on_run_start", step.start_epoch),
        (trainer._logger_connector, "on_batch_start", step.start_batch),
        (trainer._logger_connector, "on_batch_end", step.end_batch),
        (loop.automatic_optimization, "run", step.run_batch),
        (loop.manual_optimization, "run", step.run_batch),
        (trainer.strategy, "backward", step.backward),
        (trainer.strategy, "optimizer_step", step.optimizer_step),
        (trainer.precision_plugin, "_after_closure", step.before_update),
        (loop, "update_lr_schedulers", step.step_schedulers),
        (trainer._checkpoint_connector, "dump_checkpoint", step.dump_checkpoint),
    ]
    if trainer.world_size > 1:
        routes.append((trainer.strategy, "training_step", step.training_step))

    def route(original: Callable[..., Any], guarded: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return guarded(original, *args, **kwargs) if step.active else original(*args, **kwargs)

    for owner, name, guarded in routes:
        patches.enter_context(overridden(owner, name, partial(route, getattr(owner, name), guarded)))


def why_unsupported(trainer: Trainer) -> str | None:
    """Why the guarded step would not protect this Trainer, if it would not."""
    strategy = trainer.strategy
    family = {cls.__name__ for cls in type(strategy).__mro__}
    name = type(strategy).__name__
    if "DeepSpeedStrategy" in family:
        return f"{name} keeps gradients and optimizer state to itself, and makes the update inside its own engine"
    if any("XLA" in relative for relative in family):
        return f"{name} compiles the step lazily, and a guard must read the gradient norm in the middle of it"
    if trainer.world_size > 1 and not family & {"DDPStrategy", "FSDPStrategy", "ModelParallelStrategy"}:
        return f"{name} is none of the DDP, FSDP and model-parallel strategies, so its gradients cannot be measured"
    return None


def batch_index(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_idx


def loader_iterator(fetcher: Any) -> object:
    """The iterator of the one training loader, unless there are several, or Lightning reads ahead of the step."""
    iterators: list[object] = getattr(getattr(fetcher.iterator, "_iterator", None), "iterators", [])
    in_step = fetcher.length is not None and type(fetcher).__name__ == "_PrefetchDataFetcher"
    return iterators[0] if len(iterators) == 1 and in_step else None


def accumulating(trainer: Trainer) -> bool:
    """Whether automatic optimization will go on to another batch before it steps."""
    return trainer.fit_loop._should_accumulate()


def refreshing_batch_norm(trainer: Trainer) -> bool:
    """Whether this is the extra epoch in which SWA only gathers BatchNorm statistics, as one endless accumulation."""
    return getattr(trainer.fit_loop, "_skip_backward", False)


def edits_gradients(trainer: Trainer) -> bool:
    """Whether the module, or clipping by value, gets a chance to mend gradients between backward and the update."""
    module = trainer.lightning_module
    hooks = (getattr(module, name) for name in ("on_before_optimizer_step", "configure_gradient_clipping"))
    overridden = any(not getattr(hook, "__module__", "").endswith((".core.hooks", ".core.module")) for hook in hooks)
    return overridden or (bool(trainer.gradient_clip_val) and trainer.gradient_clip_algorithm == "value")


def raise_after_teardown(trainer: Trainer, error: Exception, cause: BaseException) -> None:
    """For ``on_exception``. Lightning next moves the model off the device, and that failure would hide ``error``."""
    patch, teardown = ExitStack(), trainer._teardown

    def once() -> None:
        patch.close()
        try:
            teardown()
        except RuntimeError:
            trainer._signal_connector.teardown()
        trainer.state.stage = None
        raise error from cause

    patch.enter_context(overridden(trainer, "_teardown", once))


def leave_batch(trainer: Trainer) -> None:
    """Tidy up after an exception has cut a batch short, and with it any ``toggle_optimizer``."""
    module = trainer.lightning_module
    module._current_fx_name = None
    if not module.automatic_optimization:
        trainer.fit_loop.epoch_loop.manual_optimization.on_run_end()
        for parameter, requires_grad in module._param_requires_grad_state.items():
            parameter.requires_grad = requires_grad  # type: ignore[attr-defined]
        module._param_requires_grad_state = {}


def count_abandoned_step(trainer: Trainer) -> None:
    """Advance ``global_step`` past an optimizer step that an exception cut short, as it does past any other."""
    loop = trainer.fit_loop.epoch_loop
    automatic, manual = loop.automatic_optimization.optim_progress.optimizer.step, loop.manual_optimization
    if automatic.total.ready > automatic.total.completed:
        automatic.increment_completed()
    if manual.optim_step_progress.total.ready > manual.optim_step_progress.total.completed:
        manual._on_after_step()


def at_global_step(trainer: Trainer, step: int) -> AbstractContextManager[None]:
    """Have ``global_step`` read ``step`` for a while."""
    loop = trainer.fit_loop.epoch_loop
    automatic = loop.automatic_optimization.optim_progress.optimizer.step
    progress = (
        automatic if trainer.lightning_module.automatic_optimization else loop.manual_optimization.optim_step_progress
    )
    return replaced(progress.total, "completed", step)


def call_training_step(trainer: Trainer, arguments: Mapping[str, Any]) -> Any:
    """Run ``training_step`` in the Trainer's precision: outside the loop, its counters, and any DDP wrapper."""
    module = trainer.lightning_module
    precision = trainer.precision_plugin.train_step_context()
    with replaced(module, "_current_fx_name", "training_step"), SyncedLogs(trainer).held(), precision:
        return module.training_step(*arguments.values())


def call_hooks_before_update(trainer: Trainer, optimizer: Optimizer) -> None:
    """``on_before_optimizer_step``, and Lightning's clipping."""
    trainer.precision_plugin._after_closure(trainer.lightning_module, optimizer)


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    return trainer._checkpoint_connector.dump_checkpoint(False)


def end_fit(trainer: Trainer, patches: ExitStack) -> None:
    """End the fit after this batch, whatever ``min_epochs`` and ``min_steps`` say."""
    patches.enter_context(replaced(trainer.fit_loop, "min_epochs", 0))
    patches.enter_context(replaced(trainer.fit_loop.epoch_loop, "min_steps", None))
    trainer.should_stop = True


@contextmanager
def step_schedulers_counting(trainer: Trainer, batches: int | None) -> Iterator[None]:
    """Have step schedulers act as if this epoch had seen ``batches`` batches, or not act at all for ``None``.

    Only their configs change: a scheduler's own ``__dict__`` goes into checkpoints.
    """
    with ExitStack() as stack:
        for config in trainer.lr_scheduler_configs:
            if config.interval == "step":
                due = batches is not None and batches % config.frequency == 0
                stack.enter_context(replaced(config, "frequency", 1 if due else sys.maxsize))
        yield
