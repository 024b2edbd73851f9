"""Seeing what each part of a batch does to metrics, buffers and attributes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, TypeVar

from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from lightning_stability.compat.logs import metric_states
from lightning_stability.compat.metrics import Logits, without_new_compute_groups
from lightning_stability.compat.pytorch import BATCH_NORMS, BUFFERS
from lightning_stability.state.frozen import FrozenWeights
from lightning_stability.state.inventory import Slot, find_metrics
from lightning_stability.state.savepoint import Savepoint
from lightning_stability.state.writes import SMALL, Write, WritesUndone, copy_of, put_tail, put_values
from lightning_stability.tensors.rows import CannotCut
from lightning_stability.tensors.values import differ, is_ordinary

T = TypeVar("T")


class WriteTracker(Savepoint):
    """A savepoint from which several parts of a batch are run.

    Args:
        frozen: Knows the frozen parameters that a training step writes to.

    Attributes:
        running: By place, whether an attribute goes on from one part to the next, if that has been tried.
    """

    _metrics: list[Metric | MetricCollection]
    _unsaved: Callable[[], list[str]]

    def __init__(self, trainer: Trainer, frozen: FrozenWeights | None = None) -> None:
        super().__init__(trainer)
        self._frozen = frozen
        self._large: dict[object, Tensor] = {}  # by place, the last value that was written there
        self._latest: dict[object, object] = {}  # the same for the attributes that go on
        self.running: dict[object, bool] = {}
        self.logits = Logits()

    @contextmanager
    def saved(self) -> Iterator[Self]:
        """It is restored if the block raises."""
        self._unsaved = list if self._frozen is None else self._frozen.watch_for_writes()
        self.save(frozen=() if self._frozen is None else self._frozen.to_undo_steps())
        self._metrics = find_metrics(self.trainer)
        try:
            yield self
        except BaseException:
            self.restore()
            raise
        finally:
            self.release()
            self._large, self._latest, self.logits = {}, {}, Logits()

    def restore(self, *, random_streams: bool = True) -> None:
        self._latest = {}
        self.logits.start_again()
        super().restore(random_streams=random_streams)

    def twice(self, run: Callable[[], T]) -> tuple[T, T]:
        """Two runs on the same rows, which show whether the step moves trained weights. Neither leaves them moved."""
        if self._frozen is None:
            return run(), run()
        with WritesUndone(self._frozen.trained().values()):
            first = run()
            with self._frozen.repeating() as unsaved:
                second = run()
        _refuse(unsaved)
        return first, second

    @contextmanager
    def taking_back(self) -> Iterator[list[Write]]:
        """Gives what is written inside, and undoes it. Metrics and BatchNorm's statistics go on from where they are."""
        writes: list[Write] = []
        states = [
            (number, metric, name, len(state) if isinstance(state, list) else copy_of(state))
            for number, metric in enumerate(self._metrics)
            if isinstance(metric, Metric)
            for name in metric_states(vars(metric))
            if isinstance(state := getattr(metric, name), list | Tensor)
        ]
        collections = (each for each in self._metrics if isinstance(each, MetricCollection))
        with self.logits.read_alike(), without_new_compute_groups(collections):
            yield writes
        unsaved, self._unsaved = self._unsaved(), list  # one pass shows them
        _refuse(unsaved)
        writes += [*self.attributes.writes(), *self._buffer_writes()]
        for write in writes:
            write.undo()  # with all the attributes of its owner
            self._share(write)
        for write in writes:
            if write.kind == "attribute" and self.running.get(write.place):
                write.put(write.after)
                write.before, self._latest[write.place] = self._latest.get(write.place, write.before), write.after
        writes += filter(None, (_metric_write(*state) for state in states))

    def _share(self, write: Write) -> None:
        """Each part moves a teacher alike, and one copy of that is enough."""
        if write.kind in ("tensor", "buffer") and isinstance(write.after, Tensor) and write.after.numel() > SMALL:
            last = self._large.get(write.place)
            write.after = self._large[write.place] = write.after if last is None or differ(last, write.after) else last

    def _buffer_writes(self) -> Iterator[Write]:
        statistics = {id(getattr(part, BUFFERS)) for part in self.module.modules() if isinstance(part, BATCH_NORMS)}
        for slot, tensor, copy in self.buffers.saved():
            now = slot.get()
            if now is None or id(slot.holder) in statistics or not is_ordinary(now):
                continue
            if copy is None or differ(now, copy):
                put = partial(_put_buffer, slot, tensor, now.device)
                yield Write((slot.name,), slot.name, "buffer", slot, copy, copy_of(now), put, partial(put, copy))


def _refuse(unsaved: list[str]) -> None:
    if unsaved:
        raise CannotCut(f"the step writes to {unsaved[0]}, which had not been saved")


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
