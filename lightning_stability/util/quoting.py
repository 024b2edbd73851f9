"""Putting an exception into words that hold no sample.

Its text is the program's wording with values filled in, and any value may be a sample's. So the wording is kept, and a
value only if it is a name, a count or a shape. Python code's wording is the string constants of the functions that
raised the exception. Compiled code shows none, so there it is what stands outside quotes, and is no number.
"""

import linecache
import os
import re
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from opcode import opname
from types import CodeType

from lightning_stability.util.names import could_be_opened, is_name
from lightning_stability.util.origin import is_users

HIDDEN = "<hidden>"

_LONGEST_QUOTE, _LONGEST_READ = 400, 2000  # characters; CUDA's figures come late in its message
_FRAMES = 4  # a message may be handed down to a helper that raises it
_FEW = 4  # words in a value
_IMPORTED_AT = time.time()
_RAISES = ("RAISE_VARARGS", "RERAISE", "YIELD_VALUE", "RETURN_GENERATOR")  # an error may be thrown into a generator
_WORKERS_FRAME = re.compile(r'^  File "(.+)", line \d+, in (.+)\n((?:    .*\n)*)', re.MULTILINE)
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%[-#\d.]*[a-z]")
_UNIT = r" (?:[KMGT]i?B|bytes)\b"
_DIMENSIONS = r"-?\d{1,9}(?:, ?-?\d{1,9}){0,5},?"
_SHAPE = rf"torch\.Size\(\[[\d, ]*\]\)|\({_DIMENSIONS}\)(?! ?\d)|\[{_DIMENSIONS}\]"
_QUOTED = r"""(?<!\w)b?(?:'(?:\\.|[^\\])*?(?:'(?!\w)|$)|"(?:\\.|[^\\])*?(?:"(?!\w)|$))"""
_ESCAPE = re.compile(r"""['"].*(?<!\\)\\[nrtxu]""")  # in a repr, this is no Windows path
_NUMBER = rf"(?<![\w.])-?\d(?:[.+/:-]*\w|(?:, ?|[ ()-]+)\d)*(?:{_UNIT})?"  # all the groups of a phone number
_TOKEN = rf"{_SHAPE}|{_QUOTED}|{_NUMBER}"
_FIGURE = re.compile(rf"{_SHAPE}|-?\d{{1,6}}(?:x\d{{1,6}}){{0,5}}|[\d.]+{_UNIT}")
_TERM = re.compile(  # devices, types and the like
    r"(?:cpu|cuda|mps|xla)(?::\d+)?|(?:torch|numpy)\.[\w.]+|(?:b?float|u?int|complex)\d*|bool|str|bytes|list|tuple|dict"
    r"|NoneType|None|Tensor|utf-8|ascii|-?inf|nan|and|[=!<>]=?|"
)
_REASON = re.compile(  # a decoder's reason often arrives as a value
    r"(?:bad|broken|corrupt|data|disk|empty|end|error|failed|file|finite|format|gone|header|image|invalid|is|memory"
    r"|missing|no|not|of|out|read|such|timed|truncated|unexpected|unknown|unsupported|values?)[.:]?",
    re.IGNORECASE,
)
# A RuntimeError is torch's, which is given little text. Other compiled code may put that after a colon, or in a repr.
_IN_A_RUNTIME_ERROR = re.compile(rf"(\btensor\(.*|(?<=string: ).+|{_TOKEN})")
_IN_ANOTHER = re.compile(rf"((?<=: ).+|{_TOKEN}|[\w.]+\((?!s?\)).*|[\[<{{].*)")
# A lone word beside a hidden value may be a word of it, and so may a number beyond that word.
_ONE_VALUE = re.compile(rf"(?:\b\d+ \w+ )?['\"]?{HIDDEN}(?:[^\w<]*(?:\w[^\s<]*[^\w<]*)?{HIDDEN})*['\"]?(?: \w+ \d+\b)?")


class _Note(str):
    """One that we have added to an exception, and so know to hold no sample."""


def add_note(error: BaseException, text: str) -> None:
    error.add_note(_Note(text))


def quote(error: BaseException, *, first_line: bool = False) -> str:
    """Such as ``ValueError: cannot parse <hidden> in 'a.txt'``."""
    words = ""
    with suppress(Exception):  # its `__str__` is the user's code
        words = _without_values(error, first_line)[:_LONGEST_QUOTE].rstrip(". ")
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


def _without_values(error: BaseException, first_line: bool = False) -> str:
    text, codes, constants, compiled = _from_a_worker(str(error), type(error)) or _from_here(error)
    text = " ".join((text.strip().partition("\n")[0] if first_line else text)[:_LONGEST_READ].split())
    constants += [each for code in codes for each in _constants(code) if isinstance(each, str)]
    known = {name for code in codes for name in (*code.co_names, *code.co_varnames)}
    reason = error.reason if isinstance(error, UnicodeDecodeError) else getattr(error, "error_string", "")  # soundfile
    known.add(str(reason).rstrip("."))
    if isinstance(error, OSError) and (number := re.match(r"\[Errno (\d+)\] ", text)):
        constants, compiled = [*constants, number[0] + os.strerror(int(number[1]))], False
        known |= {path for path in re.findall(r"""(?<= ['"]).+?(?=['"](?: -> |$))""", text) if could_be_opened(path)}
    elif isinstance(error, KeyError):  # a key that the code spells out is a field's
        known, compiled = known | set(filter(str.isidentifier, constants)), False
    elif compiled and isinstance(error, TypeError | AttributeError):  # the names of classes and arguments
        known |= set(re.findall(r"\w+(?=' object)|(?:(?<=argument ')|(?<=argument: ')|(?<=arguments: '))\w+", text))
    cause = error.__cause__ or error.__context__
    repeated = " ".join(str(cause or "").split())
    if compiled:
        parts = (_IN_A_RUNTIME_ERROR if isinstance(error, RuntimeError) else _IN_ANOTHER).split(text)
    else:
        parts = ["", *re.split(_wording(constants, text, repeated), f" {text} "), ""]
    of_shapes = re.search("shape|size", text, re.I) is not None
    for at in range(1, len(parts), 2):  # either way, the odd parts are the values
        parts[at] = _shown(parts[at - 1], parts[at], parts[at + 1], known, of_shapes=of_shapes)
    shown = "".join(_without_values(cause) if cause and " " in part and part == repeated else part for part in parts)
    return _ONE_VALUE.sub(HIDDEN, shown).strip()


def _from_here(error: BaseException) -> tuple[str, list[CodeType], list[str], bool]:
    """Its text, the code that raised it, the module constants that this code names, and whether compiled code did."""
    frames, last = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-_FRAMES:], error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    named = [(name, frame.f_globals.get(name)) for frame in frames for name in frame.f_code.co_names]
    given = type(error) is RuntimeError and any("assert" in name for name, _ in named)  # those raise the caller's text
    compiled = last is not None and opname[last.tb_frame.f_code.co_code[last.tb_lasti]] not in _RAISES and not given
    methods = [getattr(getattr(type(error), name), "__code__", None) for name in ("__init__", "__str__")]
    codes = [*(frame.f_code for frame in frames if frame.f_code.co_name != "<module>"), *filter(None, methods)]
    return str(error), codes, [value for name, value in named if name.isupper() and type(value) is str], compiled


