"""Checks that the defaults leave healthy but awkward runs no worse off, for docs/benchmarks.md.

Each task is scored on what its user cares about. Its learning rate and length were chosen on unguarded runs alone. A
seed fixes the first weights and the batches, so a guard that does nothing gives the very same score.

An arm is within seed noise if none of its runs died, and its mean is below the unguarded mean by no more than two
standard errors of the difference between two sets of unguarded runs. Only the unguarded spread counts, so an arm cannot
excuse itself by ruining one seed. The tables also give the largest loss on any one seed.

The held-out tasks run only if --tasks names them, or with --held-out.
"""

import argparse
import itertools
import math
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from lightning.pytorch import Callback

from benchmarks.awkward import AWKWARD, HELD_OUT
from benchmarks.tables import Row, append, read, table
from benchmarks.tasks import quieten, train
from lightning_stability import AdaptiveGradientClipping, Incident, Stabilizer

PLAIN, OURS = "unguarded", "Stabilizer"
KEY = ("task", "arm", "seed")
COUNTS = ("rollbacks", "alerts", "spikes")

ARMS: dict[str, Callable[[Callable[[Incident], None]], list[Callback]]] = {
    PLAIN: lambda _: [],
    OURS: lambda on_incident: [Stabilizer(on_incident=on_incident)],
    "clipping": lambda on_incident: [AdaptiveGradientClipping(on_incident=on_incident)],
    "median": lambda on_incident: [AdaptiveGradientClipping(method="median", on_incident=on_incident)],
    "no-clipping": lambda on_incident: [Stabilizer(clipping=False, on_incident=on_incident)],
}


def run(task: str, arm: str, seed: str, data: Path | None, steps: int | None = None) -> Row:
    incidents: list[Incident] = []
    with tempfile.TemporaryDirectory() as folder:
        callbacks = ARMS[arm](incidents.append)
        outcome = train(AWKWARD[task].task, data, int(seed), steps=steps, callbacks=callbacks, default_root_dir=folder)
    scales = [1.0, *(incident.details["lr_scale"] for incident in incidents if "lr_scale" in incident.details)]
    figures = {
        "score": outcome.score,
        "rollbacks": sum(incident.action == "rollback" for incident in incidents),
        "alerts": sum(incident.action == "alert" for incident in incidents),
        "spikes": sum(incident.kind == "gradient_spike" for incident in incidents),
        "lr_scale": scales[-1],
        "clipped_share": outcome.clipped_share,
    }
    key = dict(zip(KEY, (task, arm, seed), strict=True))
    return key | {name: f"{value:.5g}" for name, value in figures.items()} | {"failure": outcome.failure}


def seed_noise(plain: Sequence[Row]) -> float:
    """Two standard errors of the difference between the means of two such sets of runs."""
    scores = _scores(plain)
    return 2 * statistics.stdev(scores) * math.sqrt(2 / len(scores)) if math.isfinite(sum(scores)) else math.nan


def within_noise(guarded: Sequence[Row], plain: Sequence[Row]) -> bool:
    """False if a run died, since its score is NaN."""
    return statistics.fmean(_scores(plain)) - statistics.fmean(_scores(guarded)) <= seed_noise(plain)


def report(rows: Iterable[Row]) -> str:
    """A Markdown table for each guarded arm, over the seeds that it shares with the unguarded one."""
    runs: defaultdict[tuple[str, str], dict[str, Row]] = defaultdict(dict)
    for row in rows:
        runs[row["task"], row["arm"]][row["seed"]] = row
    tables = []
    for arm in [arm for arm in ARMS if arm != PLAIN]:
        body = []
        for task, awkward in AWKWARD.items():
            seeds = sorted(runs[task, arm].keys() & runs[task, PLAIN].keys())
            if len(seeds) > 1:
                guarded, plain = ([runs[task, each][seed] for seed in seeds] for each in (arm, PLAIN))
                name = task + " (held out)" * (task in HELD_OUT)
                body.append([name, awkward.objective.measure, *_compared(guarded, plain)])
        header = ["Task", "Score", "Unguarded", arm, "Seed noise", "Within it", "Worst seed"]
        if body:
            tables.append(table([*header, *map(str.capitalize, COUNTS), "Lowest lr_scale"], body))
    return "\n\n".join(tables)


def _scores(runs: Sequence[Row]) -> list[float]:
    return [float(row["score"]) for row in runs]


def _compared(guarded: Sequence[Row], plain: Sequence[Row]) -> list[str]:
    changes = [ours - theirs for ours, theirs in zip(_scores(guarded), _scores(plain), strict=True)]
    return [
        *(f"{statistics.fmean(_scores(runs)):.3f}" for runs in (plain, guarded)),
        f"{seed_noise(plain):.3f}",
        "yes" if within_noise(guarded, plain) else "**no**",
        f"{min(changes):+.3f}" if math.isfinite(sum(changes)) else "died",
        *(str(sum(int(row[count]) for row in guarded)) for count in COUNTS),
        f"{min(float(row['lr_scale']) for row in guarded):.2g}",
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.awkward", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, help="holds fsdd/, bccd/ and cmudict/; without it, only print the tables")
    parser.add_argument("--results", type=Path, required=True, help="the CSV file; runs that it holds are skipped")
    parser.add_argument("--tasks", nargs="+", choices=list(AWKWARD), default=[t for t in AWKWARD if t not in HELD_OUT])
    parser.add_argument("--held-out", action="store_true", help="add the held-out tasks")
    parser.add_argument("--arms", nargs="+", choices=list(ARMS), default=[OURS], help="beside the unguarded one")
    parser.add_argument("--seeds", nargs="+", default=["0", "1", "2", "3", "4"])
    parser.add_argument("--steps", type=int, help="in place of each task's own number")
    args = parser.parse_args(arguments)
    tasks = [*args.tasks, *HELD_OUT * args.held_out]
    for key in itertools.product(tasks, [PLAIN, *args.arms], args.seeds) if args.data else ():
        if all(key != tuple(row[column] for column in KEY) for row in read(args.results)):
            append(args.results, row := run(*key, args.data, args.steps))
            print(*row.values(), flush=True)
    print(report(read(args.results)))


if __name__ == "__main__":
    quieten()
    main()
