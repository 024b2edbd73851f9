"""The incident file and the console."""

import logging
import posixpath
import sys
from collections import Counter
from contextlib import ExitStack, suppress

from tqdm import tqdm

from lightning_stability.incidents import lines
from lightning_stability.incidents.incident import Incident, to_json
from lightning_stability.util.budget import is_milestone
from lightning_stability.util.text import printable

_log = logging.getLogger("lightning_stability")
_mentioned: set[type[Exception]] = set()  # for the whole process, as the log's handlers are


def say(text: str) -> None:
    """Log a warning, with any tqdm bar cleared first and redrawn after. Rich's bar does that by itself.

    It never raises, whatever has become of the streams, the bars or the log's handlers.
    """
    with suppress(Exception), ExitStack() as bars:
        with suppress(Exception):  # the log may lead elsewhere than a bar's broken stream
            bars.enter_context(tqdm.external_write_mode(file=sys.stderr))
        try:
            _log.warning(printable(text))
        except Exception as error:  # the log cannot tell of its own failure
            if type(error) not in _mentioned:
                _mentioned.add(type(error))
                sys.stderr.write(
                    f"[stability] Could not log a warning: a handler or filter of the {_log.name!r} logger raised "
                    f"{type(error).__name__}. Training goes on; this is said only once.\n"
                )


class IncidentFile:
    """Appends to ``incidents.jsonl``, which the first incident creates. At its cap, its lines move to the old file.

    Where each append writes the file anew, that cap is far smaller.
    """

    NAME = "incidents.jsonl"
    OLD_NAME = "incidents.old.jsonl"
    MAX_BYTES = 32 * 2**20
    MAX_REWRITTEN_BYTES = 2**20

    def __init__(self, directory: str) -> None:
        self.path = posixpath.join(directory, self.NAME)
        self._old_path = posixpath.join(directory, self.OLD_NAME)

    def write(self, incident: Incident) -> None:
        line = to_json(incident).encode() + b"\n"
        if size := lines.size_of(self.path):
            cap = self.MAX_BYTES if lines.can_append(posixpath.dirname(self.path)) else self.MAX_REWRITTEN_BYTES
            if size + len(line) >= cap:
                lines.move_onto(self.path, self._old_path, self.MAX_BYTES)
        lines.append(self.path, line)


class Console:
    """Shows the first few incidents of each sort, then the 10th, the 100th and so on, and one after a long silence."""

    _TALLY_FROM = 3  # the last of the first few, which has to say that the rest are mostly left out
    _SILENCE_SECONDS = 600.0  # the milestones grow far apart, and trouble that goes on must not look over
    _ALWAYS_SHOWN = ("rollback", "rescale")  # rollbacks are few, by their budget, and a change of lr follows from one

    def __init__(self, path: str) -> None:
        self.path = path
        self._counts: Counter[tuple[str, str]] = Counter()
        self._last_shown: dict[tuple[str, str], float] = {}

    def write(self, incident: Incident) -> bool:
        """Return whether it is one of those to show."""
        if incident.action == "stop":
            return True  # the StabilityError carries the same message
        sort = (incident.kind, incident.action)
        self._counts[sort] += 1
        count = self._counts[sort]
        always = count < self._TALLY_FROM or incident.action in self._ALWAYS_SHOWN
        if always or is_milestone(count) or incident.time - self._last_shown[sort] > self._SILENCE_SECONDS:
            self._last_shown[sort] = incident.time
            tally = "" if always else f"\n  ({count} like this so far; few more are shown, all are in {self.path})"
            say(f"[stability] {incident.message}{tally}")
            return True
        return False
