"""Sampling every pool of memory, with the room that each has left."""

from time import monotonic
from typing import NamedTuple

from lightning_stability.memory.cause import Pool
from lightning_stability.memory.device import Device
from lightning_stability.memory.host import HostReading, Workers, read_process
from lightning_stability.memory.peaks import DeviceReading, Peaks
from lightning_stability.util.limits import Limit, process_limits, shared_limits
from lightning_stability.util.sizes import format_size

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
    """Keeps the last readings, and no history."""

    def __init__(self, device: Device | None, host_limit: int | None, device_limit: int | None) -> None:
        self.device = device
        self.workers = Workers()
        self.peaks: dict[Pool, Peaks] = {"host": Peaks(), "device": Peaks()}
        self.host = HostReading(0, 0, 0)
        self.on_device = DeviceReading(0, 0, 0, 0)
        self.in_use: dict[str, float] = {}  # at the last sample, under the trace's names
        self._in_workers = 0
        self._host_limit, self._device_limit = host_limit, device_limit
        self._limits_due = 0.0
        self._process_limit = self._workers_limit = Limit(0, 0, "")
        self._capacity = (0, "")
        self._used_then = 0

    def sample(self, own_bytes: int = 0, input_size: int = 0) -> dict[Pool, Sample]:
        """Read all pools. ``own_bytes`` of the host's are this package's: they take room, but are not growth."""
        host = self.host = read_process()
        self._in_workers = self.workers.read()
        if self.device is not None:
            self.on_device = self.device.read()
        gained = host.own + self._in_workers - self._used_then
        if monotonic() >= self._limits_due or abs(gained) > max(_STALE_SHARE * self._process_limit.room, _STALE_BYTES):
            self._read_limits()
            gained = 0
        peaks = self.peaks["host"]
        peaks.observe(host.resident, host.peak, input_size)
        taken = gained + int(peaks.extra)
        process, shared = self._process_limit, self._workers_limit
        samples: dict[Pool, Sample] = {
            "host": Sample(host.own - own_bytes, Limit(process.room - taken, process.size, process.name))
        }
        self.in_use = {"host_bytes": host.own}
        if self.workers.count:
            self.in_use["workers_bytes"] = self._in_workers
            samples["workers"] = Sample(self._in_workers, Limit(shared.room - taken, shared.size, shared.name))
        if self.device is not None:
            self.in_use["device_allocated_bytes"] = self.on_device.allocated
            peaks = self.peaks["device"]
            peaks.observe(self.on_device.allocated, self.on_device.peak, input_size)
            samples |= device_samples(self.on_device, peaks.extra, *self._capacity)
        return samples

    def figures(self) -> dict[str, int]:
        """The last readings in bytes, by name."""
        figures = {"host": self.host.own, "host_peak": self.host.peak}
        figures["host_room"] = self._process_limit.room - (self.host.own + self._in_workers - self._used_then)
        if self.workers.count:
            figures["workers"] = self._in_workers
        if self.device is not None:
            device = self.on_device
            figures |= {"device_allocated": device.allocated, "device_reserved": device.reserved}
            figures |= {"device_peak": device.peak, "device_room": self._capacity[0] - device.allocated}
        return figures

    def summary(self) -> str:
        return ", ".join(f"{name.replace('_', ' ')} {format_size(size)}" for name, size in self.figures().items())

    def fragmented(self) -> bool:
        return self.device is not None and self.on_device.fragmented(self._capacity[0])

    def _read_limits(self) -> None:
        shared = shared_limits()
        if self._host_limit is not None:
            shared.append(
                Limit(self._host_limit - self.host.resident - self._in_workers, self._host_limit, "host_limit")
            )
        self._process_limit, self._workers_limit = min(shared + process_limits()), min(shared)
        self._used_then = self.host.own + self._in_workers
        if self.device is not None:
            self._capacity = (self.device.capacity(self.on_device), "the device's memory")
            if self._device_limit is not None:
                self._capacity = min(self._capacity, (self._device_limit, "device_limit"))
        self._limits_due = monotonic() + _LIMITS_EVERY
