"""What a user does beside the callbacks goes on working: hooks turned off, spies, made-up clocks, a fast_dev_run."""

import itertools
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.core.hooks import ModelHooks
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_stability import MemoryGrowthMonitor, Stabilizer
from tests.helpers import Net, actions, assert_identical, batches, fit, loader, make_trainer, outcome, spoiled, without


def hooks_of(cls):
    """But for those whose signatures Lightning reads."""
    return [name for name in vars(cls) if name.startswith("on_") and not name.startswith("on_validation_batch")]


@pytest.mark.parametrize("split", [False, True])
def test_validation_step_that_is_turned_off(split):
    def run(*callbacks):
        module = Net()
        module.validation_step = None
        return outcome(fit(module, batches(3), *callbacks, limit_val_batches=1.0))

    assert_identical(run(Stabilizer(clipping=False, memory=MemoryGrowthMonitor(split_batches=split))), run())


def test_hooks_that_are_turned_off():
    def run(data, *callbacks):
        module, callback = Net(), Callback()
        vars(module).update(dict.fromkeys(hooks_of(ModelHooks)))
        vars(callback).update(dict.fromkeys(hooks_of(Callback)))
        return outcome(fit(module, data, callback, *callbacks, val=batches(1)))

    data, incidents = spoiled(batches(6), [2]), []
    assert_identical(run(data, Stabilizer(clipping=False, on_incident=incidents.append)), run(without(data, [2])))
    assert actions(incidents) == ["skip"]


def test_wrapper_on_the_strategy_keeps_its_attributes():
    class Reads(Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            counts.append(trainer.strategy.backward.call_count)

    counts, trainer = [], make_trainer(Stabilizer(), Reads(), max_epochs=2, limit_val_batches=0)
    spy = trainer.strategy.backward = Mock(wraps=trainer.strategy.backward)
    trainer.fit(Net(), loader(batches(3)))
    assert counts == [3, 6] and trainer.strategy.backward is spy


def test_fast_dev_run_that_ends_in_doubt_leaves_no_snapshot():
    def files(folder, **options):
        torch.manual_seed(0)  # its loss has begun to climb by the fourth step
        make_trainer(Stabilizer(clipping=False), default_root_dir=folder, **options).fit(BoringModel())
        return [path.name for path in Path(folder).rglob("*")]

    assert any(name.startswith("snapshot-") for name in files("usual", limit_train_batches=4, limit_val_batches=4))
    assert not files("fast", fast_dev_run=4)


def test_clock_that_the_user_has_replaced_is_not_read(monkeypatch):
    """Their test of a `Timer` would lose ticks to us. So what a healthy fit runs binds `monotonic` on import."""

    def readings(*callbacks):
        ticks = itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", ticks.__next__)
            fit(Net(), batches(30), *callbacks, val=batches(2))
        return next(ticks)

    assert readings(Stabilizer()) == readings()
