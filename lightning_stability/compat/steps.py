"""Getting between Lightning and the user's steps, to run them again or otherwise."""

import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lightning_stability.compat.callbacks import Muted
from lightning_stability.compat.patching import overridden, replaced
from lightning_stability.compat.pytorch import BATCH_NORMS, DROPOUTS

_COMPILING_OPERATORS = ("torch._higher_order_ops", "torch.nn.attention")

Around = Callable[..., Any]
"""Stands in for a method, and gets the original as its first argument."""


@contextmanager
def around(methods: Iterable[tuple[object, str]], function: Around) -> Iterator[None]:
    """Have calls of these methods, each given by its owner and its name, go through that function."""
    with ExitStack() as stack:
        for owner, name in methods:
            stack.enter_context(overridden(owner, name, partial(function, getattr(owner, name))))
        yield


@contextmanager
def around_passes(trainer: Trainer, forward: Around | None, backward: Around) -> Iterator[None]:
    """Those of training batches: outside any wrapper of the module, and inside the hooks of the backward pass."""
    with (
        nullcontext() if forward is None else around([(trainer.strategy, "training_step")], forward),
        around([(trainer.precision_plugin, "backward")], backward),
    ):
        yield


def around_validation_step(module: LightningModule, step: Around) -> AbstractContextManager[None]:
    """For one batch, since a module that stays patched does not pickle."""
    return overridden(module, "validation_step", partial(step, module.validation_step))


def inside_wrappers(
    trainer: Trainer, name: str, step: Around, outside: Around = operator.call
) -> AbstractContextManager[None]:
    """Have the loop reach the module's step of that name through ``step``, inside DDP's and FSDP's forward.

    The module's patch removes itself on entry. A lasting one would break pickling and Lightning's signature checks.

    Args:
        outside: Stands around that forward.
    """
    module = trainer.lightning_module

    def of_the_strategy(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        real = getattr(module, name)

        def once(*args: Any, **kwargs: Any) -> Any:
            patch.close()
            return step(real, *args, **kwargs)

        with ExitStack() as patch:
            patch.enter_context(replaced(module, name, once))
            return outside(original, *args, **kwargs)

    return overridden(trainer.strategy, name, partial(of_the_strategy, getattr(trainer.strategy, name)))


def around_new_loaders(trainer: Trainer, process: Around) -> AbstractContextManager[None]:
    """Lightning passes each loader through this before it starts any worker."""
    return around([(trainer.strategy, "process_dataloader")], process)


def around_checkpoints(trainer: Trainer, save: Around) -> AbstractContextManager[None]:
    return around([(trainer, "save_checkpoint")], save)


@contextmanager
def diverting_updates(trainer: Trainer, backward: Callable[..., Any], step: Callable[..., Any]) -> Iterator[None]:
    """Call no callbacks, and send the module's backward passes and optimizer steps to these functions."""
    with (
        replaced(trainer, "callbacks", Muted(vars(trainer)["callbacks"])),
        replaced(trainer.strategy, "backward", backward),
        replaced(trainer.strategy, "optimizer_step", step),
    ):
        yield


@contextmanager
def without_compiling(*, using_graphs: bool = True) -> Iterator[None]:
    """Run eagerly all that has no graph yet, or else everything. A new shape would make healthy steps' graph dynamic.

    torch's own operators go on compiling. ``torch.cond`` does so to find the weights that its branches use, and would
    otherwise give those no gradient, in silence.
    """
    real = torch.compile

    def compile_for_operators(*args: Any, **kwargs: Any) -> Any:
        compiled = real(*args, **kwargs)
        is_an_operator = str(sys._getframe(1).f_globals.get("__name__")).startswith(_COMPILING_OPERATORS)
        return torch.compiler.set_stance("default")(compiled) if is_an_operator else compiled

    stance: Any = "eager_on_recompile" if using_graphs else "force_eager"
    with torch.compiler.set_stance(stance), replaced(torch, "compile", compile_for_operators):
        yield


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.scaled_dot_product_attention and len(args) < 5:
            kwargs = {**(kwargs or {}), "dropout_p": 0.0}
        return args[0] if func is functional.dropout and args else func(*args, **(kwargs or {}))


@contextmanager
def without_dropout_or_batch_statistics(module: nn.Module) -> Iterator[None]:
    with ExitStack() as stack, _NoDropout():
        for part in module.modules():
            if isinstance(part, (*BATCH_NORMS, *DROPOUTS)):
                stack.enter_context(replaced(part, "training", False))
            elif isinstance(part, nn.RNNBase | nn.MultiheadAttention):  # cuDNN's backward pass needs training mode
                stack.enter_context(replaced(part, "dropout", 0.0))
        yield


@contextmanager
def allowing_single_values(module: nn.Module) -> Iterator[None]:
    """BatchNorm refuses to train on one value for each channel. Have it use its running statistics for that."""

    def check(norm: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs and inputs[0].numel() == norm.num_features:
            stack.enter_context(replaced(norm, "training", False))

    with ExitStack() as stack:
        for part in module.modules():
            if isinstance(part, BATCH_NORMS) and part.training:
                stack.enter_context(part.register_forward_pre_hook(check))
        yield
