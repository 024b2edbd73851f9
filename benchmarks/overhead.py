"""Measures total step time under each way to guard a run, and prints the tables of docs/benchmark-overhead.md.

Needs Linux. New results replace those of the same workload and number of ranks in the CSV file.
"""

import argparse
import csv
import dataclasses
import gc
import logging
import math
import statistics
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch._dynamo  # or each process would import it with its first optimizer

from benchmarks.arms import ARMS, baseline
from benchmarks.relay import CLOCKS, race
from benchmarks.workloads import WORKLOADS, Workload

COLUMNS = ("workload", "ranks", "arm", "steps", "ms", "ratio", "error", "above_clip", "above_clip_error", "failure")
OURS, CLIP = "Stabilizer", "gradient_clip_val"

Row = dict[str, str]


def ratio(turns: Sequence[float], base: Sequence[float]) -> tuple[float, float]:
    """The ratio of the total times, and two standard errors of it, from the rounds taken as pairs."""
    value = sum(turns) / sum(base)
    residuals = [turn - value * other for turn, other in zip(turns, base, strict=True)]
    return value, 2 * statistics.stdev(residuals) * math.sqrt(len(base)) / sum(base)


def measure(name: str, workload: Workload, arms: list[str], ranks: int, data: Path | None, clock: str) -> Iterator[Row]:
    torch.manual_seed(0)
    run = workload.build(data)
    gc.collect()
    turns, failures = race(run, workload, arms, ranks, clock)
    steps = workload.steps * workload.repeats
    for arm in arms:
        row = dict.fromkeys(COLUMNS, "") | {"workload": name, "ranks": str(ranks), "arm": arm}
        if arm in failures:
            yield row | {"failure": failures[arm]}
            continue
        figures = [sum(turns[arm]) / steps * 1e3, *ratio(turns[arm], turns[baseline(arm)])]
        if arm == OURS and CLIP in turns:
            figures += ratio([ours - clip for ours, clip in zip(turns[OURS], turns[CLIP], strict=True)], turns["bare"])
        yield row | {"steps": str(steps)} | dict(zip(COLUMNS[4:], (f"{x:.4f}" for x in figures), strict=False))


def verdict(row: Row) -> str:
    """``Stabilizer``'s figure against its target. A gap that is smaller than its error decides nothing."""
    if WORKLOADS[row["workload"]].example:
        what, value, error, most = "above bare", float(row["ratio"]) - 1, float(row["error"]), 0.02
    else:
        most = 0.1 if row["workload"] == "toy" else 0.0
        what, value, error = f"above `{CLIP}`", float(row["above_clip"]), float(row["above_clip_error"])
    outcome = ("met" if value <= most else "**missed**") + (", within the error" if abs(value - most) < error else "")
    return (
        f"| {row['workload']} | {row['ranks']} | at most {most:.2f} {what} | {value:+.3f} ± {error:.3f} | {outcome} |"
    )


def report(rows: Sequence[Row]) -> str:
    """Markdown: the ratios for each number of ranks, then the targets."""

    def cell(row: Row | None) -> str:
        if row is None or row["failure"]:
            return "" if row is None else "fails"
        if row["arm"] == "bare":
            return f"{float(row['ms']):.3g} ms"
        return f"{float(row['ratio']):.3f} ± {float(row['error']):.3f}"

    lines = []
    for ranks in sorted({row["ranks"] for row in rows}):
        found = {(row["arm"], row["workload"]): row for row in rows if row["ranks"] == ranks}
        names = [name for name in WORKLOADS if ("bare", name) in found]
        lines += [f"| Ranks: {ranks} | {' | '.join(names)} |", "| --- " * (len(names) + 1) + "|"]
        for arm in ARMS:
            if any(cells := [cell(found.get((arm, name))) for name in names]):
                lines.append(f"| {arm} | {' | '.join(cells)} |")
        lines.append("")
    lines += ["| Workload | Ranks | Target | Measured | |", "| --- " * 5 + "|"]
    return "\n".join([*lines, *(verdict(row) for row in rows if row["above_clip"])])


def read(path: Path) -> list[Row]:
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def store(path: Path, new: list[Row]) -> None:
    def place(row: Row) -> tuple[str, int]:
        return row["ranks"], list(WORKLOADS).index(row["workload"])

    rows = sorted([*(row for row in read(path) if place(row) != place(new[0])), *new], key=place)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="holds fsdd, noise, bccd and cmudict; without it, stand-ins are used")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results" / "overhead.csv")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS), help="none only prints")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine, on one rank")
    for size in ("steps", "warm_up", "repeats"):
        parser.add_argument(f"--{size.replace('_', '-')}", type=int, help="in place of the workload's own")
    args = parser.parse_args(arguments)
    torch.set_num_threads(1)
    arms = [arm for arm in ARMS if arm in args.arms or arm in map(baseline, args.arms) or arm == "bare"]
    sizes = {size: value for size in ("steps", "warm_up", "repeats") if (value := getattr(args, size))}
    for ranks in args.ranks:
        for name in args.workloads:
            workload = dataclasses.replace(WORKLOADS[name], **sizes)
            store(args.results, list(measure(name, workload, arms, ranks, args.data, args.clock)))
    print(report(read(args.results)))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    main()
