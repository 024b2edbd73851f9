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


def test_no_replay_on_one_rank_under_a_plugin_that_communicates():
    (finished, [unexplained]), (_, [explained]) = on_ranks(fault_that_one_rank_would_replay, timeout=40)[0]
    assert finished and actions([unexplained]) == ["skip"]
    assert "cause" not in unexplained.details and "cause" in explained.details
