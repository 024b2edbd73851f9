"""Training for a few steps on batches that were kept, unseen by the Trainer, its callbacks and DDP."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_stability.compat.loop import at_global_step, call_hooks_before_update, call_training_step
from lightning_stability.compat.precision import loss_scale_of
from lightning_stability.compat.pytorch import without_step_hooks
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.replay.batch import Batch
from lightning_stability.replay.rerun import backward_unseen_by_ddp, rehearsal, returned_loss
from lightning_stability.state.attributes import Attributes
from lightning_stability.state.inventory import with_inner
from lightning_stability.state.undo import Undo
from lightning_stability.tensors.devices import is_out_of_memory
from lightning_stability.tensors.gradients import scale_gradients
from lightning_stability.tensors.norms import add_loss, host_norms, parameters_of

_LOSS_SCALE_MARGIN = 16  # below a GradScaler's present scale, which suits only the present weights


class TrialsFailed(BaseException):
    """On all ranks alike: a trial could not be made, for a reason that says nothing about its rate."""


class _Failed(BaseException):
    """All ranks have agreed that the trial is over."""


class _Overflow(BaseException):
    """A step that a GradScaler would skip."""


class Apprentice:
    """Makes real updates, which the caller has to take back. All else that it changes is put back on leaving.

    Args:
        set_rates: Writes the rates to train at; ``None`` to take the losses and update nothing.
    """

    def __init__(self, trainer: Trainer, ranks: Ranks, set_rates: Callable[[], None] | None) -> None:
        self._trainer = trainer
        self._ranks = ranks
        self._set_rates = set_rates
        scale = loss_scale_of(trainer)
        self._loss_scale = None if scale is None else float(scale) / _LOSS_SCALE_MARGIN
        self._loss: Tensor | None = None
        self._first_loss: float | None = None
        self._stepping = self._out_of_memory = False

    @contextmanager
    def at_work(self, undo: Undo) -> Iterator[None]:
        trainer = self._trainer
        with ExitStack() as stack:
            for optimizer in (inner for outer in trainer.optimizers for inner in with_inner(outer)):
                stack.callback(Attributes(optimizer).restore)
                stack.enter_context(without_step_hooks(optimizer))
            stack.enter_context(rehearsal(trainer, undo, self._backward, self._step, self._refuse_raw_step))
            yield

    def train_on(self, window: Sequence[Batch]) -> float:
        """Make one step, and return its loss as a mean over the ranks; NaN if it failed on any of them."""
        self._loss = self._first_loss = None
        with suppress(_Failed):
            try:
                if self._trainer.lightning_module.automatic_optimization:
                    self._step(self._trainer.optimizers[0], lambda: self._accumulate(window))
                else:
                    for batch in window:
                        self._run(batch)
            except Exception as error:
                self._out_of_memory = is_out_of_memory(error)
                self._agree(failed=True)  # meets the other ranks at whichever agreement they come to next
            self._agree()
            return math.nan if self._first_loss is None else self._first_loss
        return math.nan

    def _run(self, batch: Batch) -> Any:
        arguments = batch.fresh_arguments()
        batch.random_state.restore()
        with at_global_step(self._trainer, batch.global_step):
            return call_training_step(self._trainer, arguments)

    def _accumulate(self, window: Sequence[Batch]) -> Tensor | None:
        self._trainer.optimizers[0].zero_grad()
        loss = None
        for batch in window:
            if (loss := returned_loss(self._run(batch))) is not None:
                loss = loss / self._trainer.accumulate_grad_batches
                if self._set_rates is None:
                    self._loss = add_loss(self._loss, loss)
                else:
                    self._backward(loss)
                loss = loss.detach()
        return loss

    def _backward(self, loss: Tensor, _: Optimizer | None = None, *args: Any, **kwargs: Any) -> Tensor:
        self._loss = add_loss(self._loss, loss)
        scaled = loss * (self._loss_scale or 1.0)
        if self._ranks.several:
            backward_unseen_by_ddp(self._trainer, scaled)
        else:
            self._trainer.lightning_module.backward(scaled, *args, **kwargs)
        return loss.detach()

    def _step(self, optimizer: Optimizer, closure: Callable[[], Any] = lambda: None, **_: Any) -> Any:
        set_rates = self._set_rates
        if set_rates is None:
            result = closure()
            self._agree()
            return result

        def evaluate() -> Any:
            result = closure()
            self._agree()
            self._prepare_gradients(optimizer)
            set_rates()  # again, since the module's hooks may have set their own
            return result

        set_rates()
        self._stepping = True
        try:
            return optimizer.step(closure=evaluate)
        except _Overflow:
            return None
        finally:
            self._stepping = False

    def _prepare_gradients(self, optimizer: Optimizer) -> None:
        parameters = parameters_of(optimizer)
        if self._ranks.several:
            _average_gradients(self._ranks, parameters)
        if self._loss_scale is not None:
            if not math.isfinite(sum(host_norms([p.grad for p in parameters if p.grad is not None]))):
                self._loss_scale /= _LOSS_SCALE_MARGIN
                raise _Overflow
            scale_gradients(parameters, 1 / self._loss_scale)
        call_hooks_before_update(self._trainer, optimizer)

    def _agree(self, *, failed: bool = False) -> None:
        loss, self._loss = self._loss, None
        own = [self._out_of_memory, failed, 0.0 if loss is None else float(loss), loss is not None]
        out_of_memory, failures, total, count = self._ranks.sum(own)
        if out_of_memory:
            raise TrialsFailed
        if failures or not math.isfinite(total):
            raise _Failed
        if count and self._first_loss is None:
            self._first_loss = total / count

    def _refuse_raw_step(self, *_: Any) -> None:
        if not self._stepping:
            self._agree(failed=True)


def _average_gradients(ranks: Ranks, parameters: Sequence[Tensor]) -> None:
    own = [(p.grad is not None, p.grad is not None and p.grad.is_sparse) for p in parameters]
    flags = ranks.sum([flag for pair in own for flag in pair])
    for parameter, present, sparse in zip(parameters, flags[::2], flags[1::2], strict=True):
        if present:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            # In place where possible: a rank that ran out of memory here would leave the others waiting.
            flat = gradient.contiguous().div_(ranks.size)
            torch.distributed.all_reduce(flat)
            parameter.grad = flat.to_sparse(1) if sparse else gradient.copy_(flat)
