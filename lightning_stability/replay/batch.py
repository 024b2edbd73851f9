"""Batches, kept so that they can be run again."""

import copy
import math
from collections.abc import Mapping, Sequence
from operator import is_, itemgetter
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_stability.compat.graphs import sizes_and_versions
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.replay.samples import Draw, SampleLog
from lightning_stability.replay.subsets import Source, Subsets
from lightning_stability.state.saved import SavedTorchRandom
from lightning_stability.tensors.tree import ATOMS, Tree, deep_copy, survey
from lightning_stability.tensors.values import plain_tensor

_MOST_KEPT_BYTES = 16 * 2**20  # of a step's batches, where they are; little beside the activations of any of them
_AFTER_TROUBLE = 100  # steps for which larger ones are copied to the host, since trouble tends to come again
_LONGEST_WAIT = 10_000  # steps; the same for a rare fault that keeps returning
MOST_BATCHES = 1024
"""Of a step, the latest that anything is noted about. One never ends if the module never steps its optimizers."""


class Batch:
    """What it takes to run a batch again: the arguments of ``training_step``, and the state that it began in.

    Attributes:
        blank: It has nothing to train on, and counts for nothing. What it holds is only a stand-in.
        sizes: The elements of each of its tensors; and ``elements``, of them all.
        shielded: If ``training_step`` raises, the step must still get as far as its update, to be run again there.
        settings: What hooks have assigned to the ``attributes`` of the module since the last batch, as mixup's weight.
    """

    host_bytes = 0
    blank = shielded = False
    attributes: Mapping[str, Any] = MappingProxyType({})
    settings = attributes
    _devices: dict[int, torch.device] | None = None  # of a parked batch: where each tensor came from
    _copied_intact = True

    def __init__(
        self, arguments: Mapping[str, Any], index: int, global_step: int, draw: Draw | None, device: torch.device
    ) -> None:
        self.index, self.global_step, self.draw = index, global_step, draw
        self.replayable = "batch" in arguments  # a step that takes `dataloader_iter` would draw new data
        self.tree = Tree(dict(arguments))
        self.sizes, self.versions = sizes_and_versions(self.tree.tensors)
        self.elements, self.random_state = sum(self.sizes) or 1, SavedTorchRandom(device)

    @property
    def data(self) -> object:
        return self.tree.build().get("batch")

    @property
    def indices(self) -> object:
        """In the dataset, if known."""
        return None if self.draw is None else self.draw.indices()

    @property
    def intact(self) -> bool:
        """Whether it holds what it came with. A parked one stays as it was when it was copied."""
        if self._devices is not None:
            return self._copied_intact
        return sizes_and_versions(self.tree.tensors)[1] == self.versions and self.tree.can_be_built()

    def size(self) -> float:
        """The bytes that keeping it would hold on to; endless if it has parts that cannot be sized."""
        parts = survey(self.data, "batch", lambda kind: kind not in ATOMS)
        return self.random_state.host.nbytes + sum(_bytes(x) for _, x in parts.found) if parts.complete else math.inf

    def of_rows(self, subsets: Subsets, rows: Sequence[int]) -> "Batch":
        """The same call of ``training_step``, on some of its rows."""
        before = dict(self.attributes)
        other = self.with_data(subsets.of(rows))
        other.settings = {**self.settings, **_assigned(self.attributes, before)}  # by transfer hooks, for these rows
        other.draw = self.draw and self.draw.of_rows(rows)
        return other

    def with_data(self, data: object) -> "Batch":
        """The same call of ``training_step``, on another batch."""
        other = copy.copy(self)
        other.tree, other._devices = Tree({**self.tree.build(), "batch": data}), None
        other.sizes, other.versions = sizes_and_versions(other.tree.tensors)
        other.elements = sum(other.sizes) or 1
        return other

    def parked(self) -> "Batch":
        """A copy that takes no memory on the accelerator, and that no step can write to."""
        other = copy.copy(self)
        other.tree, other._devices, other._copied_intact = Tree({}), (devices := {}), self.intact

        def to_host(tensor: Tensor) -> Tensor:
            moved = tensor.to("cpu", copy=True)
            devices[id(moved)] = tensor.device
            other.host_bytes += tensor.numel() * tensor.element_size()
            return moved

        try:
            other.tree = deep_copy(self.tree, to_host) if self.replayable else other.tree
        except Exception:  # it holds something that cannot be copied, or memory is short
            other.replayable = False
        return other

    def fresh_arguments(self) -> dict[str, Any]:
        tree, devices = self.tree, self._devices
        if devices is not None:
            tree = deep_copy(tree, lambda tensor: tensor.to(devices[id(tensor)], copy=True))
        return dict(tree.build(own_classes=True))


