"""Under DDP one rank may run its batch in pieces, and the other notices nothing."""

import pytest
import torch

from lightning_stability import Stabilizer
from tests.distributed.launch import on_ranks
from tests.distributed.support import SET_UPS, fit_ddp
from tests.helpers import actions, assert_identical
from tests.memory.pieces.support import Cramped, assert_near, clips, result, sequences, token_entropy
from tests.memory.support import monitor
from tests.salvage.support import read_list


def one_rank_splits(rank, where, names):
    runs = {}
    for name in names:
        data, val = sequences(8, seed=rank, long=[0, 3, 4, 7] * rank), sequences(2, seed=rank, long=[1] * rank)
        callback, incidents = monitor()
        cramped, roomy = (
            result(fit_ddp(Cramped(room, where, token_entropy), data, *callbacks, val=val, **SET_UPS[name]()))
            for room, callbacks in ((100, [callback]), (None, []))
        )
        runs[name] = cramped, roomy, [(each.action, each.details.get("rank")) for each in incidents]
    return runs


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_the_same_update_and_scores_when_one_rank_splits(where):
    names = [name for name in SET_UPS if (name, where) != ("static graph", "backward")]
    first, second = on_ranks(one_rank_splits, where, names)
    for name in names:
        for cramped, roomy, _ in (first[name], second[name]):
            assert_near(cramped, roomy, 1e-2 if name == "fp16" else 1e-4)
        assert first[name][2] == [("split", 1)] * 2, name
        assert_identical(first[name][0]["model"]["head.weight"], second[name][0]["model"]["head.weight"])


def beyond_help(rank, where, make_data, options):
    incidents, module = [], Cramped(100, where)
    fit_ddp(module, make_data(rank), Stabilizer(on_incident=incidents.append), **options)
    return list(module.parameters()), actions(incidents)


def with_a_long_row(rank):
    return clips(32, long=[11] * rank)


def with_long_rows(rank):
    return sequences(4, long=[2] * rank, times=40)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_replicas_stay_identical_when_a_row_cannot_fit(where):
    first, second = on_ranks(beyond_help, where, with_a_long_row, {})
    assert_identical(first[0], second[0])
    assert first[1] == ["split", "salvage"] and list(read_list()) == [11]


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_and_when_no_row_of_a_batch_can(where, accumulate):
    first, second = on_ranks(beyond_help, where, with_long_rows, {"accumulate_grad_batches": accumulate})
    assert_identical(first[0], second[0])
    assert first[1] == ["skip"]


class Gathering(Cramped):
    def on_validation_epoch_end(self):
        self.log("ranks", self.all_gather(torch.ones(1)).sum())


def gathers_in_a_hook(rank):
    data, (callback, incidents) = sequences(2, long=[0] * rank), monitor()
    fit_ddp(Gathering(100), data, callback, val=data, num_sanity_val_steps=1)
    return actions(incidents)


def test_a_collective_outside_the_step_does_not_keep_first_batches_whole():
    assert on_ranks(gathers_in_a_hook)[0] == ["split", "split"]
