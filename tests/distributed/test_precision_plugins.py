"""A precision plugin may wait for the other ranks, as Transformer Engine's does."""

from contextlib import contextmanager

import torch
import torch.distributed as dist
from lightning.pytorch.plugins import Precision

from tests.distributed.launch import on_ranks
from tests.distributed.support import fit_ddp
from tests.helpers import Net, actions, batches, finite, guard, outcome, spoiled


class Communicating(Precision):
    @contextmanager
    def forward_context(self):
        yield
        dist.all_reduce(torch.ones(1))


class Silent(Precision):
    pass


def fault_that_one_rank_would_replay(rank):
    results = []
    for plugin in (Communicating(), Silent()):
        callback, incidents = guard()
        data = spoiled(batches(5, rank), [2] * rank, 3e38, part=1)
        results.append((finite(outcome(fit_ddp(Net(), data, callback, plugins=[plugin]))["model"]), incidents))
    return results


def test_all_ranks_replay_under_a_plugin_that_communicates():
    (finished, [together]), (_, [alone]) = on_ranks(fault_that_one_rank_would_replay, timeout=40)[0]
    assert finished and actions([together]) == ["skip"]
    assert together.details["cause"] == alone.details["cause"] and together.details["rank"] == 1
