"""A data set of fixed size, in which the same samples are damaged in every epoch, as in a real one."""

import io
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import soundfile
import torch
from torch import Tensor
from torch.utils.data import Dataset

Pair = dict[str, Tensor | str]
Damage = Literal["silent", "empty", "truncated", "nan"]

_KEPT_BYTES = {"empty": 0, "truncated": 30}  # a WAV header has 44


def scatter(kinds: Sequence[Damage], count: int, size: int, seed: int) -> dict[int, Damage]:
    """``count`` of the indices below ``size``, shared out evenly among ``kinds``."""
    indices = np.random.default_rng(seed).permutation(size)[:count].tolist()
    return dict(zip(indices, itertools.cycle(kinds)))


@dataclass
class DamagedSet(Dataset[Pair]):
    """The first ``size`` of ``mixtures``, each with a file name of its own, and with ``damage`` at some indices."""

    mixtures: Dataset[Pair]
    size: int
    sample_rate: int
    damage: Mapping[int, Damage]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Pair:
        if not 0 <= index < self.size:
            raise IndexError(index)
        pair = self.mixtures[index]
        name = f"{index:05d}-{pair['clip']}"
        damage = self.damage.get(index)
        noisy, clean = (self._load(name, torch.as_tensor(pair[key]), damage) for key in ("noisy", "clean"))
        return {"noisy": noisy, "clean": clean, "clip": name}

    def _load(self, name: str, waveform: Tensor, damage: Damage | None) -> Tensor:
        if damage is None:
            return waveform
        if damage not in _KEPT_BYTES:
            return torch.full_like(waveform, 0.0 if damage == "silent" else math.nan)
        whole = io.BytesIO()
        soundfile.write(whole, waveform.numpy(), self.sample_rate, format="WAV")
        samples, _ = soundfile.read(_File(name, whole.getvalue()[: _KEPT_BYTES[damage]]), dtype="float32")  # raises
        return torch.from_numpy(samples)


class _File(io.BytesIO):
    """A file in memory, which soundfile's errors name as they would one on disk."""

    def __init__(self, name: str, content: bytes) -> None:
        super().__init__(content)
        self.name = name

    def __repr__(self) -> str:
        return repr(self.name)
