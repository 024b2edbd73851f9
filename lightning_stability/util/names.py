"""Telling what names a sample, and may be written down, from what it says, which may not.

Logs get shared, so a string is content unless it is plainly something else.
"""

import hashlib
import os
import re
from functools import lru_cache
from numbers import Integral, Real

_LONGEST = 1024  # characters
_EXTENSIONS = (  # any word may follow a full stop, as in a host's or a person's name
    "wav|flac|mp3|ogg|opus|m4a|aac|aiff?|sph|midi?|jpe?g|png|bmp|gif|tiff?|webp|exr|p[bgp]m|dcm|nii|nrrd|mh[ad]|svs"
    "|mp4|avi|mkv|mov|webm|np[yz]|pth?|pkl|safetensors|h5|hdf5?|mat|nc|zarr|fits|edf|bin|ply|pcd|obj|pdb|cif|sdf"
    "|txt|[ct]sv|jsonl?|xml|ya?ml|pdf|parquet|arrow|tfrecords?|tar|zip|gz|bz2|xz|zst"
)
_ROOT = r"(?:(?:~|\.\.?|[a-z]:)?[/\\]|(?:s3|gs|gcs|az|abfs|hdfs|file)://)"  # a web address may hold a token
_PART = r"[\w.+=()'-]+(?: [\w.+=()'-]+){0,2}"
_ROOTED = rf"{_ROOT}(?:{_PART}[/\\]+)+{_PART}"
# With no root, only scripts that put spaces between words can show that they are not a sentence.
_FILE = re.compile(rf"(?:[0-9a-z_\u00c0-\u052f.+=/\\-]+|{_ROOTED})\.(?:{_EXTENSIONS})", re.IGNORECASE)
# A zero-padded counter after a short prefix, as in `img_train_0001` and `1089-134686-0000`; or a UUID.
_MACHINE_MADE = re.compile(
    r"(?:(?:[a-z\d]+[_-]){1,3}|[a-z]{1,8}|0)(?=\d{3})0+\d{1,7}|[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}",
    re.IGNORECASE | re.ASCII,
)
# Written as a phone, social security or card number, or as a date.
_PERSONAL = re.compile(
    r"(?<!\d)(?:\d{3}\D\d{2,3}\D\d{4}|\d{4}\D\d{4}\D\d{4}|\d{4}\D\d\d\D\d\d|\d\d\D\d\d\D\d{4})(?!\d)"
)
# The end of a place such as `batch['utt_id'][3]`. A `name` may be a person's, and a `class_id` is a label.
_NAMING_FIELD = re.compile(
    r"['.](?:(?:sample|example|item|utt|utterance|audio|clip|image|img|video|doc|file)_?(?:id|key|name|path|file)"
    r"|id|uid|uuid|key|__key__|utt|file|fname|path)s?(?:'\])?(?:\[\d+\])?$",
    re.IGNORECASE,
)
_LONGEST_IDENTIFIER = 48
_FIELD = re.compile(r"(?![A-Z][a-z]{2})[A-Za-z_]\w*(?:[./]\w+)*", re.ASCII)  # a capitalised word may be a person
_SMALL = 1000  # an integer key below this numbers tasks or layers; a larger one may be a customer's
_KEY = re.compile(r"[\w./-]*[0-9][\w./-]*", re.ASCII)
_MOST_IN_A_KEY = 4  # parts, as in (file, start, length)


def is_name(text: str, place: str = "") -> bool:
    """Whether it is plainly a path or an identifier, by its form or by its ``place`` in a batch."""
    if len(text) > _LONGEST:
        return False
    identifies = _MACHINE_MADE.fullmatch(text) or (_NAMING_FIELD.search(place) and _KEY.fullmatch(text))
    if _FILE.fullmatch(text) or (identifies and len(text) <= _LONGEST_IDENTIFIER and not _PERSONAL.search(text)):
        return True
    return re.search(r"\w[/\\.]\w", text) is not None and os.path.lexists(text)


def could_be_opened(text: str) -> bool:
    """Whether it starts from a root or from a folder that exists. That is enough for what was used as a path."""
    return re.fullmatch(_ROOTED, os.path.abspath(text) if os.path.isdir(text.split("/")[0]) else text, re.I) is not None


@lru_cache(maxsize=1024)
def key_in_words(key: str | int | None, position: int) -> str:
    """A mapping's key, if it looks like one that a programmer chose; or else its place in the mapping."""
    if isinstance(key, str):
        chosen = len(key) <= _LONGEST_IDENTIFIER and _FIELD.fullmatch(key) is not None
    else:
        chosen = key is not None and abs(key) < _SMALL
    return repr(key) if chosen else f"<key {position}>"


def as_index(key: object) -> int | str:
    """What a sampler gave, as a plain value. If that may be the sample itself, a digest stands for it."""
    if isinstance(key, Integral):
        return int(key)
    if is_index(key):
        return str(key)
    return f"sha256-{hashlib.sha256(str(key).encode(errors='backslashreplace')).hexdigest()[:12]}"


def is_index(key: object) -> bool:
    """Whether a dataset's key only points to a sample. Being a key, a string needs less to show that."""
    if isinstance(key, tuple | list):
        return len(key) <= _MOST_IN_A_KEY and all(map(is_index, key))
    if isinstance(key, str | os.PathLike):
        return (len(text := str(key)) <= _LONGEST_IDENTIFIER and _KEY.fullmatch(text) is not None) or is_name(text)
    return isinstance(key, Real | slice | range)
