"""A folder for each run, where several share a log directory: ``stability``, then ``stability/run-2`` and so on.

A run takes the first one that is free, by creating its trace there. Nothing is ever moved, so the paths in messages and
checkpoints stay true. Only the list of bad samples is shared, since it is about the data.
"""

import itertools
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_stability.incidents import lines, summary_file, trace
from lightning_stability.incidents.sinks import IncidentFile
from lightning_stability.incidents.summary import Summary

NAME = "stability"
OF_A_RUN = (IncidentFile.OLD_NAME, IncidentFile.NAME, trace.FILE_NAME, summary_file.FILE_NAME)
_LATER = re.compile(r"run-\d+")


def first_of(folder: str) -> str:
    """The first run's folder in the same log directory."""
    above, name = os.path.split(folder.rstrip("/"))  # a user's path may have the backslashes of Windows
    return (above or ".") if _LATER.fullmatch(name) else folder


def later_than(first: str) -> list[str]:
    """The folders of the later runs, in their order."""
    filesystem, path = fsspec.url_to_fs(first)
    names = map(posixpath.basename, filesystem.ls(path, detail=False) if filesystem.isdir(path) else ())
    later = sorted(filter(_LATER.fullmatch, names), key=lambda name: (len(name), name))
    return [posixpath.join(first, name) for name in later]


def choose(log_directory: str, earlier: Summary | None, used: str | None = None, *, for_good: bool = False) -> str:
    """A run that goes on from ``earlier`` keeps its folder, and a new one gets its own.

    Unless that is ``for_good``, nothing is written there until there is an incident.
    """
    first = posixpath.join(log_directory, NAME)
    with suppress(Exception):  # each write will then fail too, and say why
        kept = earlier and going_on(first, earlier.directory or first)
        return kept or next(each for each in free(first, used) if not for_good or take(each))
    return first


def going_on(first: str, earlier: str) -> str | None:
    """Where a run goes on that was last in the folder ``earlier``, unless it is new to this log directory.

    If that folder is gone, the log directory is taken to have been moved.
    """
    folder = first if first_of(earlier) == earlier else posixpath.join(first, posixpath.basename(earlier))
    with suppress(Exception):  # it may be out of reach from here
        if _resolved(earlier) != _resolved(folder) and lines.exists(earlier):
            return None
    return folder if holds(folder, OF_A_RUN) else None


def free(first: str, used: str | None = None) -> Iterator[str]:
    """Those that hold no run, in their order. One that this run has ``used`` ahead of training may have incidents."""
    if used is not None and not holds(used, [trace.FILE_NAME]):
        yield used
    later = (posixpath.join(first, f"run-{number}") for number in itertools.count(2))
    yield from (folder for folder in itertools.chain([first], later) if not holds(folder, OF_A_RUN))


def take(folder: str) -> bool:
    """Return whether no other run was quicker. Only a local filesystem can tell."""
    filesystem, path = fsspec.url_to_fs(folder)
    filesystem.makedirs(path, exist_ok=True)
    mode = "xb" if isinstance(filesystem, LocalFileSystem) else "wb"
    with suppress(FileExistsError), filesystem.open(posixpath.join(path, trace.FILE_NAME), mode):
        return True
    return False


def holds(folder: str, names: Iterable[str]) -> bool:
    return any(lines.exists(posixpath.join(folder, name)) for name in names)


def _resolved(url: str) -> str:
    filesystem, path = fsspec.url_to_fs(url)
    return os.path.realpath(path) if isinstance(filesystem, LocalFileSystem) else str(filesystem.unstrip_protocol(path))
