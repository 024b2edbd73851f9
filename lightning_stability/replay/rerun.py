"""Forward and backward passes on kept batches, unseen by the Trainer, its callbacks and DDP. FSDP does take part.

A ``Rerun`` stands in for the strategy's ``backward`` and ``optimizer_step``. ``Runner.running`` puts it there.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_stability.compat.batch_hooks import call_hook, with_own_hook, without_backward_hooks
from lightning_stability.compat.graphs import backward_past_ddp, is_reentrant
from lightning_stability.compat.logs import SyncedLogs
from lightning_stability.compat.loop import call_training_step, clears_gradients_its_own_way
from lightning_stability.compat.optimization import Optimization
from lightning_stability.compat.precision import autocasting_to, loss_scale_of
from lightning_stability.distributed.agreement import Agreement
from lightning_stability.distributed.lockstep import Ending, Lockstep, without_collectives
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.distributed.sharding import Sharding
from lightning_stability.replay.batch import Batch
from lightning_stability.state.inventory import filled, parameter_slots
from lightning_stability.tensors.devices import is_out_of_memory
from lightning_stability.tensors.gradient_stats import GradientStats, measure
from lightning_stability.tensors.norms import add_loss, gradients_of, parameters_of


@dataclass(frozen=True)
class Change:
    """How a batch is run otherwise than the first time.

    Attributes:
        watch: Entered around forward and backward. If it has an ``inspect``, that gets the losses and the gradients.
        dtype: The precision to autocast to.
        loss_scale: Takes the place of a GradScaler's own.
    """

    watch: AbstractContextManager[Any] | None = None
    dtype: torch.dtype | None = None
    loss_scale: float | None = None


@dataclass
class Outcome:
    """The statistics of each optimizer step that the batch would have made, and the exception that ended it, if any.

    Attributes:
        origins: In lockstep, the ranks on which the trouble began.
    """

    gradient_stats: list[GradientStats] = field(default_factory=list)
    error: type[Exception] | None = None  # not the exception itself, whose traceback holds the activations
    unsound_rank: int | None = None
    unfit_elsewhere: bool = False
    origins: tuple[int, ...] = ()

    def is_sound(self) -> bool:
        alone = self.error is None and all(stats.finite and stats.buffers_finite for stats in self.gradient_stats)
        return alone and self.unsound_rank is None

    def allows_update(self) -> bool:
        """Whatever the loss was."""
        alone = self.error is None and all(math.isfinite(r.norm) and r.buffers_finite for r in self.gradient_stats)
        return alone and not self.unfit_elsewhere

    def agreed(self, ranks: Ranks) -> "Outcome":
        """The outcome on all ranks: their mean losses, and unsound if any is. Under DDP, norms stay this rank's."""
        if not ranks.several:
            return self
        own = self.is_sound(), self.allows_update(), self.error is not None, [r.loss for r in self.gradient_stats]
        sound, fit, raised, by_rank = zip(*ranks.gather(own), strict=True)
        gradient_stats = list(zip(self.gradient_stats, zip(*by_rank, strict=False), strict=False))
        for stats, losses in gradient_stats:
            stats.replace_loss(None if None in losses else sum(filter(None, losses)) / len(losses))
        unsound_rank = None if all(sound) else min(self.origins, default=sound.index(False))
        error = Exception if any(raised) else None
        return Outcome([stats for stats, _ in gradient_stats], error, unsound_rank, not all(fit))


class CannotRerun(BaseException):
    """The run itself failed, and says nothing about the batch or the change."""

    def __init__(self, *, out_of_memory: bool = False) -> None:
        self.out_of_memory = out_of_memory


def on_this_rank_alone(trainer: Trainer) -> AbstractContextManager[None]:
    """A collective raises ``CannotRerun``, since the other ranks would never come."""
    return nullcontext() if trainer.world_size == 1 else without_collectives(CannotRerun)


class Ended(BaseException):
    """Leaves ``training_step`` early. No ``except Exception`` on the way can swallow it."""


class MicroBatcher(Protocol):
    """Runs the batches that do not fit whole."""

    def splits(self, batch: Batch) -> bool: ...

    def call(self, batch: Batch, factor: float, step: Callable[..., Any], /, *args: Any) -> Any:
        """In place of ``step(*args)``, whose loss is to be multiplied by ``factor``."""


