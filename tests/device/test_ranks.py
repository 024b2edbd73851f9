"""Two ranks, each with a device."""

from lightning_stability import NaNRollback
from tests.device.running import on_devices
from tests.device.two_ranks import recover_by_trials, roll_back_one_rank, skip_on_one_rank
from tests.distributed.sharding import Rooted, shards
from tests.distributed.support import NAN_GRADIENTS, stabilizer
from tests.helpers import actions, assert_identical, batches, by_sample, spoiled, without
from tests.rollback.support import rate


@on_devices(ranks=2)
def test_skips_are_as_if_unseen(device):
    skip_on_one_rank(device)


@on_devices(ranks=2)
def test_rollback_leaves_the_replicas_alike(device):
    roll_back_one_rank(device)


@on_devices(ranks=2)
def test_replicas_recover_together(device):
    recover_by_trials(device)


@on_devices(ranks=2)
def test_passes_that_communicate_are_survived_explained_and_salvaged(device):
    clean = batches(6, seed=device.rank)
    data = spoiled(spoiled(clean, [1] * device.rank, NAN_GRADIENTS, part=1), [3] * device.rank, part=1)
    for run, gathers in ((device.fit_sharded, False), (device.fit, True)):
        callback, incidents = stabilizer()
        guarded = shards(run(Rooted(gathers=gathers, checks=True), data, callback))
        assert_identical(guarded, shards(run(Rooted(gathers=gathers), without(clean, [1, 3]))))
        if device.rank == 0:
            assert [(i.kind, i.details["rank"]) for i in incidents] == [
                ("nonfinite_gradient", 1),
                ("numerical_exception", 1),
            ]
            assert "sqrt of 0 in the backward pass" in incidents[0].message
        callback, incidents = stabilizer(rollback=NaNRollback(salvage=True))
        run(Rooted(gathers=gathers), by_sample(data[:3]), callback)
        assert device.rank or actions(incidents) == ["salvage"]


@on_devices(ranks=2)
def test_shards_recover_together(device):
    callback, incidents = stabilizer()
    trainer = device.fit_sharded(Rooted(lr=10.0), batches(32, device.rank), callback)
    assert rate(trainer) < 0.3 and (device.rank or any(i.details.get("trial_steps") for i in incidents))
    device.assert_same_on_all_ranks(rate(trainer))
