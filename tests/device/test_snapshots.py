"""Snapshots leave a device with one wait, and are whole host tensors from then on."""

from unittest.mock import patch

import pytest
import torch
from torch import nn

from lightning_stability import NaNRollback
from lightning_stability.state import storage as storage_module
from lightning_stability.state.storage import Storage
from tests.device.running import on_devices
from tests.helpers import After, Net, assert_identical, batches

KEPT = []  # to the end of the process, which freeing a pinned buffer after an assert would abort


def assorted(device):
    """In several layouts, and with one on the host, as Adam's step counts are."""
    make = torch.randn
    tensors = [make(30, 20), make(30, 20).T, make(2, 3, 4, 5).to(memory_format=torch.channels_last), make(()), make(0)]
    tensors += [make(7).half(), torch.arange(5)]
    return [*(tensor.to(device.torch) for tensor in tensors), make(9, 9, device=device.torch)[::2, 1:], make(30, 20)]


def on_host(tensors):
    return [tensor.to("cpu", copy=True) for tensor in tensors]


@pytest.mark.parametrize("place", ["host", "disk"])
@on_devices
def test_copies_can_be_read_at_once(device, place):
    tensors = assorted(device)
    expected = on_host(tensors)
    copies = Storage(place, ".").store(tensors)
    assert_identical(copies, expected)
    assert [copy.stride() for copy in copies[:3]] == [tensor.stride() for tensor in tensors[:3]]


@on_devices
def test_copies_go_into_reused_pinned_buffers_with_one_wait(device):
    storage, tensors = Storage("host", "."), assorted(device)
    first = storage.store(tensors)
    for tensor in tensors:
        tensor.add_(1)
    expected = on_host(tensors)
    with device.counting_waits() as waits:
        second = storage.store(tensors, spare=list(first))
        assert waits() == 1
    assert_identical(second, expected)
    assert list(map(torch.Tensor.data_ptr, second)) == list(map(torch.Tensor.data_ptr, first))
    assert all(copy.is_pinned() != tensor.is_cpu for copy, tensor in zip(second, tensors, strict=True) if copy.numel())


@pytest.mark.parametrize("place", ["host", "disk"])
@on_devices
def test_copies_can_be_saved_after_the_device_has_died(device, place):
    tensors, bad = assorted(device), torch.full((3,), torch.nan, device=device.torch)
    expected = on_host(tensors)
    KEPT.extend(Storage(place, ".").store(tensors))
    with device.asserts():
        with pytest.raises(RuntimeError, match="device-side assert"):
            nn.functional.binary_cross_entropy(bad, bad).item()
        torch.save(KEPT, "saved.pt")
    assert_identical(torch.load("saved.pt", weights_only=True), expected)


@on_devices
def test_pinned_buffers_count_as_the_next_power_of_two(device):
    def taken(tensor, room):
        storage = Storage("auto", ".")
        with patch.object(storage_module, "host_room", lambda: room):
            copies = storage.store([tensor])
        storage.move_to_disk(patience=60)
        return storage.host_bytes(copies)

    tensor, size = torch.ones(1025, device=device.torch), 8192 if device.pins else 4100
    assert taken(tensor, room=2 * size) == size
    assert taken(tensor, room=2 * size - 1) == 0  # on disk
    assert taken(tensor[:1024], room=2**20) == 4096
    assert taken(tensor.cpu(), room=2 * 4100) == 4100


@on_devices
def test_plain_buffers_do_where_none_can_be_pinned(device):
    def unpinned(*args, pin_memory=False, empty=torch.empty, **kwargs):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return empty(*args, **kwargs)

    storage, tensor = Storage("host", "."), torch.ones(1025, device=device.torch)
    with patch.object(torch, "empty", unpinned):
        [copy] = storage.store([tensor])
    assert copy.tolist() == [1] * 1025 and storage.host_bytes([copy]) == 4100
    assert storage.store([tensor], spare=[copy])[0].data_ptr() == copy.data_ptr()


@on_devices
def test_copies_block_on_a_device_that_cannot_be_waited_for(device):
    device.need_the_stand_in()
    for owner in (device.module, torch.accelerator):
        del owner.synchronize, owner.current_stream
    assert Storage("host", ".").store([torch.full((3,), 7, device=device.torch)])[0].tolist() == [7, 7, 7]


@on_devices
def test_snapshots_take_no_device_memory(device):
    def added(*callbacks):
        module, readings, before = Net(), [], device.allocated()
        module.wide = nn.Linear(2048, 2048)
        device.fit(module, batches(10), After([10], lambda *_: readings.append(device.allocated())), *callbacks)
        return readings[0] - before

    added()  # which leaves any workspaces behind
    assert added(NaNRollback(snapshot_every=2)) - added() < 2**20


@on_devices
def test_pinned_memory_is_given_back_after_a_fit(device):
    if device.type == "mps":
        pytest.skip("it pins no memory")
    backend = torch.get_device_module(device.torch)
    with (
        patch.object(backend, "host_memory_stats", dict, create=True),
        patch.object(backend, "empty_host_cache", create=True) as release,
    ):
        device.fit(Net(), batches(3), NaNRollback())
    release.assert_called_once_with()
