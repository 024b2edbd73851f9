"""Reaching ranks that may be waiting in a collective.

A thread on each rank looks at the process group's key-value store now and then. While some rank has a question open, it
writes there how its own rank stands. Training itself never waits for it.
"""

import json
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from lightning_stability.compat.collectives import break_off, shared_store
from lightning_stability.distributed.ranks import Ranks

_IDLE_SECONDS, _BUSY_SECONDS = 0.2, 0.01  # between two looks: as a rule, and after a question, as they come in runs
_BUSY_FOR = 3.0  # seconds
_LOOKS_A_SECOND = 2000  # by all ranks together; one process serves the store

Status = dict[str, Any]


class Hotline:
    """No method but ``connected`` is a collective. They raise ``RuntimeError`` if the store's host has gone.

    Attributes:
        sources: By topic, what gives this rank's status as plain values. They are called on the thread.
        ending: The notice with which some rank has ended the run, once this one has heard of it.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._store: Any = None
        self._published = ""
        self._lock = threading.Lock()
        self._pause = ranks.size / _LOOKS_A_SECOND
        self.sources: dict[str, Callable[[], Any]] = {}
        self.ending: Status | None = None

    @contextmanager
    def connected(self) -> Iterator[None]:
        self._store = dist.PrefixStore(f"stability/{self._ranks.gather(uuid.uuid4().hex)[0]}", shared_store())
        closing = threading.Event()
        thread = threading.Thread(target=self._listen, args=(closing,), name="stability hotline", daemon=True)
        thread.start()
        try:
            yield
        finally:
            closing.set()
            thread.join(_BUSY_FOR)

    @contextmanager
    def asking(self) -> Iterator[None]:
        """Inside, the others keep their statuses up to date."""
        self.publish()
        self._store.add("questions", 1)
        try:
            yield
        finally:
            with suppress(RuntimeError):
                self._store.add("questions", -1)

    def statuses(self, ranks: Iterable[int]) -> dict[int, Status]:
        """The last that these have written, after a short wait. The ``beat`` changes while a rank answers."""
        time.sleep(_BUSY_SECONDS / 2)
        keys = {rank: f"status/{rank}" for rank in ranks}
        return {rank: json.loads(self._store.get(key)) for rank, key in keys.items() if self._store.check([key])}

    def publish(self) -> None:
        with self._lock:
            status = json.dumps({"beat": int(time.monotonic())} | {topic: get() for topic, get in self.sources.items()})
            if status != self._published:
                self._store.set(f"status/{self._ranks.rank}", status)
                self._published = status

    def end(self, notice: Status) -> Status:
        """Make every rank's collectives fail. Return the notice that stands: the first."""
        self.ending = ending = json.loads(self._store.compare_set("ending", "", json.dumps(notice)))
        self._store.add("questions", 1)
        break_off()
        return dict(ending)

    def look_for_ending(self) -> Status | None:
        if self.ending is None and self._store.check(["ending"]):
            self.ending = json.loads(self._store.get("ending"))
        return self.ending

    def _listen(self, closing: threading.Event) -> None:
        busy_until = 0.0
        with suppress(RuntimeError):
            while not closing.wait(self._pause + (_BUSY_SECONDS if time.monotonic() < busy_until else _IDLE_SECONDS)):
                if self._store.add("questions", 0):
                    busy_until = time.monotonic() + _BUSY_FOR
                    if self.look_for_ending() is not None:
                        break_off()
                        return
                    self.publish()
