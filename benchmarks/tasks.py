"""The three examples as benchmark tasks: how each is built, corrupted, trained and scored."""

import argparse
import copy
import functools
import logging
import math
import random
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer, seed_everything

from examples.detection.data import VOCDataModule
from examples.detection.model import Detector
from examples.sequence.data import FIRST_SYMBOL, PronunciationDataModule
from examples.sequence.model import Transcriber
from examples.speech.data import SpeechData
from examples.speech.model import SpeechEnhancer

FINAL_STEPS = 20


@dataclass(frozen=True)
class Task:
    """A model and its data, with a tuned learning rate and a number of steps.

    Attributes:
        metric: The logged test metric. Higher is better.
        load: Reads the data from under a root folder; ``None`` gives stand-in data.
        build: Makes the model, given the data and a rate.
        corrupt: Turns a batch into an outlier, in place.
    """

    metric: str
    lr: float
    steps: int
    load: Callable[[Path | None], LightningDataModule]
    build: Callable[[Any, float], LightningModule]
    corrupt: Callable[[Any], None] = lambda batch: None


@dataclass(frozen=True)
class Outcome:
    """How a run went.

    Attributes:
        score: The task's test metric; NaN if the run died.
        final_loss: The mean training loss of the last ``FINAL_STEPS`` uncorrupted batches; NaN if the run died.
        norms: Each step's gradient norm, after the backward pass.
        applied_norms: The same, as the optimizer used it.
        extra_steps: Calls of ``training_step`` beyond one for each batch, as a share of the batches.
        extra_time: What the batches with such calls took beyond the usual CPU time, as a share of the rest of the fit.
        failure: Why the run died; empty if it did not.
    """

    score: float
    final_loss: float
    norms: list[float]
    applied_norms: list[float]
    seconds: float
    extra_steps: float
    extra_time: float
    failure: str

    @property
    def clipped_share(self) -> float:
        clipped = [after < norm * (1 - 1e-5) for norm, after in zip(self.norms, self.applied_norms, strict=False)]
        return statistics.fmean(clipped) if clipped else 0.0


def _load_speech(root: Path | None) -> SpeechData:
    data = SpeechData(root and root / "fsdd", root and root / "noise", redraw_silent=True, seed=0)
    data.setup("fit")
    return data


def _load_detection(root: Path | None) -> VOCDataModule:
    return VOCDataModule(root and root / "bccd" / "BCCD")


def _load_sequence(root: Path | None) -> PronunciationDataModule:
    return PronunciationDataModule(root and root / "cmudict" / "cmudict.dict")


def _leave_as_integers(batch: Any) -> None:
    """16-bit samples that were never divided down to [-1, 1]."""
    for waveforms in (batch["noisy"], batch["clean"]):
        waveforms.mul_(32768)


def _leave_boxes_unresized(batch: Any) -> None:
    """Boxes in the pixels of BCCD's 640-wide originals, on images resized to 256."""
    for target in batch[1]:
        target["boxes"] = target["boxes"] * 2.5  # a new tensor: the old one is in the data set's cache


def _shift_phoneme_table(batch: Any) -> None:
    """Phonemes numbered by a table that is off by one."""
    _, phonemes = batch
    phonemes[phonemes > FIRST_SYMBOL] -= 1


TASKS = {
    "speech": Task(
        metric="test/si_sdr_improvement",
        lr=2e-3,
        steps=400,
        load=_load_speech,
        build=lambda data, lr: SpeechEnhancer(lr=lr),
        corrupt=_leave_as_integers,
    ),
    "detection": Task(
        metric="test_map_50",
        lr=0.02,
        steps=200,
        load=_load_detection,
        build=lambda data, lr: Detector(data.num_classes, lr=lr),
        corrupt=_leave_boxes_unresized,
    ),
    "sequence": Task(
        metric="test_accuracy",
        lr=0.6,
        steps=600,
        load=_load_sequence,
        build=lambda data, lr: Transcriber(data.num_letters, data.num_phonemes, lr=lr),
        corrupt=_shift_phoneme_table,
    ),
}


