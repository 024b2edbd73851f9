"""Short lists are read right or refused, and never misread."""

from pathlib import Path

import pytest

from examples.detection.voc import read_image_set
from examples.sequence.lexicon import read_lexicon

WORDS = ["é", "café", "größe", "żółć", "音声", "привет", "BM", "GIF89a", "a+b-c", "000001"]


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), *(("\ufeff", name) for name in ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])],
)
def test_file_of_one_word(mark, encoding):
    path = Path("list.txt")
    for word in WORDS:
        path.write_bytes(f"{mark}{word}".encode(encoding))
        assert read_image_set(path) == [word]
        path.write_bytes(f"{mark}{word} K\r\n".encode(encoding))
        assert read_lexicon(path) == {word.lower(): [("K",)]}


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_list_without_a_byte_order_mark(encoding):
    Path("list.txt").write_bytes("café_001\ncafé_002\n".encode(encoding))
    assert read_image_set(Path("list.txt")) == ["café_001", "café_002"]


@pytest.mark.parametrize("content", ["café", "café\n", "größe\n", "a\ndéjà\n"])
def test_legacy_code_page_is_refused(content):
    Path("list.txt").write_bytes(content.encode("cp1252"))
    with pytest.raises(ValueError, match=r"Cannot read the image list list\.txt"):
        read_image_set(Path("list.txt"))
