"""Trains one speech enhancer with and without ``Stabilizer`` and prints the outcomes side by side."""

import argparse
import logging
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from lightning.pytorch import Trainer, seed_everything

from examples.speech.data import SpeechData
from examples.speech.model import SpeechEnhancer
from lightning_stability import Incident, StabilityError, Stabilizer


@dataclass(frozen=True)
class Outcome:
    """What one run came to. ``improvement`` is the test SI-SDR over the noisy input's, in dB."""

    error: Exception | None
    steps: int
    incidents: Sequence[Incident]
    finite: bool
    improvement: float
    seconds: float


def train(data: SpeechData, steps: int, *, guarded: bool) -> Outcome:
    """Train from the weights that the data's seed gives, and test whatever is left at the end."""
    seed_everything(data.seed, verbose=False)
    model = SpeechEnhancer()
    incidents: list[Incident] = []
    trainer = Trainer(
        callbacks=[Stabilizer(on_incident=incidents.append)] if guarded else [],
        max_steps=steps,
        accelerator="cpu",
        default_root_dir="runs/demo",
        limit_val_batches=0,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    error = None
    start = time.perf_counter()
    try:
        trainer.fit(model, datamodule=data)
    except (ValueError, StabilityError) as raised:
        error = raised
    seconds = time.perf_counter() - start
    finite = all(parameter.isfinite().all() for parameter in model.parameters())
    [scores] = trainer.test(model, datamodule=data, verbose=False)
    return Outcome(error, trainer.global_step, incidents, finite, scores["test/si_sdr_improvement"], seconds)


def report(outcomes: dict[str, Outcome]) -> str:
    """A table with a column for each run, then each run's error and first incident."""
    columns = [["", "outcome", "steps", "batches skipped", "weights", "SI-SDR improvement", "training time"]]
    notes = []
    for name, run in outcomes.items():
        columns.append(
            [
                name,
                "finished" if run.error is None else "died",
                str(run.steps),
                str(sum(incident.action == "skip" for incident in run.incidents)),
                "finite" if run.finite else "NaN",
                f"{run.improvement:+.2f} dB" if run.finite else "none",
                f"{run.seconds:.1f} s",
            ]
        )
        if run.error is not None:
            notes.append(f"The {name} run died of:\n{type(run.error).__name__}: {run.error}")
        if run.incidents:
            notes.append(f"The {name} run's first incident:\n{run.incidents[0].message}")
    if not notes:
        notes.append("No crop was silent, so there was nothing to guard against. Try more --steps or another --seed.")
    rows = (f"{label:<20}" + "".join(f"{cell:>13}" for cell in cells) for label, *cells in zip(*columns, strict=True))
    return "\n\n".join(["\n".join(rows), *notes])


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back Lightning's tips, and the incidents, which the report shows instead."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            yield
    finally:
        logging.disable(previous)


def main(args: Sequence[str] | None = None) -> dict[str, Outcome]:
    parser = argparse.ArgumentParser(prog="python -m examples.speech.demo", description=__doc__)
    parser.add_argument("--speech-dir", help="a folder of clean speech (default: a generated stand-in)")
    parser.add_argument("--noise-dir", help="a folder of noise (default: a generated stand-in)")
    parser.add_argument("--steps", type=int, default=300, help="steps in each run (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="seeds weights and mixtures (default: %(default)s)")
    options = parser.parse_args(args)
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    print(f"Speech: {options.speech_dir or 'generated stand-in'}. Noise: {options.noise_dir or 'generated stand-in'}.")
    print("Now and then a random crop is silent, which gives NaN gradients. The fault-free run redraws such crops.\n")
    outcomes = {}
    with _quiet():
        faulty = SpeechData(options.speech_dir, options.noise_dir, seed=options.seed)
        sound = SpeechData(options.speech_dir, options.noise_dir, seed=options.seed, redraw_silent=True)
        try:
            faulty.setup("fit")
        except (OSError, ValueError) as error:
            parser.error(str(error))
        runs = (("unguarded", faulty, False), ("guarded", faulty, True), ("fault-free", sound, False))
        for name, data, guarded in runs:
            print(f"Training {name} for {options.steps} steps...", flush=True)
            outcomes[name] = train(data, options.steps, guarded=guarded)
    print(f"\n{report(outcomes)}")
    return outcomes


if __name__ == "__main__":
    main()
