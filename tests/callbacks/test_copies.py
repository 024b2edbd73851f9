"""A Trainer can be copied and pickled in the middle of a fit, as it can without our callbacks."""

import copy
import pickle

import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader

from lightning_stability import Stabilizer
from tests.distributed.launch import CONTEXT, on_ranks
from tests.distributed.support import fit_ddp
from tests.helpers import assert_identical, batches, fit, fp16, make_trainer, outcome


class Linear(LightningModule):
    def __init__(self, lr=0.01):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.lr = nn.Linear(8, 1), lr

    def training_step(self, batch, batch_idx):
        loss = (self.net(batch[0]).squeeze(1) - batch[1]).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", 1.0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class Collating(LightningDataModule):
    """Its workers are sent `collate`, and with it the data module and its Trainer."""

    def collate(self, batch):
        return batch

    def train_dataloader(self):
        return DataLoader(batches(2), None, collate_fn=self.collate, num_workers=1, multiprocessing_context=CONTEXT)

    val_dataloader = train_dataloader


def test_workers_that_are_not_forked_get_a_method_of_the_data_module():
    plain, guarded = (make_trainer(*ours, max_epochs=2) for ours in ([], [Stabilizer(clipping=False)]))
    for trainer in (plain, guarded):
        trainer.fit(Linear(), Collating())
    assert_identical(outcome(guarded), outcome(plain))


class Copier(Callback):
    copies = 0

    def on_train_epoch_end(self, trainer, pl_module):
        for other in (copy.deepcopy(trainer), pickle.loads(pickle.dumps(trainer))):
            assert other.strategy.backward.func.__self__ is other.strategy
        self.copies += 1


@pytest.mark.parametrize("plugins", [list, fp16])
def test_copy_of_a_trainer_is_not_tied_to_the_fit(plugins):
    fit(Linear(), batches(3), Stabilizer(), copier := Copier(), plugins=plugins())
    assert copier.copies == 1


def test_copy_of_early_stopping_from_a_paused_run_still_stops():
    class Keep(Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            kept.append(copy.deepcopy(trainer.early_stopping_callback))

    kept, incidents = [], []
    stopper = EarlyStopping("val_loss", patience=1)
    fit(Linear(50.0), batches(6), Stabilizer(clipping=False, on_incident=incidents.append), stopper, Keep())
    assert "idles" in incidents[0].message
    assert fit(Linear(), batches(1), *kept, val=batches(1), max_epochs=5).current_epoch == 2


def copied(rank):
    fit_ddp(Linear(), batches(3, rank), Stabilizer(), copier := Copier())
    return copier.copies


def test_trainer_of_several_ranks():
    assert on_ranks(copied) == [1, 1]
