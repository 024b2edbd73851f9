"""The record of one event."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from lightning_stability.util.text import printable

FORMAT = 1
_CONTINUED = "\n" + " " * 9  # under the text of a labelled line

Detail = str | int | float | bool | None


@dataclass(frozen=True, kw_only=True)
class Incident:
    """One event, as written to ``stability/incidents.jsonl`` and handed to ``on_incident``.

    Attributes:
        step: The Trainer's ``global_step`` when the batch began.
        epoch: The Trainer's ``current_epoch``.
        kind: What went wrong, such as ``"nonfinite_loss"``.
        action: What was done about it, such as ``"skip"``, ``"rollback"``, ``"alert"`` or ``"stop"``.
        message: The whole story, for a person.
        time: Seconds since the Unix epoch.
        details: Plain values that depend on the kind.
    """

    step: int
    epoch: int
    kind: str
    action: str
    message: str
    time: float
    details: Mapping[str, Detail] = field(default_factory=dict, hash=False)


def to_json(incident: Incident) -> str:
    """One line of strict JSON, which has no NaN or infinity: those become strings."""
    record = {"format": FORMAT, **asdict(incident)}
    record["details"] = {
        key: str(value) if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in incident.details.items()
    }
    return json.dumps(record, allow_nan=False)


def compose(headline: str, **lines: str | None) -> str:
    """A message in the house style: a headline, then labelled lines such as ``cause`` and ``try_``.

    The parts may quote users' text. Control characters are spelled out, and a part's own further lines are indented.
    """
    labelled = (f"  {label.rstrip('_') + ':':<6} {text}" for label, text in lines.items() if text)
    return "\n".join(printable(part).replace("\n", _CONTINUED) for part in (headline, *labelled))
