"""Putting an exception into words that hold no sample.

Its text is the program's wording with values filled in, and any value may be a sample's. So the wording is kept, and a
value only if it is a name, a size or a stock phrase. The wording of an exception that Python code raised is the string
literals that it has just used. Compiled code shows none, so there it is what stands outside quotes, and is no number.
"""

import dis
import os
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from types import CodeType, TracebackType

from lightning_stability.util.names import is_name
from lightning_stability.util.origin import is_users

HIDDEN = "<hidden>"

_LONGEST_QUOTE = 400  # characters; CUDA's figures come late in its message
_LONGEST_READ = 2000
_RAISE = bytes([dis.opmap["RAISE_VARARGS"]])
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%[-#\d.]*[a-z]")
_SIZE = r"[\d.]+ (?:[KMGT]i?B|bytes)|torch\.Size\(\[[\d, ]*\]\)"
_PUNCTUATION = " .,:;!'\"`()[]"
# A decoder's reason is often a value too. Nothing private can be said in these words alone.
_STOCK = """
-inf a an and archive argument at audio bad be been broken buffer by byte bytes can cannot character checksum chunk
closed codec column connection continuation corrupt corrupted could crc data decode decoder decoding denied device
directory disk does down empty end eof error exist expected failed failure file finite flac for format found frame from
gone has header image in incomplete inf infinite input input/output invalid is it jpeg large length line load long loss
malformed marker memory missing nan no non-finite not of on open opening or out output parse permission png processing
read reading recognised recognized record refused reset sample server shape short signature size small space start
stream such system tensor the timed timeout to too truncated type unexpected unknown unreadable unsupported valid value
values video was wav when while with
"""
_STOCK_WORDS = frozenset(_STOCK.split())
_QUOTED = r"""(?<!\w)b?(?:'(?:\\.|[^\\])*?(?:'(?!\w)|$)|"(?:\\.|[^\\])*?(?:"(?!\w)|$))"""
_NUMBER = r"(?<![\w.])(?![01](?![\w.]*\w))-?\d(?:[\w.+-]*\w)?"  # 0 and 1 are bounds, as a rule
_VALUE = rf"{_SIZE}|{_QUOTED}|{_NUMBER}"
# A RuntimeError is torch's, which is given no text. Other compiled code may put that after a colon, or in a repr.
_IN_A_RUNTIME_ERROR, _IN_ANOTHER = re.compile(f"({_VALUE})"), re.compile(rf"({_VALUE}|(?<=: ).+|\w*[(\[<{{].*)")


class _Note(str):
    """One that we have added to an exception, and so know to hold no sample."""


def add_note(error: BaseException, text: str) -> None:
    error.add_note(_Note(text))


def quote(error: BaseException, *, first_line: bool = False) -> str:
    """Such as ``ValueError: cannot parse <hidden> in 'a.txt'``."""
    words = ""
    with suppress(Exception):  # its `__str__` is the user's code
        text = str(error).strip()[:_LONGEST_READ]
        text = text.partition("\n")[0] if first_line else text
        words = _without_values(" ".join(text.split()), error)[:_LONGEST_QUOTE].rstrip(". ")
    return f"{type(error).__name__}{': ' if words else ''}{words}"


def in_words(error: Exception) -> str:
    """With the user's line, by which a mistake in the code can be told from a bad file."""
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    own = [f" (at {os.path.basename(path)}:{line})" for path, line in lines if is_users(path) and path[:1] != "<"]
    return quote(error) + "".join(own[-1:])


def our_notes(error: BaseException) -> list[str]:
    return [note for note in getattr(error, "__notes__", ()) if isinstance(note, _Note)]


def quote_traceback(errors: Iterable[BaseException], limit: int | None = None) -> str:
    """As Python prints an exception and those that led to it, which are given latest first."""
    shown = [
        "".join(["Traceback (most recent call last):\n", *traceback.format_tb(error.__traceback__, limit)])
        + "\n".join([quote(error), *our_notes(error)])
        for error in errors
    ]
    return "\n\nThat led to this:\n\n".join(reversed(shown))


def _without_values(text: str, error: BaseException) -> str:
    places = list(_places(error.__traceback__))
    from_python = not places or places[-1][0].co_code[places[-1][1] :].startswith(_RAISE)
    if from_python or isinstance(error, KeyError) or getattr(error, "errno", None):  # those two have a fixed wording
        text = f" {text} "  # a literal may begin or end with a space
        wording = {literal for literal in _literals(error, places) if _is_wording(literal, text)}
        longest_first = "|".join(map(re.escape, sorted(wording, key=len, reverse=True)))
        parts = ["", *(re.split(f"({longest_first})", text) if wording else [text]), ""]
    else:
        parts = (_IN_A_RUNTIME_ERROR if isinstance(error, RuntimeError) else _IN_ANOTHER).split(text)
    names = {name for code, _ in places for name in (*code.co_names, *code.co_varnames)}
    parts[1::2] = [_shown(value, names) for value in parts[1::2]]  # either way, the odd parts are the values
    # A lone word between two values may be a word of one and the same.
    return re.sub(rf"{HIDDEN}(?:[^\w<]*(?:\w[^\s<]*[^\w<]*)?{HIDDEN})+", HIDDEN, "".join(parts)).strip()


def _places(entry: TracebackType | None) -> Iterator[tuple[CodeType, int]]:
    while entry is not None:
        yield entry.tb_frame.f_code, entry.tb_lasti
        entry = entry.tb_next


def _literals(error: BaseException, places: list[tuple[CodeType, int]]) -> Iterator[str]:
    if isinstance(error, OSError) and isinstance(error.errno, int):
        yield from (f"[Errno {error.errno}] ", f"{os.strerror(error.errno)}: ", os.strerror(error.errno))
    constants = [constant for place in places for constant in _just_loaded(*place)]
    constants += [getattr(getattr(type(error), name), "__code__", None) for name in ("__init__", "__str__")]
    for constant in constants:
        if isinstance(constant, CodeType):
            constants.extend(constant.co_consts)
        elif isinstance(constant, str):
            yield from _PLACEHOLDER.split(re.sub(r"\s+", " ", constant))


@lru_cache(maxsize=256)
def _just_loaded(code: CodeType, offset: int) -> list[object]:
    """The constants of the call or the statement at that offset. A ``raise`` may get them from the statement before."""
    instructions = (each for each in dis.get_instructions(code) if each.offset <= offset)
    done = [((each.positions and each.positions.lineno) or 0, each) for each in instructions]
    loaded = [(line, each.argval) for line, each in done if each.opname == "LOAD_CONST"]
    start = done[-1][0] if done else 0
    if code.co_code[offset:].startswith(_RAISE) and not any(line >= start and isinstance(x, str) for line, x in loaded):
        start = next((line for line, each in reversed(done) if each.opname.startswith("STORE_")), start)
    return [constant for line, constant in loaded if line >= start]


def _is_wording(literal: str, text: str) -> bool:
    """A lone word is more likely a key or a label, and punctuation is found inside values too."""
    if literal not in text or not any(map(str.isalpha, literal)):
        return False
    return literal == text.strip() or " " in literal or "=" in literal


def _shown(value: str, names: set[str]) -> str:
    """Its first clauses, as far as they are made of names, sizes and stock words."""

    def is_harmless(clause: str) -> bool:
        words = filter(None, (word.strip(_PUNCTUATION) for word in re.sub(_SIZE, "", clause).split()))
        whole = is_name(clause.strip(_PUNCTUATION)) or re.fullmatch(r"\w+\(\)", clause, re.ASCII) is not None
        return whole or all(word in names or word.lower() in _STOCK_WORDS or is_name(word) for word in words)

    shown = list(takewhile(is_harmless, clauses := value.split(": ")))
    return ": ".join(shown + [HIDDEN] * (shown != clauses))
