"""Meets each kind of fault under every pair of strategy, precision, compilation, optimizer and accumulation.

The reference is an unguarded, eager run in one process, with the same precision and optimizer, on the good samples. It
accumulates the batches that the ranks share out. The exit status is 1 if any run fails.
"""

import argparse
import contextlib
import itertools
import math
import random
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from benchmarks.ranks import Ranks
from benchmarks.tasks import quieten
from lightning_stability import Incident, NaNRollback, Stabilizer

CHOICES: dict[str, tuple[Any, ...]] = {
    "strategy": ("single", "ddp", "fsdp2"),
    "precision": ("32-true", "bf16-mixed", "16-mixed"),
    "compiler": ("eager", "aot_eager", "inductor"),
    "optimizer": ("plain", "fused", "8-bit"),
    "accumulate": (1, 2),
}
# What must be done about each fault.
ACTIONS = {
    "none": set[str](),
    "nan_batch": {"skip"},
    "nan_row": {"salvage"},
    "no_room": {"split"},
    "nan_weight": {"rollback"},
    "high_rate": {"rollback"},
}

_ROWS, _WIDTH, _HIDDEN, _CLASSES = 8, 32, 256, 4  # 8-bit optimizers leave smaller layers alone
_RATE, _TOO_HIGH = 3e-3, 300
_FEW_STEPS, _MANY_STEPS, _BAD_STEP = 6, 120, 3
_EXACT, _ROUNDED = 1e-3, 0.05  # of the way that the weights have gone: in full precision, and with 16 or 8 bits
_LEAST_GAIN = 0.9  # of the reference's, after a rollback


class Setup(NamedTuple):
    strategy: str
    precision: str
    compiler: str
    optimizer: str
    accumulate: int

    @property
    def ranks(self) -> int:
        return 1 if self.strategy == "single" else 2

    @property
    def name(self) -> str:
        return "/".join(map(str, self))


class Run(NamedTuple):
    setup: Setup
    fault: str
    guarded: bool = True


@dataclass
class Outcome:
    error: str = ""
    weights: dict[str, Tensor] = field(default_factory=dict)
    incidents: list[tuple[str, bool]] = field(default_factory=list)  # each action, and whether trials were made for it


def covering(seed: int) -> list[Setup]:
    """Setups in which each two choices meet. Each is the one that adds the most pairs."""

    def pairs(setup: Setup) -> set[object]:
        return set(itertools.combinations(enumerate(setup), 2))

    setups = list(itertools.starmap(Setup, itertools.product(*CHOICES.values())))
    random.Random(seed).shuffle(setups)
    missing, chosen = set[object]().union(*map(pairs, setups)), list[Setup]()
    while missing:
        chosen.append(max(setups, key=lambda setup: len(pairs(setup) & missing)))
        missing -= pairs(chosen[-1])
    return sorted(chosen)


def network() -> nn.Sequential:
    torch.manual_seed(0)
    layers = nn.Linear(_WIDTH, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, _CLASSES)
    return nn.Sequential(*layers)


def samples(count: int, seed: int) -> tuple[Tensor, Tensor]:
    x = torch.randn(count, _WIDTH, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :_CLASSES].argmax(1)


class Classifier(LightningModule):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.setup_of_run, self.fault = run.setup, run.fault if run.guarded else "none"
        self.net = network()

    def configure_model(self) -> None:
        if self.setup_of_run.strategy == "fsdp2":
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])  # type: ignore[index]
        if (compiler := self.setup_of_run.compiler) != "eager":
            self.net.compile(backend=compiler)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        logits = self.net(batch[0])
        if self.fault == "no_room" and self.global_rank == 0 and self.global_step >= _BAD_STEP and len(logits) > 3:
            torch.empty(2**46)
        return nn.functional.cross_entropy(logits, batch[1])

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self.fault == "nan_weight" and self.global_step == _BAD_STEP:
            self.fault = "none"
            with torch.no_grad():
                next(self.parameters()).mul_(math.nan)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        kind, rate = self.setup_of_run.optimizer, _RATE * (_TOO_HIGH if self.fault == "high_rate" else 1)
        if kind != "8-bit":
            return torch.optim.AdamW(self.parameters(), rate, eps=1e-3, fused=kind == "fused")
        from torchao.optim import AdamW8bit

        optimizer: torch.optim.Optimizer = AdamW8bit(self.parameters(), rate, eps=1e-3)
        return optimizer


def _loader(run: Run, rank: int, batches_in_a_step: int) -> DataLoader[Any]:
    """A bad sample is in the first batch of its step. The reference goes without it, or without that step."""
    steps = _MANY_STEPS if "rollback" in ACTIONS[run.fault] else _FEW_STEPS
    x, y = samples(steps * batches_in_a_step * _ROWS, seed=1)
    batches, bad = torch.arange(len(x)).view(-1, _ROWS).tolist(), _BAD_STEP * batches_in_a_step
    if run.fault in ("nan_batch", "nan_row"):
        x[batches[bad][2], 0] = math.nan
    if run.fault == "nan_row" and not run.guarded:
        del batches[bad][2]
    if run.fault == "nan_batch" and not run.guarded:
        del batches[bad : bad + batches_in_a_step]
    own = batches[rank :: run.setup.ranks] if run.guarded else batches
    return DataLoader(list(zip(x, y, strict=True)), batch_sampler=own)  # type: ignore[arg-type]


