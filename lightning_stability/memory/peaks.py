"""What a step needs above the floor, and what a device's caching allocator cannot give back."""

from collections import deque
from dataclasses import dataclass

LARGER = 1.25  # an alert says that a batch this much larger than the largest yet would not fit
STRANDED_SHARE = 0.1  # of a device; less unusable cache than this is normal

_START_UP = 16  # steps


@dataclass(frozen=True)
class DeviceReading:
    """The caching allocator's counters, in bytes.

    Attributes:
        allocated: Held by tensors now.
        reserved: Taken from the driver: ``allocated`` and the cache.
        peak: The most that ``allocated`` has been.
        split: Cached blocks that share a segment with a live tensor, so that they cannot be released.
    """

    allocated: int
    reserved: int
    peak: int
    split: int

    @property
    def stranded(self) -> int:
        """Cache that cannot be released, and that not even the peak made use of. A merely large cache is harmless."""
        return max(0, min(self.split, self.reserved - self.peak))

    def fragmented(self, capacity: int) -> bool:
        return self.stranded >= STRANDED_SHARE * capacity


class Peaks:
    """Learns from a high-water mark, which is never reset here because it is the user's too."""

    def __init__(self) -> None:
        self.largest = 0
        self._mark: float | None = None
        self._extras: deque[float] = deque(maxlen=4)
        self._records: deque[float] = deque(maxlen=8)  # the extras of batches that were the largest yet
        self._fresh_record = False
        self._alerted_at: float | None = None

    @property
    def extra(self) -> float:
        """How far recent peaks rose above what was left after them."""
        return max(self._extras, default=0.0)

    def observe(self, used: float, mark: float, size: int) -> None:
        """``size`` is that of the largest input since the last reading."""
        rose = self._mark is not None and mark > self._mark
        self._fresh_record = rose and size > self.largest
        if rose:
            self._extras.append(max(0.0, mark - used))
        if self._fresh_record:
            self._records.append(self._extras[-1])
        self._mark, self.largest = mark, max(self.largest, size)

    def follow_input(self, step: int, room: float) -> bool:
        """Whether to alert now that peaks grow with the input, and that ``room``, left at the peak, is too little."""
        records = self._records
        if not self._fresh_record or step <= _START_UP or len(records) < 3:
            return False
        if records[-1] < max(records) or records[-1] < 1.1 * min(records) or room > (LARGER - 1) * records[-1]:
            return False
        if self._alerted_at is not None and (room >= self._alerted_at / 4 or self._alerted_at < records[-1] / 50):
            return False
        self._alerted_at = room
        return True
