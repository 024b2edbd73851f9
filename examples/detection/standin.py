"""Stand-in data: pictures of discs and squares, written as a Pascal VOC folder."""

import random
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

from PIL import Image, ImageDraw

WIDTH, HEIGHT = 256, 192


def write_standin(root: Path, count: int, seed: int) -> None:
    rng = random.Random(seed)
    for folder in ("Annotations", "JPEGImages"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        image = Image.new("RGB", (WIDTH, HEIGHT), tuple(rng.randrange(80) for _ in range(3)))
        draw = ImageDraw.Draw(image)
        annotation = Element("annotation")
        for name, paint in (("square", draw.rectangle), ("disc", draw.ellipse)) * rng.randint(1, 2):
            side = rng.randint(24, 64)
            left, top = rng.randrange(WIDTH - side), rng.randrange(HEIGHT - side)
            corners = {"xmin": left, "ymin": top, "xmax": left + side, "ymax": top + side}
            paint(list(corners.values()), fill=tuple(rng.randrange(100, 256) for _ in range(3)))
            entry = SubElement(annotation, "object")
            SubElement(entry, "name").text = name
            box = SubElement(entry, "bndbox")
            for tag, value in corners.items():
                SubElement(box, tag).text = str(value)
        image.save(root / "JPEGImages" / f"shapes_{index:03}.jpg")
        ElementTree(annotation).write(root / "Annotations" / f"shapes_{index:03}.xml")
