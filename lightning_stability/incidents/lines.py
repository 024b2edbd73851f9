"""Files of one JSON object a line, on any filesystem, which a kill or a full disk may cut short at any byte.

Where a filesystem cannot append, each write replaces the file, so two processes that write at once can lose lines.
"""

import json
import os
import posixpath
import re
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

T = TypeVar("T")

_LEFT_BY_A_CRASH = re.compile(rb"\A\0{4,}|\A\0+(?=[^\0]{4})")  # zeros where a file's first block was never written
_LONGEST_LINE = 2**23  # characters; a file that is no log may have no line ends
_LONGEST_TURN = 5.0  # seconds


def exists(url: str) -> bool:
    filesystem, path = fsspec.url_to_fs(url)
    return bool(filesystem.exists(path))


def size_of(url: str) -> int:
    filesystem, path = fsspec.url_to_fs(url)
    return int(filesystem.size(path)) if filesystem.exists(path) else 0


def unused(url: str) -> str:
    """``url``, or the first of ``name-v1.ext``, ``name-v2.ext`` and so on that no earlier fit has taken."""
    stem, extension = posixpath.splitext(url)
    version = 0
    while exists(url):
        version += 1
        url = f"{stem}-v{version}{extension}"
    return url


@lru_cache
def can_append(folder: str) -> bool:
    """fsspec does not say, and ``gcsfs`` takes mode ``"ab"`` for ``"wb"``, so it is tried once, on a scratch file.

    A folder that cannot be written at all raises, and is tried again next time.
    """
    filesystem, path = fsspec.url_to_fs(folder)
    if isinstance(filesystem, LocalFileSystem):
        return True
    scratch = posixpath.join(path, f"{uuid.uuid4().hex}.part")
    filesystem.makedirs(path, exist_ok=True)
    filesystem.pipe_file(scratch, b"1")
    try:
        with warnings.catch_warnings(action="ignore"), filesystem.open(scratch, "ab") as file:
            file.write(b"2")
        return bool(filesystem.cat_file(scratch) == b"12")
    except Exception:  # each filesystem refuses in its own way
        return False
    finally:
        with suppress(Exception):
            filesystem.rm(scratch)


def append(url: str, lines: bytes) -> None:
    """Where the filesystem cannot append, the file is written anew, so the caller should keep it small."""
    filesystem, path = fsspec.url_to_fs(url)
    filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
    if (size := size_of(url)) and filesystem.cat_file(path, start=size - 1) != b"\n":
        lines = b"\n" + lines  # do not let a line that was cut short spoil the next
    mode = "ab" if size else "wb"  # some filesystems append only to a file that exists
    if size and not can_append(posixpath.dirname(url)):
        mode, lines = "wb", filesystem.cat_file(path) + lines  # an object store swaps it in whole, or not at all
    with filesystem.open(path, mode) as file:
        file.write(lines)


def move_onto(url: str, onto: str, most_bytes: int) -> None:
    """Move a file's lines to the end of another, which drops its earliest if it would hold more than ``most_bytes``."""
    filesystem, path = fsspec.url_to_fs(url)
    _, target = fsspec.url_to_fs(onto)
    earlier = filesystem.cat_file(target).removesuffix(b"\n") + b"\n" if size_of(onto) else b""
    lines = earlier + filesystem.cat_file(path)
    if len(lines) > most_bytes:
        lines = lines[-most_bytes - 1 :].partition(b"\n")[2]
    filesystem.pipe_file(target, lines)
    filesystem.rm(path)  # last, so that a failure repeats lines rather than losing them


def replace(url: str, lines: bytes) -> None:
    """A reader, or a kill, finds either the old file or the new one."""
    filesystem, path = fsspec.url_to_fs(url)
    filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
    draft = f"{path}.part"
    try:
        filesystem.pipe_file(draft, lines)
        filesystem.mv(draft, path)
    finally:
        if filesystem.exists(draft):
            filesystem.rm(draft)


@contextmanager
def in_turn(folder: str) -> Iterator[None]:
    """Lock a local folder against other runs, where that can be done. A run that is stuck in its turn is passed by."""
    filesystem, path = fsspec.url_to_fs(folder)
    with ExitStack() as stack:
        with suppress(ImportError, OSError):
            import fcntl  # Windows has none

            if isinstance(filesystem, LocalFileSystem):
                stack.callback(os.close, handle := os.open(path, os.O_RDONLY))
                deadline = time.monotonic() + _LONGEST_TURN
                while time.monotonic() < deadline:
                    with suppress(BlockingIOError):
                        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        stack.callback(fcntl.flock, handle, fcntl.LOCK_UN)  # a forked worker may keep the handle
                        break
                    time.sleep(_LONGEST_TURN / 500)
        yield


@dataclass
class Unread:
    """The lines that a reader passed over: how many made no sense, the first of those, and how many are too new."""

    damaged: int = 0
    first_damaged: int = 0
    newer: int = 0


def read(url: str, format_: int, parse: Callable[[dict[str, Any]], T], unread: Unread) -> Iterator[T]:
    """Parse each line that can be, one at a time, and count the others in ``unread``. A missing file has no lines."""
    filesystem, path = fsspec.url_to_fs(url)
    if not size_of(url):
        return
    encoding = json.detect_encoding(_LEFT_BY_A_CRASH.sub(b"", filesystem.cat_file(path, end=8)))
    with filesystem.open(path, "r", encoding=encoding, errors="replace") as file:
        for number, line in enumerate(iter(partial(file.readline, _LONGEST_LINE), ""), start=1):
            try:
                if (record := json.loads(line))["format"] > format_:
                    unread.newer += 1
                else:
                    yield parse(record)
            except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
                if line.strip():
                    unread.damaged += 1
                    unread.first_damaged = unread.first_damaged or number
