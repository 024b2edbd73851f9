"""Resumes runs at too high a learning rate from steps before their rollback, as if they had been killed there.

Small tasks train under Stabilizer() on seed 0. A new Trainer resumes each checkpoint, with and without the snapshot
beside it. Scores are shares of the gain at the tuned learning rate. The table gives their median, and the worst in
brackets. The results replace the CSV file.
"""

import argparse
import shutil
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything

from benchmarks.relay import QUIET
from benchmarks.small_tasks import SMALL_TASKS
from benchmarks.tables import Row, append, read, table
from benchmarks.tasks import quieten
from lightning_stability import Incident, Stabilizer

CASES = ("perceptron:10", "perceptron:30", "perceptron-sgd:10", "convolutional:10", "autoencoder:10")
_LATEST = 200  # step for a checkpoint


class _Saves(Callback):
    """Until the first rollback."""

    def __init__(self, folder: Path, incidents: list[Incident]) -> None:
        self._folder, self._incidents = folder, incidents
        self.paths: dict[int, Path] = {}

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        step, over = trainer.global_step, any(incident.action == "rollback" for incident in self._incidents)
        if step <= _LATEST and not over:
            trainer.save_checkpoint(self.paths.setdefault(step, self._folder / str(step) / "last.ckpt"))


def runs(case: str, root: Path, kills: int, folder: Path) -> Iterator[Row]:
    name, factor = case.split(":")
    task, incidents = SMALL_TASKS[name], list[Incident]()
    data = task.load(root)

    def gain(factor: float, *callbacks: Callback, path: Path | None = None) -> float:
        seed_everything(0, verbose=False)
        incidents.clear()
        model, guards = task.build(data, task.lr * factor), Stabilizer(on_incident=incidents.append)
        trainer = Trainer(**QUIET, max_steps=task.steps, default_root_dir=folder, callbacks=[guards, *callbacks])
        trainer.fit(model, datamodule=data, ckpt_path=path)
        return trainer.test(model, datamodule=data, verbose=False)[0][task.metric]

    def row(arm: str, step: int, score: float) -> Row:
        events = " ".join(f"{each.kind}:{each.action}" for each in incidents if each.action in ("rollback", "alert"))
        return {"case": case, "arm": arm, "killed_at": str(step), "share": f"{score / tuned:.3f}", "incidents": events}

    tuned, saves = gain(1), _Saves(folder, incidents)
    yield row("never killed", 0, gain(float(factor), saves))
    paths = list(saves.paths.items())[:: -(len(saves.paths) // kills or 1)][:kills][::-1]
    for step, path in paths:
        yield row("resumed", step, gain(float(factor), path=path))
    for step, path in paths:
        shutil.rmtree(path.with_name("stability"), ignore_errors=True)
        yield row("without the snapshot", step, gain(float(factor), path=path))


def report(rows: Sequence[Row]) -> str:
    body = []
    for case, group in groupby(rows, itemgetter("case")):
        whole, *arms = ([float(row["share"]) for row in arm] for _, arm in groupby(group, itemgetter("arm")))
        cells = [f"{statistics.median(arm):.2f} ({min(arm):.2f})" for arm in arms]
        body.append([f"{case.replace(':', ' at ')}x", f"{whole[0]:.2f}", str(len(arms[0]) if arms else 0), *cells])
    return table(["Run", "Never killed", "Kills", "Resumed", "Resumed without the snapshot"], body)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.kills", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, help="holds fsdd/ and cmudict/; without it, only print the table")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results" / "kills.csv")
    parser.add_argument("--cases", nargs="+", default=CASES, help="a small task, and the factor on its learning rate")
    parser.add_argument("--kills", type=int, default=5, help="for each case, spread evenly up to its rollback")
    args = parser.parse_args(arguments)
    if args.data:
        args.results.unlink(missing_ok=True)
    for case in args.cases if args.data else ():
        with tempfile.TemporaryDirectory() as folder:
            for row in runs(case, args.data, args.kills, Path(folder)):
                append(args.results, row)
    print(report(read(args.results)))


if __name__ == "__main__":
    quieten()
    torch.set_flush_denormal(True)  # diverged runs are full of such numbers, and would take many times as long
    main()
