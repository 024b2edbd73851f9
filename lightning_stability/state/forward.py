"""Undoing one call of a step: what it has done to metrics, buffers and attributes."""

from collections.abc import Callable, Sequence

from lightning.pytorch import Trainer

from lightning_stability.state.attributes import save_attributes
from lightning_stability.state.buffers import SavedBuffers
from lightning_stability.state.inventory import Slot, find_metrics
from lightning_stability.state.records import SavedRecords
from lightning_stability.state.saved import SavedState

_IS_A_LIST = list.__instancecheck__


class SavedForward:
    """Kept between uses, so that it learns which large buffers are constants.

    Args:
        written: Gives the frozen parameters that a step writes to.
    """

    def __init__(self, trainer: Trainer, written: Callable[[], Sequence[Slot]] = tuple) -> None:
        self._trainer, self._written = trainer, written
        self._records, self._buffers = SavedRecords(trainer), SavedBuffers(trainer.lightning_module)

    def save_all(self) -> SavedState:
        """It holds until the next call. torch's own layers keep nothing of a step in their attributes."""
        self._records.follow(find_metrics(self._trainer))
        self._records.save()
        self._buffers.survey(self._written())
        self._buffers.save()
        own = (m for m in self._trainer.lightning_module.modules() if not type(m).__module__.startswith("torch."))
        return SavedState([self._records, self._buffers, save_attributes(own)])


class SavedLengths:
    """Those of an object's lists, to which a step appends its outputs. Cheap enough to take for every batch."""

    def __init__(self, owner: object) -> None:
        self._lists = list(filter(_IS_A_LIST, vars(owner).values()))
        self._lengths = list(map(len, self._lists))

    def restore(self) -> None:
        for held, length in zip(self._lists, self._lengths, strict=True):
            del held[length:]
