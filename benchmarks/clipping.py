"""Compares ways to clip gradients on the three examples, and prints the tables of docs/benchmark-clipping.md.

Each result is appended to a CSV file as it comes, and runs that the file already holds are skipped.
"""

import argparse
import csv
import itertools
import json
import logging
import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.tasks import TASKS, Outcome, train
from lightning_stability import AdaptiveGradientClipping

DEFAULT = "median"
ARMS = ("none", "fixed-1.0", "zclip-package", DEFAULT, "autoclip", "zclip", "agc", "adagc")
CONDITIONS: dict[str, dict[str, Any]] = {"good": {}, "high": {"lr_factor": 15}, "outliers": {"outlier_share": 0.04}}
KEY = ("task", "condition", "arm", "seed")
COLUMNS = (*KEY, "score", "final_loss", "clipped_share", "failure")

Row = dict[str, str]
Cell = Mapping[str, Sequence[Row]]  # one task under one condition: each arm's runs


def trainer_options(arm: str) -> dict[str, Any]:
    if arm == "none":
        return {}
    if arm == "fixed-1.0":
        return {"gradient_clip_val": 1.0}
    if arm == "zclip-package":
        from zclip import ZClipLightningCallback  # type: ignore[import-untyped]

        return {"callbacks": [ZClipLightningCallback()]}
    return {"callbacks": [AdaptiveGradientClipping(method=arm)]}  # type: ignore[arg-type]


def read(path: Path) -> list[Row]:
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def append(path: Path, key: Sequence[str], outcome: Outcome) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figures = (f"{value:.5g}" for value in (outcome.score, outcome.final_loss, outcome.clipped_share))
    with path.open("a", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        if not file.tell():
            writer.writerow(COLUMNS)
        writer.writerow([*key, *figures, outcome.failure])


def shortfall(scores: Sequence[float], best: Sequence[float]) -> tuple[float, float]:
    """How far the mean of ``scores`` is below that of ``best``, and seed noise: two standard errors of that gap."""
    variance = sum(statistics.variance(runs) / len(runs) for runs in (scores, best))
    return statistics.fmean(best) - statistics.fmean(scores), 2 * math.sqrt(variance)


def report(rows: Iterable[Row]) -> str:
    """Markdown tables of the scores, the default against the best arm, the final losses and the clipped shares."""
    found: defaultdict[tuple[str, str], defaultdict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        found[row["task"], row["condition"]][row["arm"]].append(row)
    cells = {", ".join(key): found[key] for key in itertools.product(TASKS, CONDITIONS) if key in found}
    arms = [arm for arm in ARMS if any(arm in cell for cell in cells.values())]

    def by_arm(entry: Callable[[Cell, str], str]) -> str:
        body = [[name, *(entry(cell, arm) if arm in cell else "" for arm in arms)] for name, cell in cells.items()]
        return _table(["", *arms], body)

    verdicts = [[name, *_verdict(cell)] for name, cell in cells.items()]
    tables = {
        "Test score": by_arm(_score),
        "The default against the best arm": _table(["", "Best arm", "Gap", "Seed noise", "Within noise"], verdicts),
        "Final training loss": by_arm(lambda cell, arm: _mean(cell[arm], "final_loss", "#.3g")),
        "Share of steps clipped": by_arm(lambda cell, arm: _mean(cell[arm], "clipped_share", ".1%")),
    }
    return "\n\n".join(f"### {title}\n\n{table}" for title, table in tables.items())


def _values(runs: Sequence[Row], column: str = "score") -> list[float]:
    return [float(run[column]) for run in runs if not run["failure"]]


def _best(cell: Cell) -> str | None:
    """The arm with the highest mean, of those in which no run died."""
    alive = [arm for arm, runs in cell.items() if not any(run["failure"] for run in runs)]
    return max(alive, key=lambda arm: statistics.fmean(_values(cell[arm])), default=None)


def _mean(runs: Sequence[Row], column: str, form: str) -> str:
    values = _values(runs, column)
    return format(statistics.fmean(values), form) if values else "died"


def _score(cell: Cell, arm: str) -> str:
    scores, count = _values(cell[arm]), len(cell[arm])
    if len(scores) < count:
        return f"{count - len(scores)} of {count} died" + (f" (rest {statistics.fmean(scores):.3f})" if scores else "")
    text = f"{statistics.fmean(scores):.3f}" + (f" ± {statistics.stdev(scores):.3f}" if count > 1 else "")
    return f"**{text}**" if arm == _best(cell) else text


def _verdict(cell: Cell) -> list[str]:
    best, runs = _best(cell), cell.get(DEFAULT, ())
    if any(run["failure"] for run in runs):
        return [best or "", "", "", "**no**: it died"]
    if best is None or min(len(runs), len(cell[best])) < 2:
        return [best or "", "", "", "too few runs"]
    gap, noise = shortfall(_values(runs), _values(cell[best]))
    return [best, f"{gap:.4f}", f"{noise:.4f}", "yes" if gap <= noise else "**no**"]


def _table(header: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *body))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.clipping", description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path, help="the folder that holds fsdd/, noise/, bccd/ and cmudict/")
    source.add_argument("--stand-in", action="store_true", help="train on generated data")
    source.add_argument("--report", action="store_true", help="train nothing; print the tables")
    parser.add_argument("--results", type=Path, required=True, help="the CSV file; use one for each --data and --steps")
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--conditions", nargs="+", choices=list(CONDITIONS), default=list(CONDITIONS))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, help="in place of each task's own number")
    parser.add_argument("--traces", type=Path, help="a folder for each run's norms, before and after clipping")
    args = parser.parse_args(arguments)
    if args.report and not args.results.exists():
        parser.error(f"{args.results} does not exist")

    plan = () if args.report else itertools.product(args.tasks, args.conditions, args.arms, map(str, args.seeds))
    for key in plan:
        if any(key == tuple(row[column] for column in KEY) for row in read(args.results)):
            continue
        task, condition, arm, seed = key
        options = CONDITIONS[condition] | trainer_options(arm)
        outcome = train(TASKS[task], args.data, int(seed), steps=args.steps, **options)
        append(args.results, key, outcome)
        if args.traces:
            args.traces.mkdir(parents=True, exist_ok=True)
            trace = {"norms": outcome.norms, "applied_norms": outcome.applied_norms}
            (args.traces / f"{'_'.join(key)}.json").write_text(json.dumps(trace))
        print(*key, outcome.failure or f"{outcome.score:.4f}", f"({outcome.seconds:.0f} s)", flush=True)
    print(report(read(args.results)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning_stability"):
        logging.getLogger(name).setLevel(logging.ERROR)
    main()
