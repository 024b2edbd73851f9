"""What a step needs above the floor, and what a device's caching allocator cannot give back."""

from collections import deque
from dataclasses import dataclass

from lightning_stability.memory.trend import START_UP

LARGER = 1.25  # an alert says that a batch this much larger than the largest yet would not fit
STRANDED_SHARE = 0.1  # of a device; less unusable cache than this is normal

_PEAKS = 4  # recent ones that count, so that an old peak stops taking room
_RECORDS = 8  # of the largest inputs are kept, to see whether the peaks follow them
_FEWEST_RECORDS = 3  # two peaks may rise by chance
_RECORD_GROWTH = 1.1  # from the least of their peaks to the latest: with less, the input hardly matters
_REPEAT_SHARE = 0.25  # of the room at the last alert: another is news only with less than that left
_NO_ROOM_SHARE = 0.02  # of a peak: after an alert with less room than this, there is nothing worse to say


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


class Peaks:
    """Learns from a high-water mark, which is never reset here because it is the user's too."""

    def __init__(self) -> None:
        self.largest = 0
        self.extra = 0.0  # how far recent peaks rose above what was left after them
        self._mark: float | None = None
        self._extras: deque[float] = deque(maxlen=_PEAKS)
        self._records: deque[float] = deque(maxlen=_RECORDS)  # the extras of batches that were the largest yet
        self._fresh_record = False
        self._room_at_alert: float | None = None

    def observe(self, used: float, mark: float, size: int) -> None:
        """``size`` is that of the largest input since the last reading."""
        rose = self._mark is not None and mark > self._mark
        self._fresh_record = rose and size > self.largest
        if rose:
            self._extras.append(max(0.0, mark - used))
            self.extra = max(self._extras)
        if self._fresh_record:
            self._records.append(self._extras[-1])
        self._mark, self.largest = mark, max(self.largest, size)

    def follow_input(self, step: int, room: float) -> bool:
        """Whether to alert now that peaks grow with the input, and that ``room``, left at the peak, is too little."""
        records = self._records
        if not self._fresh_record or step <= START_UP or len(records) < _FEWEST_RECORDS:
            return False
        latest, then = records[-1], self._room_at_alert
        if latest < max(records) or latest < _RECORD_GROWTH * min(records) or room > (LARGER - 1) * latest:
            return False
        if then is not None and (room >= _REPEAT_SHARE * then or then < _NO_ROOM_SHARE * latest):
            return False
        self._room_at_alert = room
        return True
