"""Trains the audio classifier under a real memory limit: unguarded, skipping, splitting, and in smaller batches.

A fit is 6 epochs over 2,400 spoken digits, in a process of its own. Its room is how far the limit of `ulimit -d` lies
above the process's size after a warm-up step. With 80 MiB some batches fit whole, and with 40 MiB hardly any do. The
heap fragments differently in each run.

Splitting and skipping are MemoryGrowthMonitor with split_batches on and off. Smaller batches "by hand" are unguarded,
and accumulate to 64. The best of them is the fastest that finishes with all seeds. The model has BatchNorm, so splits
change its updates as smaller batches do. oneDNN is off in all arms, since its kernels for ever new shapes fill the
limit even with batches of 8.

Times are means of the runs that finished, and one fit's time varies by about 10%. All runs take about 20 minutes.
"""

import argparse
import itertools
import math
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything

from benchmarks.memory import in_new_process
from benchmarks.tables import Row, append, read, table
from benchmarks.tasks import quieten
from examples.classification.data import ClipData, Clips
from examples.classification.model import AudioClassifier
from lightning_stability import MemoryGrowthMonitor

UNCAPPED, BY_HAND = "uncapped", "by hand"
KEY = ("room_mib", "arm", "batch_size", "seed")
BATCH_SIZE, EPOCHS = 64, 6

ARMS: dict[str, Callable[[], list[Callback]]] = {
    UNCAPPED: list,
    "unguarded": list,
    "skipping": lambda: [MemoryGrowthMonitor(split_batches=False)],
    "splitting": lambda: [MemoryGrowthMonitor()],
    BY_HAND: list,
}


class Trained(Callback):
    """Counts the samples of the steps that changed the weights, in the same way whatever guards the run."""

    def __init__(self) -> None:
        self.samples = self._waiting = 0
        self._before = torch.empty(0)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._before = list(pl_module.parameters())[-1].detach().clone()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, _: Any, batch: Clips, *__: Any) -> None:
        self._waiting += len(batch.labels)
        if not trainer.fit_loop._should_accumulate():
            self.samples += self._waiting * (not torch.equal(self._before, list(pl_module.parameters())[-1]))
            self._waiting = 0


def _trainer(folder: str, **options: Any) -> Trainer:
    quiet: dict[str, Any] = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(accelerator="cpu", default_root_dir=folder, enable_checkpointing=False, **quiet, **options)


def run(key: Sequence[str], root: Path | None, epochs: int = EPOCHS) -> Row:
    """In a process of its own. The limit leaves ``room_mib`` above its size after a fit on two clips."""
    room, arm, batch_size, seed = key
    quieten()
    # Its kernels for ever new shapes would fill the limit at any batch size.
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    data, trained, process = ClipData(root and root / "fsdd", 2), Trained(), psutil.Process()
    with tempfile.TemporaryDirectory() as folder:
        warm_up = _trainer(folder, max_steps=1, callbacks=[MemoryGrowthMonitor()])
        warm_up.fit(AudioClassifier(), datamodule=data)
        seed_everything(int(seed), verbose=False)
        model, data.batch_size, failure, accuracy = AudioClassifier(), int(batch_size), "", math.nan
        options = {"max_epochs": epochs, "accumulate_grad_batches": round(BATCH_SIZE / data.batch_size)}
        trainer = _trainer(folder, callbacks=[trained, *ARMS[arm]()], **options)
        if arm != UNCAPPED:
            process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + int(room) * 2**20, psutil.RLIM_INFINITY))
        started = time.process_time()
        try:
            trainer.fit(model, datamodule=data)
        except Exception as error:
            traceback.print_exc(-3)
            failure = f"{type(error).__name__} at step {trainer.global_step}"
        seconds = time.process_time() - started
        process.rlimit(psutil.RLIMIT_DATA, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
        if not failure:
            data.batch_size = BATCH_SIZE
            accuracy = _trainer(folder).test(model, datamodule=data, verbose=False)[0]["test/accuracy"]
    return dict(zip(KEY, key, strict=True)) | {
        "accuracy": f"{accuracy:.4g}",
        "samples": str(trained.samples),
        "of": str(epochs * len(data.splits["train"])),
        "cpu_seconds": f"{seconds:.4g}",
        "failure": failure,
    }


def _place(row: Row) -> tuple[float, ...]:
    room = math.inf if row["arm"] == UNCAPPED else int(row["room_mib"])
    return -room, list(ARMS).index(row["arm"]), -int(row["batch_size"]), int(row["seed"])


def report(rows: Iterable[Row]) -> str:
    """Markdown: a line for each limit, arm and batch size, with a figure for each seed."""
    cells: dict[tuple[str, ...], list[Row]] = {}
    for row in sorted(rows, key=_place):
        cells.setdefault(tuple(row[column] for column in KEY[:3]), []).append(row)
    times = {
        cell: statistics.fmean(float(row["cpu_seconds"]) for row in runs)
        for cell, runs in cells.items()
        if not any(row["failure"] for row in runs)
    }
    body = []
    for cell, runs in cells.items():
        best = min((seconds for other, seconds in times.items() if other[:2] == (cell[0], BY_HAND)), default=None)
        body.append(
            [
                *cell,
                ", ".join(row["failure"] or f"{float(row['accuracy']):.1%}" for row in runs),
                ", ".join(f"{int(row['samples']) / int(row['of']):.0%}" for row in runs),
                f"{times[cell]:.1f}" if cell in times else "-",
                f"{times[cell] / best:.2f}x" if cell in times and best else "-",
            ]
        )
    header = ["Room, MiB", "Arm", "Batch size", "Test accuracy", "Samples trained on", "CPU s", "Over the best by hand"]
    return table(header, body)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.micro_batches",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--data", type=Path, help="the folder that holds fsdd/; without it, generated data")
    source.add_argument("--report", action="store_true", help="train nothing; print the table")
    parser.add_argument("--results", type=Path, required=True, help="the CSV file; runs that it holds are skipped")
    parser.add_argument("--rooms", nargs="+", type=int, default=[80, 40], help="in MiB")
    parser.add_argument("--arms", nargs="+", choices=list(ARMS), default=list(ARMS))
    parser.add_argument("--by-hand", nargs="+", type=int, default=[32, 16, 8], help="batch sizes")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    args = parser.parse_args(arguments)
    known = {tuple(row[column] for column in KEY) for row in read(args.results)}
    for seed, room, arm in () if args.report else itertools.product(args.seeds, args.rooms, args.arms):
        for size in args.by_hand if arm == BY_HAND else [BATCH_SIZE]:
            if (key := ("-" if arm == UNCAPPED else str(room), arm, str(size), str(seed))) not in known:
                known.add(key)
                append(args.results, row := in_new_process(run, key, args.data, args.epochs))
                print(*row.values(), flush=True)
    print(report(read(args.results)))


if __name__ == "__main__":
    main()
