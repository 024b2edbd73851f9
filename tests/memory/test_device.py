"""Device logic on traces of the allocator's counters. tests/device has the tests that need a device."""

import inspect
import random
from types import SimpleNamespace

import pytest
import torch

from lightning_stability.memory.alerts import peak_alerts
from lightning_stability.memory.cause import Census, Holding
from lightning_stability.memory.device import from_stats
from lightning_stability.memory.monitor import Monitor
from lightning_stability.memory.peaks import DeviceReading, Peaks
from lightning_stability.memory.pools import Pools, device_samples

GIB = 2**30


def findings(trace, steps, epoch, capacity, kept=lambda step: 0):
    """Each (step, finding) for `trace(step)`, which gives a reading in GiB and an input size, until memory runs out."""
    found, peaks = [], Peaks()

    def search(pool):
        return Census({"module.kept": Holding(None, "list", length=step, device=kept(step) * GIB, tensors=step)})

    watcher = Monitor(search, lambda: 0)
    for step in range(0, steps, 2):
        if step and step % epoch == 0:
            watcher.boundary(epoch=True)
        *sizes, size = trace(step)
        reading = DeviceReading(*(int(value * GIB) for value in sizes))
        if reading.peak > capacity * GIB:
            break
        peaks.observe(reading.allocated, reading.peak, size)
        samples = device_samples(reading, peaks.extra, int(capacity * GIB), "the device's memory")
        found += [
            (step, one) for one in (*watcher.observe(step, samples), *peak_alerts(step, {"device": peaks}, samples))
        ]
    return found


def test_wavenet_fragmentation_is_reported_early_with_the_setting():
    """The report gives only the end, after 20 epochs: 16.29 GiB allocated, 14.46 cached, 31.75 in all."""

    def trace(step):
        cached = 14.46 * step / 10_000
        return 2.0, 16.29 + cached, 16.29, cached, 1000

    found = findings(trace, 10_000, 500, capacity=16.29 + 14.46)  # the rest was the driver's
    step, first = found[0]
    assert step < 10_000 / 3
    assert len(found) <= 6
    assert {finding.details["cause"] for _, finding in found} == {"fragmentation"}
    assert "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True" in first.lines["try_"]


def test_a_large_cache_that_can_be_released_is_no_trouble():
    assert not findings(lambda step: (2.0, 16 + step / 400, 16.0, 0.5, 1000), 6000, 500, capacity=31.75)


def clips(leak, longest):
    """A CRNN's counters: each batch needs memory in proportion to its length, and `leak` GiB a step is kept."""
    generator, peak = random.Random(0), 0.0

    def trace(step):
        nonlocal peak
        length = generator.uniform(0.2, 1) * longest(step)
        peak = max(peak, 1 + leak * step + length)
        return 1 + leak * step, peak + 0.2, peak, 0.1, int(length * 1e6)

    return trace


def test_crnn_a_leak_is_told_from_its_peaks():
    found = findings(clips(0.002, lambda _: 4), 5000, 1000, capacity=12, kept=lambda step: 0.002 * step)
    step, first = found[0]
    assert (first.kind, first.details["path"]) == ("memory_growth", "module.kept")
    assert step <= 500
    assert step + first.details["steps_left"] == pytest.approx((12 - 1 - 4) / 0.002, rel=0.2)
    assert "memory_peaks" not in {finding.kind for _, finding in found}


def test_crnn_peaks_that_follow_the_input_are_no_leak():
    found = findings(clips(0, lambda step: 4 + step / 500), 5000, 1000, capacity=12)
    assert {finding.kind for _, finding in found} == {"memory_peaks"}
    assert len(found) <= 3
    assert found[0][0] < 3000  # it runs out after step 3500


def test_variable_lengths_that_fit_are_quiet():
    assert not findings(clips(0, lambda _: 8), 5000, 1000, capacity=12)


def test_the_counters_mean_what_torch_documents():
    documented = inspect.getdoc(torch.cuda.memory_stats)
    for name, meaning in [
        ("allocated_bytes", "amount of allocated memory"),
        ("reserved_bytes", "amount of reserved memory"),
        ("inactive_split_bytes", "amount of inactive, non-releasable memory"),
    ]:
        assert meaning in documented.split(f'``"{name}.{{all,')[1].splitlines()[1]
    stats = {
        "allocated_bytes": {"all": {"current": 1, "peak": 3}},
        "reserved_bytes": {"all": {"current": 9, "peak": 10}},
        "inactive_split_bytes": {"all": {"current": 4, "peak": 5}},
    }
    assert from_stats(stats) == DeviceReading(allocated=1, reserved=9, peak=3, split=4)
    flat = {f"{name}.all.{key}": size for name, pools in stats.items() for key, size in pools["all"].items()}
    assert from_stats(flat) == from_stats(stats)
    assert from_stats({}) == DeviceReading(0, 0, 0, 0)


@pytest.mark.parametrize(("searching", "room"), [(False, 2), (True, 24)])
def test_the_peak_of_cudnns_search_is_forgotten_once_its_cache_is_freed(monkeypatch, searching, room):
    device = SimpleNamespace(read=lambda: DeviceReading(GIB, GIB, GIB, 0), capacity=lambda reading: 32 * GIB)
    (pools := Pools(device, None, None)).sample()
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", searching)
    device.read = lambda: DeviceReading(2 * GIB, 8 * GIB, 30 * GIB, 0)
    assert pools.sample()["device"].limit.room == room * GIB
