"""Finding the law of each value that a step gives, by comparing some rows with two parts of them.

The rows are divided in two ways, one of them not contiguous. In training the gradients are compared too, since near
chance every weighting gives the same loss. A value that misses a law by less than the tolerance passes for it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lightning_stability.compat.patching import replaced
from lightning_stability.compat.precision import autocasting_to
from lightning_stability.compat.pytorch import BATCH_NORMS, DROPOUTS
from lightning_stability.replay.parts.attempts import Attempts
from lightning_stability.replay.parts.gradients import Gradients
from lightning_stability.replay.parts.judging import Measured, Tolerance, learn, noisy_paths
from lightning_stability.replay.parts.laws import (
    GRADIENT,
    Pass,
)
from lightning_stability.replay.parts.writes import way_to_add
from lightning_stability.state.forward import Savepoint
from lightning_stability.state.saved import SavedState, save_random_streams
from lightning_stability.tensors.devices import is_out_of_memory
from lightning_stability.tensors.values import HALF

MOST_ROWS = 32  # of a group; more would cost time and tell no more
_ENOUGH_ROWS, _MOST_GROUPS = 16, 4  # in a small group several laws may hold by chance, so others follow
_REPEATS = 8  # of a step that draws random numbers, to know its noise

# On an H100, ResNet-50's gradients differ by 0.4% in TF32, which is the default for convolutions, and by 10% in bf16.
_ON_THE_HOST, _IN_TF32, _IN_16_BITS = Tolerance(1e-4, 1e-3), Tolerance(1e-3, 2e-2), Tolerance(3e-2, 0.25)


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.scaled_dot_product_attention and len(args) < 5:
            kwargs = {**(kwargs or {}), "dropout_p": 0.0}
        return args[0] if func is functional.dropout and args else func(*args, **(kwargs or {}))


@contextmanager
def _steady(trainer: Trainer, *, widened: bool) -> Iterator[None]:
    """Dropout would blur the comparison, and BatchNorm is known to tie rows together."""
    with ExitStack() as stack:
        if widened:  # a validation step is called from inside the plugin's context
            stack.enter_context(autocasting_to(trainer, torch.float32))
            stack.enter_context(torch.autocast(trainer.strategy.root_device.type, enabled=False))
        for part in trainer.lightning_module.modules():
            if isinstance(part, (*BATCH_NORMS, *DROPOUTS)):
                stack.enter_context(replaced(part, "training", False))
            elif isinstance(part, nn.RNNBase | nn.MultiheadAttention):  # cuDNN's backward pass needs training mode
                stack.enter_context(replaced(part, "dropout", 0.0))
        stack.enter_context(_NoDropout())
        yield


def _tolerance(trainer: Trainer, *, widened: bool) -> Tolerance:
    autocasts = not (widened or str(trainer.precision).startswith(("32", "64")))
    if autocasts or any(parameter.dtype in HALF for parameter in trainer.lightning_module.parameters()):
        return _IN_16_BITS
    return _ON_THE_HOST if trainer.strategy.root_device.type == "cpu" else _IN_TF32


def measure_what_fits(
    attempts: Attempts,
    rows: Sequence[int],
    piece: int,
    known: Measured,
    gradients: Gradients | None,
    is_shortage: Callable[[Exception], bool] = is_out_of_memory,
    *,
    every_row: bool = False,
) -> Exception | None:
    """In ever smaller groups, and at last without a graph. If that cannot be done, return why.

    Under mixed precision, full precision is tried first, since rounding in 16 bits hides a wrong weighting.
    """
    failure, trainer = None, attempts.trainer
    graphs = (
        [(nullcontext, gradients), (torch.no_grad, None)] if gradients else [(torch.no_grad, None), (nullcontext, None)]
    )
    precisions = (True, False) if str(trainer.precision).endswith("mixed") else (False,)
    for (graph, wanted), widened in product(graphs, precisions):
        size = min(max(2, piece), MOST_ROWS, len(rows))
        while size > 1:
            once = partial(measure, attempts, rows, size, known, wanted, every_row=every_row, widened=widened)
            try:
                with graph():
                    once()
                    if _let_meters_run(attempts.savepoint, known):
                        once()
                return None
            except Exception as error:
                of_the_step, no_room = attempts.came_from_the_step(error), is_shortage(error)
                if not (of_the_step or no_room):
                    raise
                size = -(-size // 2) if no_room else 0
                if not widened and (failure is None or (is_shortage(failure) and not no_room)):
                    failure = error
    return failure


def _let_meters_run(savepoint: Savepoint, known: Measured) -> bool:
    """An attribute that follows no law may be made from its neighbours, as a meter's average is from its sum and count.

    Such an object is tried again, going on from part to part. Return whether there is a new one.
    """
    places = {path[1] for path in known.misses if path[0] == "writes" and way_to_add(path[1], known) is None}
    owners = {place[:-1] for place in places if isinstance(place[0], int)} - savepoint.running
    savepoint.running |= owners
    for table in (known.known, known.misses, known.evidence):
        for path in [path for path in table if path[:1] == ("writes",) and path[1][:-1] in owners]:
            del table[path]
    return bool(owners)


def measure(
    attempts: Attempts,
    rows: Sequence[int],
    size: int,
    known: Measured,
    gradients: Gradients | None = None,
    *,
    every_row: bool = False,
    widened: bool = False,
) -> None:
    """Add to what is ``known``, from groups of up to ``size`` of these rows, and leave no trace.

    Groups are spread, as a batch may be sorted by length. Contiguous parts are uneven, to show a mean's weights.
    """
    trainer, stride = attempts.trainer, math.ceil(len(rows) / size)
    firsts = range(stride if every_row else min(stride, _MOST_GROUPS, math.ceil(_ENOUGH_ROWS / size)))
    groups = [list(rows[start::stride]) for start in firsts]
    groups = [group if len(group) > 1 else [rows[0], *group] for group in groups]
    setting = partial(_steady, trainer, widened=widened)
    eager, tolerance = replace(attempts, eager=True, setting=setting), _tolerance(trainer, widened=widened)

    def backward(run: Pass) -> None:
        if gradients is not None and run.loss is not None:
            run.values[GRADIENT[0]] = gradients.sample(run.loss)

    def passes(*parts: list[int]) -> list[Pass]:
        attempts.savepoint.restore()
        return [eager.run(part, backward) for part in parts]

    def compare(number: int) -> list[Pass]:
        group = groups[number % len(groups)]
        cut = max(min(2, len(group) // 2), len(group) // 4)
        return passes(group) + (passes(group[::2], group[1::2]) if number % 2 else passes(group[:cut], group[cut:]))

    saved = SavedState([attempts.savepoint, save_random_streams(trainer.strategy.root_device)])
    try:
        rounds = list(map(compare, range(max(2, len(groups)))))
        noisy = noisy_paths(rounds[0][0], passes(groups[0])[0], tolerance)
        rounds += map(compare, range(len(rounds), _REPEATS if noisy else 0))
    finally:
        torch.clear_autocast_cache()  # or later passes would use casts of the weights that have no graph
        saved.restore()
    learn(rounds, noisy, known, tolerance)
