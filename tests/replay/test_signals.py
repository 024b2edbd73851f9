"""A checkpoint holds the run's real state, wherever the main thread is when it is asked for."""

import signal

import pytest
import torch
from lightning.pytorch import Callback

from lightning_stability import NaNRollback
from lightning_stability.replay import signals
from tests.distributed.launch import on_ranks
from tests.distributed.support import fit_ddp
from tests.helpers import Net, actions, assert_identical, batches, finite, fit, guard, sgd, spoiled

NUMBER = signal.SIGTERM if not hasattr(signal, "SIGUSR1") else signal.SIGUSR1


class Saver(Callback):
    """Saves on a signal, as Lightning does under SLURM, and keeps the weights after each step."""

    def __init__(self):
        self.weights = {}

    def on_train_start(self, trainer, pl_module):
        self.handler = lambda *_: trainer.save_checkpoint("signal.ckpt")
        signal.signal(NUMBER, self.handler)

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.weights[trainer.global_step] = {name: t.clone() for name, t in pl_module.state_dict().items()}


@pytest.fixture
def saver():
    before = signal.getsignal(NUMBER)
    yield Saver()
    signal.signal(NUMBER, before)


class Interrupted(Net):
    """Acts once, in the middle of the `nth` step that is run again."""

    def __init__(self, act, nth, **options):
        super().__init__(**options)
        self.seen = set()
        calls = []  # out of the reach of a savepoint
        self.again = lambda: calls.append(None) or (len(calls) == nth + 1 and act(self))

    def training_step(self, batch, batch_idx):
        output = super().training_step(batch, batch_idx)
        if batch_idx in self.seen:
            self.again()
        self.seen.add(batch_idx)
        return output


ACTS = {
    "signal": lambda module: signal.raise_signal(NUMBER),
    "the step itself": lambda module: module.trainer.save_checkpoint("signal.ckpt"),
}


def assert_real_state(saver):
    saved = torch.load("signal.ckpt")
    assert_identical(dict(saved["state_dict"]), saver.weights[saved["global_step"]])
    assert "NaNRollback" in saved["callbacks"]
    return saved


@pytest.mark.parametrize("act", ACTS)
def test_checkpoint_in_a_trial(act, saver):
    callback, incidents = guard()
    fit(Interrupted(ACTS[act], 14, optimizer=sgd(3.0)), batches(30), callback, saver)
    assert any(incident.details.get("trial_steps") for incident in incidents)
    assert_real_state(saver)


def test_checkpoint_in_a_replay(saver):
    data = spoiled(spoiled(batches(6), [3]), [3], part=1)
    fit(Interrupted(ACTS["signal"], 0), data, NaNRollback(), saver)
    assert assert_real_state(saver)["global_step"] == 4


def test_trials_give_way_to_a_signal_that_has_waited_long(saver, monkeypatch):
    monkeypatch.setattr(signals, "_PATIENCE_SECONDS", -1.0)
    callback, incidents = guard()
    fit(Interrupted(ACTS["signal"], 14, optimizer=sgd(3.0)), batches(14), callback, saver)
    assert "Trials could not tell" in incidents[1].message
    assert_real_state(saver)


def test_checkpoint_in_the_middle_of_a_bad_batch_costs_no_rollback(saver):
    class Signalled(Net):
        def loss(self, prediction, target):
            if self.global_step == 3:
                signal.raise_signal(NUMBER)
            return super().loss(prediction, target)

    callback, incidents = guard()
    fit(Signalled(), spoiled(batches(6), [3]), callback, saver)
    assert actions(incidents) == ["skip"] and finite(torch.load("signal.ckpt")["state_dict"])


def signal_finds_ranks_in_different_places(rank):
    class Signalled(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 3 and rank == 1:
                signal.raise_signal(NUMBER)

        def loss(self, prediction, target):
            if self.trainer.fit_loop.epoch_loop.batch_idx == 3 and rank == 0:
                signal.raise_signal(NUMBER)
            return super().loss(prediction, target)

    return fit_ddp(
        Signalled(norm=False), batches(6, rank), NaNRollback(), Saver(), accumulate_grad_batches=2
    ).global_step


def test_checkpoint_while_one_rank_is_in_a_batch_and_the_other_is_not():
    assert on_ranks(signal_finds_ranks_in_different_places, timeout=40) == [3, 3]
    assert torch.load("signal.ckpt")["global_step"] == 1
