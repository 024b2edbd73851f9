"""``bad_samples.jsonl``: one line for each bad sample in a log directory, with the fields of ``BadSample``.

In a stream, ``name`` is the record's key or a broken shard, and one with no key has an uncertain ``index`` such as
``near-640.0``. Failures beyond the cap are counted in a last line, such as ``{"format": 1, "unlisted": 57}``.
"""

import json
import posixpath
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from lightning_stability.incidents import lines
from lightning_stability.incidents.bad_samples import BadSample, BadSamples, Listed

FORMAT = 1
FILE_NAME = "bad_samples.jsonl"


class SampleFile:
    """Writes the first failure at once, and gathers later ones, since each write makes the whole file anew.

    A timer's thread writes what has gathered. A healthy step then has nothing to check, and the file is current even if
    the run hangs. Failures that could not be written are kept for the next write.

    Attributes:
        samples: Those of this fit. The file has those of earlier ones too.
    """

    DELAY_SECONDS = 30.0  # what a killed run loses of its list, unless a checkpoint came since

    def __init__(self, directory: str, surviving: Callable[[str], AbstractContextManager[None]]) -> None:
        self.path = posixpath.join(directory, FILE_NAME)
        self._surviving = surviving
        self.samples, self._unwritten = BadSamples(), BadSamples()
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None

    def add(self, samples: Iterable[BadSample]) -> None:
        with self._lock:
            first = not self.samples
            for sample in samples:
                self.samples.add(sample)
                self._unwritten.add(sample)
            if first:
                self.flush()
            elif self._unwritten and self._timer is None:
                self._timer = threading.Timer(self.DELAY_SECONDS, self.flush)
                self._timer.daemon = True
                self._timer.start()

    def flush(self) -> None:
        """Write now. A signal handler that interrupts this to call it again finds nothing left to write."""
        with self._lock:
            if (timer := self._timer) is not None:
                timer.cancel()
            waiting, self._unwritten, self._timer = self._unwritten, BadSamples(), None
            if waiting:
                with self._surviving(f"write {self.path}"):
                    try:
                        with lines.in_turn(posixpath.dirname(self.path)):
                            self._write(waiting)
                    except BaseException:
                        self._unwritten = waiting
                        raise

    def _write(self, waiting: BadSamples) -> None:
        samples = read(self.path, unread := lines.Unread())
        if unread.newer:
            raise ValueError("it is in a newer format, and is left as it is")
        for listed in waiting:
            samples.add(listed.sample, listed.count)
        samples.unlisted += waiting.unlisted
        lines.replace(self.path, _encode(samples))


def read(url: str, unread: lines.Unread) -> BadSamples:
    samples = BadSamples()
    for found in lines.read(url, FORMAT, _parse, unread):
        if isinstance(found, Listed):
            samples.add(found.sample, found.count)
        else:
            samples.unlisted += found
    return samples


def _encode(samples: BadSamples) -> bytes:
    records = [{**vars(listed.sample), "count": listed.count} for listed in samples]
    records = [{key: value for key, value in each.items() if key != "data" or value} for each in records]
    if samples.unlisted:
        records.append({"unlisted": samples.unlisted})
    return "".join(json.dumps({"format": FORMAT, **record}) + "\n" for record in records).encode()


def _parse(record: dict[str, Any]) -> Listed | int:
    """A sample, or the number of failures that went unlisted."""
    if "unlisted" in record:
        return int(record["unlisted"])
    split, index, name, cause = record["split"], record["index"], record["name"], record["cause"]
    if not all(map(isinstance, (split, index, name, cause), (str, int | str | None, str | None, str))):
        raise TypeError("not a sample")
    data = str(record["data"]) if record.get("data") else None
    return Listed(BadSample(split, index, name, cause, bool(record["certain"]), data), int(record["count"]))
