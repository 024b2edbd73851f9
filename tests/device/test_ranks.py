"""Two ranks, each with a device."""

from tests.device.running import on_devices
from tests.device.two_ranks import recover_by_trials, roll_back_one_rank, skip_on_one_rank


@on_devices(ranks=2)
def test_skips_are_as_if_unseen(device):
    skip_on_one_rank(device)


@on_devices(ranks=2)
def test_rollback_leaves_the_replicas_alike(device):
    roll_back_one_rank(device)


@on_devices(ranks=2)
def test_replicas_recover_together(device):
    recover_by_trials(device)
