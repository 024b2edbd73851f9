"""The one way to save state and put it back, under skips, replays and snapshots alike.

An object saves its kind of state as it is made, and can ``restore`` it any number of times. Those that are needed on
every step can also ``save`` again, into the memory that they have.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from lightning_stability.tensors.subclasses import inner_tensors
from lightning_stability.tensors.values import overwrite


class Saved(Protocol):
    def restore(self) -> object: ...


class SavedState(list[Saved]):
    """Several kinds of state, which go back in the reverse of the order in which they were saved."""

    def restore(self) -> None:
        for part in reversed(self):
            part.restore()


class OnRestore(NamedTuple):
    """For state that one call puts back."""

    restore: Callable[[], object]


class SavedValues(NamedTuple):
    """For state made of plain values, which can also go into a file under that ``name``."""

    name: str
    values: Any
    load: Callable[[Any], object]

    def restore(self) -> None:
        self.load(self.values)


@dataclass(eq=False)
class Copy:
    """One saved tensor, and where it was. It is the live one until whoever collects these copies them all at once.

    Attributes:
        name: The same on all ranks.
        owner: The one rank that keeps the values, if they are alike on all. On the others, ``tensor`` has only a shape.
        targets: What is to get those values when the ranks gather them.
        distribute: Makes a DTensor, like the one that was saved, of this rank's part.
    """

    tensor: Tensor
    device: torch.device
    name: str = ""
    owner: int | None = None
    targets: tuple[Tensor, ...] = ()
    distribute: Callable[[Tensor], Tensor] | None = None

    def write_into(self, live: object) -> bool:
        """Return whether that can be done."""
        if self.owner is None:
            return overwrite(live, self.tensor)
        if not isinstance(live, Tensor) or (live.shape, live.layout) != (self.tensor.shape, self.tensor.layout):
            return False
        self.targets += (live,)
        return True

    def revived(self) -> Tensor:
        if self.owner is not None:
            self.write_into(tensor := torch.empty_like(self.tensor, device=self.device))
            return tensor
        tensor = self.tensor.to(self.device, copy=True)
        return tensor if self.distribute is None else self.distribute(tensor)


class WrapperCopy(NamedTuple):
    """A saved tensor that wraps others: the very ``wrapper``, and the copies of its inner tensors by path."""

    wrapper: Tensor
    parts: dict[str, Copy]

    def write_into(self, live: object) -> bool:
        """Return whether that can be done."""
        inner = inner_tensors(live) if isinstance(live, Tensor) else None
        if inner is None or inner.keys() != self.parts.keys():
            return False
        return all(copy.write_into(inner[path]) for path, copy in self.parts.items())

    def revived(self) -> Tensor:
        self.write_into(self.wrapper)
        return self.wrapper


class SavedTorchRandom:
    """torch's random streams on the host and on one device. Cheap enough to take for every batch."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.host = torch.default_generator.get_state()
        self.on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        torch.set_rng_state(self.host)
        if self.on_device is None:
            return
        backend = torch.get_device_module(self._device)
        if not torch.equal(backend.get_rng_state(self._device), self.on_device):  # setting it reseeds cuDNN's dropout
            backend.set_rng_state(self.on_device, self._device)


def save_random_streams(device: torch.device) -> SavedState:
    """Those of torch, Python and NumPy."""
    python, numpy = partial(random.setstate, random.getstate()), partial(np.random.set_state, np.random.get_state())
    return SavedState([SavedTorchRandom(device), OnRestore(python), OnRestore(numpy)])
