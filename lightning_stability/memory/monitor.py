"""Following every pool through a run, and saying what grows."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from time import monotonic

from lightning_stability.incidents.incident import Detail
from lightning_stability.memory import messages
from lightning_stability.memory.cause import Cause, Census, Pool, find_cause, worth_an_alert
from lightning_stability.memory.peaks import LARGER, STRANDED_SHARE, Peaks
from lightning_stability.memory.pools import Sample
from lightning_stability.memory.watch import USUAL_STRIDE, Event, Growth, Watch
from lightning_stability.util.limits import Limit
from lightning_stability.util.sizes import format_size

_MARGIN_SHARE = 0.05  # the limit is near with this much of it left
_MOST_MARGIN = 2**30  # bytes; that share of a large machine is still plenty of room
_SHARED_MARGIN_SHARE = 0.25  # shared memory is often small, and fills a whole batch at a time


@dataclass(frozen=True)
class Finding:
    """An incident, but for what is done about it."""

    kind: str
    headline: str
    lines: dict[str, str]
    details: dict[str, Detail]


class Monitor:
    """Turns samples into findings, for all of training or for one validation.

    Args:
        search: Takes a census for a pool. It is called only once growth is seen.
        checkpoint_bytes: Tells how much host memory to keep free, so that a checkpoint can still be saved.
        unit: What ``step`` counts.
    """

    def __init__(
        self, search: Callable[[Pool], Census], checkpoint_bytes: Callable[[], int], unit: str = "step"
    ) -> None:
        self.stride = 1  # the steps until the next sample
        self._search, self._checkpoint_bytes, self._unit = search, checkpoint_bytes, unit
        self._watches: defaultdict[Pool, Watch] = defaultdict(Watch)
        self._censuses: dict[Pool, tuple[Census, int, float]] = {}  # with the step and time
        self._causes: dict[Pool, tuple[Cause, int]] = {}  # with the steps between the censuses
        self._reserve = 0
        self._began: tuple[int, float] | None = None
        self._pace: float | None = None  # seconds a step

    def boundary(self, *, epoch: bool) -> None:
        for watch in self._watches.values():
            watch.boundary(epoch=epoch)

    def observe(self, step: int, samples: Mapping[Pool, Sample], horizon: float = math.inf) -> Iterator[Finding]:
        self._began = self._began or (step, monotonic())
        self.stride = USUAL_STRIDE
        for pool, sample in samples.items():
            watch, limit = self._watches[pool], sample.limit
            margin = min(_MARGIN_SHARE * limit.size, _MOST_MARGIN) + (0 if "device" in pool else self._reserve)
            event = watch.observe(step, sample.used, limit.room, margin, horizon)
            self.stride = min(self.stride, watch.stride)
            if event is Event.SUSPECTED:
                self._censuses[pool] = (self._search(pool), step, monotonic())
            elif event is Event.CONFIRMED and watch.growth and self._explain(pool, step, watch.growth, sample):
                watch.reported(limit.room)
                self._reserve = self._checkpoint_bytes()
                yield self._finding("memory_growth", pool, step, watch.growth, sample)
            elif event is Event.NEAR and watch.growth:
                yield self._finding("memory_near_limit", pool, step, watch.growth, sample)
            if watch.inquiry is None:
                self._censuses.pop(pool, None)

    def known_cause(self) -> str | None:
        """The last growth that was reported, in words."""
        for pool, (cause, steps) in reversed(self._causes.items()):
            return (
                f"{messages.POOLS[pool]} had been growing: {messages.explain(pool, cause, steps, self._unit)['cause']}"
            )
        return None

    def _explain(self, pool: Pool, step: int, growth: Growth, sample: Sample) -> bool:
        """Compare with the last census, and return whether the growth is worth an alert."""
        before, since, began = self._censuses[pool]
        self._pace = (monotonic() - began) / (step - since)
        after = self._search(pool)
        self._censuses[pool] = (after, step, monotonic())
        cause = find_cause(pool, before, after, growth.recent, growth.steps)
        if pool == "device_cache" and sample.used < STRANDED_SHARE * sample.limit.size:
            return False
        if not worth_an_alert(cause, growth.total, sample.limit.room):
            return False
        self._causes[pool] = (cause, growth.steps)
        return True

    def _finding(self, kind: str, pool: Pool, step: int, growth: Growth, sample: Sample) -> Finding:
        first, began = self._began or (step, monotonic())
        pace = self._pace or (monotonic() - began) / max(1, step - first)
        cause, steps = self._causes.get(pool) or (find_cause(pool, Census(), Census(), 1, 1), 1)
        limit = sample.limit
        details: dict[str, Detail] = {
            "pool": pool,
            "cause": cause.kind,
            "path": cause.suspects[0].path if cause.suspects else None,
            "bytes_per_step": growth.rate,
            "steps_left": growth.steps_left(limit.room),
            "seconds_left": growth.steps_left(limit.room) * pace,
            **_details(limit),
        }
        headline = messages.forecast(pool, growth, limit, pace, self._unit)
        return Finding(kind, headline, messages.explain(pool, cause, steps, self._unit), details)


def peak_findings(step: int, peaks: Mapping[Pool, Peaks], samples: Mapping[Pool, Sample]) -> Iterator[Finding]:
    for pool, seen in peaks.items():
        if pool in samples and seen.follow_input(step, (limit := samples[pool].limit).room):
            headline = (
                f"peaks of {messages.POOLS[pool]} are within {format_size(max(0, limit.room))} of {limit.name} of "
                f"{format_size(limit.size)}. A batch {LARGER - 1:.0%} larger than the largest so far would not fit."
            )
            cause = (
                f"the peaks follow the input size, and are not a leak: the largest batch, of {seen.largest:,} "
                f"elements, took {format_size(seen.extra)} and gave it back"
            )
            details = {"pool": pool, "cause": "input_size", "largest_input": seen.largest, **_details(limit)}
            yield Finding("memory_peaks", headline, {"cause": cause, "try_": messages.SMALLER_BATCHES}, details)


def shared_memory_finding(limit: Limit | None) -> Finding | None:
    """Whoever fills it, and however fast, it is the workers that die."""
    if limit is None or limit.room >= min(_SHARED_MARGIN_SHARE * limit.size, _MOST_MARGIN):
        return None
    headline = (
        f"{limit.name} has {format_size(limit.room)} of its {format_size(limit.size)} left. DataLoader workers send "
        "their batches through it, and fail when it is full."
    )
    return Finding("shared_memory_low", headline, {"try_": messages.MORE_SHARED_MEMORY}, _details(limit))


def _details(limit: Limit) -> dict[str, Detail]:
    return {"room_bytes": limit.room, "limit_bytes": limit.size}