def _trainer_options(setup: Setup) -> dict[str, Any]:
    options: dict[str, Any] = {"accumulate_grad_batches": setup.accumulate, "devices": setup.ranks}
    if setup.strategy != "single":
        sharded = setup.strategy == "fsdp2"
        options["strategy"] = ModelParallelStrategy(2, 1) if sharded else DDPStrategy()
    if setup.precision == "16-mixed":  # which Lightning would turn into bf16 on a CPU
        return options | {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 1024))]}
    return options | {"precision": setup.precision}


def fit(run: Run, rank: int = 0) -> Outcome:
    setup, incidents = run.setup, list[Incident]()
    data = _loader(run, rank, setup.accumulate * setup.ranks)
    rollback = NaNRollback(salvage="always" if run.fault == "nan_row" else "never")
    callbacks: Any = [Stabilizer(clipping=False, rollback=rollback, on_incident=incidents.append)] * run.guarded
    if not run.guarded:
        setup = setup._replace(strategy="single", compiler="eager", accumulate=setup.accumulate * setup.ranks)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    options: dict[str, Any] = {**_trainer_options(setup), **quiet, "use_distributed_sampler": False}
    module = Classifier(run._replace(setup=setup))
    torch.compiler.reset()
    try:
        with tempfile.TemporaryDirectory() as folder:
            Trainer(accelerator="cpu", max_epochs=1, default_root_dir=folder, callbacks=callbacks, **options).fit(
                module, data
            )
    except Exception:
        return Outcome(traceback.format_exc())
    weights = {name: getattr(value, "full_tensor", value.clone)() for name, value in module.net.state_dict().items()}
    return Outcome("", weights, [(each.action, bool(each.details.get("trial_steps"))) for each in incidents])


def _gain(weights: dict[str, Tensor]) -> float:
    (net := network()).load_state_dict(weights)
    x, y = samples(2048, seed=2)
    return float((net(x).argmax(1) == y).float().mean()) - 1 / _CLASSES


def _distance(one: dict[str, Tensor], other: dict[str, Tensor]) -> float:
    return math.hypot(*(float((one[name] - other[name]).norm()) for name in one))


def verdict(run: Run, outcomes: list[Outcome], reference: Outcome) -> tuple[bool, str]:
    """Whether the run has passed, and its figure or what went wrong."""
    if error := reference.error or max((outcome.error for outcome in outcomes), key=len):
        return False, error
    found, wanted = outcomes[0], ACTIONS[run.fault]
    if ({action for action, _ in found.incidents} - ({"rescale"} if "rollback" in wanted else set())) != wanted:
        return False, f"its incidents are {found.incidents}"
    if run.fault == "high_rate" and not any(tried for _, tried in found.incidents):
        return False, "no trial was made"
    if any(_distance(found.weights, other.weights) for other in outcomes):
        return False, "the ranks differ"
    if "rollback" in wanted:
        share = _gain(found.weights) / _gain(reference.weights)
        return share >= _LEAST_GAIN, f"{share:.2f} of the gain"
    off = _distance(found.weights, reference.weights) / _distance(network().state_dict(), reference.weights)
    exact = run.setup.precision == "32-true" and run.setup.optimizer != "8-bit"
    return off <= (_EXACT if exact else _ROUNDED), f"{off:.1e} off"


def judge_all(runs: Sequence[Run]) -> Iterator[tuple[Run, bool, str]]:
    with contextlib.closing(Ranks(2, fit, Outcome, timeout=900)) as on_two_ranks:
        for run in runs:
            outcomes = on_two_ranks(run) if run.setup.ranks > 1 else [fit(run)]
            yield run, *verdict(run, outcomes, fit(run._replace(guarded=False)))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.combinations", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="only these; patterns such as 'ddp/*/nan_row' work")
    parser.add_argument("--seed", type=int, default=0, help="of the choice of setups")
    args = parser.parse_args(arguments)
    runs = [Run(setup, fault) for setup in covering(args.seed) for fault in ACTIONS]
    runs = [run for run in runs if any(fnmatchcase(f"{run.setup.name}/{run.fault}", name) for name in args.names)]
    failed = 0
    for run, passed, words in judge_all(runs):
        print("ok  " if passed else "FAIL", f"{run.setup.name}/{run.fault}: {words}", flush=True)
        failed += not passed
    print(f"{len(runs) - failed} of {len(runs)} runs passed.")
    return int(bool(failed))


if __name__ == "__main__":
    quieten()
    sys.exit(main())
