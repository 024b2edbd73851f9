"""One budget for all skips, and what a stop for too many of them says."""

import pytest
import torch

from lightning_stability import AMPOverflowGuard, MemoryGrowthMonitor, NaNRollback, StabilityError
from tests.helpers import Net, actions, batches, fit, fp16, guard, spoiled


class Faulty(Net):
    def loss(self, prediction, target):
        if target[3] == 8:
            torch.empty(2**46)
        return super().loss(prediction, target) + 0.01 * (prediction * target).square().sqrt().mean()


@pytest.mark.parametrize("order", [1, -1])
def test_forward_overflows_count_against_max_skips(order):
    callback, incidents = guard(max_skips=5)
    data = spoiled(spoiled(batches(40), range(3, 40, 4), 1e7), [0, 1])
    with pytest.raises(StabilityError, match=r"More than 5 of(.|\n)*outgrew fp16(.|\n)*bf16-mixed"):
        fit(Net(), data, *[callback, AMPOverflowGuard(fallback="none")][::order], plugins=fp16(init_scale=64.0))
    assert actions(incidents) == ["skip"] * 6 + ["stop"]


def test_out_of_memory_batches_count_against_max_skips():
    callback, incidents = guard(max_skips=2)
    with pytest.raises(StabilityError, match="smaller batches"):
        fit(
            Faulty(),
            spoiled(spoiled(batches(9), [2, 4], 8.0, part=1), [6]),
            callback,
            MemoryGrowthMonitor(split_batches=False),
        )
    assert actions(incidents) == ["skip"] * 3 + ["stop"]


def test_stop_has_the_remedy_of_the_commonest_cause():
    data = spoiled(spoiled(batches(20), range(2, 8), 0.0, part=1), [1, 10])
    with pytest.raises(StabilityError) as caught:
        fit(Faulty(), data, NaNRollback(max_skips=7))
    assert "sqrt of 0" in str(caught.value) and "1e-8" in str(caught.value)


def test_run_that_never_makes_an_update_stops_within_100_steps_unless_the_budget_is_the_users():
    data = spoiled(batches(105), range(102), 0.0, part=1)
    with pytest.raises(StabilityError, match=r"step 99: .* no update was ever made(.|\n)*1e-8"):
        fit(Faulty(), data, NaNRollback())
    assert fit(Faulty(), data, NaNRollback(max_skips=120)).global_step == 105
