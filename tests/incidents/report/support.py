"""Runs written by the product's own writers, and the command as a user calls it."""

import json
from contextlib import nullcontext
from html.parser import HTMLParser
from pathlib import Path

import numpy as np

from lightning_stability.incidents.incident import Incident
from lightning_stability.incidents.report.command import main
from lightning_stability.incidents.sample_file import SampleFile
from lightning_stability.incidents.sinks import IncidentFile
from lightning_stability.incidents.trace import SERIES, TraceFile


def write_incident(step, kind="nonfinite_loss", action="skip", message="text", folder="stability", **details):
    incident = Incident(step=step, epoch=0, kind=kind, action=action, message=message, time=0.0, details=details)
    IncidentFile(folder).write(incident)


def write_samples(*samples, folder="stability"):
    """As one fit would, in which any failure to write is an error."""
    file = SampleFile(folder, lambda task: nullcontext())
    file.add(samples)
    file.flush()


def write_trace(steps, folder="stability", **series):
    """Each series is a number, or an array with one for each step."""
    samples = np.full((len(steps), 1 + len(SERIES)), np.nan)
    samples[:, 0] = steps
    for name, values in series.items():
        samples[:, 1 + SERIES.index(name)] = values
    for start in range(0, len(samples), 2048):
        TraceFile(folder).write(samples[start : start + 2048])


def read_trace(directory="."):
    return [json.loads(line) for line in Path(directory, "stability/trace.jsonl").read_text().splitlines()]


def report(capsys, *arguments, status=0):
    """What the command printed: its output, or its error."""
    capsys.readouterr()
    assert main(["report", *map(str, arguments)]) == status
    printed = capsys.readouterr()
    return printed.err if status else printed.out


class Page(HTMLParser):
    def __init__(self, capsys, directory="."):
        super().__init__()
        self.tags, self.links, self.ids, self.texts = set(), set(), set(), []
        assert "Wrote out/page.html" in report(capsys, directory, "--html", "out/page.html")
        self.feed(Path("out/page.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        assert "target" not in dict(attributes)
        self.tags.add(tag)
        self.links |= {value for name, value in attributes if name.endswith(("href", "src"))}
        self.ids |= {value for name, value in attributes if name == "id"}

    def handle_data(self, data):
        self.texts.append(data)
