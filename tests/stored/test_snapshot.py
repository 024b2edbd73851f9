"""A snapshot that was left beside a checkpoint opens in every later release. If this fails, fix the reader."""

from pathlib import Path

import torch
import yaml

from lightning_stability import NaNRollback, Stabilizer
from tests.helpers import After, assert_identical, fit
from tests.stored.support import read
from tests.stored.write import Model, data

STORED = Path(__file__).parent / "snapshot-1"


class WithAdam(Model):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)


def ruin_and_save(path, trainer, module):
    module.net[2].weight.mul_(100)
    trainer.save_checkpoint(path)


def test_resumed_run_goes_back_to_the_stored_snapshot():
    fit(WithAdam(), data(70), After([70], lambda *run: ruin_and_save("last.ckpt", *run)))
    callbacks = yaml.safe_load((STORED / "callbacks.yaml").read_text())
    torch.save(torch.load("last.ckpt", weights_only=True) | {"callbacks": callbacks}, "last.ckpt")
    [file] = STORED.glob("snapshot-*.yaml")
    stored, incidents = read(file), []
    Path("stability").mkdir()
    torch.save(stored, f"stability/{file.stem}.pt")
    callback = Stabilizer(rollback=NaNRollback(lower_lr=False), on_incident=incidents.append)
    trainer = fit(module := WithAdam(), data(1), callback, ckpt_path="last.ckpt", max_steps=71, max_epochs=-1)
    assert incidents[-1].details["restored_step"] == stored["global_step"] > 0
    moments = [value for state in trainer.optimizers[0].state.values() for value in state.values()]
    assert_identical(dict(module.state_dict()) | {f"#{index}": x for index, x in enumerate(moments)}, stored["tensors"])
