"""An accelerator's memory. These are the allocator's own counters, kept on the host: none waits for the device."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from lightning_stability.memory.peaks import DeviceReading
from lightning_stability.tensors.devices import offered


def from_stats(stats: Mapping[str, Any]) -> DeviceReading:
    """From ``memory_stats_as_nested_dict``, which is empty before the first allocation."""
    if not stats:
        return DeviceReading(0, 0, 0, 0)
    allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
    split = stats.get("inactive_split_bytes", {}).get("all", {}).get("current", 0)
    return DeviceReading(allocated["current"], reserved["current"], allocated["peak"], split)


def from_flat_stats(stats: Mapping[str, int]) -> DeviceReading:
    """From ``memory_stats``, which has the same counters and takes longer."""
    if not stats:
        return DeviceReading(0, 0, 0, 0)
    allocated, peak = stats["allocated_bytes.all.current"], stats["allocated_bytes.all.peak"]
    split = stats.get("inactive_split_bytes.all.current", 0)
    return DeviceReading(allocated, stats["reserved_bytes.all.current"], peak, split)


class Device:
    """Any accelerator whose memory torch can tell of, through its own module or through ``torch.accelerator``."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._nested_stats = offered(device, "memory_stats_as_nested_dict")

    @classmethod
    def of(cls, device: torch.device) -> "Device | None":
        """``None`` for the CPU, and for a device that does not answer, so that the host is still watched."""
        if device.type != "cpu":
            with suppress(Exception):
                watched = cls(device)
                watched.capacity(watched.read())
                return watched
        return None

    def read(self) -> DeviceReading:
        if self._device.type == "mps":  # it has functions of its own, and keeps no peak
            allocated = torch.mps.current_allocated_memory()
            return DeviceReading(allocated, torch.mps.driver_allocated_memory(), allocated, 0)
        if self._nested_stats is not None:
            return from_stats(self._nested_stats(self._device))
        return from_flat_stats(self._ask("memory_stats"))

    def capacity(self, reading: DeviceReading) -> int:
        """The most that this process could reserve, given the driver's share, other processes and any set fraction."""
        if self._device.type == "mps":
            return int(torch.mps.recommended_max_memory())
        try:
            free, total = self._ask("mem_get_info", "get_memory_info")
        except RuntimeError:  # not every driver says what is free
            free = total = self._ask("get_device_properties").total_memory
        fraction = offered(self._device, "get_per_process_memory_fraction")
        return int(min(free + reading.reserved, total * (fraction(self._device) if fraction else 1)))

    def release_cache(self) -> None:
        if empty_cache := offered(self._device, "empty_cache"):
            empty_cache()

    def _ask(self, *names: str) -> Any:
        if (function := offered(self._device, *names)) is None:
            raise NotImplementedError(f"torch has no `{names[0]}` for {self._device.type}.")
        return function(self._device)
