"""Data whose signal is rare, heavy-tailed or badly scaled. Without a folder, the spoken digits are generated."""

import functools
import random
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms.functional import pil_to_tensor

from benchmarks.small_tasks import data
from benchmarks.small_tasks.data import BANDS, CELL, FRAMES, Pairs
from examples.detection import voc

FEATURES = 8
UNLABELLED = -1

Samples = tuple[Tensor, Tensor]


class Stages(Pairs):
    """Training samples that come in stages, each shuffled by ``seed``, and a test set of their own."""

    def __init__(self, *stages: Samples, test: Samples, batch_size: int) -> None:
        super().__init__(*test, batch_size)
        self.train, self.test = TensorDataset(*map(torch.cat, zip(*stages, strict=True))), test
        self.sizes = [len(inputs) for inputs, _ in stages]

    def train_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        if len(self.sizes) == 1:
            return super().train_dataloader()
        generator = torch.Generator().manual_seed(self.seed)
        stages = torch.arange(len(self.train)).split(self.sizes)
        order = torch.cat([rows[torch.randperm(len(rows), generator=generator)] for rows in stages])
        return DataLoader(self.train, self.batch_size, sampler=order.tolist(), drop_last=True)


def digits(root: Path | None, batch_size: int = 16) -> Pairs:
    train, test = _digits(root)
    return Stages(train, test=test, batch_size=batch_size)


def vowels(root: Path, batch_size: int = 16) -> Pairs:
    train, test = _vowels(root)
    return Stages(train, test=test, batch_size=batch_size)


def wake_word(root: Path | None, digit: int = 5, positives: int = 30, batch_size: int = 16) -> Pairs:
    """One digit against the rest, among 1,900 clips. A tenth of the test clips are positive."""
    train, test = (_one_against_rest(part, digit) for part in _digits(root))
    return Stages(_thinned(train, 1900 - positives, positives), test=test, batch_size=batch_size)


def late_wake_word(root: Path | None) -> Pairs:
    """The first 300 batches hold no positive."""
    train, test = (_one_against_rest(part, 7) for part in _digits(root))
    negatives = _thinned(train, 1200, 0)
    return Stages(negatives, negatives, *[_thinned(train, 1900, 30)] * 2, test=test, batch_size=8)


def rare_ending(root: Path) -> Pairs:
    """Words that end in the commonest sound, thinned to one batch in a hundred."""
    pairs = data.last_sounds(root)
    sound = int(pairs.test[1].mode().values)
    train, test = (_one_against_rest((_right_aligned(words), last), sound) for words, last in _parts(pairs))
    return Stages(_thinned(train, 6384, 8), test=test, batch_size=8)


def rare_platelets(root: Path) -> Pairs:
    """Pieces of slides, of which one batch in 12 holds one with a platelet."""
    train, test = ((pieces, (masks.sum((1, 2)) > 8).float()) for pieces, masks in _slides(root))
    return Stages(_thinned(train, 3960, 40), test=test, batch_size=8)


def long_tail(root: Path | None) -> Pairs:
    """Each digit has two thirds as many clips as the one before. The test set is balanced."""
    (inputs, labels), test = _digits(root)
    rows = torch.cat([(labels == digit).nonzero()[: round(230 * (2 / 3) ** digit), 0] for digit in range(10)])
    return Stages((inputs[rows], labels[rows]), test=test, batch_size=8)


def band_power(root: Path | None) -> Pairs:
    """A clip's level in its upper bands, taken off the log scale, so that a few hissing clips dominate."""

    def powers(inputs: Tensor) -> Samples:
        return inputs, (3 * inputs[:, :, 16:]).exp().mean((1, 2))

    train, test = (powers(inputs) for inputs, _ in _digits(root))
    return Stages(train, test=test, batch_size=8)


def centroid(root: Path | None) -> Pairs:
    """A clip's spectral centroid, in hertz."""
    hertz = torch.linspace(0, 4000, BANDS)
    train, test = ((inputs, inputs.mean(1).softmax(1) @ hertz) for inputs, _ in _digits(root))
    return Stages(train, test=test, batch_size=16)


