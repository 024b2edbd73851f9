"""Healthy but awkward tasks, of a few seconds each. Run one with ``benchmarks.tasks.train``."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.awkward import data
from benchmarks.awkward.data import FEATURES
from benchmarks.awkward.objectives import (
    CLASSES,
    GROWING_WEIGHT,
    LEVER,
    MASKS,
    POISSON,
    POLICY,
    SECOND_TERM,
    SQUARES,
    VALUES,
    Objective,
    Pursuer,
    detection,
    with_rare_question,
)
from benchmarks.small_tasks import ADAM, SGD, WARM_ADAM, WARM_SGD
from benchmarks.small_tasks.data import BANDS, FRAMES, LENGTH, LETTERS, PHONEMES
from benchmarks.small_tasks.learners import Recipe
from benchmarks.small_tasks.networks import perceptron
from benchmarks.tasks import Task


@dataclass(frozen=True)
class Awkward:
    load: Any
    net: Callable[[], nn.Module]
    objective: Objective
    recipe: Recipe
    lr: float
    steps: int

    @property
    def task(self) -> Task:
        def build(pairs: object, lr: float) -> Pursuer:
            return Pursuer(self.net(), self.recipe, lr, self.objective)

        return Task("gain", self.lr, self.steps, self.load, build)


def _convolutions() -> nn.Module:
    layers = nn.Conv2d(1, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()
    return nn.Sequential(nn.Unflatten(1, (1, -1)), *layers, *perceptron(32 * FRAMES * BANDS // 16, 1))


def _pooled() -> nn.Module:
    layers = nn.Conv1d(FRAMES, 32, 5, padding=2), nn.ReLU(), nn.Conv1d(32, 32, 5, padding=2), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), *perceptron(32, 10))


def _listener(outputs: int) -> nn.Module:
    return perceptron(FRAMES * BANDS, 48, outputs)


def _reader(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Embedding(LETTERS, 16), *perceptron(16 * LENGTH, 64, outputs))


def _tabular() -> nn.Module:
    return perceptron(FEATURES, 32, 1)


def _tanh() -> nn.Module:
    return nn.Sequential(nn.Linear(FEATURES, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))


def _uniform_policy() -> nn.Module:
    """Over 200 actions, with the small head that is usual in PPO."""
    head = nn.Linear(32, 200)
    nn.init.orthogonal_(head.weight, 0.01)
    nn.init.zeros_(head.bias)
    return nn.Sequential(nn.Linear(FEATURES, 32), nn.Tanh(), head)


def _spotter() -> nn.Module:
    layers = nn.Conv2d(3, 12, 4, 2, 1), nn.GELU(), nn.Conv2d(12, 12, 3, padding=1)
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), *perceptron(12, 1))


def _segmenter() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 12, 5, padding=2), nn.GELU(), nn.Conv2d(12, 1, 5, padding=2))


def _grouped(own: slice, own_lr: float) -> Recipe:
    """AdamW, with these parameters in a second group."""

    def optimizer(parameters: Iterable[Tensor], lr: float) -> torch.optim.Optimizer:
        rest = list(parameters)
        apart = rest[own]
        del rest[own]
        groups: list[dict[str, Any]] = [{"params": rest}, {"params": apart, "lr": own_lr}]
        return torch.optim.AdamW(groups, lr)

    return Recipe(optimizer)


_ADAMW, _PLAIN_SGD = Recipe(torch.optim.AdamW), Recipe(torch.optim.SGD)
_FAST_HEAD, _FAST_EMBEDDING = _grouped(slice(-2, None), 1.0), _grouped(slice(1), 0.3)
_one, _ten, _twelve = (partial(_listener, outputs) for outputs in (1, 10, 12))
_word, _sound, _sound_and_flag = (partial(_reader, outputs) for outputs in (1, PHONEMES, PHONEMES + 2))

AWKWARD = {
    # Rare classes.
    "wake-word": Awkward(data.wake_word, _convolutions, detection(), _ADAMW, 1e-3, 590),
    "wake-word-weighted": Awkward(data.wake_word, _convolutions, detection(62, recall=True), _ADAMW, 1e-3, 590),
    "wake-word-late": Awkward(data.late_wake_word, _one, detection(), ADAM, 1e-3, 780),
    "one-in-100": Awkward(data.rare_ending, _word, detection(), ADAM, 3e-3, 1600),
    "one-in-100-weighted": Awkward(data.rare_ending, _word, detection(800), ADAM, 1e-3, 1600),
    "one-in-100-sgd": Awkward(
        partial(data.wake_word, digit=6, positives=5, batch_size=4),
        _one,
        detection(20, recall=True),
        _PLAIN_SGD,
        3e-3,
        1400,
    ),
    "platelets": Awkward(data.rare_platelets, _spotter, detection(30), WARM_ADAM, 5e-3, 1000),
    "long-tail": Awkward(data.long_tail, _ten, CLASSES, WARM_SGD, 0.02, 800),
    # Heavy-tailed, zero-inflated and unnormalised targets.
    "band-power": Awkward(data.band_power, _one, SQUARES, WARM_ADAM, 3e-3, 900),
    "claims": Awkward(data.claims, _tabular, SQUARES, WARM_ADAM, 5e-3, 1000),
    "rare-claims": Awkward(partial(data.claims, batch_size=2), _tabular, SQUARES, WARM_ADAM, 5e-3, 2000),
    "counts": Awkward(data.counts, _tabular, POISSON, WARM_ADAM, 1e-2, 1600),
    "offset-targets": Awkward(data.offset_targets, _tanh, SQUARES, ADAM, 0.02, 2000),
    "hertz": Awkward(data.centroid, _one, SQUARES, ADAM, 1e-2, 800),
    # Tiny batches.
    "batch-of-1": Awkward(partial(data.digits, batch_size=1), _ten, CLASSES, WARM_SGD, 2e-3, 1500),
    "batch-of-2": Awkward(partial(data.vowels, batch_size=2), _sound, CLASSES, WARM_ADAM, 5e-3, 1200),
    # A rare task among several, tiny objects and sparse rewards.
    "rare-task": Awkward(data.vowel_and_length, _sound_and_flag, with_rare_question(PHONEMES, 3), ADAM, 3e-3, 1200),
    "faint-task": Awkward(
        partial(data.vowel_and_length, one_in=800), _sound_and_flag, with_rare_question(PHONEMES, 1), ADAM, 3e-3, 1200
    ),
    "rare-task-sgd": Awkward(data.digit_and_parity, _twelve, with_rare_question(10, 3), WARM_SGD, 3e-3, 1000),
    "tiny-objects": Awkward(data.platelet_masks, _segmenter, MASKS, WARM_ADAM, 1e-2, 800),
    "sparse-reward": Awkward(data.digits, _ten, POLICY, ADAM, 1e-3, 1000),
    "one-lever": Awkward(partial(data.claims, batch_size=4), _uniform_policy, LEVER, ADAM, 1e-2, 800),
    "sparse-values": Awkward(data.digits, _ten, VALUES, WARM_ADAM, 1e-3, 1200),
    # Groups with very different rates.
    "fast-head": Awkward(data.digits, _pooled, CLASSES, _FAST_HEAD, 2e-3, 590),
    "fast-embedding": Awkward(data.vowels, _sound, CLASSES, _FAST_EMBEDDING, 3e-4, 600),
    # Losses that rise by design.
    "second-term": Awkward(data.digits, _twelve, SECOND_TERM, ADAM, 1e-3, 500),
    "growing-weight": Awkward(data.digits, _ten, GROWING_WEIGHT, SGD, 0.01, 600),
    "curriculum": Awkward(data.noisier_digits, _ten, CLASSES, ADAM, 1e-3, 640),
}
HELD_OUT = ("platelets", "counts", "rare-task-sgd", "sparse-values")
"""No rule or threshold was chosen on these."""