def _from_a_worker(text: str, kind: type) -> tuple[str, list[CodeType], list[str], bool] | None:
    """The same for one that torch raises again, whose text is a traceback. Its files may have changed since."""
    if not re.match(r"Caught \w+ in .*\nOriginal ", text) or not (frames := list(_WORKERS_FRAME.finditer(text))):
        return None
    codes: list[CodeType] = []
    for path, function, _ in (frame.groups() for frame in frames[-_FRAMES:]):
        module = compile("".join(linecache.getlines(path)), path, "exec")
        codes += [each for each in _constants(module) if isinstance(each, CodeType) and each.co_name == function]
    path, function, line = frames[-1].groups()
    name, _, said = text[frames[-1].end() :].partition("\n")[0].partition(": ")  # notes may follow
    raised = re.search("raise|assert|yield|def |genexpr", name + function + line, re.I) or "assert" in text
    as_it_was = bool(line) and name.endswith(kind.__name__) and os.path.getmtime(path) < _IMPORTED_AT
    return said, codes, [], as_it_was and not raised


def _constants(code: CodeType) -> Iterator[object]:
    for constant in code.co_consts:
        yield from (constant, *_constants(constant)) if isinstance(constant, CodeType) else [constant]


def _wording(constants: list[str], text: str, repeated: str) -> str:
    """A pattern for the constants. One that is a lone word, or goes on from another word, was filled in as a value."""
    pieces = {piece for each in constants for piece in _PLACEHOLDER.split(re.sub(r"\s+", " ", each))}
    found = [each for each in pieces if each in f" {text} " and re.search(r"[^\W\d]", each)]
    phrases = sorted((each for each in found if each == text or " " in each or "=" in each), key=len, reverse=True)
    patterns = [re.sub(r"^(?=\w)", r"(?<!\\w )(?<![^\\W\\d])", re.escape(each)) for each in phrases]
    return f"({'|'.join([re.escape(repeated) if ' ' in repeated else '(?!)', *patterns])})"


def _shown(before: str, value: str, after: str, known: set[str], *, of_shapes: bool) -> str:
    """Its first clauses, as far as they are names, counts and shapes. A list of numbers may be a sample's tokens."""

    def is_plain(token: str) -> bool:
        if _FIGURE.fullmatch(figure := token.strip("'") if "[" in token else token):
            return of_shapes or not re.search(r"^\[|\d{7}[,)]", figure)
        word = token.strip(" .,:;'\"`()")
        return word in known or bool(_TERM.fullmatch(word)) or (is_name(word) and not _ESCAPE.search(token))

    def is_harmless(clause: str) -> bool:
        if is_plain(clause) or re.fullmatch(r"\w+\(\)", clause, re.ASCII):
            return True
        others = [token for token in re.findall(rf"{_TOKEN}|\S+", clause) if not _REASON.fullmatch(token)]
        return len(others) <= _FEW and all(map(is_plain, others))

    if re.fullmatch(r"[\d.]+", value) and (before.endswith(("size ", "Process ")) or re.match(_UNIT, after)):
        return value
    shown = list(takewhile(is_harmless, clauses := re.split("(?<=: )", value)))
    return "".join(shown + [HIDDEN] * (shown != clauses))
