"""The one way to save state and put it back, under skips, replays and snapshots alike.

An object saves its kind of state as it is made, and can ``restore`` it any number of times. Those that are needed on
every step can also ``save`` again, into the memory that they have.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor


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


@dataclass(slots=True, eq=False)
class Copy:
    """One saved tensor, and where it was. It is the live one until whoever collects these copies them all at once."""

    tensor: Tensor
    device: torch.device

    def revived(self) -> Tensor:
        return self.tensor.to(self.device, copy=True)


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
