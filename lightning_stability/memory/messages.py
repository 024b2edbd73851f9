"""The words of memory incidents."""

from lightning_stability.memory.cause import Cause, Kind, Pool, Suspect, kind_of
from lightning_stability.memory.watch import Growth
from lightning_stability.util.limits import Limit
from lightning_stability.util.sizes import format_size, format_time

POOLS: dict[Pool, str] = {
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
MORE_SHARED_MEMORY = (
    "enlarge it (--shm-size in Docker), or lower num_workers or prefetch_factor. Call .clone() on any part of a batch "
    "that you keep on the CPU: the batch stays in shared memory for as long as it is held."
)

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


def forecast(pool: Pool, growth: Growth, limit: Limit, seconds_a_step: float, unit: str) -> str:
    rate = f"{format_size(growth.rate)} a {unit}"
    if growth.period:
        rate += f" ({format_size(growth.rate * growth.period)} at once, every {growth.period:,} steps)"
    steps = growth.steps_left(limit.room)
    left = f"{steps:,} {_plural(unit)} ({format_time(steps * seconds_a_step)})"
    return (
        f"{POOLS[pool]} is growing by {rate}. It will reach {limit.name} of {format_size(limit.size)} in about {left}."
    )


def explain(pool: Pool, cause: Cause, steps: int, unit: str) -> dict[str, str]:
    """The labelled lines of an alert."""
    named = "; ".join(_describe(suspect, steps, unit) for suspect in cause.suspects)
    hooks = "; ".join(_describe(suspect, steps, unit) for suspect in cause.hooks)
    return {
        "cause": named or _UNNAMED[cause.kind],
        "also": hooks and f"hooks are piling up, in {hooks}",
        "try_": DEVICE_FRAGMENTATION if pool == "device_cache" else _FIXES[cause.kind],
    }


def _describe(suspect: Suspect, steps: int, unit: str) -> str:
    holding, kind = suspect.holding, kind_of(suspect.holding)
    size = f"{format_size(suspect.size / steps)} a {unit}"
    if holding.type in ("Tensor", "Parameter", "ndarray", "str", "bytes", "bytearray", "BytesIO", "StringIO"):
        what = f"+{size}" + (", holding the graph of every earlier step" if holding.graphs else "")
    else:
        noun = "hook" if kind == "hooks" else "item"
        if noun == "item" and abs(holding.tensors - holding.length) < 0.5:
            noun = "tensor"
        what = f"{_count(suspect.items / steps, noun, unit)} ({size})"
        what += ", each holding its graph" if holding.graphs else ""
    return f"{suspect.path}: {'the state of a metric, ' if kind == 'metric' else ''}{holding.type}, {what}"


def _plural(unit: str) -> str:
    return f"{unit}es" if unit.endswith("h") else f"{unit}s"


def _count(per_step: float, noun: str, unit: str) -> str:
    if per_step < 0.67:
        return f"+1 {noun} every {1 / per_step:,.0f} {_plural(unit)}"
    return f"+{per_step:,.0f} {noun}{'' if round(per_step) == 1 else 's'} a {unit}"
