"""A checkpoint with a cut of one parameter group opens whole in every later release. Fix the reader, not the file."""

from pathlib import Path

import pytest
import torch

from lightning_stability import NaNRollback
from tests.helpers import fit
from tests.rollback.support import DATA, Classifier
from tests.state.rates import Used
from tests.stored.support import assert_holds, read


class Grouped(Classifier):
    def __init__(self, lr):
        super().__init__(lr)
        self.lr = lr

    def configure_optimizers(self):
        groups = [{"params": self.net[:-1].parameters(), "lr": 0.01}, {"params": self.net[-1].parameters()}]
        optimizer = torch.optim.AdamW(groups, 4 * self.lr)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@pytest.mark.parametrize("guarded", [True, False])
def test_resumed_run_goes_on_with_only_the_head_cut(guarded):
    stored = read(Path(__file__).parent / "rates-1" / "checkpoint.yaml")
    fit(Grouped(0.01), DATA[:40]).save_checkpoint("last.ckpt")
    checkpoint = torch.load("last.ckpt", weights_only=True)
    checkpoint["optimizer_states"][0]["param_groups"] = stored.pop("param_groups")
    torch.save(checkpoint | stored, "last.ckpt")
    state, used, callback = stored["callbacks"]["NaNRollback"], Used(), NaNRollback()
    fit(Grouped(0.5), DATA[:3], used, *[callback] * guarded, ckpt_path="last.ckpt", max_epochs=2)
    assert list(used.rates.values()) == [pytest.approx([0.01, 2.0 * state["rates"]["scale"]])] * 3
    assert state["rates"]["spared"] == {"0.0": 1.0} and state["guard"]["rate_plan"]["to_beat"]
    if guarded:
        assert_holds(
            callback.state_dict(), {"rates": state["rates"], "guard": {"rate_plan": state["guard"]["rate_plan"]}}
        )
