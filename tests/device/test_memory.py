"""A device's memory is watched, and a batch that does not fit in it is survived."""

import torch

from tests.device.running import on_devices
from tests.helpers import actions, assert_identical, outcome, without
from tests.memory.support import MIB, monitor
from tests.memory.test_out_of_memory import Greedy, with_large


def skip_a_large_batch(device, size):
    def make():
        return Greedy(lambda: torch.empty(size, dtype=torch.uint8, device=device.torch))

    data = with_large(10, [4])
    callback, incidents = monitor()
    assert_identical(outcome(device.fit(make(), data, callback)), outcome(device.fit(make(), without(data, [4]))))
    assert actions(incidents) == ["skip"]
    return incidents[0]


@on_devices
def test_a_batch_too_large_for_the_device(device):
    assert skip_a_large_batch(device, 2**42).kind == "out_of_memory"


@on_devices
def test_a_batch_too_large_for_a_cap(device):
    with device.memory_cap(256 * MIB):
        assert skip_a_large_batch(device, 300 * MIB).kind == "out_of_memory"
