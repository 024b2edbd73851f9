"""Finding out whether a filesystem can append. fsspec does not say, and ``gcsfs`` takes mode ``"ab"`` for ``"wb"``."""

import functools
import posixpath
import uuid
import warnings
from contextlib import suppress

import fsspec
from fsspec.implementations.local import LocalFileSystem


@functools.lru_cache
def can_append(folder: str) -> bool:
    """Tried once, on a scratch file. A folder that cannot be written at all raises, and is tried again next time."""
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
