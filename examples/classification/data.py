"""Labelled clips of varying length, padded to the longest in each batch."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from examples.audio import Waveform, read_folder
from examples.speech.data import split_speech

SAMPLE_RATE = 8000


class Clip(NamedTuple):
    waveform: Tensor
    label: int


class Clips(NamedTuple):
    waveforms: Tensor
    lengths: Tensor
    labels: Tensor


def collate(clips: Sequence[Clip]) -> Clips:
    waveforms = [clip.waveform for clip in clips]
    lengths = torch.tensor([len(waveform) for waveform in waveforms])
    return Clips(pad_sequence(waveforms, batch_first=True), lengths, torch.tensor([clip.label for clip in clips]))


def label_of(path: Path, root: Path) -> str:
    """The start of a name such as ``7_theo_12.wav`` if it is a number, or else the subfolder that the file is in."""
    prefix, separator, _ = path.stem.partition("_")
    if separator and prefix.isdigit() and len(prefix) <= 3:
        return prefix
    if path.parent == root:
        raise ValueError(f"{path} has no label. Name it like 7_anything.wav, or put it in a folder for its class.")
    return path.parent.name


def stand_in_clips() -> dict[Path, Waveform]:
    """Noisy whistles at five pitches, rising or falling, about as long as spoken digits and named as FSDD's are."""
    rng = np.random.default_rng(0)
    clips = {}
    for label in range(10):
        for index in range(90):
            samples = int(np.clip(rng.lognormal(np.log(0.42), 0.35), 0.14, 2.0) * SAMPLE_RATE)
            glide = np.linspace(0.85, 1.15, samples)[:: 1 if label % 2 else -1]
            pitch = 300 * 1.6 ** (label // 2) * rng.uniform(0.95, 1.05) * glide
            tone = np.sin(2 * np.pi * pitch.cumsum() / SAMPLE_RATE) * np.hanning(samples)
            clips[Path(f"{label}_whistle_{index}")] = (tone + 0.1 * rng.standard_normal(samples)).astype(np.float32)
    return clips


class ClipData(LightningDataModule):
    """Batches of ``Clips``. All audio is held in memory, at 8 kHz. Labels are numbered in alphabetical order.

    Args:
        root: A folder of labelled clips, searched recursively. Without one, stand-in clips are generated.
        batch_size: Clips in a batch.
        num_workers: DataLoader workers.
    """

    def __init__(self, root: str | Path | None = None, batch_size: int = 16, num_workers: int = 0) -> None:
        super().__init__()
        self.root = root
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.classes: list[str] = []
        self.splits: dict[str, list[Clip]] = {}

    def setup(self, stage: str) -> None:
        if self.splits:
            return
        if self.root is None:
            rank_zero_info("No root was given: using generated stand-in clips.")
        audio = stand_in_clips() if self.root is None else read_folder(self.root, SAMPLE_RATE)
        labels = {path: label_of(path, Path(self.root or "").expanduser()) for path in audio}
        self.classes = sorted(set(labels.values()))
        self.splits = {
            split: [Clip(torch.from_numpy(audio[path]), self.classes.index(labels[path])) for path in paths]
            for split, paths in split_speech(list(audio)).items()
        }

    def train_dataloader(self) -> DataLoader[Clip]:
        return self._loader("train")

    def val_dataloader(self) -> DataLoader[Clip]:
        return self._loader("val")

    def test_dataloader(self) -> DataLoader[Clip]:
        return self._loader("test")

    def _loader(self, split: str) -> DataLoader[Clip]:
        return DataLoader(
            self.splits[split],  # type: ignore[arg-type]  # a list is a data set in all but name
            self.batch_size,
            shuffle=split == "train",
            num_workers=self.num_workers,
            collate_fn=collate,
        )
