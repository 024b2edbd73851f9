"""A stored suspicion, and a snapshot without frozen weights, open in every later release. If not, fix the reader."""

from pathlib import Path

import torch

from lightning_stability import NaNRollback
from tests.helpers import fit
from tests.stored.support import read
from tests.stored.write import Model, data

STORED = Path(__file__).parent / "doubt-1"


class PartlyFrozen(Model):
    def __init__(self, lr=0.02):
        super().__init__(lr)
        self.backbone = torch.nn.Parameter(torch.ones(40, 40), requires_grad=False)

    def configure_optimizers(self):
        self.net[1].requires_grad_(False)
        return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], lr=self.lr)


def test_resumed_run_looks_into_the_stored_suspicion_and_goes_back():
    stored = read(STORED / "checkpoint.yaml")
    doubt, steps = stored["callbacks"]["NaNRollback"]["guard"]["doubt"], stored["global_step"]
    [file] = STORED.glob("snapshot-*.yaml")
    snapshot = read(file)
    assert doubt["suspicion"] and "net.0.weight" in snapshot["tensors"] and "backbone" not in snapshot["tensors"]
    fit(PartlyFrozen(), data(steps)).save_checkpoint("last.ckpt")
    fresh = torch.load("last.ckpt", weights_only=True)
    torch.save(fresh | stored | {"state_dict": fresh["state_dict"] | stored["state_dict"]}, "last.ckpt")
    Path("stability").mkdir()
    torch.save(snapshot, f"stability/{file.stem}.pt")
    callback = NaNRollback(on_incident=(incidents := []).append)
    fit(PartlyFrozen(), data(12), callback, ckpt_path="last.ckpt", max_epochs=2)
    assert incidents[0].action == "rollback" and doubt["suspicion"]["signs"]["what"] in incidents[0].message
    assert incidents[0].details["restored_step"] == snapshot["global_step"]
