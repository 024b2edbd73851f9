"""What `last_good.ckpt` adds to the state of Lightning's fit loop keeps its meaning."""

from pathlib import Path

import torch
import yaml
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_stability import NaNRollback
from tests.helpers import Net, batches, fit, outcome

STORED = Path(__file__).parent / "cut-short-1"


def test_plateau_scheduler_steps_as_the_resumed_epoch_ends():
    def run(*callbacks, **options):
        module = Net(scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau, interval="epoch", monitor="val_loss")
        return fit(module, batches(5), *callbacks, val=batches(1), **options)

    saver = ModelCheckpoint(".", "saved", every_n_train_steps=3)
    run(saver, enable_checkpointing=True)
    checkpoint = torch.load("saved.ckpt", weights_only=True)
    checkpoint["loops"]["fit_loop"]["state_dict"] |= yaml.safe_load((STORED / "fit_loop.yaml").read_text())
    torch.save(checkpoint, "saved.ckpt")
    assert outcome(run(NaNRollback(), ckpt_path="saved.ckpt"))["schedules"] == [1]
