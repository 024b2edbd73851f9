"""Sampling every pool of memory, with the room that each has left."""

from time import monotonic
from typing import NamedTuple

import torch

from lightning_stability.memory.cause import Pool
from lightning_stability.memory.device import Device
from lightning_stability.memory.host import Workers, read_process
from lightning_stability.memory.peaks import STRANDED_SHARE, DeviceReading, Peaks
from lightning_stability.util.limits import Limit, process_limits, shared_limits

MOST_MARGIN = 2**30  # bytes; with more left no limit is near, however small a share of a large machine that is

_LIMITS_EVERY = 2.0  # seconds; in between, room is worked out from our own use
_STALE_SHARE = 1 / 8  # of the room: once our use has changed by this much, that estimate is too rough
_STALE_BYTES = 2**24  # but with little room left, small changes must not have the limits read at every sample


class Sample(NamedTuple):
    """One pool: the bytes in use between steps, and its tightest limit with the room left at a step's peak."""

    used: int
    limit: Limit


def device_samples(reading: DeviceReading, extra: float, capacity: int, name: str) -> dict[Pool, Sample]:
    limit = Limit(int(capacity - reading.allocated - extra - reading.stranded), capacity, name)
    return {"device": Sample(reading.allocated, limit), "device_cache": Sample(reading.stranded, limit)}


class Pools:
    """Keeps the last sample, and no history.

    Attributes:
        figures: The readings in bytes, by name.
        fragmented: Much of the device is taken by cache that cannot be released.
    """

    def __init__(self, device: Device | None, host_limit: int | None, device_limit: int | None) -> None:
        self.device = device
        self.peaks: dict[Pool, Peaks] = {"host": Peaks(), "device": Peaks()}
        self.figures: dict[str, int] = {}
        self.fragmented = False
        self._workers = Workers()
        self._host_limit, self._device_limit = host_limit, device_limit
        self._limits_due = 0.0
        self._process_limit = self._workers_limit = Limit(0, 0, "")
        self._capacity = (0, "")
        self._used_then = 0

    def sample(self, own_bytes: int = 0, input_size: int = 0) -> dict[Pool, Sample]:
        """Read all pools. ``own_bytes`` of the host's are this package's: they take room, but are not growth."""
        host, in_workers = read_process(), self._workers.read()
        used = host.own + (in_workers or 0)
        stale = abs(used - self._used_then) > max(_STALE_SHARE * self._process_limit.room, _STALE_BYTES)
        if stale or monotonic() >= self._limits_due:
            self._read_limits(host.resident + (in_workers or 0))
            self._used_then = used
        self.peaks["host"].observe(host.resident, host.peak, input_size)
        gained, process, shared = used - self._used_then, self._process_limit, self._workers_limit
        taken = gained + int(self.peaks["host"].extra)
        samples: dict[Pool, Sample] = {"host": Sample(host.own - own_bytes, process.less(taken))}
        self.figures = {"host": host.own, "host_peak": host.peak, "host_room": process.room - gained}
        if in_workers is not None:
            samples["workers"], self.figures["workers"] = Sample(in_workers, shared.less(taken)), in_workers
        if self.device is not None:
            reading, (capacity, name) = self.device.read(), self._capacity
            self.peaks["device"].observe(reading.allocated, reading.peak, input_size)
            extra = self.peaks["device"].extra
            if torch.backends.cudnn.benchmark:  # its search makes a peak once and frees the cache, which others keep
                extra = min(extra, reading.reserved - reading.allocated)
            samples |= device_samples(reading, extra, capacity, name)
            self.figures |= {"device_allocated": reading.allocated, "device_reserved": reading.reserved}
            self.figures |= {"device_peak": reading.peak, "device_room": capacity - reading.allocated}
            self.fragmented = reading.stranded >= STRANDED_SHARE * capacity
        return samples

    def _read_limits(self, resident: int) -> None:
        shared = shared_limits()
        if self._host_limit is not None:
            shared.append(Limit(self._host_limit - resident, self._host_limit, "host_limit"))
        self._process_limit, self._workers_limit = min(shared + process_limits()), min(shared)
        if self.device is not None:
            self._capacity = (self.device.capacity(self.device.read()), "the device's memory")
            if self._device_limit is not None:
                self._capacity = min(self._capacity, (self._device_limit, "device_limit"))
        self._limits_due = monotonic() + _LIMITS_EVERY
