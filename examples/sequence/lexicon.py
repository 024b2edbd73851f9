"""Reading a pronouncing dictionary in the format of CMUdict, and making up a stand-in for one.

The file is in UTF-8, UTF-16 or UTF-32. Spaces or tabs separate the fields. ``#`` starts a comment anywhere, and ``;;;``
at the start of a line. A title must be commented out, or it is read as an entry. A line without phonemes, with
comma-separated cells or with a column of numbers stops the run with its line number.
"""

import random
import re
import unicodedata
from pathlib import Path

from examples.text import read_text

Lexicon = dict[str, list[tuple[str, ...]]]  # each word's pronunciations

_VARIANT = re.compile(r"\(\d+\)$")
_NOT_A_WORD = re.compile(r"^$|.[,;|]")  # empty, or cells of a table; CMUdict has words such as ",comma"
_NOT_PHONEMES = re.compile(r'[,;|"\x00]|(?<!\S)[\d.]+(?!\S)')  # cells of a table, or a column of numbers


def read_lexicon(path: Path) -> Lexicon:
    """Reads lines such as ``read(2) R IY1 D  # a comment``. Words become lower case."""
    lexicon: Lexicon = {}
    for number, line in enumerate(_read_text(path).splitlines(), start=1):
        fields = line.partition("#")[0].split(maxsplit=1)
        if not fields or fields[0].startswith(";;;"):
            continue
        word = _VARIANT.sub("", fields[0]).lower()
        if len(fields) == 1 or _NOT_A_WORD.search(word) or _NOT_PHONEMES.search(fields[1]):
            raise ValueError(
                f"{path}, line {number}: expected a word and its phonemes with spaces between them, such as "
                f"'cat K AE1 T', but found {line[:80]!r}. Start the line with '#' if it is a comment."
            )
        variants, phonemes = lexicon.setdefault(word, []), tuple(fields[1].split())
        if phonemes not in variants:
            variants.append(phonemes)
    if not lexicon:
        raise ValueError(f"{path} holds no pronunciations.")
    return lexicon


def standin_lexicon(count: int, seed: int) -> Lexicon:
    """Made-up words with regular spelling, in which some letters sound as two phonemes and some pairs as one."""
    rng = random.Random(seed)
    consonants = {"b": "B", "d": "D", "k": "K", "l": "L", "m": "M", "s": "S", "sh": "SH", "ph": "F", "x": "K S"}
    vowels = {"a": "AE1", "e": "EH1", "ee": "IY1", "i": "IH1", "o": "AA1", "oo": "UW1", "u": "Y UW1"}
    lexicon: Lexicon = {}
    for _ in range(count):
        parts = [rng.choice(list(sounds.items())) for sounds in (consonants, vowels) * rng.randint(2, 4)]
        lexicon["".join(letters for letters, _ in parts)] = [tuple(" ".join(sound for _, sound in parts).split())]
    return lexicon


def _read_text(path: Path) -> str:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file. Give a pronouncing dictionary such as cmudict.dict.")
    try:
        text = read_text(path)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: not UTF-8 text. Convert the file; cmudict-0.7b needs `iconv -f latin1 -t utf8`."
        ) from error
    return unicodedata.normalize("NFC", text)
