"""All ranks see a collapse alike, also when each has only a shard of the gradients."""

import pytest
import torch
from torch import nn

from tests.distributed.launch import on_ranks
from tests.distributed.sharding import STRATEGIES, Model, fit_on
from tests.helpers import actions, adamw, batches, fit, guard


class Deaf(Model):
    def __init__(self):
        super().__init__()
        nn.init.constant_(self.up.bias, -100)


def alerts(rank):
    found = []
    for name in ("ddp", "fsdp1", "fsdp2"):
        callback, incidents = guard()
        options = {"strategy": STRATEGIES[name](), "devices": 2, "use_distributed_sampler": False}
        fit(Deaf(), batches(85, rank), callback, **options)
        found.append([(incident.action, incident.details.get("submodule")) for incident in incidents])
        assert not torch.nn.modules.module._global_forward_hooks
    return found


def test_dead_end_is_named_once():
    first, second = on_ranks(alerts)
    assert not any(second)
    for [(action, submodule)] in first:
        assert action == "alert" and "down" in submodule


class SmallAtFirst(Model):
    """Its weights rightly grow many times over, while its noisy loss has yet to fall."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.head = nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1)
        for layer in (self.up, self.head):
            nn.init.normal_(layer.weight, std=0.005)
            nn.init.zeros_(layer.bias)

    def training_step(self, batch):
        x, _ = batch
        return (self.head(self.down(self.up(x))) - x[:, :1] * x[:, 1:2] - x[:, 2:3]).square().mean()

    def configure_optimizers(self):
        return adamw(0.03, foreach=False)(self.trainer.model.parameters())


def small_at_first(rank, name):
    callback, incidents = guard(replay=False)
    fit_on(name, batches(30, size=32), callback, module=SmallAtFirst())
    assert actions(incidents) == []


@pytest.mark.parametrize("name", ["fsdp1", "fsdp1 flat"])
def test_flattened_weights_that_start_small_are_not_held_against_the_rate(name):
    on_ranks(small_at_first, name)
