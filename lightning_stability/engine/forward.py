"""Getting to the update in spite of an exception in the forward pass, or of a batch with nothing to train on.

The other ranks are on their way to exchanging gradients, so this one must get there too. The exception is caught inside
the wrapper's forward. If the others turn out to need no more of this forward pass, a zero loss stands in, and they hear
of the fault when they next agree.
"""

import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_stability.compat.callbacks import callbacks_of
from lightning_stability.compat.optimization import Optimization
from lightning_stability.compat.patching import replaced
from lightning_stability.compat.precision import precision_may_communicate
from lightning_stability.compat.pytorch import collectives_made
from lightning_stability.diagnosis.exceptions import release_frames
from lightning_stability.diagnosis.faults import Fault, Unexplained
from lightning_stability.diagnosis.sites import chain
from lightning_stability.distributed.hotline import Hotline
from lightning_stability.distributed.passes import LeftWaiting, Others, Passes
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.distributed.sharding import Sharding
from lightning_stability.engine.stand_in import StandIn
from lightning_stability.incidents.sinks import say
from lightning_stability.util.quoting import quote_traceback

_TRACEBACKS_SHOWN = 3
_WARY_STEPS = 1000  # after a forward pass that made a collective; it may do so only now and then
_COLLECTIVES = ("all_gather", "all_reduce", "all_to_all", "reduce_scatter", "broadcast_object", "barrier")
_FRAMEWORKS = ("torch", "torchmetrics", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_stability")
_OUTSIDE_FORWARD = "it came after the forward pass, when the ranks may be exchanging gradients"


class Judge(Protocol):
    def survives_on_this_rank(self, error: Exception) -> Fault | None: ...

    def is_blank(self, *, declined: bool) -> bool: ...


class ForwardShield:
    """Wraps ``training_step`` for one call at a time; a lasting wrapper would break pickling and signature checks."""

    def __init__(
        self, trainer: Trainer, mode: Optimization, sharding: Sharding, ranks: Ranks, hotline: Hotline
    ) -> None:
        self._trainer = trainer
        self._sharding = sharding
        self._mode = mode
        self._alone = trainer.world_size == 1
        self._hotline, self.stand_in = hotline, StandIn(trainer, sharding)
        self._passes = Passes(ranks, hotline, self.stand_in.outlines)
        modules = list(trainer.lightning_module.modules()) if trainer.world_size > 1 else []
        self._always_communicates = any(isinstance(module, nn.SyncBatchNorm) for module in modules)
        self._watches_precision = precision_may_communicate(trainer) and not self._alone
        methods = naming_collectives(trainer)
        self.code_has_collectives = bool(methods)
        self._wary_for = int(in_a_step(methods))  # steps for which the forward pass is taken to make some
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
        return self._alone or (self.self_contained and not self._mode.manual)

    def agreed(self) -> None:
        """The ranks have just met. A collective that was broken off may return as if it had been made."""
        self._passes.agreed()
        if self._hotline.ending is not None:
            raise RuntimeError("Another rank has ended the run.")

    def training_step(self, judge: Judge, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        module = self._trainer.lightning_module
        real = module.training_step
        self.stood_in, self._refusal = False, _OUTSIDE_FORWARD

        def once(*args: Any, **kwargs: Any) -> Any:
            patch.close()
            if not self._alone:
                self._passes.begin()
                self.stand_in.begin()
            try:
                blank = judge.is_blank(declined=False)
                output = None if blank else self.call(real, *args, **kwargs)
            except Exception as error:
                if (output := self._survive(judge, error)) is None:
                    raise
                return output
            finally:
                self.stand_in.end()
            loss = output.get("loss") if isinstance(output, Mapping) else output
            self._end_pass(loss if isinstance(loss, Tensor) else None, raised=False)
            if blank or (self._declines(output, loss) and judge.is_blank(declined=True)):
                self.stood_in, output = True, self.stand_in.of_parameters()
            return output

        with ExitStack() as patch:
            if self._watches_precision:
                plugin = self._trainer.precision_plugin
                watched = partial(self._watched, plugin.train_step_context)
                patch.enter_context(replaced(plugin, "train_step_context", watched))
            patch.enter_context(replaced(module, "training_step", once))
            return original(*args, **kwargs)

    def _end_pass(self, loss: Tensor | None, *, raised: bool) -> bool:
        """Return whether it has made collectives."""
        communicated = not self._alone and self._passes.end(loss, raised=raised, sharded=self._sharding.sharded)
        if communicated:  # what only the first step does, such as reading `trainer.log_dir`, is set-up
            self._wary_for = _WARY_STEPS if self._calls else 1
        elif self._wary_for and not raised:
            self._wary_for -= 1
        self._calls += 1
        return communicated

    def _survive(self, judge: Judge, error: Exception) -> Tensor | None:
        """The loss to go on with, if there is a way."""
        communicated, shown = self._end_pass(None, raised=True), quote_traceback(chain(error))
        try:
            if self._mode.manual and not self._alone:
                raise LeftWaiting("under manual optimization the other ranks' backward passes cannot be matched")
            others = Others() if self._alone else self._passes.ask()
            make_loss = self.stand_in.prepare(error, others, communicated=communicated)
        except LeftWaiting as reason:
            self._refusal = str(reason)
            return None
        self._refusal = None
        if (fault := judge.survives_on_this_rank(error)) is None:
            return None
        if not isinstance(fault, Unexplained):
            self._show(shown)
        release_frames(error)
        self.stand_in.end()
        self.stood_in, self._refusal = True, _OUTSIDE_FORWARD
        return make_loss()

    @contextmanager
    def _watched(self, context: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
        """A replay runs in the precision plugin's context too, so all ranks must make it if that waits for them."""
        made = -collectives_made()
        with context():
            made += collectives_made()
            yield
            made -= collectives_made()
        self._always_communicates |= made + collectives_made() > 0

    def explain(self, *, by_choice: bool) -> str:
        """A note for an exception that ends the run: ``by_choice`` if no guard has taken it for a fault."""
        where = f"This is rank {self._trainer.global_rank}."
        return (
            where
            if by_choice or self._refusal is None
            else f"{where} No exception can be survived here, since {self._refusal}."
        )

    def _declines(self, output: Any, loss: Any) -> bool:
        """Whether it is ``None``, or a zero without a graph: this rank would then leave DDP's all-reduce out."""
        if self._alone or (output is not None and not (isinstance(loss, Tensor) and loss.grad_fn is None)):
            return False
        if (
            output is not None
            and loss.requires_grad
            and getattr(self._trainer.strategy.model, "find_unused_parameters", False)
        ):
            return False  # DDP copes by itself
        return self.lets_ranks_differ() and (output is None or not loss.any())

    def _show(self, text: str) -> None:
        self._survived += 1
        if self._survived <= _TRACEBACKS_SHOWN and not self._alone:
            say(f"[stability] Rank {self._trainer.global_rank} raised this, and all ranks will undo the step:\n{text}")


def in_a_step(methods: list[str]) -> bool:
    """Hooks run outside it."""
    return any(not name.startswith("on_") for name in methods)


def naming_collectives(trainer: Trainer) -> list[str]:
    """The methods of the user's own classes that name one. It is all there is to go by before any step has run."""
    objects = [*trainer.lightning_module.modules(), *callbacks_of(trainer)] if trainer.world_size > 1 else []
    classes = {cls for item in objects for cls in type(item).__mro__}
    own = (cls for cls in classes if cls.__module__.partition(".")[0] not in _FRAMEWORKS)
    methods = ((name, value) for cls in own for name, value in vars(cls).items() if inspect.isfunction(value))
    codes = ((name, getattr(inspect.unwrap(method), "__code__", None)) for name, method in methods)
    return [name for name, code in codes if code and any(used.startswith(_COLLECTIVES) for used in code.co_names)]
