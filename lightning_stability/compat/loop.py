"""Lightning's training loop."""

import inspect
import operator
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_stability.compat.callbacks import Muted
from lightning_stability.compat.fetching import gives_batches, keeps_its_place
from lightning_stability.compat.fsdp import is_fsdp1
from lightning_stability.compat.logs import SyncedLogs, logged_batch
from lightning_stability.compat.patching import overridden, replaced

_LOOP = "fit_loop.epoch_loop"
_RELIED_ON = {  # by their owner's path from the Trainer
    "_loggers": "copy",
    "fit_loop": "_combined_loader _data_fetcher _should_accumulate advance min_epochs on_advance_end on_advance_start "
    "on_load_checkpoint _restarting",
    "fit_loop.epoch_progress": "increment_processed",
    "_data_connector": "_prepare_dataloader",
    _LOOP: "_batches_that_stepped _results advance batch_idx min_steps on_run_start update_lr_schedulers "
    "_num_ready_batches_reached _should_check_val_fx",
    f"{_LOOP}._results": "batch batch_size log",
    f"{_LOOP}.automatic_optimization": "run optim_progress.optimizer.step.total.completed",
    f"{_LOOP}.manual_optimization": "_on_after_step on_run_end run optim_step_progress.total.completed",
    f"{_LOOP}.val_loop": "_build_kwargs _build_step_args_from_hook_kwargs _combined_loader _data_fetcher "
    "_evaluation_step _results._forked_name _store_dataloader_outputs batch_progress on_run_end on_run_start run",
    "_signal_connector": "_original_handlers teardown",
    "_checkpoint_connector": "_loaded_checkpoint dump_checkpoint resume_end",
    "_logger_connector": "_callback_metrics _logged_metrics _progress_bar_metrics on_batch_start on_batch_end "
    "should_update_logs _current_fx log_eval_end_metrics",
    "lightning_module": "_current_fx_name _on_before_batch_transfer _param_requires_grad_state",
    "precision_plugin": "_after_closure backward forward_context train_step_context",
    "strategy": "backward optimizer_step training_step",
}


def missing_api(trainer: Trainer) -> list[str]:
    """What this package relies on, and the Trainer's release of Lightning lacks."""
    absent = []
    for path in (f"{owner}.{name}" for owner, names in _RELIED_ON.items() for name in names.split()):
        try:
            operator.attrgetter(path)(trainer)
        except AttributeError as error:
            absent.append(f"{type(error.obj).__name__}.{error.name}" if error.name else f"Trainer.{path}")
    return list(dict.fromkeys(absent))


