"""Under DDP, one rank loses whole batches while the other goes on."""

import math
from pathlib import Path

import pytest

from lightning_stability import NaNRollback, StabilityError
from tests.distributed.launch import on_ranks
from tests.distributed.support import fit_ddp, stabilizer
from tests.helpers import Net, actions, adamw, assert_identical, batches
from tests.salvage.support import Rows, in_batches


def nan_from(start, count, rank):
    data = batches(count, rank, size=2)
    for x, _ in data[start:] * rank:
        x.fill_(math.nan)
    return data


def unreadable(numbers, count, rank):
    """Batches of two. The loader puts one other sample in the place of each that has one of these numbers."""
    lost = {index: OSError("gone") for index in range(2 * count) if rank and index // 2 in numbers}
    return in_batches(Rows(2 * count, lost, seed=rank), 2)


class TooFast(Net):
    def __init__(self):
        super().__init__(adamw(10.0), norm=False)

    def training_step(self, batch, batch_idx):
        assert len(batch[0]) == 2, "this stands in for a lost batch, and is not to be trained on"
        return super().training_step(batch, batch_idx)


def trials(rank, data):
    callback, incidents = stabilizer(rollback=NaNRollback(salvage=True))
    trainer = fit_ddp(TooFast(), data(rank), callback)
    assert trainer.optimizers[0].param_groups[0]["lr"] < 1
    assert rank or any(incident.details.get("trial_steps") for incident in incidents), incidents
    return trainer.lightning_module.state_dict()


def all_nan(rank):
    return nan_from(2, 40, rank)


def partly_unreadable(rank):
    return unreadable(range(0, 40, 3), 40, rank)


def test_ranks_keep_batches_for_trials_in_step_though_one_has_none():
    assert_identical(*on_ranks(trials, all_nan))


def test_trials_leave_out_batches_that_count_for_nothing():
    assert_identical(*on_ranks(trials, partly_unreadable))


def runs_dry(rank):
    """The budget is 25 of 40 steps. The first ten with NaN are skipped on both ranks, before salvage begins."""
    for data, steps in ((nan_from(20, 100, rank), 56), (unreadable(range(20, 60), 200, rank), 46)):
        callback, incidents = stabilizer(rollback=NaNRollback(budget_window=40))
        with pytest.raises(StabilityError, match="Rank 1 has no data left") as caught:
            fit_ddp(module := Net(norm=False), data, callback)
        assert module.global_step == steps and Path(caught.value.checkpoint_path).exists()
        assert rank or (incidents[-1].kind, incidents[-1].action) == ("skip_budget", "stop")


def test_rank_with_no_data_left_is_named_and_ends_the_run():
    on_ranks(runs_dry)


def take_turns(rank):
    """Some rank has nothing in two steps of three, but each in only one of three."""
    lost = {index: OSError("gone") for index in range(120) if index // 2 % 3 == rank}
    callback, incidents = stabilizer(rollback=NaNRollback(budget_window=24))
    assert fit_ddp(Net(norm=False), in_batches(Rows(120, lost, seed=rank), 2), callback).global_step == 60
    assert rank or set(actions(incidents)) == {"salvage"}


def test_ranks_that_lose_a_batch_now_and_then_go_on():
    on_ranks(take_turns)
