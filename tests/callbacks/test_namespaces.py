"""The callbacks work alike in the Trainers of `lightning.pytorch` and of `pytorch_lightning`."""

import importlib
import subprocess
import sys

import pytest

from lightning_stability import Stabilizer
from lightning_stability.compat.loop import missing_api
from tests.callbacks.namespaces import PACKAGES, fit, fp16, make_trainer, regression
from tests.helpers import actions, assert_identical, batches, finite, loader, outcome, read_incidents, spoiled, without


@pytest.fixture(params=PACKAGES)
def pl(request):
    return importlib.import_module(request.param)


@pytest.mark.parametrize("half", [False, True])
def test_healthy_run_is_identical(pl, half):
    guarded, plain = (
        fit(pl, batches(12), callbacks, accumulate_grad_batches=2, plugins=fp16(pl, 8.0) if half else None)
        for callbacks in (Stabilizer(clipping=False), None)  # not in a list
    )
    assert_identical(outcome(guarded), outcome(plain))


@pytest.mark.parametrize("half", [False, True])
def test_bad_batch_is_as_if_unseen(pl, half):
    data, incidents = spoiled(batches(8), [3]), []
    guarded, plain = (
        fit(pl, given, callbacks, plugins=fp16(pl, 8.0) if half else None)
        for given, callbacks in (
            (data, [Stabilizer(clipping=False, on_incident=incidents.append)]),
            (without(data, [3]), None),
        )
    )
    assert_identical(outcome(guarded), outcome(plain))
    assert actions(incidents) == ["skip"] and "batch[0]" in incidents[0].message


def test_broken_weight_is_rolled_back(pl):
    trainer = fit(pl, batches(12), [Stabilizer()], module=regression(pl, poisoned_at=5))
    assert [incident["action"] for incident in read_incidents()] == ["rollback"]
    assert finite(outcome(trainer)) and trainer.global_step == 12


def test_schedule_waits_for_overflowed_steps(pl):
    trainer = fit(pl, batches(25), [Stabilizer()], plugins=fp16(pl, 2.0**26))
    updates = int(next(iter(trainer.optimizers[0].state.values()))["step"])
    assert 0 < updates < 25 and trainer.lr_scheduler_configs[0].scheduler.last_epoch == updates


@pytest.mark.parametrize("writer", PACKAGES)
def test_resume_from_a_checkpoint_of_either_package(pl, writer):
    data = spoiled(batches(8), [3])
    data[0][1].mul_(100)  # clipped in the second epoch only, and only if the history is remembered
    fit(importlib.import_module(writer), data, [Stabilizer()]).save_checkpoint("half.ckpt")
    resumed = fit(pl, data, [Stabilizer()], max_epochs=2, ckpt_path="half.ckpt")
    assert_identical(outcome(resumed), outcome(fit(pl, data, [Stabilizer()], max_epochs=2)))


def test_from_the_command_line(pl):
    class Module(type(regression(pl))):
        def train_dataloader(self):
            return loader(spoiled(batches(4), [2]))

    options = ["--trainer.max_epochs=1", "--trainer.logger=false", "--trainer.accelerator=cpu"]
    arguments = ["fit", *options, "--trainer.callbacks+=lightning_stability.Stabilizer"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["train.py", *arguments])
        importlib.import_module(f"{pl.__name__}.cli").LightningCLI(Module, seed_everything_default=False)
    assert [incident["action"] for incident in read_incidents()] == ["skip"]


def test_release_that_lacks_something_is_refused_at_start(pl, monkeypatch):
    trainer = make_trainer(pl, [Stabilizer()])
    monkeypatch.delattr(pl.plugins.Precision, "_after_closure")
    monkeypatch.delattr(type(trainer.fit_loop), "_should_accumulate")
    with pytest.raises(RuntimeError) as caught:
        trainer.fit(regression(pl), loader(batches(2)))
    release = f"{pl.__name__.partition('.')[0]} {pl.__version__}"
    assert f"{release}, which lacks _FitLoop._should_accumulate, Precision._after_closure." in str(caught.value)
    assert not trainer.optimizers
    monkeypatch.undo()
    assert missing_api(trainer) == []


def test_importing_leaves_lightnings_messages_with_the_users_logger():
    code = """
import logging, lightning.pytorch as pl
from lightning_stability import Stabilizer
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
pl.Trainer(accelerator="cpu", logger=False, callbacks=Stabilizer())
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0 and "available" not in result.stderr, result.stderr
