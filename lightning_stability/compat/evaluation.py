"""The validation loop of a fit, and what ``self.log`` accumulates in it. Other evaluations have loops of their own."""

import math
import weakref
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import RunningStage
from torch import Tensor

from lightning_stability.compat.callbacks import callbacks_of
from lightning_stability.compat.logs import LogCall, intercepting_logs, log_past_us
from lightning_stability.compat.loop import loader_iterator, takes_a_batch
from lightning_stability.compat.patching import overridden, replaced
from lightning_stability.compat.steps import around


def syncing_methods_of(metrics: Sequence[object]) -> list[tuple[object, str]]:
    """Those in which torchmetrics gathers their states."""
    return [(metric, "_sync_dist") for metric in metrics if hasattr(metric, "_sync_dist")]


def _run(loop: Any) -> Any:
    """The bound method has its decorator's name, and so does not pickle."""
    return type(loop).run(loop)


_VOIDED: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()  # by Lightning's loop


class ValidationLoop:
    """Lightning's, which also runs the sanity check.

    Attributes:
        logged: The calls of ``self.log`` that have counted, until somebody takes them.
        weightless: Calls are made, so that the ranks stay in step, but add nothing to the epoch's values.
        voided: The names that we have made NaN ourselves, for all who follow this loop.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._connector = trainer, trainer._logger_connector
        self._loop: Any = trainer.fit_loop.epoch_loop.val_loop
        self._results: Any = self._loop._results
        self._hook_arguments: dict[str, Any] = {}
        self.logged: list[LogCall] = []
        self.weightless = False
        self.voided = _VOIDED.setdefault(self._loop, set())

    @contextmanager
    def around_runs(self, run: Callable[..., Any]) -> Iterator[None]:
        """Have each validation go through this function, which gets the original first."""
        original = vars(self._loop).get("run") or partial(_run, self._loop)
        with replaced(self._loop, "run", original), overridden(self._loop, "run", partial(run, original)):
            yield

    @contextmanager
    def routed(self, routes: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
        """Likewise for the parts of one validation. Meanwhile ``self.log`` is followed."""
        loop = self._loop
        places: dict[str, tuple[object, str]] = {
            "start": (loop, "on_run_start"),
            "batch": (loop, "_evaluation_step"),
            "end_loader": (loop, "_store_dataloader_outputs"),
            "end_batches": (loop, "on_run_end"),
            "epoch_end_hooks": (loop, "_on_evaluation_epoch_end"),
            "end_hooks": (loop, "_on_evaluation_end"),
            "publish": (self._connector, "log_eval_end_metrics"),
        }

        def build(original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
            self._hook_arguments = original(*args, **kwargs)
            return self._hook_arguments

        with ExitStack() as stack:
            for route, method in places.items():
                stack.enter_context(around([method], routes[route]))
            stack.enter_context(around([(loop, "_build_kwargs")], build))
            stack.enter_context(intercepting_logs(self._results, self._log))
            stack.callback(self.forget_batch)
            yield

    @property
    def syncing_methods(self) -> list[tuple[object, str]]:
        """Those in which Lightning reduces logged values over the ranks."""
        return [(self._results, "log"), (self._results, "metrics")]

    def abandon_run(self, undo: Callable[[], object]) -> None:
        """End a validation that was cut short as a sanity check ends, so that it can begin again."""
        self._connector.epoch_end_reached()
        with replaced(self._trainer.state, "stage", RunningStage.SANITY_CHECKING):
            with suppress(Exception):  # a hook may need what is missing; a bug in it raises in the run that counts
                self._loop._on_evaluation_end()
            undo()  # to a state in which the module was still in evaluation mode
            self._connector.reset_results()
            self._loop._on_evaluation_model_train()

    # The batch in hand.

    @property
    def takes_batches_as_given(self) -> bool:
        """Whether what a loader gives comes straight to the loop: not combined, and not through ``dataloader_iter``."""
        stepwise = takes_a_batch(self._trainer.lightning_module.validation_step)
        return stepwise and self._loop._combined_loader is not None and self._loop._is_sequential

    @property
    def several_loaders(self) -> bool:
        return bool(self._loop._is_sequential and self._loop.num_dataloaders > 1)

    def iterator(self) -> object:
        fetcher = self._loop._data_fetcher
        return None if fetcher is None else loader_iterator(fetcher)

    def replace_batch(self, batch: Any) -> None:
        """For the hooks that are still to come, and for the weight of logged means."""
        self._hook_arguments["batch"] = self._results.batch = batch
        self._results.batch_size = None

    def abandon_batch(self) -> None:
        """Do the loop's bookkeeping for a batch that has left it between the step and the hooks after that."""
        self._loop.batch_progress.increment_processed()
        self._connector.on_batch_end()
        self._loop.batch_progress.increment_completed()

    def forget_batch(self) -> None:
        self._hook_arguments, self.logged, self.weightless = {}, [], False

    @contextmanager
    def step_outside_the_loop(self, batch_index: int, loader_index: int) -> Iterator[Callable[[Any], Any]]:
        """Gives a way to run ``validation_step`` on a batch, in the Trainer's precision and past any DDP wrapper."""
        module, loop = self._trainer.lightning_module, self._loop

        def step(batch: Any) -> Any:
            arguments = type(loop)._build_kwargs(
                loop, batch, batch_index, loader_index if self.several_loaders else None
            )
            with self._trainer.precision_plugin.val_step_context():
                return module.validation_step(*loop._build_step_args_from_hook_kwargs(arguments, "validation_step"))

        with (
            replaced(module, "_current_fx_name", "validation_step"),
            replaced(self._connector, "_current_fx", "validation_step"),  # or its first `log` would reset the results
        ):
            yield step

    # Logged values.

    def _log(self, call: LogCall) -> None:
        results = self._results
        if not self.weightless:
            self.logged += [call] * (call.name not in self.voided)
            log_past_us(results, call)
            return
        before = {key: vars(result).copy() for key, result in results.items()}
        log_past_us(results, call)
        for key, result in results.items():
            result._forward_cache = None
            for name, default in result._defaults.items():
                setattr(result, name, before[key][name] if key in before else default.to(result.value.device).clone())

    def synced_means(self) -> bool:
        return bool(self._synced_means())

    def weigh_exactly(self) -> None:
        """Lightning averages the ranks' numbers of rows as integers, and so rounds down where they differ."""
        for result in self._synced_means():
            result.cumulated_batch_size = result.cumulated_batch_size.to(result.value.dtype)

    def _synced_means(self) -> list[Any]:
        means = (r for r in self._results.values() if r.is_tensor and r.meta.on_epoch and r.meta.is_mean_reduction)
        return [r for r in means if r.meta.sync.should and not (r.meta.sync.rank_zero_only or r.has_reset)]

    def is_score(self, name: str) -> bool:
        """Whether it is a loss, or a callback or a plateau scheduler goes by what is logged under that name."""
        watchers = [*callbacks_of(self._trainer), *self._trainer.lr_scheduler_configs]
        monitors = (getattr(watcher, "monitor", None) for watcher in watchers)
        names = [each.partition("/dataloader_idx_")[0] for each in monitors if isinstance(each, str)]
        return name.endswith("loss") or name in names or f"{name}_epoch" in names

    def scores(self) -> list[tuple[str, Tensor]]:
        """The epoch's values, by the names that they were logged under."""
        return [(r.meta.name, r._computed) for r in self._computed() if r.meta.name not in self.voided]

    def void_scores(self, loaders: Container[int], for_loggers: dict[str, Any]) -> None:
        """Make NaN of the epoch's values of these loaders, and of those that belong to no one loader."""
        connector = self._connector
        tables: Any = connector._callback_metrics, connector._logged_metrics, connector._progress_bar_metrics
        for result in self._computed():
            if result.meta.dataloader_idx is None or result.meta.dataloader_idx in loaders:
                nan = result._computed = result._computed * math.nan
                for name in self._results._forked_name(result, False):
                    for table in (table for table in (for_loggers, *tables) if name in table):
                        table[name] = nan if isinstance(table[name], Tensor) else math.nan

    def _computed(self) -> list[Any]:
        return [r for r in self._results.values() if not r.has_reset and isinstance(r._computed, Tensor)]
