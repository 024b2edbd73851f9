"""A device's memory is watched, and a batch that does not fit in it is survived."""

from types import SimpleNamespace

import pytest
import torch

from lightning_stability.memory.device import Device
from lightning_stability.memory.pools import Pools
from tests.device.running import on_devices
from tests.helpers import actions, assert_identical, outcome, without
from tests.memory.support import MIB, Greedy, Tiny, monitor, rows, skipping, with_large


def skip_a_large_batch(device, size):
    def make():
        return Greedy(lambda: torch.empty(size, dtype=torch.uint8, device=device.torch))

    data = with_large(10, [4])
    callback, incidents = skipping()
    assert_identical(outcome(device.fit(make(), data, callback)), outcome(device.fit(make(), without(data, [4]))))
    assert actions(incidents) == ["skip"]
    return incidents[0]


@on_devices
def test_a_batch_too_large_for_the_device(device):
    incident = skip_a_large_batch(device, 2**42)
    assert incident.kind == "out_of_memory" and "device reserved" in incident.message


@on_devices
def test_a_batch_too_large_for_a_cap(device):
    with device.memory_cap(256 * MIB):
        assert skip_a_large_batch(device, 300 * MIB).details["device_room_bytes"] <= 256 * MIB


@on_devices
def test_a_leak_on_the_device_is_named(device):
    module = Tiny(lambda module, _: module.kept.append(torch.empty(MIB // 4, device=device.torch)))
    callback, incidents = monitor()
    device.fit(module, rows(400), callback)
    [incident] = incidents
    assert (incident.details["pool"], incident.details["path"]) == ("device", "module.kept")
    assert incident.details["bytes_per_step"] == pytest.approx(MIB, rel=0.1)


@on_devices
def test_sampling_does_not_wait(device):
    held = torch.ones(MIB, device=device.torch)
    with device.counting_waits() as waits:
        assert Pools(Device.of(held.device), None, None).sample()["device"].used >= held.nbytes
        assert waits() == 0


def forget(owner, *names):
    for name in names:
        vars(owner).pop(name, None)


@on_devices
def test_torch_accelerator_is_asked_for_what_the_devices_module_lacks(device):
    device.need_the_stand_in()
    held = torch.ones(MIB, device=device.torch)
    expected = Device.of(held.device).read()
    forget(device.module, "memory_stats_as_nested_dict", "memory_stats", "mem_get_info")
    watched = Device.of(held.device)
    assert watched.read() == expected and expected.allocated == held.nbytes
    assert watched.capacity(expected) == 16 * 2**30


@on_devices
def test_a_device_that_does_not_say_what_is_free_is_held_to_its_size(device):
    device.need_the_stand_in()
    forget(device.module, "mem_get_info")
    forget(torch.accelerator, "get_memory_info")
    device.module.get_device_properties = lambda _: SimpleNamespace(total_memory=2**30)
    watched = Device.of(device.torch)
    assert watched.capacity(watched.read()) == 2**30


@on_devices
def test_the_host_is_still_watched_beside_a_device_that_tells_nothing(device):
    device.need_the_stand_in()
    for owner in (device.module, torch.accelerator):
        forget(owner, "memory_stats_as_nested_dict", "memory_stats")
    assert Pools(Device.of(device.torch), None, None).sample().keys() == {"host"}
