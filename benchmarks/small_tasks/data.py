"""The examples' data sets, cut down to tensors that a small model gets through in a few seconds."""

import functools
import random
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms.functional import pil_to_tensor

from examples.audio import read_folder
from examples.detection import voc
from examples.sequence.lexicon import read_lexicon

BANDS = FRAMES = 24
LETTERS, PHONEMES, SYMBOLS, LENGTH = 28, 72, 100, 10
CELL = 16
IGNORED = -100
PRETRAINED = "distilbert/distilgpt2"

_HELD_OUT = 6  # one in so many
_WORDS = 18_000


class Pairs(LightningDataModule):
    """Inputs and targets. The last sixth is held out, and ``seed`` decides the batches."""

    seed = 0

    def __init__(self, inputs: Tensor, targets: Tensor, batch_size: int = 32) -> None:
        super().__init__()
        cut = len(inputs) - len(inputs) // _HELD_OUT
        self.train, self.test = TensorDataset(inputs[:cut], targets[:cut]), (inputs[cut:], targets[cut:])
        self.batch_size = batch_size

    def train_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        generator = torch.Generator().manual_seed(self.seed)
        return DataLoader(self.train, self.batch_size, shuffle=True, drop_last=True, generator=generator)

    def test_dataloader(self) -> DataLoader[tuple[Tensor, Tensor]]:
        return DataLoader([self.test], batch_size=None)  # type: ignore[arg-type]


def digits(root: Path) -> Pairs:
    """Spoken digits, as spectrograms of ``FRAMES`` by ``BANDS``."""
    clips = list(read_folder(root / "fsdd", 8000).items())
    random.Random(0).shuffle(clips)
    inputs = torch.stack([_spectrogram(torch.from_numpy(clip)) for _, clip in clips])
    return Pairs(inputs, torch.tensor([int(path.name[0]) for path, _ in clips]))


def cells(root: Path) -> Pairs:
    """Blood cells, cut from their slides, as pictures of ``CELL`` pixels a side. Each is its own target."""
    folder, crops = root / "bccd" / "BCCD", []
    for name, path in voc.list_files(folder / "JPEGImages", (".jpg",)).items():
        annotation = voc.read_annotation(folder / "Annotations" / f"{name}.xml")
        image = voc.read_image(path, annotation)
        boxes = np.array([box.corners for box in annotation.boxes if not box.is_empty])
        crops += [pil_to_tensor(image.crop(tuple(box)).resize((CELL, CELL))) for box in boxes]
    pictures = torch.stack(crops).float()
    pictures = (pictures - pictures.mean((0, 2, 3), keepdim=True)) / pictures.std()
    return Pairs(pictures, pictures)


def first_vowels(root: Path) -> Pairs:
    """A word's letters, and the sound of its first vowel."""
    return _labelled(root, lambda sounds: next((sound[:2] for sound in sounds if sound[-1].isdigit()), ""))


def last_sounds(root: Path) -> Pairs:
    """A word's letters, and its last phoneme."""
    return _labelled(root, lambda sounds: sounds[-1])


def spellings(root: Path) -> Pairs:
    """To predict each letter of a word from those before it."""
    return _shifted(_numbered([["<", *word, ">"] for word, _ in _entries(root)]), LENGTH + 2)


def pronunciations(root: Path) -> Pairs:
    """To predict a word's letters and then its phonemes, each from all before it."""
    return _shifted(_numbered([[*word, "=", *sounds, ">"] for word, sounds in _entries(root)]), 2 * LENGTH - 2)


class Lines(Pairs):
    """Lines of the dictionary, in the commonest tokens of a pretrained model. ``vocabulary`` has their own numbers."""

    def __init__(self, root: Path) -> None:
        from transformers import AutoTokenizer

        texts = [f"{word}: {' '.join(sounds)}\n" for word, sounds in _entries(root)]
        lines = AutoTokenizer.from_pretrained(PRETRAINED)(texts)["input_ids"]
        self.vocabulary = [token for token, _ in Counter(token for line in lines for token in line).most_common(1000)]
        numbers = {token: number for number, token in enumerate(self.vocabulary)}
        stream = [numbers[token] for line in lines if numbers.keys() >= set(line) for token in line]
        rows = torch.tensor(stream).unfold(0, 17, 17)[:480]
        super().__init__(rows[:, :-1], rows[:, 1:], batch_size=4)


def _spectrogram(clip: Tensor) -> Tensor:
    power = torch.stft(clip, 192, 64, window=torch.hann_window(192), return_complex=True).abs().square()
    levels = nn.functional.adaptive_avg_pool2d(power.T[None], (FRAMES, BANDS))[0].add(1e-6).log()
    return (levels - levels.mean()) / levels.std()


@functools.cache
def _entries(root: Path) -> list[tuple[str, Sequence[str]]]:
    lexicon = read_lexicon(root / "cmudict" / "cmudict.dict")
    entries = [(word, variants[0]) for word, variants in lexicon.items() if word.isalpha() and len(word) <= LENGTH]
    return random.Random(0).sample(entries, min(_WORDS, len(entries)))


def _labelled(root: Path, label: Callable[[Sequence[str]], str]) -> Pairs:
    words, sounds = zip(*_entries(root), strict=True)
    [labels] = _numbered([list(map(label, sounds))])
    return Pairs(_padded(_numbered(words), LENGTH), torch.tensor(labels))


def _numbered(rows: Sequence[Sequence[str]]) -> list[list[int]]:
    numbers = {symbol: n for n, symbol in enumerate(sorted({symbol for row in rows for symbol in row}), start=1)}
    return [[numbers[symbol] for symbol in row] for row in rows]


def _padded(rows: list[list[int]], length: int) -> Tensor:
    return torch.tensor([(row + [0] * length)[:length] for row in rows])


def _shifted(rows: list[list[int]], length: int) -> Pairs:
    padded = _padded(rows, length)
    return Pairs(padded[:, :-1], padded[:, 1:].masked_fill(padded[:, 1:] == 0, IGNORED), batch_size=16)
