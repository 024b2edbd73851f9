"""The alerts about memory, in words."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from lightning_stability.incidents.incident import Detail
from lightning_stability.memory.cause import Cause, Kind, Pool, Suspect, kind_of
from lightning_stability.memory.peaks import LARGER, Peaks
from lightning_stability.memory.pools import MOST_MARGIN, Sample
from lightning_stability.memory.watch import Growth
from lightning_stability.util.limits import Limit, shared_memory
from lightning_stability.util.text import format_size, format_time, plural

_SHARED_MARGIN_SHARE = 0.25  # shared memory is often small, and fills a whole batch at a time
_WITHOUT_ITEMS = ("Tensor", "Parameter", "ndarray", "array", "str", "bytes", "bytearray", "BytesIO")

_POOLS: dict[Pool, str] = {
    "host": "host memory",
    "workers": "the memory of the DataLoader workers",
    "device": "device memory",
    "device_cache": "the device's unusable cache",
}
DEVICE_FRAGMENTATION = (  # every torch reads the first name for CUDA; up to 2.9 it ignores the second
    "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True (PYTORCH_ALLOC_CONF on a device other than CUDA), or pad "
    "batches to a few fixed sizes."
)
SMALLER_BATCHES = "cap or crop the largest inputs, batch by total length, or use a smaller batch with accumulation."

_FIXES: dict[Kind, str] = {
    "tensors": "clear it once it has been used, as at the end of each epoch, or keep numbers (.item()) instead.",
    "graphs": "call .detach() on what you keep, or .item() on a scalar, and clear what is no longer needed.",
    "metric": "call the metric's reset() each epoch, or pass the metric itself to self.log, which does.",
    "hooks": "register the hook once, or call remove() on the handle that registering returns.",
    "objects": "clear it once it has been used, or bound its size.",
    "workers": "bound any cache in the data set, since each worker has its own. Keep large indexes in NumPy arrays: "
    "reading a Python list copies its pages into every worker. Fewer workers, or persistent_workers=False, buy time.",
    "outside_tensors": "look for global lists and caches, unclosed figures or files, and native libraries; "
    "tracemalloc or memray finds the line.",
    "fragmentation": "set MALLOC_MMAP_THRESHOLD_=65536 or preload jemalloc, or pad batches to a few fixed sizes.",
    "unknown": "look for tensors kept in globals, class attributes and caches; memray, or "
    "torch.cuda.memory._record_memory_history on a GPU, finds the line.",
}
_UNNAMED: dict[Kind, str] = {
    "workers": "the DataLoader workers, which run the data set and collate_fn; not the training process",
    "outside_tensors": "something outside any tensor that Python holds; no attribute that was searched accounts for it",
    "fragmentation": "fragmentation, not a leak: the allocator holds more and more memory that is not in use",
    "unknown": "unknown; no attribute of the module, data or callbacks that was searched accounts for it",
}


@dataclass(frozen=True)
class Alert:
    """An incident, but for what is done about it."""

    kind: str
    headline: str
    lines: dict[str, str]
    details: dict[str, Detail]


def growth_alert(kind: str, pool: Pool, growth: Growth, cause: Cause, limit: Limit, pace: float, unit: str) -> Alert:
    """Say what grows, and when it will reach the limit. ``pace`` is the seconds that each ``unit`` takes."""
    rate, steps = f"{format_size(growth.rate)} a {unit}", growth.steps_left(limit.room)
    if growth.period:
        rate += f" ({format_size(growth.rate * growth.period)} at once, every {growth.period:,} steps)"
    left = f"{steps:,} {plural(unit)} ({format_time(steps * pace)})"
    headline = f"{_POOLS[pool]} is growing by {rate}. It will reach {_named(limit)} in about {left}."
    advice = DEVICE_FRAGMENTATION if pool == "device_cache" else _FIXES[cause.kind]
    details: dict[str, Detail] = {
        "pool": pool,
        "cause": cause.kind,
        "path": cause.suspects[0].path if cause.suspects else None,
        "bytes_per_step": growth.rate,
        "steps_left": steps,
        "seconds_left": steps * pace,
    }
    return Alert(kind, headline, {"cause": _explain(cause, unit), "try_": advice}, details | _details(limit))


def growth_in_words(pool: Pool, cause: Cause, unit: str) -> str:
    return f"{_POOLS[pool]} had been growing: {_explain(cause, unit)}"


def peak_alerts(step: int, peaks: Mapping[Pool, Peaks], samples: Mapping[Pool, Sample]) -> Iterator[Alert]:
    """Yield one for each pool in which a somewhat larger batch would not fit."""
    for pool, seen in peaks.items():
        if pool in samples and seen.follow_input(step, (limit := samples[pool].limit).room):
            headline = (
                f"peaks of {_POOLS[pool]} are within {format_size(max(0, limit.room))} of {_named(limit)}. A batch "
                f"{LARGER - 1:.0%} larger than the largest so far would not fit."
            )
            cause = (
                f"the peaks follow the input size, and are not a leak: the largest batch, of {seen.largest:,} "
                f"elements, took {format_size(seen.extra)} and gave it back"
            )
            details = {"pool": pool, "cause": "input_size", "largest_input": seen.largest, **_details(limit)}
            yield Alert("memory_peaks", headline, {"cause": cause, "try_": SMALLER_BATCHES}, details)


def shared_memory_alert() -> Alert | None:
    """Return one if shared memory is nearly full. Whoever fills it, and however fast, it is the workers that die."""
    limit = shared_memory()
    if limit is None or limit.room >= min(_SHARED_MARGIN_SHARE * limit.size, MOST_MARGIN):
        return None
    headline = (
        f"{limit.name} has {format_size(limit.room)} of its {format_size(limit.size)} left. DataLoader workers send "
        "their batches through it, and fail when it is full."
    )
    advice = (
        "enlarge it (--shm-size in Docker), or lower num_workers or prefetch_factor. Call .clone() on any part of a "
        "batch that you keep on the CPU: the batch stays in shared memory for as long as it is held."
    )
    return Alert("shared_memory_low", headline, {"try_": advice}, _details(limit))


def _named(limit: Limit) -> str:
    return f"{limit.name} of {format_size(limit.size)}"


def _details(limit: Limit) -> dict[str, Detail]:
    return {"room_bytes": limit.room, "limit_bytes": limit.size}


def _explain(cause: Cause, unit: str) -> str:
    return "; ".join(_describe(suspect, unit) for suspect in cause.suspects) or _UNNAMED[cause.kind]


def _describe(suspect: Suspect, unit: str) -> str:
    holding, kind = suspect.holding, kind_of(suspect.holding)
    size = f"{format_size(suspect.size)} a {unit}"
    if holding.type in _WITHOUT_ITEMS:
        what = f"+{size}" + (", holding the graph of every earlier step" if holding.graphs else "")
    else:
        noun = "hook" if kind == "hooks" else "item"
        if noun == "item" and abs(holding.tensors - holding.length) < 0.5:
            noun = "tensor"
        what = f"{_count(suspect.items, noun, unit)} ({size})"
        what += ", each holding its graph" if holding.graphs else ""
    return f"{suspect.path}: {'the state of a metric, ' if kind == 'metric' else ''}{holding.type}, {what}"


def _count(per_step: float, noun: str, unit: str) -> str:
    if per_step < 0.67:
        return f"+1 {noun} every {1 / per_step:,.0f} {plural(unit)}"
    return f"+{per_step:,.0f} {noun}{'' if round(per_step) == 1 else 's'} a {unit}"
