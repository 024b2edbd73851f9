"""Undoing one call of a step, and seeing what it has done to metrics, buffers and attributes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_stability.compat.logs import metric_states
from lightning_stability.compat.pytorch import BATCH_NORMS, BUFFERS
from lightning_stability.state.attributes import SavedAttributes
from lightning_stability.state.buffers import SavedBuffers
from lightning_stability.state.frozen import FrozenWeights
from lightning_stability.state.inventory import Slot, find_metrics
from lightning_stability.state.records import SavedRecords
from lightning_stability.state.saved import SavedState
from lightning_stability.state.writes import SMALL, Write, copy_of, put_tail, put_values
from lightning_stability.tensors.rows import CannotCut
from lightning_stability.tensors.values import differ, is_ordinary

_IS_A_LIST = list.__instancecheck__


class Savepoint:
    """The state ahead of a step. It is kept between uses, so that it learns which large buffers are constants.

    Args:
        frozen: Knows the frozen parameters that a training step writes to.

    Attributes:
        running: The places of objects whose attributes go on from one attempt to the next.
    """

    _attributes: SavedAttributes
    _unsaved: Callable[[], list[str]]

    def __init__(self, trainer: Trainer, frozen: FrozenWeights | None = None) -> None:
        self._trainer, self._frozen, self._module = trainer, frozen, trainer.lightning_module
        self._records, self._buffers = SavedRecords(trainer), SavedBuffers(self._module)
        self._metrics: list[Metric] = []
        self._large: dict[object, Tensor] = {}  # by place, the last value that was written there
        self._latest: dict[object, object] = {}  # the same for the attributes that go on
        self.running: set[tuple[object, ...]] = set()

    def save(self, *, large: bool = True) -> None:
        self._records.follow(metrics := find_metrics(self._trainer))
        self._records.save()
        self._metrics, self._large = [metric for metric in metrics if isinstance(metric, Metric)], {}
        self._latest = {}
        self._unsaved = list if self._frozen is None else self._frozen.watch_for_writes()
        self._buffers.survey(() if self._frozen is None else self._frozen.to_undo_steps())
        self._buffers.save()
        self._attributes = SavedAttributes(own_modules(self._module), large=large)

    def restore(self) -> None:
        self._latest = {}
        for write in list(self._buffer_writes()):  # even those that have changed their shape
            write.undo()
        SavedState([self._records, self._buffers, self._attributes]).restore()

    def release(self) -> None:
        """Its copies hold on to all that the step has since replaced."""
        self._attributes, self._large, self._latest = SavedAttributes(()), {}, {}

    def covers(self, write: Write) -> bool:
        """Whether ``restore`` undoes a write to that place."""
        return write.kind in ("buffer", "metric") or self._attributes.holds(write.holder)

    @contextmanager
    def taking_back(self) -> Iterator[list[Write]]:
        """Gives what is written inside, and undoes it. Metrics and BatchNorm's statistics go on from where they are."""
        writes: list[Write] = []
        states = [
            (number, metric, name, len(state) if isinstance(state, list) else copy_of(state))
            for number, metric in enumerate(self._metrics)
            for name in metric_states(vars(metric))
            if isinstance(state := getattr(metric, name), list | Tensor)
        ]
        yield writes
        unsaved, self._unsaved = self._unsaved(), list  # one pass shows them
        if unsaved:
            raise CannotCut(f"the step writes to {unsaved[0]}, which had not been saved")
        writes += [*self._attributes.writes(), *self._buffer_writes()]
        for write in writes:
            if write.kind == "attribute" and write.place[:-1] in self.running:
                write.before, self._latest[write.place] = self._latest.get(write.place, write.before), write.after
            else:
                write.undo()
                self._share(write)
        writes += filter(None, (_metric_write(*state) for state in states))

    def _share(self, write: Write) -> None:
        """Each part moves a teacher alike, and one copy of that is enough."""
        if write.kind in ("tensor", "buffer") and isinstance(write.after, Tensor) and write.after.numel() > SMALL:
            last = self._large.get(write.place)
            write.after = self._large[write.place] = write.after if last is None or differ(last, write.after) else last

    def _buffer_writes(self) -> Iterator[Write]:
        statistics = {id(getattr(part, BUFFERS)) for part in self._module.modules() if isinstance(part, BATCH_NORMS)}
        for slot, tensor, copy in self._buffers.saved():
            now = slot.get()
            if now is None or id(slot.holder) in statistics or not is_ordinary(now):
                continue
            if copy is None or differ(now, copy):
                put = partial(_put_buffer, slot, tensor, now.device)
                yield Write((slot.name,), slot.name, "buffer", slot, copy, copy_of(now), put, partial(put, copy))


def _put_buffer(slot: Slot, tensor: Tensor | None, device: Any, values: Tensor | None) -> None:
    if tensor is not None and values is not None:
        put_values(tensor, values)
    slot.holder[slot.key] = tensor if tensor is not None or values is None else values.to(device)


def _metric_write(number: int, metric: Metric, name: str, before: int | Tensor) -> Write | None:
    """``before`` is the state's value, or the length of a list."""
    now = getattr(metric, name)

    def put(value: Any) -> None:
        state = getattr(metric, name)
        put_tail(state, before, value) if isinstance(before, int) else put_values(state, value)

    write = partial(Write, ("metric", number, name), type(metric).__name__, "metric", metric, put=put, undo=tuple)
    if isinstance(before, int):
        return write(None, now[before:]) if isinstance(now, list) and len(now) > before else None
    return write(before, after) if isinstance(now, Tensor) and differ(after := copy_of(now), before) else None


def own_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Those that may keep something of a step in their attributes. torch's layers do not, and metrics are records."""
    others = (part for part in module.modules() if not isinstance(part, Metric | MetricCollection))
    return (part for part in others if not type(part).__module__.startswith("torch."))


class SavedShallow:
    """An object's own attributes, and the lengths of its lists. Cheap enough to take for every batch."""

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
