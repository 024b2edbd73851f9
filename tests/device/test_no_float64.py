"""On a device that has no float64, as MPS has none."""

import math

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback

from lightning_stability import AdaptiveGradientClipping, Stabilizer
from lightning_stability.distributed.ranks import Ranks
from tests.clipping.support import METHODS, with_outliers
from tests.device import one_rank, two_ranks
from tests.device.running import on_devices
from tests.helpers import (
    After,
    Net,
    actions,
    adamw,
    assert_identical,
    batches,
    finite,
    guard,
    outcome,
    poison_weight,
    sgd,
    spoiled,
)


@on_devices
def test_trials(device):
    with device.no_float64():
        one_rank.recover_by_trials(device)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@on_devices
def test_a_skip_a_rollback_and_each_clipping_method(device, precision):
    for method in METHODS.values():
        incidents = []
        clipping = AdaptiveGradientClipping(method=method())
        callbacks = Stabilizer(clipping=clipping, on_incident=incidents.append), After([14], poison_weight)
        with device.no_float64():
            trainer = device.fit(Net(), spoiled(with_outliers(16, [10], 30.0), [3]), *callbacks, precision=precision)
        assert {"skip", "rollback"} <= set(actions(incidents)) and finite(outcome(trainer))


@on_devices(ranks=2)
def test_two_ranks(device):
    with device.no_float64():
        two_ranks.skip_on_one_rank(device)
        two_ranks.roll_back_one_rank(device)
        two_ranks.recover_by_trials(device)


@on_devices(ranks=2)
def test_plain_numbers_are_summed_in_double_precision(device):
    def sums():
        ranks = Ranks(device.rank, 2, device.torch)
        own = [(2**24, 1), (1e300, 1e300), (1e-300, 0), (0.1, 0.2), (True, False), (math.inf, 1), (math.inf, -math.inf)]
        *totals, undefined = ranks.sum([pair[device.rank] for pair in own])
        assert totals == [2**24 + 1, 2e300, 1e-300, 0.1 + 0.2, 1, math.inf] and math.isnan(undefined)
        return ranks.dtype

    device.fit(Net(), batches(1))  # which leaves the process group behind
    with device.no_float64():
        assert sums() is torch.float32
    assert sums() is torch.float64


@on_devices
def test_one_rank_sums_without_the_device(device):
    with device.counting_waits() as waits:
        assert Ranks(device=device.torch).sum([2**24 + 1, 1e300, True]) == [2**24 + 1, 1e300, 1.0]
        assert waits() == 0


@on_devices(ranks=2)
def test_large_finite_norms_and_losses_are_no_fault(device):
    class Scaled(Net):
        def loss(self, prediction, target):
            return 1e25 * super().loss(prediction, target) + 3e38

    callback, incidents = guard()
    with device.no_float64():
        guarded = device.fit(Scaled(sgd(1e-27)), batches(6, device.rank), callback)
        plain = device.fit(Scaled(sgd(1e-27)), batches(6, device.rank))
    assert not incidents
    assert_identical(outcome(guarded)["model"], outcome(plain)["model"])


@on_devices(ranks=2)
def test_a_healthy_step_makes_one_collective_and_one_read(device):
    class Tally(Callback):
        def on_train_batch_start(self, *_):
            totals.append([waits(), dist.group.WORLD._get_sequence_number_for_group()])

    counts = []
    for callbacks in ([], [Stabilizer()]):
        totals = []
        with device.no_float64(), device.counting_waits() as waits:
            device.fit(Net(adamw(0.001)), batches(30, device.rank), Tally(), *callbacks)
        counts.append(torch.tensor(totals).diff(dim=0))
    assert (counts[1] - counts[0])[17:].tolist() == [[1, 1]] * 12  # after the early state checks
