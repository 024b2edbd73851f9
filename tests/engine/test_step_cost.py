"""What the guards add to a healthy step: Python calls, reads to the host, collectives, and writes to gradients."""

import sys

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_stability import Stabilizer
from tests.distributed.launch import on_ranks
from tests.distributed.support import fit_ddp
from tests.helpers import Net, adamw, batches, fit, fp16

# On an accelerator, each of these waits for all the work that is queued.
READS = {"item", "tolist", "numpy", "cpu", "equal", "allclose", "nonzero", "is_nonzero", "masked_select", "unique"}
READS |= {"__bool__", "__int__", "__float__", "__index__", "__format__", "__repr__", "__array__"}

STEPS, STATE_CHECK, SNAPSHOT = 52, 32, 50
SETTLED = range(17, STEPS + 1)  # the weights and optimizer state are checked more often at first

SETUPS = {
    "plain": dict,
    "accumulation": lambda: {"accumulate_grad_batches": 2},
    "scaler": lambda: {"plugins": fp16(init_scale=16.0)},
    "all, and a logger": lambda: {
        **SETUPS["accumulation"](),
        **SETUPS["scaler"](),
        "logger": CSVLogger("logs"),
        "log_every_n_steps": 5,
    },
}


class Reads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in READS
        return func(*args, **(kwargs or {}))


class Tally(Callback):
    """The reads and collectives from the start of each batch to the start of the next."""

    def __init__(self):
        self.reads, self.totals = Reads(), []

    def on_train_batch_start(self, *_):
        collectives = dist.group.WORLD._get_sequence_number_for_group() if dist.is_initialized() else 0
        self.totals.append([self.reads.count, collectives])


def added(setup, callback, run=fit, rank=0):
    """By step from 1 on: the reads and the collectives that each of its batches makes beyond an unguarded run's."""
    counts, accumulate = [], SETUPS[setup]().get("accumulate_grad_batches", 1)
    for callbacks in ([], [callback]):
        tally, module = Tally(), Net(adamw(0.001, fused=True))
        with tally.reads:
            run(module, batches(STEPS * accumulate + 1, rank), tally, *callbacks, **SETUPS[setup]())
        counts.append(torch.tensor(tally.totals).diff(dim=0))
    return dict(enumerate((counts[1] - counts[0]).view(STEPS, accumulate, 2).tolist(), 1))


def assert_one_read(steps, *, several_ranks=False, checks=True):
    for step in SETTLED:
        reads = 1 + checks * (step in (STATE_CHECK, SNAPSHOT))
        if several_ranks:  # a state check is agreed on, and so is that a snapshot succeeded
            collectives = reads + (step == SNAPSHOT)
            expected = [collectives + reads - 1, collectives]
        else:
            expected = [reads, 0]
        *accumulating, last = steps[step]
        assert last == expected and all(batch == [0, 0] for batch in accumulating), f"step {step}: {steps[step]}"


@pytest.mark.parametrize("setup", SETUPS)
def test_one_read_a_step_and_one_more_for_a_state_check(setup):
    assert_one_read(added(setup, Stabilizer()))


def test_without_rollback_there_are_no_state_checks():
    assert_one_read(added("scaler", Stabilizer(rollback=False)), checks=False)


def added_under_ddp(rank):
    return [added(setup, Stabilizer(), fit_ddp, rank) for setup in ("plain", "all, and a logger")]


def test_one_read_and_one_collective_a_step_on_two_ranks():
    for runs in on_ranks(added_under_ddp):
        for steps in runs:
            assert_one_read(steps, several_ranks=True)


def test_gradients_are_written_to_only_when_they_are_clipped():
    class Writes(Callback):
        def __init__(self):
            self.steps = []

        def on_after_backward(self, trainer, pl_module):
            self.versions = [parameter.grad._version for parameter in pl_module.parameters()]

        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            if self.versions != [parameter.grad._version for parameter in pl_module.parameters()]:
                self.steps.append(batch_idx)

    data, writes = batches(20, size=256), Writes()
    data[12][1].mul_(8)
    fit(Net(adamw(0.001)), data, writes, Stabilizer())
    assert writes.steps == [12]


def python_calls(*callbacks):
    """A step's share of the "call" events in steps 200 to 500, which have their state checks and snapshots too."""

    class Counting(Callback):
        calls = 0

        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step in (200, 500):
                sys.setprofile(self.count if trainer.global_step == 200 else None)

        def count(self, frame, event, argument):
            self.calls += event == "call"

    class Small(LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 1))

        def training_step(self, batch, batch_idx):
            loss = (self.net(batch[0]).squeeze(1) - batch[1]).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-3)

    counting = Counting()
    try:
        fit(Small(), batches(501), counting, *callbacks)
    finally:
        sys.setprofile(None)
    return counting.calls / 300


def test_python_calls_a_step():
    assert 0 < python_calls(Stabilizer()) - python_calls() <= 200
