"""From the path that the user gave to the files of one run.

It may be a log directory, its ``stability`` folder, a file in that, a copy of an incident file, or a folder a few
levels above. Several runs under one path are listed, each with its command.
"""

import os
import posixpath
from itertools import islice
from typing import Any

import fsspec

from lightning_stability.incidents import sample_file, trace
from lightning_stability.incidents.sinks import IncidentFile
from lightning_stability.incidents.summary import report_command

_FILES = (IncidentFile.NAME, IncidentFile.OLD_NAME, trace.FILE_NAME, sample_file.FILE_NAME)
_DEPTH = 4
_MOST_FOLDERS = 2000  # the path may hold a data set
_MOST_LISTED = 20


class ReportError(Exception):
    """The report cannot be made. The message says why, and what to try."""


def locate(given: str) -> str:
    """The ``stability`` folder that ``given`` is, is in, or holds; or ``given`` itself, if it is some other file."""
    try:
        filesystem, path = fsspec.url_to_fs(given)
    except (ImportError, ValueError) as error:
        raise ReportError(f"cannot open {given}: {error}") from error
    if not filesystem.exists(path):
        raise ReportError(f"{given} does not exist. Give the Trainer's log directory, as in lightning_logs/version_0.")
    if not filesystem.isdir(path):  # only `given` may have the backslashes of Windows
        return (os.path.dirname(given) or ".") if posixpath.basename(path) in _FILES else given
    for relative in ("stability", ""):
        if _holds_a_run(filesystem, posixpath.join(path, relative)):
            return posixpath.join(given, relative) if relative else given
    runs = runs_below(given)
    if len(runs) == 1:
        return posixpath.join(runs[0], "stability")
    if not runs:
        raise ReportError(
            f"found no run in {given}: there is no stability/{IncidentFile.NAME} or stability/{trace.FILE_NAME} in it "
            "or just below. Give `trainer.log_dir` of a fit that had one of the lightning_stability callbacks."
        )
    commands = [f"  {report_command(run)}" for run in runs[:_MOST_LISTED]]
    rest = [f"  and {len(runs) - _MOST_LISTED} older"] if len(runs) > _MOST_LISTED else []
    raise ReportError(
        "\n".join([f"{given} holds {len(runs)} runs. Choose one; the latest is first:", *commands, *rest])
    )


def _holds_a_run(filesystem: Any, folder: str) -> bool:
    return any(filesystem.exists(posixpath.join(folder, name)) for name in _FILES)


def runs_below(given: str) -> list[str]:
    """The log directories under that folder, the latest first."""
    filesystem, root = fsspec.url_to_fs(given)
    found: list[tuple[float, str]] = []
    queue = [(root, 0)]
    for folder, depth in islice(queue, _MOST_FOLDERS):
        try:
            if depth and _holds_a_run(filesystem, stability := posixpath.join(folder, "stability")):
                times = (entry.get("mtime") for entry in filesystem.ls(stability, detail=True))
                found.append((max((time for time in times if isinstance(time, float)), default=0.0), folder))
            elif depth < _DEPTH:
                names = [entry["name"] for entry in filesystem.ls(folder, detail=True) if entry["type"] == "directory"]
                queue.extend((name, depth + 1) for name in names if not posixpath.basename(name).startswith("."))
        except OSError:  # someone else's folder
            continue
    return [posixpath.join(given, posixpath.relpath(folder, root)) for _, folder in sorted(found, reverse=True)]