def _assigned(now: Mapping[str, Any], before: Mapping[str, Any]) -> dict[str, Any]:
    """Other than methods, which are patched for a batch at a time."""
    return {name: value for name, value in now.items() if before.get(name) is not value and not callable(value)}


def in_common(ranks: Ranks, batches: Sequence[Batch]) -> list[Batch]:
    """On all ranks together: those of which every rank has its part."""
    indices = set.intersection(*ranks.gather({batch.index for batch in batches}))
    return [batch for batch in batches if batch.index in indices]


def _bytes(part: Any) -> float:
    if issubclass(type(part), np.ndarray | np.generic):
        return np.asarray(part).nbytes
    tensor = plain_tensor(part)
    return tensor.nbytes if tensor is not None and tensor.layout is torch.strided else math.inf


class StepBatches:
    """The batch in hand, and the earlier ones of its step: always if they are small, else for a while after trouble.

    Attributes:
        current: ``None`` between batches.
        forgotten: The index and draw of the earlier ones that were not kept.
        originals: If a list, it gets a copy of each of the step's batches from before the step could write to it.
        replayable: Whether the latest one could be run again.
    """

    def __init__(self, device: torch.device, source: Source) -> None:
        self._device, self.source = device, source
        self.samples: SampleLog | None = None
        self._earlier: list[Batch] = []
        self._last_attributes = source.attributes.copy()
        self._kept_bytes = 0.0
        self._steps = self._keep_until = 0
        self._missed_at: int | None = None
        self.current: Batch | None = None
        self.forgotten: list[tuple[int, Draw | None]] = []
        self.originals: list[Batch] | None = None
        self.replayable = True

    def follow(self, loader_iterator: object) -> None:
        """Note the dataset indices of the batches that this iterator gives from now on; ``None`` for no more."""
        if self.samples is not None:
            self.samples.detach()
        self.samples = SampleLog.attach(loader_iterator)

    def begin(self, arguments: Mapping[str, Any], index: int, global_step: int) -> Batch:
        if self.source.watches:
            self.source.after_hooks(arguments.get("batch"))
        draw = None if self.samples is None else self.samples.current(hooked=self.source.hooked)
        batch = self.current = Batch(arguments, index, global_step, draw, self._device)
        self.replayable = batch.replayable
        if self.source.attributes:
            batch.attributes, before, self._last_attributes = self.source.attributes, self._last_attributes, {}
            if not all(map(is_, batch.attributes.values(), map(before.get, batch.attributes))):
                batch.settings = _assigned(batch.attributes, before)
        if self.originals is not None:
            self.originals.append(batch.parked())
        return batch

    def end(self, *, step_goes_on: bool) -> bool:
        """Put the batch in hand down. Return whether it is kept."""
        batch, self.current = self.current, None
        if self.source.attributes:
            self._last_attributes = self.source.attributes.copy()
        if not step_goes_on or batch is None:
            self._earlier, self.forgotten, self._kept_bytes = [], [], 0.0
            self.originals = self.originals and []
            self._steps += 1
            return False
        if self._kept_bytes <= _MOST_KEPT_BYTES:  # past that, no size can matter
            self._kept_bytes += batch.size()
        if self._kept_bytes <= _MOST_KEPT_BYTES:
            self._earlier.append(batch)
        elif self._steps < self._keep_until and len(self._earlier) < MOST_BATCHES:
            self._earlier.append(batch.parked())
        else:
            self.forgotten = [*self.forgotten[-MOST_BATCHES:], (batch.index, batch.draw)]
            return False
        return True

    @property
    def known(self) -> list[Batch]:
        return [batch for batch in (*self._earlier, self.current) if batch is not None and not batch.blank]

    def replace(self, batches: Sequence[Batch]) -> None:
        """The step has been run again on these, and they are its batches from now on."""
        assert self.current is not None
        self._earlier = [batch for batch in batches if batch.index != self.current.index]
        self.current.blank = len(self._earlier) == len(batches)
        self.current = self.current if self.current.blank else batches[-1]
        # With a blank one too: ranks branch on whether there are any originals, so none may be left without.
        self.originals = self.originals and [batch.parked() for batch in (*self._earlier, self.current)]

    def draws(self) -> dict[int, Draw | None]:
        """Those of the step's batches, by index."""
        return dict(sorted([*self.forgotten, *((batch.index, batch.draw) for batch in self.known)], key=itemgetter(0)))

    def keep_large_ones(self, steps: int = _AFTER_TROUBLE) -> None:
        self._keep_until = max(self._keep_until, self._steps + steps)

    def expect_a_return(self) -> None:
        """A fault went unexplained for want of a forgotten batch. If it keeps coming back, be ready the next time."""
        gap = 0 if self._missed_at is None else self._steps - self._missed_at
        self.keep_large_ones(max(_AFTER_TROUBLE, min(2 * gap, _LONGEST_WAIT)))
        self._missed_at = self._steps
