"""Object stores, registered with fsspec, that append, overwrite or refuse when asked to append."""

import io
import warnings
from typing import ClassVar

import fsspec
from fsspec.implementations.memory import MemoryFileSystem


class Upload(io.BytesIO):
    def __init__(self, bucket, path, mode):
        super().__init__()
        self.bucket, self.path, self.mode = bucket, path, mode

    def __exit__(self, *_):
        if self.bucket.offline:
            raise ConnectionError("offline")
        self.bucket.uploads.append(self.tell())
        with MemoryFileSystem._open(self.bucket, self.path, self.mode) as file:
            file.write(self.getvalue())


class Bucket(MemoryFileSystem):
    """A store that takes what was written when the file is closed, and notes its size. This one can append."""

    protocol = "bucket"
    store: ClassVar = {}
    pseudo_dirs: ClassVar = [""]
    uploads: ClassVar = []
    offline = False
    pipe_file = fsspec.AbstractFileSystem.pipe_file  # through `_open`

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix(f"{cls.protocol}://"))

    def _open(self, path, mode="rb", **options):
        return super()._open(path, mode, **options) if mode == "rb" else Upload(self, path, self.honoured(mode))

    def honoured(self, mode):
        return mode


class Replacing(Bucket):
    protocol = "replacing"

    def honoured(self, mode):
        if mode == "ab":
            warnings.warn("Cannot append, so overwriting.", stacklevel=1)
        return "wb"


class Refusing(Bucket):
    protocol = "refusing"

    def honoured(self, mode):
        if mode == "ab":
            raise NotImplementedError("File mode not supported")
        return mode


for filesystem in (Bucket, Replacing, Refusing):
    fsspec.register_implementation(filesystem.protocol, filesystem, clobber=True)
