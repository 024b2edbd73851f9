"""The list of bad samples holds all that a checkpoint knows, however the process ends."""

import os
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_stability import NaNRollback
from lightning_stability.incidents import lines
from lightning_stability.incidents.report.run import read_run
from tests.distributed.launch import CONTEXT
from tests.helpers import After, Net, fit
from tests.salvage.support import Rows

BAD = list(range(3, 96, 8))  # one in each of the first twelve batches of twenty


def train(*callbacks, **options):
    loader = DataLoader(Rows(160, dict.fromkeys(BAD, OSError("unreadable"))), batch_size=8)
    return fit(Net(), loader, NaNRollback(), *callbacks, **options)


def listed():
    return {each.sample.index: each.count for each in read_run(".").samples}


def exit_code(function):
    """Of a process of its own, which is ended if it hangs."""
    process = CONTEXT.Process(target=function, args=(os.getcwd(),))
    process.start()
    process.join(90)
    code = process.exitcode
    process.kill()
    return code


def killed_after_a_checkpoint(folder):
    os.chdir(folder)
    saver = ModelCheckpoint(".", "saved", every_n_train_steps=14)
    train(saver, After([16], lambda *_: os.kill(os.getpid(), signal.SIGKILL)), enable_checkpointing=True)


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
def test_killed_resumed_and_finished():
    assert exit_code(killed_after_a_checkpoint) == -signal.SIGKILL
    known = torch.load("saved.ckpt", weights_only=True)["callbacks"]["NaNRollback"]["samples"]["failures"]
    assert listed() == known == dict.fromkeys(BAD, 1)
    assert train(ckpt_path="saved.ckpt", max_steps=20).global_step == 20
    assert list(listed()) == BAD


def signalled_while_the_list_is_written(folder):
    def replace(*args):
        lines.replace = original
        original(*args)
        signal.raise_signal(signal.SIGUSR1)

    def save_on_a_signal(trainer, _):  # as Lightning does under SLURM
        signal.signal(signal.SIGUSR1, lambda *_: trainer.save_checkpoint("saved.ckpt"))
        lines.replace = replace
        trainer.save_checkpoint("first.ckpt")

    os.chdir(folder)
    original = lines.replace
    train(After([5], save_on_a_signal))


def test_checkpoint_from_a_signal_handler_neither_hangs_nor_counts_twice():
    assert exit_code(signalled_while_the_list_is_written) == 0
    assert Path("saved.ckpt").exists() and listed() == dict.fromkeys(BAD, 1)
