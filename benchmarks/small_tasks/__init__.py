"""Tasks of a few seconds each, on real data. Run one with ``benchmarks.tasks.train``; its score is its gain."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks.small_tasks import data
from benchmarks.small_tasks.data import BANDS, CELL, FRAMES, LENGTH, LETTERS, PHONEMES, SYMBOLS
from benchmarks.small_tasks.learners import Autoencoder, Classifier, Diffusion, LanguageModel, Learner, Recipe
from benchmarks.small_tasks.networks import (
    AdaptedLanguageModel,
    Denoiser,
    Recurrent,
    Transformer,
    convolutional,
    perceptron,
)
from benchmarks.tasks import Task

_SGD = partial(torch.optim.SGD, momentum=0.9)
ADAM, SGD = Recipe(torch.optim.Adam), Recipe(_SGD)
WARM_ADAM, WARM_SGD = Recipe(torch.optim.AdamW, warm_up=30), Recipe(_SGD, warm_up=30)


def _task(
    load: Any, learner: type[Learner], net: Callable[[Any], nn.Module], recipe: Recipe, lr: float, steps: int = 400
) -> Task:
    return Task("gain", lr, steps, load, lambda pairs, lr: learner(net(pairs), recipe, lr))


SMALL_TASKS = {
    "perceptron": _task(data.digits, Classifier, lambda _: perceptron(FRAMES * BANDS, 96, 96, 96, 10), ADAM, 3e-3),
    "perceptron-sgd": _task(
        data.first_vowels,
        Classifier,
        lambda _: nn.Sequential(nn.Embedding(LETTERS, 16), *perceptron(16 * LENGTH, 96, 96, PHONEMES)),
        SGD,
        0.05,
        600,
    ),
    "convolutional": _task(data.digits, Classifier, lambda _: convolutional(norm=False), WARM_ADAM, 1e-2),
    "batch-norm-sgd": _task(data.digits, Classifier, lambda _: convolutional(norm=True), WARM_SGD, 0.1),
    "post-norm": _task(
        data.first_vowels,
        Classifier,
        lambda _: Transformer(nn.Embedding(LETTERS, 48), PHONEMES, pre_norm=False),
        ADAM,
        3e-3,
    ),
    "post-norm-language": _task(
        data.spellings,
        LanguageModel,
        lambda _: Transformer(nn.Embedding(SYMBOLS, 48), SYMBOLS, pre_norm=False, causal=True, dropout=0.1),
        WARM_ADAM,
        5e-3,
    ),
    "pre-norm-language": _task(
        data.pronunciations,
        LanguageModel,
        lambda _: Transformer(nn.Embedding(SYMBOLS, 48), SYMBOLS, pre_norm=True, causal=True, depth=2),
        ADAM,
        1e-2,
    ),
    "gru": _task(
        data.digits, Classifier, lambda _: Recurrent(nn.Identity(), nn.GRU(BANDS, 48, batch_first=True), 10), ADAM, 1e-2
    ),
    "autoencoder": _task(
        data.cells,
        Autoencoder,
        lambda _: nn.Sequential(perceptron(3 * CELL**2, 96, 64, 32), perceptron(16, 64, 96, 3 * CELL**2)),
        ADAM,
        3e-3,
    ),
    "lora": _task(data.Lines, LanguageModel, lambda lines: AdaptedLanguageModel(lines.vocabulary), ADAM, 3e-3, 150),
    "post-norm-sgd": _task(
        data.last_sounds,
        Classifier,
        lambda _: Transformer(nn.Embedding(LETTERS, 48), PHONEMES, pre_norm=False, depth=2, dropout=0.1),
        WARM_SGD,
        0.1,
    ),
    "lstm-language": _task(
        data.pronunciations,
        LanguageModel,
        lambda _: Recurrent(nn.Embedding(SYMBOLS, 32), nn.LSTM(32, 64, 2, batch_first=True), SYMBOLS, causal=True),
        ADAM,
        2e-2,
    ),
    "diffusion": _task(data.cells, Diffusion, lambda _: Denoiser(), WARM_ADAM, 3e-2, 300),
}
HELD_OUT = ("post-norm-sgd", "lstm-language", "diffusion")
"""No rule or threshold was chosen on these."""
