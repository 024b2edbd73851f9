"""A replay fits where the step did, given room for one more set of gradients."""

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn

from tests.device.running import on_devices
from tests.helpers import actions, by_sample
from tests.salvage.support import salvaging


class Deep(LightningModule):
    """Its activations take several times what its weights do."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(128, 128), nn.Tanh())))

    def training_step(self, batch, batch_idx):
        return (self.net(batch[0]).mean((1, 2)) * batch[1]).square().sqrt().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), foreach=False)


def salvage_under_a_cap(device):
    if device.type != "standin":
        pytest.skip("a caching allocator needs more than the bytes that are in use")
    data = [(torch.randn(8, 64, 128), torch.ones(8)) for _ in range(4)]
    torch.accelerator.reset_peak_memory_stats()
    gradients = sum(each.nbytes for each in device.fit(Deep(), by_sample(data)).lightning_module.parameters())
    data[2][1][:2], (callback, incidents) = 0.0, salvaging()
    with device.memory_cap(torch.accelerator.max_memory_allocated() + gradients):
        device.fit(Deep(), by_sample(data), callback)
    if device.rank == 0:
        assert actions(incidents) == ["salvage"] and "sqrt of 0 in the backward pass" in incidents[0].message


@on_devices
def test_in_one_process(device):
    salvage_under_a_cap(device)


@on_devices(ranks=2)
def test_under_ddp(device):
    salvage_under_a_cap(device)
