"""Getting to the update in spite of an exception in the forward pass, or of a batch with nothing to train on.

Under DDP the other ranks are on their way to the gradient all-reduce, so this one must get there too. The exception is
caught inside DDP's forward, a zero loss stands in, and all ranks hear of the fault when they next agree.
"""

import inspect
import operator
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_stability.compat.callbacks import callbacks_of
from lightning_stability.compat.optimization import Optimization
from lightning_stability.compat.patching import replaced
from lightning_stability.compat.precision import precision_may_communicate
from lightning_stability.compat.pytorch import collectives_made
from lightning_stability.diagnosis.exceptions import release_frames
from lightning_stability.distributed.sharding import Sharding
from lightning_stability.incidents.sinks import say

_TRACEBACKS_SHOWN = 3
_WARY_STEPS = 1000  # after a forward pass that made a collective; it may do so only now and then
_COLLECTIVES = ("all_gather", "all_reduce", "all_to_all", "reduce_scatter", "broadcast_object", "barrier")
_FRAMEWORKS = ("torch", "torchmetrics", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_stability")
_OUTSIDE_FORWARD = "it came after the forward pass, when the ranks may be exchanging gradients"


class Judge(Protocol):
    def survives_on_this_rank(self, error: Exception) -> bool: ...

    def is_blank(self, *, declined: bool) -> bool: ...


class ForwardShield:
    """Wraps ``training_step`` for one call at a time; a lasting wrapper would break pickling and signature checks."""

    def __init__(self, trainer: Trainer, mode: Optimization, sharding: Sharding) -> None:
        self._trainer = trainer
        self._sharding = sharding
        self._mode = mode
        self._alone = trainer.world_size == 1
        self._used: list[Tensor] = []  # of a static graph, the parameters that get gradients
        modules = list(trainer.lightning_module.modules()) if trainer.world_size > 1 else []
        self._always_communicates = any(isinstance(module, nn.SyncBatchNorm) for module in modules)
        self._watches_precision = precision_may_communicate(trainer) and not self._alone
        methods = _naming_collectives([*modules, *callbacks_of(trainer)]) if modules else []
        self.code_has_collectives = bool(methods)
        self.step_has_collectives = any(not name.startswith("on_") for name in methods)  # hooks run outside it
        self._wary_for = int(self.step_has_collectives)  # steps for which the forward pass is taken to make some
        self._calls = self._survived = 0
        self.stood_in = False
        self.call: Callable[..., Any] = operator.call  # a guard may put itself around the module's step
        self._refusal: str | None = None

    @property
    def self_contained(self) -> bool:
        """Whether a forward pass needs no other rank, as far as can be told."""
        return not (self._sharding.sharded or self._always_communicates or self._wary_for)

    def lets_ranks_differ(self) -> bool:
        """Whether this rank's batch may be shorter than the others', or blank."""
        return self._why_fatal(made_collectives=False) is None

    def note_gradients(self) -> None:
        """Called when a step is found good."""
        if not self._used and getattr(self._trainer.strategy.model, "static_graph", False):
            self._used = [p for p in self._trainer.lightning_module.parameters() if p.grad is not None]

    def training_step(self, judge: Judge, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        module = self._trainer.lightning_module
        real = module.training_step
        self.stood_in, self._refusal = False, _OUTSIDE_FORWARD

        def once(*args: Any, **kwargs: Any) -> Any:
            patch.close()
            before = collectives_made()
            try:
                blank = judge.is_blank(declined=False)
                output = None if blank else self.call(real, *args, **kwargs)
                if blank or (self._declines(output, collectives_made() > before) and judge.is_blank(declined=True)):
                    output = self._stand_in()
            except Exception as error:
                self._refusal = self._why_fatal(collectives_made() > before)
                shown = traceback.format_exc()
                if self._refusal is not None or not judge.survives_on_this_rank(error):
                    raise
                self._show(shown)
                release_frames(error)
                output, self._refusal = self._stand_in(), _OUTSIDE_FORWARD
            # What only the first step does, such as reading `trainer.log_dir`, is set-up.
            self._wary_for = max(0, self._wary_for - 1)
            if collectives_made() > before:
                self._wary_for = _WARY_STEPS if self._calls else 1
            self._calls += 1
            return output

        with ExitStack() as patch:
            if self._watches_precision:
                plugin = self._trainer.precision_plugin
                watched = partial(self._watched, plugin.train_step_context)
                patch.enter_context(replaced(plugin, "train_step_context", watched))
            patch.enter_context(replaced(module, "training_step", once))
            return original(*args, **kwargs)

    @contextmanager
    def _watched(self, context: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
        """A replay runs in the precision plugin's context too, and must not if that waits for other ranks."""
        made = -collectives_made()
        with context():
            made += collectives_made()
            yield
            made -= collectives_made()
        self._always_communicates |= made + collectives_made() > 0

    def explain(self) -> str:
        """A note for an exception that ends the run."""
        where = f"This is rank {self._trainer.global_rank}."
        return where if self._refusal is None else f"{where} No exception can be survived here, since {self._refusal}."

    def _declines(self, output: Any, made_collectives: bool) -> bool:
        """Whether it is ``None``, or a zero without a graph: this rank would then leave DDP's all-reduce out."""
        loss: Any = output.get("loss") if isinstance(output, Mapping) else output
        if self._alone or (output is not None and not (isinstance(loss, Tensor) and loss.grad_fn is None)):
            return False
        if (
            output is not None
            and loss.requires_grad
            and getattr(self._trainer.strategy.model, "find_unused_parameters", False)
        ):
            return False  # DDP copes by itself
        return self._why_fatal(made_collectives) is None and (output is None or not loss.any())

    def _why_fatal(self, made_collectives: bool) -> str | None:
        if self._alone:
            return None
        if self._sharding.sharded:
            return "the model is sharded, and the other ranks are waiting for this one's part"
        if self._mode.manual:
            return "under manual optimization the other ranks' backward passes cannot be matched"
        if made_collectives or not self.self_contained:
            return "the other ranks may be waiting in a collective of the forward pass, or in its backward pass"
        return None

    def _show(self, text: str) -> None:
        self._survived += 1
        if self._survived <= _TRACEBACKS_SHOWN and not self._alone:
            say(f"[stability] Rank {self._trainer.global_rank} raised this, and all ranks will skip the step:\n{text}")

    def _stand_in(self) -> Tensor:
        self.stood_in = True
        module = self._trainer.lightning_module
        sparse = {id(m.weight) for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse}
        # A static graph must be walked exactly as before. Otherwise DDP is content with all parameters.
        total = torch.zeros((), device=self._trainer.strategy.root_device)
        for parameter in self._used or module.parameters():
            if parameter.requires_grad:
                first = torch.zeros(1, dtype=torch.long, device=parameter.device)
                part = nn.functional.embedding(first, parameter, sparse=True) if id(parameter) in sparse else parameter
                total = total + 0 * part.sum().real
        return total


def _naming_collectives(objects: list[object]) -> list[str]:
    """The methods of the user's own classes that name one. It is all there is to go by before any step has run."""
    classes = {cls for item in objects for cls in type(item).__mro__}
    own = (cls for cls in classes if cls.__module__.partition(".")[0] not in _FRAMEWORKS)
    methods = ((name, value) for cls in own for name, value in vars(cls).items() if inspect.isfunction(value))
    codes = ((name, getattr(inspect.unwrap(method), "__code__", None)) for name, method in methods)
    return [name for name, code in codes if code and any(used.startswith(_COLLECTIVES) for used in code.co_names)]
