"""Measures ``MemoryGrowthMonitor``: ``python -m benchmarks.memory {cost,forecast,quiet}``.

- cost: the CPU time in the guard's own methods, with and without loader workers, and that of one search for a leak.
- forecast: the leaking example under ``ulimit -d``. The step that each alert foretells is set against the one at which
  the unguarded run dies. It needs Linux.
- quiet: 20 epochs of each healthy example under ``Stabilizer``, in which any memory incident is a false alarm.

Every run has a process of its own, so that none inherits another's heap.
"""

import argparse
import gc
import importlib
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader, TensorDataset

from lightning_stability import MemoryGrowthMonitor
from lightning_stability.memory.guard import MemoryGuard
from lightning_stability.memory.search import take_census
from lightning_stability.tensors.devices import is_out_of_memory

MONITOR = "lightning_stability.MemoryGrowthMonitor"
# Each example's batches in an epoch, and the options that give it real data.
EXAMPLES = {
    "classification": (75, {"root": "fsdd"}),
    "speech": (50, {"speech_dir": "fsdd", "noise_dir": "noise"}),
    "sequence": (50, {"path": "cmudict/cmudict.dict"}),
    "detection": (25, {"root": "bccd/BCCD"}),
}


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def run_example(name: str, data: Path | None, arguments: list[str], cap: int | None = None) -> tuple[int, list[Any]]:
    """Fit an example, and return the steps that it finished or died at, and its memory incidents."""
    torch.set_num_threads(1)
    sys.argv[1:] = []
    main = importlib.import_module(f"examples.{name}.__main__").main
    if data is not None:
        arguments = [*arguments, *(f"--data.{option}={data / path}" for option, path in EXAMPLES[name][1].items())]
    trainers: list[Trainer] = []
    torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: (
            trainers.append(module.trainer) if isinstance(module, LightningModule) and not trainers else None
        )
    )
    if cap is not None:
        psutil.Process().rlimit(psutil.RLIMIT_DATA, (cap, psutil.RLIM_INFINITY))
    with tempfile.TemporaryDirectory() as folder:
        quiet = ["--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false"]
        common = ["fit", f"--config=examples/{name}/config.yaml", f"--trainer.default_root_dir={folder}", *quiet]
        try:
            steps = main([*common, *arguments]).trainer.global_step
        except Exception as error:
            if cap is None or not (is_out_of_memory(error) or "could not create a primitive" in str(error)):
                raise
            psutil.Process().rlimit(psutil.RLIMIT_DATA, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
            steps = trainers[0].global_step
        lines = [line for file in Path(folder).rglob("incidents.jsonl") for line in file.read_text().splitlines()]
    return steps, [incident for incident in map(json.loads, lines) if "memory" in incident["kind"]]


def quiet(data: Path | None) -> None:
    """Twenty epochs of each example, with all four guards."""
    for name, (batches, _) in EXAMPLES.items():
        options = {
            "callbacks": json.dumps([{"class_path": "lightning_stability.Stabilizer"}]),
            "max_epochs": 20,
            "max_steps": -1,
            "limit_train_batches": batches,
            "limit_val_batches": 5,
            "val_check_interval": "1.0",
            "check_val_every_n_epoch": 1,
        }
        arguments = [f"--trainer.{option}={value}" for option, value in options.items()]
        steps, incidents = in_new_process(run_example, name, data, arguments)
        print(f"RESULT {name}: {steps} steps, {len(incidents)} memory incidents", flush=True)


def forecast(data: Path | None, cap: int, seed: int) -> None:
    """The leaking example under ``ulimit -d``: where it dies unguarded, and what the monitor foretells."""
    leak = ["--model.leak=true", "--trainer.max_epochs=100", f"--seed_everything={seed}"]
    death, _ = in_new_process(run_example, "classification", data, [*leak, "--trainer.callbacks=[]"], cap)
    guarded = json.dumps([{"class_path": MONITOR, "init_args": {"near_limit": "stop"}}])
    end, incidents = in_new_process(run_example, "classification", data, [*leak, f"--trainer.callbacks={guarded}"], cap)
    print(f"RESULT unguarded: dies at step {death}; guarded: ends at step {end}")
    for incident in incidents:
        details = incident["details"]
        foretold = incident["step"] + details.get("steps_left", 0)
        outcome = f"names {details.get('path')}, foretells step {foretold} ({foretold / death - 1:+.1%})"
        print(f"RESULT {incident['action']} at step {incident['step']}: {outcome}", flush=True)


class _Regression(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def _tree(depth: int) -> list[Any]:
    """The worst case for a search: no list is long enough to be sampled."""
    return [_tree(depth - 1) for _ in range(9)] if depth else []


def cost(workers: int, steps: int = 800) -> None:
    """The thread's CPU time inside the guard's methods during a real fit, where caches are cold, and a search's."""
    torch.set_num_threads(1)
    spent = [0.0]

    def timed(method: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any) -> None:
            began = time.thread_time()
            method(*args)
            spent[0] += time.thread_time() - began

        return call

    for name in ("before_step", "before_batch", "accepted", "after_batch"):
        setattr(MemoryGuard, name, timed(getattr(MemoryGuard, name)))
    rows = torch.randn(96, 512)
    data = DataLoader(TensorDataset(*[rows.expand(steps, -1, -1)] * 2), batch_size=None, num_workers=workers)
    options: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(max_epochs=1, callbacks=[MemoryGrowthMonitor()], enable_model_summary=False, **options)
    began = time.thread_time()
    trainer.fit(_Regression(), data)
    step = (time.thread_time() - began) / steps
    print(f"RESULT {workers} workers: {spent[0] / steps * 1e6:.0f} us of a {step * 1e3:.1f} ms step", flush=True)
    if not workers:
        gc.disable()  # or building the tree takes minutes
        for label, size in (("a small module", 0), ("a tree of 5 million lists", 7)):
            vars(trainer.lightning_module)["graph"] = _tree(size)
            times = []
            for _ in range(3):
                began = time.thread_time()
                take_census(trainer, 0, on_host=True)
                times.append(time.thread_time() - began)
            print(f"RESULT a search of {label}: {statistics.median(times):.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["cost", "forecast", "quiet"])
    parser.add_argument("--data", type=Path, help="holds fsdd, noise, bccd and cmudict; without it, stand-ins are used")
    parser.add_argument("--cap-mib", type=int, default=1536)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.what == "cost":
        for workers in (0, 4):
            in_new_process(cost, workers)
    elif args.what == "forecast":
        forecast(args.data, args.cap_mib * 2**20, args.seed)
    else:
        quiet(args.data)


if __name__ == "__main__":
    main()
