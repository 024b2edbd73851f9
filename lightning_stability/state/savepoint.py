"""The state that calling a step may change: logged values, metrics, buffers, attributes and random streams."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from types import SimpleNamespace
from typing import Any, Self

from lightning.pytorch import LightningModule, Trainer
from torch.nn.modules.lazy import LazyModuleMixin
from torchmetrics import Metric, MetricCollection

from lightning_stability.compat.pytorch import scheduler_parts
from lightning_stability.state.attributes import SavedAttributes
from lightning_stability.state.buffers import SavedBuffers
from lightning_stability.state.inventory import Slot, find_metrics
from lightning_stability.state.reach import beyond
from lightning_stability.state.records import SavedRecords
from lightning_stability.state.saved import SavedState, save_random_streams
from lightning_stability.state.writes import Write

_IS_A_LIST = list.__instancecheck__
_NOTHING = SavedAttributes(())


class Depth(Enum):
    """How much is saved. What it costs must be in proportion to the chance that it is needed."""

    SHALLOW = auto()  # records, and the module's own attributes: cheap enough for every batch
    LIKELY = auto()  # all, but for large tensors and arrays that show no sign of ever being written to
    FULL = auto()


class SavedShallow:
    """An object's own attributes, and the lengths of its lists."""

    def __init__(self, owner: object) -> None:
        self._table = vars(owner)
        self._copy = self._table.copy()
        self._lists = list(filter(_IS_A_LIST, self._copy.values()))
        self._lengths = list(map(len, self._lists))

    def restore(self) -> None:
        self._table.update(self._copy)
        for held, length in zip(self._lists, self._lengths, strict=True):
            del held[length:]

    def holds(self, value: object) -> bool:
        return value is self._table or any(value is held for held in self._lists)

    def writes(self) -> Iterator[Write]:
        """It does not tell them."""
        return iter(())


Attributes = SavedAttributes | SavedShallow


def save_attributes(module: LightningModule, depth: Depth) -> Attributes:
    """Those of all layers; and the learning rates, schedulers, data and callbacks, which a step may move too.

    Metrics are saved as records, and a lazy layer cannot be made lazy again.
    """
    if depth is Depth.SHALLOW:
        return SavedShallow(module)
    parts = (part for part in module.modules() if not (isinstance(part, Metric | MetricCollection) or _is_lazy(part)))
    owners, (others, names) = [*parts, *schedule_of(module.trainer)], beyond(module)
    return SavedAttributes(owners, large=depth is Depth.FULL, others=others, names=names)


def schedule_of(trainer: Trainer) -> list[object]:
    """The owners of the learning rates and of the schedulers' positions."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    schedulers = (part for config in trainer.lr_scheduler_configs for part in scheduler_parts(config.scheduler))
    return [SimpleNamespace(param_groups=groups), *schedulers]


def _is_lazy(part: Any) -> bool:
    return isinstance(part, LazyModuleMixin) and part.has_uninitialized_params()  # type: ignore[misc]


class Savepoint:
    """It can be saved anew, and is worth keeping for that, since it learns which large buffers are constants."""

    attributes: Attributes

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        self.records, self.buffers = SavedRecords(trainer), SavedBuffers(self.module)
        self.deep, self._streams = False, SavedState()

    def save(self, depth: Depth = Depth.FULL, frozen: Sequence[Slot] = ()) -> Self:
        """``frozen`` are the parameters that the step writes to. A shallow save looks for no new metrics."""
        self.deep = deep = depth is not Depth.SHALLOW
        if deep:
            self.records.follow(find_metrics(self.trainer))
            self.buffers.survey(frozen)
            self.buffers.save()
        self._streams = save_random_streams(self.trainer.strategy.root_device) if deep else SavedState()
        self.records.save()
        self.attributes = save_attributes(self.module, depth)
        return self

    def restore(self, *, random_streams: bool = True) -> None:
        self.attributes.restore()
        if self.deep:
            self.buffers.restore(keep_caches=False)  # the attributes that describe them have gone back too
        self.records.restore()
        if random_streams:
            self._streams.restore()

    def release(self) -> None:
        """Let go of the attributes' old values, which the step may since have replaced."""
        self.attributes = _NOTHING
