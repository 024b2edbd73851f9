"""One guarded fit, from ``on_train_start`` to its end: putting the engine in place, and all between its steps.

Its patches go in no sooner, because the Tuner must see its own divergence and out-of-memory errors. They come out in
``on_exception`` too, because ``teardown`` is not called after an error.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_stability.compat.callbacks import callbacks_of
from lightning_stability.compat.loop import install, loader_iterator
from lightning_stability.compat.pytorch import takes_step_hooks
from lightning_stability.engine.crash import Crash
from lightning_stability.engine.device_loss import stop_for_lost_device
from lightning_stability.engine.engine import Engine
from lightning_stability.engine.guard import Guard
from lightning_stability.engine.rank_failure import RankFailure
from lightning_stability.engine.services import Services, Settings
from lightning_stability.engine.step import Step
from lightning_stability.engine.stopping import stop_for_lr
from lightning_stability.engine.trace import TraceGuard
from lightning_stability.engine.watching import WatchingEngine
from lightning_stability.errors import StabilityError
from lightning_stability.incidents.incident import compose
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.incidents.summary import Summary, Tally
from lightning_stability.state.inventory import unreadable_state, with_base
from lightning_stability.state.learning_rates import impossible_lr
from lightning_stability.tensors.devices import is_lost
from lightning_stability.util.text import first


class GuardedFit:
    """Lightning's hooks reach it through one of our callbacks, the ``driver``.

    ``earlier`` is the summary of the run that it goes on with, if there is one.

    Attributes:
        patches: Of other libraries' objects. They come out as it ends.
        on_close: What the callbacks do as it ends.
    """

    def __init__(self, trainer: Trainer, driver: object, settings: Settings, earlier: Summary | None) -> None:
        self.trainer = trainer
        self.patches = patches = ExitStack()
        services = self.services = Services(trainer, settings, patches)
        services.reporter.take_folder(earlier, for_good=not trainer.fast_dev_run)  # type: ignore[attr-defined]
        self.stopper, self.hooks = services.stopper, services.hooks
        self.on_close: list[Callable[[], None]] = []
        engine = self._engine = (WatchingEngine if settings.watching else Engine)(services)
        self._crash = Crash(services)
        self._failure = RankFailure(trainer, services.channels, self._save_work)
        names = "start_batch run_batch optimizer_step backward before_update step_schedulers end_batch"
        routes = {name: getattr(engine, name) for name in names.split()}
        routes |= {"before_epoch": self._before_epoch, "start_epoch": self._start_epoch}
        routes |= {"end_epoch": self._end_epoch, "dump_checkpoint": self._dump_checkpoint}
        if services.ranks.several:
            routes |= {} if settings.watching else {"run_epoch": self._run_epoch}
            patches.enter_context(services.hotline.connected(services.reporter.identity.token))
        if services.ranks.several and settings.skips_steps:
            services.shield.watch_collectives(patches)
            if not services.mode.manual:
                patches.enter_context(services.undo.synced_logs.held(self._one_rank_may_have_raised))
        install(trainer, driver, routes, patches)
        for optimizer in filter(takes_step_hooks, trainer.optimizers):
            _guard_raw_steps(engine, services, optimizer, patches)
        if services.bad_batches is not None:
            self.hooks.add(services.bad_batches)
        if settings.skips_steps and (unreadable := unreadable_state(trainer)):
            _report_unreadable(services.reporter, unreadable)
        self.hooks.add(TraceGuard(trainer, services.reporter, services.lrs, services.figures))

    def add(self, guard: Guard, state: dict[str, Any] | None) -> None:
        """Start the guard. Ask for a stop if the run is hopeless before its first batch."""
        self.stopper.request(guard.start(state))
        self.hooks.add(guard)
        for optimizer in self.trainer.optimizers:
            if problem := impossible_lr(self.trainer, optimizer):
                self.stopper.request(stop_for_lr(problem, save=False))

    def state_dict(self) -> dict[str, Any]:
        """What belongs to no one guard. Each of our callbacks stores it, so that any of them can resume alone."""
        reporter, rates = self.services.reporter, self.services.stored_rates.state_dict()
        return {"rates": rates, "counts": dict(reporter.counts), "tally": reporter.tally.state_dict()}

    def load_summary(self, state: Mapping[str, Any]) -> None:
        reporter = self.services.reporter
        reporter.counts.update(state["counts"])
        of_this_fit = {"directory": reporter.directory, "watch_only": reporter.watching, "ruined": False}
        reporter.tally = Tally.of(state.get("tally", {}) | of_this_fit)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.load_summary(state)
        if not self.services.settings.watching:  # or else it goes on as it would without us
            self.services.stored_rates.load_state_dict(state["rates"])

    def start_validation(self) -> None:
        """What validation records must outlast any later undo."""
        self._settle()
        self.services.undo.pause()

    def end_validation(self) -> None:
        self.hooks.each("after_validation")

    def _end_epoch(self, original: Callable[[], None]) -> None:
        """Ahead of every ``on_train_epoch_end``. A progress bar's syncs the epoch's logs, and on one rank alone."""
        original()
        self._settle()
        self.services.undo.release()
        if (step := self._engine.step) is not None and step.failed:
            self._engine.end_step(step)
        self.stopper.raise_if_requested()
        self.hooks.each("after_epoch")

    def finish(self) -> None:
        self.services.ranks.deliver()
        self.stopper.request(*self.hooks.each("finish"))
        self.stopper.raise_if_requested()

    def fail(self, error: BaseException) -> None:
        if isinstance(error, StabilityError):
            return
        if self.services.settings.watching:
            with suppress(Exception):
                self.hooks.each("ended_by", error)
            return
        with suppress(Exception):  # no failure of ours may take the place of the error
            if is_lost(self.services.ranks.device, error):
                stop_for_lost_device(self.services, error)
            elif not self.services.ranks.several:
                self._settle()  # for a checkpoint saved on exception; other ranks are out of reach
                if isinstance(error, Exception):
                    self._save_work(error, True)
        if self.services.ranks.several and isinstance(error, Exception):
            self._failure.fail(error)

    def _save_work(self, error: Exception, together: bool) -> str | None:
        with suppress(Exception):  # no failure of ours may take the place of the error
            if not is_lost(self.services.ranks.device, error):
                return self._crash.save(error, self._engine.step, together=together)
        return None

    def close(self) -> None:
        self.services.stored_rates.close()
        self.services.batches.follow(None)
        self.patches.close()
        self.hooks.each("close")
        self.services.reporter.sum_up()
        while self.on_close:
            self.on_close.pop()()
        self.services.signals.release()

    def _run_epoch(self, original: Callable[[], None]) -> None:
        """``on_exception`` is too late: an earlier callback's may hang first, and spawned ranks get none."""
        try:
            original()
        except (StabilityError, StopIteration):
            raise
        except Exception as error:
            if not is_lost(self.services.ranks.device, error) and (stop := self._failure.fail(error)) is not None:
                raise stop from error
            raise

    def _before_epoch(self, original: Callable[[], None]) -> None:
        """After all of ``on_train_start``, and ahead of all of ``on_train_epoch_start``."""
        self.services.stored_rates.before_epoch()
        original()

    def _start_epoch(self, original: Callable[..., None], fetcher: Any) -> None:
        self.services.batches.follow(None)  # or the last epoch's workers would outlive their iterator's replacement
        original(fetcher)
        self.services.batches.follow(iterator := loader_iterator(fetcher))
        self.hooks.each("before_epoch", iterator)

    def _one_rank_may_have_raised(self) -> bool:
        """From the first forward pass of a step until the ranks have agreed on it; or longer, if they are uneven."""
        return self._engine.uneven_logs.holding or ((step := self._engine.step) is not None and not step.gradient_stats)

    def _dump_checkpoint(self, original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
        # A signal handler may save while any rank is in a batch that is not yet judged, and has spoiled buffers.
        undo, in_a_batch = self.services.undo, self.services.batches.current is not None
        spoiled = undo.buffers.spoiled() if in_a_batch and undo.saved else {}
        in_a_batch, any_spoiled = map(any, zip(*self.services.ranks.gather((in_a_batch, bool(spoiled))), strict=True))
        if not any_spoiled:
            self._settle(in_a_batch=in_a_batch)
        self.services.reporter.write_samples()
        with self.services.stored_rates.folded():
            checkpoint = original(*args, **kwargs)
        weights = checkpoint.get("state_dict", {})
        weights.update({name: copy for name, copy in spoiled.items() if name in weights})
        return checkpoint

    def _settle(self, *, in_a_batch: bool = False) -> None:
        """Make the state fit to be validated or saved, even between the batches of one step."""
        undo, signals = self.services.undo, self.services.signals
        self.services.sharding.reshard()
        step, held = self._engine.step, signals.holding
        if step is not None and not in_a_batch and undo.saved:
            self._engine.judge(step, None, record=False)
            if step.failed:
                undo.restore()
        self.stopper.request(*self.hooks.each("settle"))
        if not held:
            signals.release()


def _guard_raw_steps(engine: Engine, services: Services, optimizer: Optimizer, patches: ExitStack) -> None:
    """Guard an optimizer that the module has taken out of Lightning's wrapper. A fault then ends its batch at once."""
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
            services.lrs.restore_scheduled()

    for stepped in with_base(optimizer):
        patches.enter_context(stepped.register_step_pre_hook(before))
        patches.enter_context(stepped.register_step_post_hook(after))


def _report_unreadable(reporter: Reporter, names: list[str]) -> None:
    message = compose(
        f"{', '.join(first(names, 8))} cannot be read, and will not be checked, saved or restored.",
        try_="nothing, if training never changes that. Otherwise give its class a __tensor_flatten__ method.",
    )
    reporter.report("unreadable_state", "alert", message, {"tensors": len(names)})
