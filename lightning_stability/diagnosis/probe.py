"""Measuring the signs of a collapse: the zeros in the gradients, and the spread of each layer in one forward pass.

Both look at a sample of each tensor, and leave their numbers on the device until a scan reads them with its own.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils.parametrize import is_parametrized

from lightning_stability.compat.observing import is_compiled, unobserved
from lightning_stability.diagnosis.dead_ends import NO_ROWS, DeadEnd, Embedding, Layer, Spread, find_dead_end
from lightning_stability.tensors.gradient_stats import GradientStats
from lightning_stability.tensors.norms import gradients_of, parameters_of
from lightning_stability.tensors.tree import map_leaves
from lightning_stability.tensors.values import is_ordinary, without_subclass

_MOST_GRADIENTS = 64
_SAMPLE = 2**16  # values, more or less
_MOST_ROWS = 64  # of embeddings
_ORTHOGONAL = 0.02  # what is left of a dot product whose terms cancel; of unrelated vectors, about 1 is


def zeros_in_gradients(trainer: Trainer) -> list[Tensor]:
    """For some of this rank's gradients, the part of the values that is exactly zero."""
    gradients, _ = gradients_of(parameters_of(*trainer.optimizers))
    found = []
    for gradient in map(without_subclass, gradients[:: 1 + len(gradients) // _MOST_GRADIENTS]):
        if is_ordinary(gradient) and (count := gradient.numel()):
            # Adjacent columns, compared into floats: a quarter of the time of scattered ones, or of a mask.
            values = gradient if count <= _SAMPLE else _sample(gradient[..., : _side(gradient)])
            found.append(torch.eq(values.detach(), 0, out=values.new_empty(values.shape, dtype=torch.float32)).mean())
    return found


@contextmanager
def following_calls(root: nn.Module, note: Callable[[nn.Module, Any, Any], None]) -> Iterator[None]:
    """Show ``note`` each call of any module, with its inputs and output; unless ``root`` has a compiled part.

    A hook on a module would be copied and pickled with it, and would turn a transformer layer's fast path off.
    """

    def hook(module: nn.Module, inputs: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            note(module, inputs, output)

    with nullcontext() if any(map(is_compiled, root.modules())) else register_module_forward_hook(hook):
        yield


@dataclass(frozen=True)
class _Call:
    name: str
    module: nn.Module  # not its weights: under FSDP, those of a forward pass are not the ones that are trained
    given: list[Tensor]  # a spread and a size, or nothing
    gave: list[Tensor]
    reads_data: bool
    in_the_graph: bool
    directions: list[Tensor]  # of vectors: their angle, and how much their lengths matter


class Probe(ExitStack):
    """Notes the calls of each layer, until it is closed. It changes no value, and no module."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self._trainer = trainer
        self._calls: list[_Call] = []
        self._names = {id(module): name for name, module in trainer.lightning_module.named_modules() if name}
        self._counts: Counter[int] = Counter()
        self._backward_began = False
        self._last_layer: nn.Module | None = None  # of those with weights
        self.enter_context(following_calls(trainer.lightning_module, self._note))

    def scalars(self) -> list[Tensor]:
        self.close()
        return [scalar for call in self._calls for scalar in (*call.given, *call.gave, *call.directions)]

    def dead_end(self, values: Sequence[float], stats: GradientStats, starved_below: float) -> DeadEnd | None:
        """Among the layers that this optimizer trains and those that follow them, given the values of ``scalars``."""
        norms = dict(zip(map(id, stats.parameters), stats.norms, strict=True))
        layers: dict[str, Layer] = {}
        ours = True
        for call, given, gave, _ in self._with(values):
            weights = list(call.module.parameters())
            own = [norms[id(weight)] for weight in weights if id(weight) in norms]
            frozen = bool(weights) and not any(weight.requires_grad for weight in weights)
            ours = bool(own) or (ours and (frozen or not weights))
            if ours and (own or call.in_the_graph):  # a teacher is not
                share = max(own) / (stats.norm or 1.0) if own else None
                layer = Layer(call.name, given, gave, share, call.reads_data, frozen)
                if call.name not in layers or (weights and layers[call.name].gave.alike):  # as from a start token
                    layers[call.name] = layer
        # A loss that is exactly at its minimum leaves no gradient to any layer.
        starved_below, stuck = starved_below if stats.norm else 0.0, bool(stats.loss) and not stats.norm
        return find_dead_end(list(layers.values()), starved_below, stuck=stuck) if stats.finite else None

    def embedding(self, values: Sequence[float]) -> Embedding | None:
        """What the last layer with weights gave in the step's first batch, given the values of ``scalars``."""
        trained = [each for each in self._with(values) if each[0].in_the_graph and _has_weights(each[0].module)]
        last = trained[-1][0].name if trained else ""
        views = [(gave, directions) for call, _, gave, directions in trained if call.name == last and directions]
        if not views:
            return None
        spread, (angle, lengths_matter) = views[0]
        # Of a layer that is called more often, as a decoder's is, the 1st, 2nd and 4th calls are noted.
        return Embedding(last, spread, angle, directional=lengths_matter < _ORTHOGONAL, paired=len(views) == 2)

    def _with(self, values: Sequence[float]) -> Iterator[tuple[_Call, Spread, Spread, list[float]]]:
        numbers = iter(values)
        for call in self._calls:
            given, gave = _spread(call.given, numbers), _spread(call.gave, numbers)
            yield call, given, gave, [next(numbers) for _ in call.directions]

    def _note(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if id(module) not in self._names or not self._trainer.training:
            return
        self._counts[id(module)] += 1
        if self._counts[id(module)].bit_count() > 1 or not _is_a_layer(module):  # the 1st, 2nd, 4th and so on
            return
        name = f"{self._names[id(module)]} ({type(module).__name__})"
        try:
            given, gave = tensors_in(inputs), tensors_in(output)
            with unobserved(), torch.no_grad():
                spreads = _measured(given), _measured(gave)
                directions = self._directions(module, gave[0]) if spreads[1] and _has_weights(module) else []
            reads_data = not any(tensor.requires_grad for tensor in given)
            in_the_graph = any(tensor.requires_grad for tensor in gave)
            self._calls.append(_Call(name, module, *spreads, reads_data, in_the_graph, directions))
        except Exception:  # with a gap, what was seen proves nothing
            self._names, self._calls = {}, []

    def _directions(self, module: nn.Module, output: Tensor) -> list[Tensor]:
        """A loss that takes no notice of the rows' lengths gives each row a gradient at a right angle to it.

        They are filled in by the backward pass, and only for the last layer.
        """
        if output.requires_grad and not self._backward_began:
            self._last_layer = module
        if self._backward_began or not output.requires_grad or output.ndim != 2 or output.shape[1] < 2:
            return []
        rows, found = output[:_MOST_ROWS].to(torch.float32, copy=True), list[Tensor]()

        def compare(gradient: Tensor) -> None:
            self._backward_began = True
            if module is self._last_layer and not found:
                with suppress(Exception), unobserved(), torch.no_grad():  # without it, the layer gives no embeddings
                    units = nn.functional.normalize(rows, dim=1)
                    terms = gradient[:_MOST_ROWS].float() * units
                    (ratio := terms.sum(1).norm() / terms.norm()).untyped_storage()
                    found.extend([(units - units.mean(0)).square().sum(1).mean().sqrt(), ratio])

        self.enter_context(output.register_hook(compare))
        return found


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_a_layer(module: nn.Module) -> bool:
    """A module with submodules is seen in its parts, unless they only hold its weights."""
    return next(module.children(), None) is None or isinstance(module, nn.MultiheadAttention) or is_parametrized(module)


def tensors_in(value: object) -> list[Tensor]:
    found: list[Any] = []
    map_leaves(value, found.append)
    return [leaf for leaf in found if isinstance(leaf, Tensor)]


def _measured(tensors: list[Tensor]) -> list[Tensor]:
    """Of the first, if it has rows. A sequence in a batch of one has them too."""
    if not tensors or type(tensor := tensors[0]) is not Tensor or tensor.layout is not torch.strided:
        return []
    whole_numbers = tensor.dtype in (torch.int32, torch.int64) and tensor.ndim > 0
    if whole_numbers:  # positions, which differ from each other but are no data, come out alike
        tensor = tensor - torch.arange(tensor.shape[-1], device=tensor.device)
    rows = tensor[0] if tensor.ndim == 3 - whole_numbers and len(tensor) == 1 else tensor
    if not rows.ndim or len(rows) < 2 or not rows.numel() or rows.is_complex():
        return []
    rows = _sample(rows).float()
    scalars = [torch.linalg.vector_norm(each) / math.sqrt(rows.numel()) for each in (rows - rows.mean(0), rows)]
    scalars[0].untyped_storage()  # raises for a tensor that is not real, as under `vmap`
    return scalars


def _side(tensor: Tensor) -> int:
    """Of a sample that is as long in each dimension."""
    return math.ceil(math.pow(_SAMPLE, 1 / tensor.ndim))


def _sample(tensor: Tensor) -> Tensor:
    most = _side(tensor)
    return tensor[tuple([slice(None, None, max(1, length // most)) for length in tensor.shape])]


def _spread(scalars: list[Tensor], numbers: Iterator[float]) -> Spread:
    return Spread(next(numbers), next(numbers)) if scalars else NO_ROWS
