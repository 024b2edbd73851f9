"""An accelerator's memory. These are the allocator's own counters, kept on the host: none waits for the device."""

from collections.abc import Mapping
from typing import Any

import torch

from lightning_stability.policies.memory_peaks import DeviceReading


def from_stats(stats: Mapping[str, Any]) -> DeviceReading:
    """From ``memory_stats_as_nested_dict``, which is empty before the first allocation."""
    if not stats:
        return DeviceReading(0, 0, 0, 0)
    allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
    split = stats.get("inactive_split_bytes", {}).get("all", {}).get("current", 0)
    return DeviceReading(allocated["current"], reserved["current"], allocated["peak"], split)


class Device:
    """A CUDA, ROCm, XPU or MPS device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._backend = torch.get_device_module(device)

    @classmethod
    def of(cls, device: torch.device) -> "Device | None":
        return cls(device) if device.type in ("cuda", "xpu", "mps") else None

    def read(self) -> DeviceReading:
        if self._device.type == "mps":  # it keeps no peak
            allocated = torch.mps.current_allocated_memory()
            return DeviceReading(allocated, torch.mps.driver_allocated_memory(), allocated, 0)
        return from_stats(self._backend.memory_stats_as_nested_dict(self._device))

    def capacity(self, reading: DeviceReading) -> int:
        """The most that this process could reserve, given the driver's share, other processes and any set fraction."""
        if self._device.type == "mps":
            return int(torch.mps.recommended_max_memory())
        free, total = self._backend.mem_get_info(self._device)
        fraction = getattr(self._backend, "get_per_process_memory_fraction", lambda _: 1.0)(self._device)
        return int(min(free + reading.reserved, fraction * total))

    def release_cache(self) -> None:
        self._backend.empty_cache()
