"""All ranks see a collapse alike, also when each has only a shard of the gradients."""

import torch
from torch import nn

from tests.distributed.launch import on_ranks
from tests.distributed.sharding import STRATEGIES, Model
from tests.helpers import batches, fit, guard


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
