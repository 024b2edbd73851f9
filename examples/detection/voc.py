"""Reading Pascal VOC annotations, image lists and images.

- ``Annotations/NAME.xml`` has the boxes and the class names. Objects marked ``difficult`` are trained on, but not
  scored.
- ``JPEGImages/NAME.jpg`` is the image, with 8 bits a channel. PNG, BMP, TIFF and WebP also work.
- ``ImageSets/Main/{train,val,test}.txt`` are optional lists of names, in UTF-8, UTF-16 or UTF-32.

A missing or unreadable file stops the run with its name, as does an image whose size differs from its annotation's.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from PIL import Image, ImageOps

from examples.text import read_text

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")


@dataclass(frozen=True)
class Box:
    name: str
    corners: tuple[float, ...]  # xmin, ymin, xmax, ymax
    difficult: bool = False

    @property
    def is_empty(self) -> bool:
        left, top, right, bottom = self.corners
        return right <= left or bottom <= top


@dataclass(frozen=True)
class Annotation:
    path: Path
    size: tuple[float, float] | None  # width and height, if the file states them
    boxes: tuple[Box, ...]


def list_files(folder: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    """The folder's files of these types by their stems, without hidden ones such as macOS's ``._name.xml``."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder. A Pascal VOC folder holds Annotations/ and JPEGImages/.")
    paths = sorted(folder.iterdir())
    files = {path.stem: path for path in paths if path.suffix.lower() in suffixes and not path.name.startswith(".")}
    if not files:
        raise FileNotFoundError(f"{folder} holds no {' or '.join(suffixes)} files.")
    return files


def read_annotation(path: Path) -> Annotation:
    try:
        root = ElementTree.fromstring(path.read_bytes().lstrip())
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()  # without any namespace
        if root.tag != "annotation":
            raise ValueError(f"its root is <{root.tag}>, not <annotation>")
        size = None
        if all(root.findtext(tag, "").strip() not in ("", "0") for tag in ("size/width", "size/height")):
            size = _number(root, "size/width"), _number(root, "size/height")
        return Annotation(path, size, tuple(_box(element) for element in root.iter("object")))
    except (OSError, ElementTree.ParseError, LookupError, ValueError) as error:
        raise ValueError(f"Cannot read the annotation {path}: {error}") from error


def read_image_set(path: Path) -> list[str]:
    """The image names in a list such as ``ImageSets/Main/train.txt``, without any image suffix."""
    try:
        text = read_text(path)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"Cannot read the image list {path}: {error}") from error
    names = [line.strip() for line in text.splitlines() if line.strip()]
    return [Path(name).stem if name.lower().endswith(IMAGE_SUFFIXES) else name for name in names]


def read_image(path: Path, annotation: Annotation) -> Image.Image:
    """The image in RGB, turned the way its boxes were drawn."""
    try:
        with Image.open(path) as file:
            stored, upright = file.size, ImageOps.exif_transpose(file)
            # Some labelling tools ignore a photo's EXIF rotation; the size they wrote down gives them away.
            image = file if annotation.size == stored != upright.size else upright
            if image.mode.startswith(("I", "F")):
                raise OSError(f"it has more than 8 bits a channel (mode {image.mode}); convert it to 8 bits")
            image = image.convert("RGB")
    except OSError as error:
        raise ValueError(f"Cannot read the image {path}: {error}") from error
    if annotation.size not in (None, image.size):
        raise ValueError(
            f"{path} is {image.size}, but {annotation.path} says {annotation.size}, so its boxes may not fit. "
            "If the image was resized, scale the boxes too; otherwise correct <size>."
        )
    return image


def _box(element: ElementTree.Element) -> Box:
    name = re.sub(r"\s+", " ", element.findtext("name", "")).strip()
    if not name:
        raise ValueError("an <object> has no <name>")
    corners = tuple(_number(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax"))
    return Box(name, corners, element.findtext("difficult", "").strip().lower() in ("1", "true"))


def _number(element: ElementTree.Element, tag: str) -> float:
    text = element.findtext(tag)
    try:
        value = float(text or "")
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"<{tag}> is {'missing' if text is None else repr(text)}; it must be a number such as 12.5")
    return value