def claims(root: Path | None, batch_size: int = 16) -> Pairs:
    """One policy in 40 has a claim, of a log-normal size. The test targets are the expected claims."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(20_000, FEATURES, generator=generator)
    chance, size = (1.5 * inputs[:, 0] - 4.6).sigmoid(), (0.3 * inputs[:, 1] + 2).exp()
    spread = (0.5 * torch.randn(len(inputs), generator=generator) - 0.125).exp()
    paid = torch.bernoulli(chance, generator=generator) * size * spread
    return Stages((inputs[2000:], paid[2000:]), test=(inputs[:2000], (chance * size)[:2000]), batch_size=batch_size)


def counts(root: Path | None) -> Pairs:
    """Counts that are mostly zero, and now and then in the hundreds. The test targets are the expected counts."""
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(12_000, FEATURES, generator=generator)
    rate = (3 * (inputs[:, 0] + inputs[:, 1].abs()) - 7).exp().clamp(max=300)
    drawn = torch.poisson(rate, generator)
    return Stages((inputs[3000:], drawn[3000:]), test=(inputs[:3000], rate[:3000]), batch_size=8)


def offset_targets(root: Path | None) -> Pairs:
    """``100 * x @ w + 500``."""
    generator = torch.Generator().manual_seed(0)
    inputs, weights = torch.randn(4800, FEATURES, generator=generator), torch.randn(FEATURES, generator=generator)
    return Pairs(inputs, 100 * inputs @ weights + 500, batch_size=4)


def vowel_and_length(root: Path, one_in: int = 200) -> Pairs:
    """Every word has its first vowel for a label, and a few also whether it has more than seven letters."""
    return _with_rare_label(_vowels(root), lambda words, _: (words[:, 7] > 0).long(), one_in, batch_size=16)


def digit_and_parity(root: Path | None) -> Pairs:
    """Every clip has its digit for a label, and one in 100 also whether that is odd."""
    return _with_rare_label(_digits(root), lambda _, labels: labels % 2, 100, batch_size=8)


def platelet_masks(root: Path) -> Pairs:
    """Pieces of slides, with a mask of their platelets' boxes."""
    train, test = _slides(root)
    return Stages(train, test=test, batch_size=4)


def noisier_digits(root: Path | None) -> Pairs:
    """A curriculum: clean clips of two digits, then of all, then all in noise. The test clips are in noise."""
    (inputs, labels), (test_inputs, test_labels) = _digits(root)
    generator = torch.Generator().manual_seed(0)

    def noisy(clips: Tensor) -> Tensor:
        return clips + torch.randn(clips.shape, generator=generator)

    easy = inputs[labels < 2], labels[labels < 2]
    stages = *[easy] * 6, (inputs, labels), (noisy(inputs), labels), (noisy(inputs), labels)
    return Stages(*stages, test=(noisy(test_inputs), test_labels), batch_size=16)


def _with_rare_label(
    parts: tuple[Samples, Samples], label: Callable[[Tensor, Tensor], Tensor], one_in: int, batch_size: int
) -> Pairs:
    train, test = ((inputs, torch.stack([first, label(inputs, first)], 1)) for inputs, first in parts)
    train[1][torch.arange(len(train[1])) % one_in > 0, 1] = UNLABELLED
    return Stages(train, test=test, batch_size=batch_size)


def _parts(pairs: Pairs) -> tuple[Samples, Samples]:
    inputs, targets = pairs.train.tensors
    return (inputs, targets), pairs.test


def _right_aligned(words: Tensor) -> Tensor:
    return words.gather(1, (words > 0).int().argsort(dim=1, stable=True))


def _one_against_rest(samples: Samples, label: int) -> Samples:
    return samples[0], (samples[1] == label).float()


def _thinned(samples: Samples, negatives: int, positives: int) -> Samples:
    inputs, labels = samples
    rows = torch.cat([(labels == 0).nonzero()[:negatives, 0], (labels == 1).nonzero()[:positives, 0]])
    return inputs[rows], labels[rows]


@functools.cache
def _digits(root: Path | None) -> tuple[Samples, Samples]:
    if root is not None:
        return _parts(data.digits(root))
    generator = torch.Generator().manual_seed(0)
    patterns = nn.functional.interpolate(torch.randn(10, 1, 6, 6, generator=generator), (FRAMES, BANDS))[:, 0]
    labels = torch.arange(3000) % 10
    return _parts(Pairs(0.3 * patterns[labels] + torch.randn(3000, FRAMES, BANDS, generator=generator), labels))


@functools.cache
def _vowels(root: Path) -> tuple[Samples, Samples]:
    return _parts(data.first_vowels(root))


@functools.cache
def _slides(root: Path) -> tuple[Samples, Samples]:
    """At an eighth of their size, where a platelet is some five pixels wide, and cut into squares of ``CELL``."""
    folder, layers = root / "bccd" / "BCCD", []
    for name, path in voc.list_files(folder / "JPEGImages", (".jpg",)).items():
        annotation = voc.read_annotation(folder / "Annotations" / f"{name}.xml")
        image = voc.read_image(path, annotation)
        mask = torch.zeros(1, image.height, image.width)
        for box in annotation.boxes:
            left, top, right, bottom = map(int, box.corners)
            mask[:, top:bottom, left:right] += box.name == "Platelets"
        picture = pil_to_tensor(image).float()
        picture = (picture - picture.mean((1, 2), keepdim=True)) / 15
        layers.append(nn.functional.adaptive_avg_pool2d(torch.cat([picture, mask]), (4 * CELL, 5 * CELL)))
    random.Random(0).shuffle(layers)
    pieces = torch.stack(layers).unfold(2, CELL, CELL).unfold(3, CELL, CELL).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)
    return _parts(Pairs(pieces[:, :3], (pieces[:, 3] > 0.5).float()))