class Rerun:
    """Measures the gradients where the module would update with them, and updates nothing.

    Args:
        callbacks: If it is made for an update, those that hear of each batch's backward pass, as the module does.

    Attributes:
        together: The ranks that make it in lockstep. Without any, it makes no collective.
        buffers: Gives those that are to be checked with the gradients.
        losses: Of the last ``run``, after the index of their batch.
        outputs: What ``on_train_batch_end`` would be given for its last batch.
        synced_logs: Those that it has held back, since they are collectives.
        kept: Its gradients are to join those that were there, and its buffers, metrics and logged values to stay.
    """

    _finds_origins = True
    sharding: Sharding

    def __init__(
        self, trainer: Trainer, mode: Optimization, change: Change, callbacks: list[Any] | None = None
    ) -> None:
        self._trainer, self._mode, self._change, self._callbacks = trainer, mode, change, callbacks
        self._real_backward = trainer.strategy.backward
        self._inspect = getattr(change.watch, "inspect", lambda tensors: None)
        scale = loss_scale_of(trainer.precision_plugin)
        self._real_scale = None if scale is None else float(scale)
        self._scale = self._real_scale and (change.loss_scale or self._real_scale)
        self._loss: Tensor | None = None  # since the last optimizer step
        self._passes = self._manual_passes if mode.manual else self._automatic_passes
        self._unfinished = False  # a forward pass has had no backward pass
        self.outcome = Outcome()
        self.buffers: Callable[[], list[Tensor]] = list
        self.losses: list[tuple[int, Tensor]] = []
        self.outputs: dict[str, Any] = {}
        self.synced_logs = SyncedLogs(trainer)
        self.micro_batcher: MicroBatcher | None = None
        self.together: Ranks | None = None
        self.kept = False

    def call_hook(self, name: str, *args: Any) -> None:
        if self._callbacks is not None:
            call_hook(self._trainer, self._callbacks, name, *args)

    def run(self, batches: Sequence[Batch], accumulate: float = 1) -> Outcome:
        """Make one step of these batches, each with its own random state and with its loss over ``accumulate``."""
        self.losses = []
        if self.together is not None:
            self._run_together(self.together, partial(self._passes, batches, accumulate))
            return self.outcome
        try:
            with suppress(Ended), on_this_rank_alone(self._trainer):
                self._passes(batches, accumulate)
        except Exception as error:
            self._failed(error)
        return self.outcome

    def _run_together(self, ranks: Ranks, passes: Callable[[], None]) -> None:
        def is_sound() -> bool:
            with suppress(Ended):
                passes()
            return self.outcome.is_sound()

        ending = Lockstep(ranks, self._inspect if self._finds_origins else None).run(is_sound)
        if not ending.complete or self._unfinished:
            self._forget_pass()
        if ending.out_of_memory or not (ending.complete or ending.raised):
            raise CannotRerun(out_of_memory=ending.out_of_memory)
        self.outcome.origins = ending.origins
        if ending.raised:
            self._raised_somewhere(ending)

    def _raised_somewhere(self, ending: Ending) -> None:
        self.outcome = replace(self.outcome, error=ending.error, unsound_rank=ending.origins[0], unfit_elsewhere=True)

    def _forget_pass(self) -> None:
        if self.together is not None:
            self.sharding.forget_pass(self.together.device)
        self._unfinished = False

    @property
    def sharded(self) -> bool:
        """Its backward passes then reduce the gradients. Under DDP they leave each rank with its own."""
        return self.together is not None and self.sharding.sharded

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._inspect([loss])
        self._loss, self._unfinished = add_loss(self._loss, loss), False
        if self._trainer.world_size == 1 or self.sharded:  # the GradScaler is about to multiply by its own scale
            with nullcontext() if self._callbacks is None else without_backward_hooks(self._trainer):
                return self._real_backward(loss * ((self._scale or 1.0) / (self._real_scale or 1.0)), *args, **kwargs)
        # Compiled code refuses to keep its graph, so that is done only where the module may have asked for it.
        asked = len(args) > 1 or kwargs.get("retain_graph") or kwargs.get("create_graph")
        retain_graph = bool(asked or with_own_hook([self._trainer.lightning_module], "backward"))
        if is_reentrant(loss):  # DDP's hooks then run, but it expects no backward pass and only takes notes
            (loss * (self._scale or 1.0)).backward(retain_graph=retain_graph)
            return loss.detach()
        parameters = [tensor for _, tensor in filled(parameter_slots(self._trainer)) if tensor.requires_grad]
        backward_past_ddp(loss * (self._scale or 1.0), parameters, retain_graph=retain_graph)
        return loss.detach()

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any] = lambda: None, **_: Any) -> Any:
        result = closure()
        self._inspect(gradients_of(parameters_of(optimizer))[0])
        self._measure(optimizer)
        return result

    def raw_step(self, optimizer: Optimizer, *_: Any) -> None:
        """The module has stepped an optimizer past Lightning's wrapper, and only an exception can stop that."""
        self.optimizer_step(optimizer)
        raise Ended

    def _measure(self, optimizer: Optimizer | None) -> None:
        self.outcome.gradient_stats.append(self._read(optimizer, self._loss, self.buffers(), self._scale))
        self._loss = None

    def _read(
        self, optimizer: Optimizer | None, loss: Tensor | None, buffers: list[Tensor], scale: float | None
    ) -> GradientStats:
        """The loss and the buffers are this rank's own. The norms are those of whole gradients, not of shards."""
        index = 0 if optimizer is None else self._trainer.optimizers.index(optimizer)
        if self.together is None or not self.sharded:
            return measure(index, optimizer, loss, buffers, torch.tensor(scale, device="cpu") if scale else None)
        stats = Agreement(self.together, self.sharding).of_gradients(index, optimizer, scale)
        if loss is not None or buffers:
            own = measure(index, None, loss, buffers, None)
            stats.buffers_finite = own.buffers_finite
            stats.replace_loss(own.loss)
        return stats

    def _failed(self, error: Exception) -> None:
        if is_out_of_memory(error) or "use_reentrant=True" in str(error):  # such checkpointing refuses `autograd.grad`
            raise CannotRerun(out_of_memory=is_out_of_memory(error)) from None
        self.outcome.error = type(error)

    def _automatic_passes(self, batches: Sequence[Batch], accumulate: float) -> None:
        def closure() -> Tensor | None:
            optimizer.zero_grad()
            loss = None
            for batch in batches:
                self.outputs = {}
                call = self.micro_batcher and partial(self.micro_batcher.call, batch, (self._scale or 1.0) / accumulate)
                with self._at(batch) as arguments:
                    output = call_training_step(self._trainer, arguments, self.synced_logs, call or operator.call)
                    if batch is batches[0] and not (self.micro_batcher and self.micro_batcher.splits(batch)):
                        self._clear_the_steps_gradients(optimizer)
                    if (loss := output.get("loss") if isinstance(output, Mapping) else output) is not None:
                        self.call_hook("on_before_backward", loss := loss / accumulate if accumulate != 1 else loss)
                        self.backward(loss, optimizer)
                        if batch is not batches[-1]:  # the last one's gradients are first averaged over the ranks
                            self.call_hook("on_after_backward")
                        self.losses.append((batch.index, add_loss(None, loss := loss.detach())))
                    self.outputs, output = {**(output if isinstance(output, Mapping) else {}), "loss": loss}, None
            return loss

        optimizer = self._trainer.optimizers[0]
        self.optimizer_step(optimizer, closure)

    def _clear_the_steps_gradients(self, optimizer: Optimizer) -> None:
        """As Lightning does after a step that has made some itself. What a module's own way would do is not known."""
        if gradients_of(parameters_of(optimizer))[0] and clears_gradients_its_own_way(self._trainer):
            raise CannotRerun
        optimizer.zero_grad()

    def _manual_passes(self, batches: Sequence[Batch], accumulate: float) -> None:
        for batch in batches:
            with self._at(batch) as arguments:
                call_training_step(self._trainer, arguments, self.synced_logs)
        if self._loss is not None:
            self._measure(None)

    @contextmanager
    def _at(self, batch: Batch) -> Iterator[dict[str, Any]]:
        """As things were for this batch, but for the change."""
        arguments, watch, dtype = batch.fresh_arguments(), self._change.watch, self._change.dtype
        batch.random_state.restore()
        vars(self._trainer.lightning_module).update(batch.settings)
        self._unfinished = True
        with (
            self._mode.at_global_step(batch.global_step),
            nullcontext() if dtype is None else autocasting_to(self._trainer, dtype),
            nullcontext() if watch is None else torch.compiler.set_stance("force_eager"),  # or operations are hidden
            watch or nullcontext(),
        ):
            yield arguments