def train(
    task: Task,
    root: Path | None,
    seed: int,
    *,
    lr_factor: float = 1.0,
    outlier_share: float = 0.0,
    steps: int | None = None,
    callbacks: Sequence[Callback] = (),
    **trainer_options: Any,
) -> Outcome:
    """Train once on the CPU, and test. A run dies if fitting raises or leaves a weight that is not finite.

    The seed fixes the first weights, the batches and which of them are corrupted, whatever the callbacks.
    """
    steps = task.steps if steps is None else steps
    data = copy.copy(_load_once(task.load, root))
    data.seed = seed  # type: ignore[attr-defined]
    seed_everything(seed, verbose=False)
    model = task.build(data, task.lr * lr_factor)
    probe = _Probe(task.corrupt, outliers=set(random.Random(seed).sample(range(steps), round(outlier_share * steps))))
    counter = _CallCounter(model)
    trainer = Trainer(
        accelerator="cpu",
        max_steps=steps,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[probe, counter, *callbacks],
        **trainer_options,
    )
    started = time.perf_counter()
    try:
        trainer.fit(model, datamodule=data)
        finite = all(value.isfinite().all() for value in model.state_dict().values())
        failure = "" if finite else "weights not finite"
    except Exception as error:
        if not probe.norms:  # a mistake in the set-up, not a result
            raise
        failure = f"{type(error).__name__} at step {trainer.global_step}"
    score = loss = math.nan
    if not failure:
        score = trainer.test(model, datamodule=data, verbose=False)[0][task.metric]
        loss = statistics.fmean(probe.losses[-FINAL_STEPS:] or [math.nan])
    seconds = time.perf_counter() - started
    return Outcome(score, loss, probe.norms, probe.applied_norms, seconds, *counter.extras(), failure)


def zclip_callback() -> Callback:
    from zclip import ZClipLightningCallback  # type: ignore[import-untyped]

    callback: Callback = ZClipLightningCallback()
    return callback


def command_line(name: str, description: str, arms: Sequence[str]) -> argparse.ArgumentParser:
    """The arguments of a benchmark that appends each result to a CSV file, and skips the runs that are in it."""
    parser = argparse.ArgumentParser(
        prog=f"python -m benchmarks.{name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path, help="the folder that holds fsdd/, noise/, bccd/ and cmudict/")
    source.add_argument("--stand-in", action="store_true", help="train on generated data")
    source.add_argument("--report", action="store_true", help="train nothing; print the tables")
    parser.add_argument("--results", type=Path, required=True, help="the CSV file; runs that it holds are skipped")
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--arms", nargs="+", choices=arms, default=arms)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, help="in place of each task's own number")
    return parser


def quieten() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning_stability"):
        logging.getLogger(name).setLevel(logging.ERROR)


@functools.cache
def _load_once(load: Callable[[Path | None], LightningDataModule], root: Path | None) -> LightningDataModule:
    return load(root)


class _Probe(Callback):
    """Corrupts the chosen batches, and measures each step in the same way whatever does the clipping."""

    def __init__(self, corrupt: Callable[[Any], None], outliers: set[int]) -> None:
        self._corrupt, self._outliers = corrupt, outliers
        self._index = -1
        self.losses: list[float] = []
        self.norms: list[float] = []
        self.applied_norms: list[float] = []

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._index += 1
        if self._index in self._outliers:
            self._corrupt(batch)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.norms.append(_gradient_norm(pl_module))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.applied_norms.append(_gradient_norm(pl_module))
        if outputs and self._index not in self._outliers:
            self.losses.append(float(outputs["loss"]))


class _CallCounter(Callback):
    """Counts the calls of ``training_step`` in each batch, and the CPU time since the batch before."""

    def __init__(self, module: LightningModule) -> None:
        self._batches: list[tuple[int, float]] = []
        self._calls, self._since = 0, 0.0
        training_step = module.training_step

        @functools.wraps(training_step)
        def counted(*args: Any) -> Any:
            self._calls += 1
            return training_step(*args)

        vars(module)["training_step"] = counted

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since = time.process_time()

    def on_train_batch_end(self, *_: Any) -> None:
        now = time.process_time()
        self._batches.append((self._calls, now - self._since))
        self._calls, self._since = 0, now

    def extras(self) -> tuple[float, float]:
        if not self._batches:
            return 0.0, 0.0
        calls, seconds = zip(*self._batches, strict=True)
        usual = statistics.median(seconds)
        extra = sum(each - usual for count, each in self._batches if count > 1)
        return sum(calls) / len(calls) - 1, extra / (sum(seconds) - extra)


def _gradient_norm(module: LightningModule) -> float:
    return float(torch.nn.utils.get_total_norm([p.grad for p in module.parameters() if p.grad is not None]))
