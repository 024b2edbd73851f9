"""Trains one speech enhancer on damaged data with and without ``Stabilizer``, and shows what the guard has found."""

import argparse
import importlib.util
import io
import json
import logging
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from lightning.pytorch import Trainer, seed_everything
from soundfile import SoundFileError

from examples.speech.data import SpeechData
from examples.speech.model import SpeechEnhancer
from lightning_stability import Incident, StabilityError, Stabilizer
from lightning_stability.incidents.report.command import main as lightning_stability_command

DAMAGED = 0.03  # enough that skipping whole batches would be costly, so that salvage begins by itself
SHOWN = 3  # bad clips of each cause
NOTHING_STRUCK = "No damaged clip was drawn, so there was nothing to guard against. Try more --steps or another --seed."


@dataclass(frozen=True)
class Outcome:
    """What one run came to. ``improvement`` is the test SI-SDR over the noisy input's, in dB."""

    error: Exception | None
    steps: int
    incidents: Sequence[Incident]
    finite: bool
    improvement: float
    seconds: float
    log_dir: Path

    def count(self, action: str) -> int:
        """The steps in which the guard took this action."""
        return len({incident.step for incident in self.incidents if incident.action == action})


def train(data: SpeechData, steps: int, *, guarded: bool) -> Outcome:
    """Train from the weights that the data's seed gives, and test whatever is left at the end."""
    seed_everything(data.seed, verbose=False)
    model = SpeechEnhancer()
    incidents: list[Incident] = []
    trainer = Trainer(
        callbacks=[Stabilizer(on_incident=incidents.append)] if guarded else [],
        logger=guarded,  # which gives each guarded run a new folder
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
    except (ValueError, SoundFileError, StabilityError) as raised:
        error = raised
    seconds = time.perf_counter() - start
    finite = all(parameter.isfinite().all() for parameter in model.parameters())
    [scores] = trainer.test(model, datamodule=data, verbose=False)
    improvement, log_dir = scores["test/si_sdr_improvement"], Path(trainer.log_dir or trainer.default_root_dir)
    return Outcome(error, trainer.global_step, incidents, finite, improvement, seconds, log_dir)


def compare(outcomes: dict[str, Outcome]) -> str:
    """A table with a column for each run, and then each run's error."""
    columns = [["", "outcome", "steps", "batches salvaged", "batches skipped", "SI-SDR improvement", "training time"]]
    errors = []
    for name, run in outcomes.items():
        columns.append(
            [
                name,
                "finished" if run.error is None else "died",
                str(run.steps),
                str(run.count("salvage")),
                str(run.count("skip")),
                f"{run.improvement:+.2f} dB" if run.finite and run.error is None else "none",
                f"{run.seconds:.1f} s",
            ]
        )
        if run.error is not None:
            errors.append(f"The {name} run died of:\n{type(run.error).__name__}: {run.error}")
    rows = (f"{label:<20}" + "".join(f"{cell:>13}" for cell in cells) for label, *cells in zip(*columns, strict=True))
    return "\n\n".join(["\n".join(rows), *errors])


def first_incidents(run: Outcome) -> str:
    """The first message for each kind of fault, and for each action that was taken on it."""
    firsts: dict[tuple[str, str], str] = {}
    for incident in run.incidents:
        if incident.details.get("cause"):
            firsts.setdefault((incident.kind, incident.action), incident.message)
    return "\n".join(["The guard skips a rare bad batch whole, and salvages frequent ones:", *firsts.values()])


def bad_clips(log_dir: Path) -> str:
    """The list that the guard has written, by cause. A clip that could not be read is named by its error."""
    path = log_dir / "stability" / "bad_samples.jsonl"
    if not path.exists():
        return "No clip was listed as bad."
    samples = [json.loads(line) for line in path.read_text().splitlines()]
    by_cause: dict[str, list[str]] = {}
    for sample in samples:
        cause, _, detail = sample["cause"].partition(": ")
        by_cause.setdefault(cause, []).append(f"    index {sample['index']}: {sample['name'] or detail}")
    lines = [f"Bad clips found: {len(samples)}. They are listed in {path}"]
    for cause, clips in by_cause.items():
        lines += [f"  {cause}:", *clips[:SHOWN]]
        if len(clips) > SHOWN:
            lines.append(f"    and {len(clips) - SHOWN} more")
    return "\n".join(lines)


def write_report(log_dir: Path) -> str:
    """Run ``lightning-stability report LOG_DIR --html FILE``, and say where the page is."""
    page = log_dir / "report.html"
    arguments = ["report", str(log_dir), "--html", str(page)]
    if importlib.util.find_spec("matplotlib") is None:
        return f"For the HTML report, install matplotlib and run: lightning-stability {' '.join(arguments)}"
    with redirect_stdout(io.StringIO()):
        failed = lightning_stability_command(arguments)
    return "The HTML report could not be written." if failed else f"Open the HTML report: {page.resolve()}"


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back Lightning's tips, and the incidents, of which a few are shown at the end instead."""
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
    parser.add_argument("--steps", type=int, default=250, help="steps in each run (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="seeds weights and mixtures (default: %(default)s)")
    options = parser.parse_args(args)
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    print(f"Speech: {options.speech_dir or 'generated stand-in'}. Noise: {options.noise_dir or 'generated stand-in'}.")
    print(f"{DAMAGED:.0%} of the clips are silent, empty or truncated. The fault-free run has them undamaged.\n")
    outcomes = {}
    with _quiet():
        faulty = SpeechData(options.speech_dir, options.noise_dir, seed=options.seed, damaged=DAMAGED)
        sound = SpeechData(options.speech_dir, options.noise_dir, seed=options.seed, damaged=0.0)
        try:
            faulty.setup("fit")
        except (OSError, ValueError) as error:
            parser.error(str(error))
        runs = (("unguarded", faulty, False), ("guarded", faulty, True), ("fault-free", sound, False))
        for name, data, guarded in runs:
            print(f"Training {name} for {options.steps} steps...", flush=True)
            outcomes[name] = train(data, options.steps, guarded=guarded)
        run = outcomes["guarded"]
        findings = [first_incidents(run), bad_clips(run.log_dir)] if run.incidents else [NOTHING_STRUCK]
        print("", "\n\n".join([compare(outcomes), *findings, write_report(run.log_dir)]), sep="\n")
    return outcomes


if __name__ == "__main__":
    main()
