"""Trains small tasks at 1 to 1,000 times their tuned learning rate, for docs/benchmarks.md.

The tasks are in `small_tasks/`: a few seconds each, on real data. Each one's learning rate was tuned, unguarded, on a
grid of half decades. A run's gain is its score less that of a model which ignores its input, and its share is that over
the tuned runs' mean gain. The thresholds were developed on all but the held-out tasks, which serve only as a check.
The `lora` task needs `pip install transformers peft`, and downloads distilgpt2.
"""

import argparse
import itertools
import math
import statistics
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from lightning.pytorch import Callback

from benchmarks.small_tasks import HELD_OUT, SMALL_TASKS
from benchmarks.tables import Row, append, read, table
from benchmarks.tasks import quieten, train
from lightning_stability import Incident, NaNRollback, Stabilizer

PLAIN, OURS, BLIND = "unguarded", "Stabilizer", "no-replay"
KEY = ("task", "factor", "arm", "seed")
FACTORS = (1, 3, 10, 30, 100, 1000)
RUINED, RECOVERED, FLOOR = 0.5, 0.9, 0.7  # shares of the tuned gain

ARMS: dict[str, Callable[[Callable[[Incident], None]], list[Callback]]] = {
    PLAIN: lambda _: [],
    OURS: lambda on_incident: [Stabilizer(on_incident=on_incident)],
    BLIND: lambda on_incident: [Stabilizer(rollback=NaNRollback(replay=False), on_incident=on_incident)],
}


def run(task: str, factor: str, arm: str, seed: str, data: Path, steps: int | None = None) -> Row:
    incidents: list[Incident] = []
    with tempfile.TemporaryDirectory() as folder:
        options = {"steps": steps, "callbacks": ARMS[arm](incidents.append), "default_root_dir": folder}
        outcome = train(SMALL_TASKS[task], data, int(seed), lr_factor=float(factor), **options)  # type: ignore[arg-type]
    scales = [1.0, *(incident.details["lr_scale"] for incident in incidents if "lr_scale" in incident.details)]
    figures = {
        "gain": outcome.score,
        "rollbacks": sum(incident.action == "rollback" for incident in incidents),
        "alerts": sum(incident.action == "alert" for incident in incidents),
        "lr_scale": scales[-1],
        "extra_steps": outcome.extra_steps,
    }
    key = dict(zip(KEY, (task, factor, arm, seed), strict=True))
    return key | {name: f"{value:.4g}" for name, value in figures.items()} | {"failure": outcome.failure}


class Results:
    def __init__(self, rows: Iterable[Row]) -> None:
        self.rows = {tuple(row[column] for column in KEY): row for row in rows}

    def runs(self, arm: str, tasks: Sequence[str], factors: Sequence[int] = FACTORS) -> list[Row]:
        rows = (row for _, row in sorted(self.rows.items()) if row["arm"] == arm)
        return [row for row in rows if row["task"] in tasks and int(row["factor"]) in factors]

    def share(self, row: Row) -> float:
        """Of the tuned runs' mean gain. A run that died, or does worse than ignoring its input, has none."""
        tuned = statistics.fmean(float(run["gain"]) for run in self.runs(PLAIN, [row["task"]], [1]))
        share = float(row["gain"]) / (tuned or math.nan)
        return share if share > 0 else 0.0

    def unguarded(self, row: Row) -> float:
        return self.share(self.rows[row["task"], row["factor"], PLAIN, row["seed"]])

    def totals(self, arm: str, tasks: Sequence[str]) -> list[str]:
        ruined = [self.share(row) for row in self.runs(arm, tasks) if self.unguarded(row) < RUINED]
        tuned, tripled = self.runs(arm, tasks, [1]), self.runs(arm, tasks, [3])
        disturbed = sum((row["rollbacks"], row["alerts"], row["lr_scale"]) != ("0", "0", "1") for row in tuned)
        return [
            str(len(ruined)),
            str(sum(share >= RECOVERED for share in ruined)),
            str(sum(share < FLOOR for share in ruined)),
            f"{min(ruined, default=math.nan):.2f}",
            f"{disturbed} of {len(tuned)}",
            f"{min((self.share(row) - self.unguarded(row) for row in tripled), default=math.nan):+.2f}",
        ]

    def cell(self, task: str, factor: int) -> str:
        shares = [[self.share(row) for row in self.runs(arm, [task], [factor])] for arm in (PLAIN, OURS)]
        return " → ".join(f"{statistics.fmean(each):.2f}" for each in shares if each)


def report(rows: Iterable[Row]) -> str:
    """Markdown: the totals, and then each task's mean share, unguarded and guarded."""
    results = Results(rows)
    groups = {"Development": [task for task in SMALL_TASKS if task not in HELD_OUT], "Held out": HELD_OUT}
    totals = [
        [f"{group}, {arm}", *results.totals(arm, tasks)]
        for arm in (OURS, BLIND)
        for group, tasks in groups.items()
        if results.runs(arm, tasks)
    ]
    header = [
        "",
        "Ruined unguarded",
        f"Reach {RECOVERED}",
        f"Under {FLOOR}",
        "Worst",
        "Incidents at 1x",
        "Worst change at 3x",
    ]
    cells = [
        [task + " (held out)" * (task in HELD_OUT), *(results.cell(task, factor) for factor in FACTORS)]
        for task in SMALL_TASKS
        if results.runs(PLAIN, [task])
    ]
    return f"{table(header, totals)}\n\n{table(['', *(f'{factor}x' for factor in FACTORS)], cells)}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.sweep", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, help="holds fsdd/, bccd/ and cmudict/; without it, only print the tables")
    parser.add_argument("--results", type=Path, required=True, help="the CSV file; runs that it holds are skipped")
    parser.add_argument("--tasks", nargs="+", choices=list(SMALL_TASKS), default=list(SMALL_TASKS))
    parser.add_argument("--arms", nargs="+", choices=[OURS, BLIND], default=[OURS], help="beside the unguarded one")
    parser.add_argument("--factors", nargs="+", type=int, choices=FACTORS, default=FACTORS)
    parser.add_argument("--seeds", nargs="+", default=["0", "1", "2"])
    parser.add_argument("--steps", type=int, help="in place of each task's own number")
    args = parser.parse_args(arguments)
    factors = map(str, sorted({1, *args.factors}))
    for key in itertools.product(args.tasks, factors, [PLAIN, *args.arms], args.seeds) if args.data else ():
        if key not in Results(read(args.results)).rows:
            append(args.results, row := run(*key, args.data, args.steps))
            print(*row.values(), flush=True)
    print(report(read(args.results)))


if __name__ == "__main__":
    quieten()
    torch.set_flush_denormal(True)  # diverged runs are full of such numbers, and would take many times as long
    main()