def install(trainer: Trainer, driver: object, routes: Mapping[str, Callable[..., Any]], patches: ExitStack) -> None:
    """Route the training loop through these functions until ``patches`` is closed. Each gets the original first.

    They are passed by while ``driver`` is not among the callbacks: in a replay, and while a Tuner callback has swapped
    the Trainer's callbacks for its own.
    """
    loop = trainer.fit_loop.epoch_loop
    places: list[tuple[str, object, str]] = [
        *(("run_epoch", trainer.fit_loop, name) for name in ("on_advance_start", "advance", "on_advance_end")),
        ("before_epoch", trainer.fit_loop, "on_advance_start"),
        ("end_epoch", trainer.fit_loop.epoch_progress, "increment_processed"),
        ("start_epoch", loop, "on_run_start"),
        ("start_batch", trainer._logger_connector, "on_batch_start"),
        ("run_batch", loop.automatic_optimization, "run"),
        ("run_batch", loop.manual_optimization, "run"),
        ("optimizer_step", trainer.strategy, "optimizer_step"),
        ("backward", trainer.strategy, "backward"),
        ("before_update", trainer.precision_plugin, "_after_closure"),
        ("step_schedulers", loop, "update_lr_schedulers"),
        ("end_batch", trainer._logger_connector, "on_batch_end"),
        ("dump_checkpoint", trainer._checkpoint_connector, "dump_checkpoint"),
    ]
    attributes = vars(trainer)

    def route(original: Callable[..., Any], guarded: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_called = type(callbacks := attributes["callbacks"]) is not Muted and driver in callbacks
        return guarded(original, *args, **kwargs) if is_called else original(*args, **kwargs)

    for route_name, owner, name in places:
        if route_name in routes:
            patches.enter_context(overridden(owner, name, partial(route, getattr(owner, name), routes[route_name])))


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


def takes_a_batch(step: Callable[..., Any] | None) -> bool:
    """As opposed to a ``dataloader_iter`` to draw from. A module turns an inherited step off by making it ``None``."""
    return step is not None and "dataloader_iter" not in inspect.signature(step).parameters


def loader_iterator(fetcher: Any) -> object:
    """The iterator of the one training loader, unless there are several, or Lightning reads ahead of the step."""
    iterators: list[object] = getattr(getattr(fetcher.iterator, "_iterator", None), "iterators", [])
    in_step = fetcher.length is not None and gives_batches(fetcher)
    return iterators[0] if len(iterators) == 1 and in_step else None


def accumulating(trainer: Trainer) -> bool:
    """Whether Lightning will go on to another batch before it steps."""
    return trainer.fit_loop._should_accumulate()


def refreshing_batch_norm(trainer: Trainer) -> bool:
    """Whether this is the extra epoch in which SWA only gathers BatchNorm statistics, as one endless accumulation."""
    return getattr(trainer.fit_loop, "_skip_backward", False)


def edits_gradients(trainer: Trainer) -> bool:
    """Whether the module, or clipping by value, gets a chance to fix gradients between backward and the update."""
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


def handle_signal(trainer: Trainer, number: int, handler: Callable[..., None], patches: ExitStack) -> None:
    """From ``on_fit_start``. Lightning next notes all handlers, and would put this one back after the fit."""
    patches.callback(signal.signal, number, signal.signal(number, handler))
    patches.callback(lambda: trainer._signal_connector._original_handlers.pop(number, None))


@contextmanager
def as_training_step(trainer: Trainer) -> Iterator[None]:
    """For ``training_step``, in the Trainer's precision: outside the loop, its counters, and any DDP wrapper."""
    precision = trainer.precision_plugin.train_step_context()
    with replaced(trainer.lightning_module, "_current_fx_name", "training_step"), precision:
        yield


def call_training_step(
    trainer: Trainer, arguments: Mapping[str, Any], logs: SyncedLogs, call: Callable[..., Any] = operator.call
) -> Any:
    """Past DDP's wrapper, but through FSDP1's, which gathers the weights."""
    strategy, module = trainer.strategy, trainer.lightning_module
    step: Callable[..., Any] = module.training_step
    if strategy.model is not None and is_fsdp1(strategy.model):
        step = partial(strategy._forward_redirection, strategy.model, module, "training_step")
    with logs.held(), logged_batch(trainer, arguments["batch"]), as_training_step(trainer):
        return call(step, *arguments.values())


def clears_gradients_its_own_way(trainer: Trainer) -> bool:
    """Whether the module overrides ``optimizer_zero_grad``."""
    return not getattr(trainer.lightning_module.optimizer_zero_grad, "__module__", "").endswith(".core.module")


def zero_gradients_early(trainer: Trainer) -> None:
    """Lightning keeps the last update's gradients until after the forward pass. A module's own way is left to it."""
    own_way = clears_gradients_its_own_way(trainer)
    if batch_index(trainer) % trainer.accumulate_grad_batches == 0 and not (own_way or refreshing_batch_norm(trainer)):
        trainer.optimizers[0].zero_grad()


def to_device(trainer: Trainer, batch: Any, dataloader_idx: int = 0) -> Any:
    """Do to a loader's batch what the loop does ahead of the step."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader_idx)


def call_hooks_before_update(trainer: Trainer, optimizer: Optimizer) -> None:
    """``on_before_optimizer_step``, and Lightning's clipping."""
    trainer.precision_plugin._after_closure(trainer.lightning_module, optimizer)


def make_progress_resumable(trainer: Trainer) -> None:
    """After an error, ahead of a checkpoint. Lightning's counts may stand where it never saves them.

    An epoch that has not started still has the last one's batches counted, and would be passed over. A loader with a
    state of its own has given the batch that raised, so that one counts, and what is due after it must still happen. A
    validation that is under way must begin again, as its sums so far are not saved.
    """
    loop: Any = trainer.fit_loop
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    for count in (epochs.total, epochs.current):
        count.ready = count.started
    stateful = keeps_its_place(trainer)
    if batches.is_last_batch and loop._data_fetcher.fetched == batches.current.ready + 1:
        batches.increment_ready()  # the last batch has raised on its way to the device
    begun, made = batches.current.completed < batches.current.ready, batches.current.processed == batches.current.ready
    due = begun and (made or stateful) and loop.epoch_loop._should_check_val_fx(loop._data_fetcher)
    if due or (begun and stateful):
        for count in (batches.total, batches.current):
            count.started = count.processed = count.completed = count.ready
        if not made and loop.epoch_loop._num_ready_batches_reached():
            loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
    if due or trainer.validating:
        (validated := loop.epoch_loop.val_loop.batch_progress).reset_on_run()
        total = validated.total  # one batch begun and not ended is how Lightning tells
        total.ready, total.started, total.processed = total.completed + 1, total.completed + 1, total.completed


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
