"""What `last_good.ckpt` adds to the state of Lightning's fit loop keeps its meaning."""

from pathlib import Path

import torch
import yaml
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_stability import NaNRollback
from tests.engine.test_crashes import Scheduled, schedule
from tests.helpers import batches, fit

STORED = Path(__file__).parent / "cut-short-1"


def test_plateau_scheduler_steps_as_the_resumed_epoch_ends():
    saver = ModelCheckpoint(".", "saved", every_n_train_steps=3)
    fit(Scheduled(), batches(5), saver, val=batches(1), enable_checkpointing=True)
    checkpoint = torch.load("saved.ckpt", weights_only=True)
    checkpoint["loops"]["fit_loop"]["state_dict"] |= yaml.safe_load((STORED / "fit_loop.yaml").read_text())
    torch.save(checkpoint, "saved.ckpt")
    assert schedule(fit(Scheduled(), batches(5), NaNRollback(), val=batches(1), ckpt_path="saved.ckpt")) == [1, 1]
