"""That a check is not to count holds in every later release. If this fails, fix the reader, not the file."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping

from lightning_stability import NaNRollback
from tests.helpers import fit
from tests.stored.support import read
from tests.stored.write import Model, data

STORED = Path(__file__).parent / "patience-1" / "callbacks.yaml"


@pytest.mark.parametrize(("rolled_back", "epochs"), [(False, 2), (True, 3)])
def test_first_check_after_a_stored_rollback_cannot_stop_the_run(rolled_back, epochs):
    fit(Model(), data(10)).save_checkpoint("last.ckpt")
    if rolled_back:
        torch.save(torch.load("last.ckpt", weights_only=True) | {"callbacks": read(STORED)}, "last.ckpt")
    callbacks = NaNRollback(), EarlyStopping("val_loss", stopping_threshold=1e9)  # any score ends the run
    trainer = fit(Model(), data(10), *callbacks, val=data(1), ckpt_path="last.ckpt", max_epochs=9)
    assert trainer.current_epoch == epochs
