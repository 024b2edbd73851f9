"""Reading what a run of an example has left behind."""

import json
from pathlib import Path


def incidents():
    logs = Path("runs").rglob("incidents.jsonl")
    return [json.loads(line) for log in logs for line in log.read_text().splitlines()]
