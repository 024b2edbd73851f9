"""Trains three examples at learning rates that are far too high, unguarded and under four kinds of guard.

The tasks are those of benchmarks.clipping. "drop-and-clip" drops non-finite gradients and sets gradient_clip_val=1.0.
The other arms have their defaults. SpikeDetection raises at a spike by design, and the run is not restarted.

A run dies if it raises or ends with weights that are not finite. A share of the gain is measured from the mean
untrained score to the mean tuned, unguarded one. Detection is noisy: its tuned seeds lie 0.1 apart. Extra steps are all
further calls of training_step, some of them forward only, and extra time is the CPU time that they add. Steps that a
rollback gives up are not made up for. There is no held-out task: the thresholds were developed on these tasks and
seeds, and on small synthetic models.
"""

import itertools
import math
import statistics
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import SpikeDetection
from torch.optim import Optimizer

from benchmarks.tables import Row, append, read, table
from benchmarks.tasks import TASKS, command_line, quieten, train, zclip_callback
from lightning_stability import Incident, Stabilizer

OURS, PLAIN, UNTRAINED = "Stabilizer", "unguarded", "untrained"
KEY = ("task", "factor", "arm", "seed")
TARGET = 0.8
DIVERGED = 0.5
"""An unguarded run has diverged if it died, or has less than this share of the tuned run's gain."""


class DropNonFinite(Callback):
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if not all(p.grad.isfinite().all() for p in pl_module.parameters() if p.grad is not None):
            optimizer.zero_grad()


ARMS: dict[str, Callable[[Callable[[Incident], None]], dict[str, Any]]] = {
    PLAIN: lambda _: {},
    "drop-and-clip": lambda _: {"callbacks": [DropNonFinite()], "gradient_clip_val": 1.0},
    "SpikeDetection": lambda _: {"callbacks": [SpikeDetection()]},
    "zclip": lambda _: {"callbacks": [zclip_callback()]},
    OURS: lambda on_incident: {"callbacks": [Stabilizer(on_incident=on_incident)]},
}


def run(task: str, factor: str, arm: str, seed: str, data: Path | None, steps: int | None) -> Row:
    incidents: list[Incident] = []
    options = {"steps": 0} if arm == UNTRAINED else {"steps": steps, **ARMS[arm](incidents.append)}
    with tempfile.TemporaryDirectory() as folder:
        outcome = train(TASKS[task], data, int(seed), lr_factor=float(factor), default_root_dir=folder, **options)
    scales = [1.0, *(incident.details["lr_scale"] for incident in incidents if "lr_scale" in incident.details)]
    figures = {
        "score": outcome.score,
        "rollbacks": sum(incident.action == "rollback" for incident in incidents),
        "lr_scale": scales[-1],
        "extra_steps": outcome.extra_steps,
        "extra_time": outcome.extra_time,
    }
    key = dict(zip(KEY, (task, factor, arm, seed), strict=True))
    return key | {name: f"{value:.4g}" for name, value in figures.items()} | {"failure": outcome.failure}


def report(rows: Iterable[Row]) -> str:
    """Markdown: every score, and then ``Stabilizer`` against its targets."""
    found = {tuple(row[column] for column in KEY): row for row in rows}
    cells = sorted({(list(TASKS).index(task), float(factor), task, factor) for task, factor, _, _ in found})
    seeds = sorted({seed for *_, seed in found}, key=int)

    def mean_score(task: str, factor: str, arm: str) -> float:
        runs = [found[key] for seed in seeds if (key := (task, factor, arm, seed)) in found]
        return statistics.fmean(float(run["score"]) for run in runs) if runs else math.nan

    def share(row: Row) -> float:
        untrained = mean_score(row["task"], "0", UNTRAINED)
        return (float(row["score"]) - untrained) / (mean_score(row["task"], "1", PLAIN) - untrained or math.nan)

    def each(task: str, factor: str, arm: str, entry: Callable[[Row], str]) -> str:
        return ", ".join(entry(found[key]) for seed in seeds if (key := (task, factor, arm, seed)) in found)

    def score(row: Row) -> str:
        return "died" if row["failure"] else f"{float(row['score']):.2f}"

    def gain(row: Row) -> str:
        plain = found.get((row["task"], row["factor"], PLAIN, row["seed"]))
        missed = plain is not None and not share(plain) >= DIVERGED and not share(row) >= TARGET
        return "died" if row["failure"] else f"{share(row):.0%}{' (missed)' * missed}"

    columns: dict[str, tuple[str, Callable[[Row], str]]] = {
        "Unguarded diverges": (PLAIN, lambda row: "no" if share(row) >= DIVERGED else "yes"),
        "Share of the tuned gain": (OURS, gain),
        "Rollbacks": (OURS, lambda row: row["rollbacks"]),
        "Final learning rate over the tuned one": (
            OURS,
            lambda row: f"{float(row['factor']) * float(row['lr_scale']):.2g}",
        ),
        "Extra steps": (OURS, lambda row: f"{float(row['extra_steps']):.0%}"),
        "Extra time": (OURS, lambda row: f"{float(row['extra_time']):.0%}"),
    }
    scores, verdicts = [], []
    for *_, task, factor in cells:
        if factor == "0":
            scores.append([f"{task}, {UNTRAINED}", each(task, factor, UNTRAINED, score), *[""] * (len(ARMS) - 1)])
            continue
        scores.append([f"{task}, {factor}x", *(each(task, factor, arm, score) for arm in ARMS)])
        verdicts.append([f"{task}, {factor}x", *(each(task, factor, *column) for column in columns.values())])
    return f"{table(['', *ARMS], scores)}\n\n{table(['', *columns], verdicts)}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = command_line("recovery", __doc__, list(ARMS))
    parser.add_argument("--factors", nargs="+", type=int, default=[1, 10, 50, 200], help="times the tuned rate")
    args = parser.parse_args(arguments)
    conditions = [(0, UNTRAINED), *itertools.product(args.factors, args.arms)]
    for task, (factor, arm), seed in () if args.report else itertools.product(args.tasks, conditions, args.seeds):
        key = task, str(factor), arm, str(seed)
        known = any(key == tuple(row[column] for column in KEY) for row in read(args.results))
        if not known and (factor != 1 or arm in (PLAIN, OURS)):
            append(args.results, row := run(*key, args.data, args.steps))
            print(*row.values(), flush=True)
    print(report(read(args.results)))


if __name__ == "__main__":
    quieten()
    torch.set_flush_denormal(True)  # diverged runs are full of such numbers, and would take many times as long
    main()
