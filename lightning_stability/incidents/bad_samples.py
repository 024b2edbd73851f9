"""The list of bad samples, by which people clean their data."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Integral

from lightning_stability.util.text import counted, one_line

MOST_SAMPLES = 10_000  # more than anyone looks through, and a file of a few MB
MOST_CHARACTERS = 300  # of a name or a cause


@dataclass(frozen=True)
class BadSample:
    """One sample that has failed.

    Attributes:
        split: ``"train"`` or ``"val"``, with the loader's number if there are several: ``"val/1"``.
        index: In the dataset, if that is known.
        name: A path or an identifier that the sample holds.
        certain: Nothing can have moved the batch's rows, so ``index`` is sure to be this sample's; or, in a stream,
            ``name`` is its key.
        data: Words for its dataset, which only older lists have.
    """

    split: str
    index: int | str | None
    name: str | None
    cause: str
    certain: bool = True
    data: str | None = None


@dataclass(frozen=True)
class Listed:
    """A sample as the list has it, and how often it has failed."""

    sample: BadSample
    count: int

    @property
    def index(self) -> str:
        """As it is shown to a person."""
        if self.sample.index is None:
            return "unknown"
        return f"{self.sample.index!r}{'' if self.sample.certain else ' (uncertain)'}"

    @property
    def line(self) -> str:
        """Such as ``train, index 17, 'a.wav', 3 failures: batch[0] held non-finite values``."""
        name = [] if self.sample.name is None else [repr(self.sample.name)]
        parts = [self.sample.split, f"index {self.index}", *name, counted(self.count, "failure")]
        return one_line(f"{', '.join(parts)}: {self.sample.cause}")


class BadSamples:
    """Counts the failures of each sample.

    A sample is known by its split and its index, if that is certain; otherwise by its name; and failing that by the
    uncertain index. Samples with neither share one line for their split.

    Attributes:
        unlisted: The failures of samples that came once the list was full.
    """

    def __init__(self) -> None:
        self._listed: dict[tuple[object, ...], Listed] = {}
        self.unlisted = 0

    def __len__(self) -> int:
        return len(self._listed)

    def __iter__(self) -> Iterator[Listed]:
        """In the order of their first failures."""
        return iter(self._listed.values())

    def add(self, sample: BadSample, count: int = 1) -> None:
        sample = _bounded(sample)
        key = _identity(sample)
        if (earlier := self._listed.get(key)) is not None:
            self._listed[key] = Listed(_combined(earlier.sample, sample), earlier.count + count)
        elif len(self._listed) < MOST_SAMPLES:
            self._listed[key] = Listed(sample, count)
        else:
            self.unlisted += count

    def worst(self, most: int) -> list[Listed]:
        """Those that have failed most often."""
        return sorted(self, key=lambda listed: -listed.count)[:most]

    @property
    def headline(self) -> str:
        """Such as ``3 bad samples, 12 failures``."""
        failures = counted(sum(listed.count for listed in self), "failure")
        rest = f", and {self.unlisted:,} more of samples past the list's cap" if self.unlisted else ""
        return f"{counted(len(self), 'bad sample')}, {failures}{rest}"

    def summary(self, path: str, most: int) -> list[str]:
        """Return lines on how many there are, where they are listed, and the worst of them; none if there are none."""
        lines = [f"{self.headline}. The list is {one_line(path)}", *(f"  {each.line}" for each in self.worst(most))]
        rest = [f"  and {len(self) - most:,} more"] if len(self) > most else []
        return lines + rest if self else []


def _identity(sample: BadSample) -> tuple[object, ...]:
    if sample.name and (sample.index is None or not sample.certain):
        return sample.split, "name", sample.name
    return sample.split, "index", sample.index


def _combined(earlier: BadSample, latest: BadSample) -> BadSample:
    """One failure may tell less than another: a sample that could not be loaded has no name."""
    index = earlier.index if latest.index is None else latest.index
    certain = any(each.certain and each.index == index for each in (earlier, latest))
    return replace(latest, index=index, name=latest.name or earlier.name, certain=certain)


def _bounded(sample: BadSample) -> BadSample:
    """In plain values of limited length, and ``certain`` only of an index or a name that it has."""
    index = sample.index
    if index is not None:
        index = int(index) if isinstance(index, Integral) else _shortened(str(index))
    name = _shortened(sample.name) if sample.name else None
    certain = bool(sample.certain) and (index is not None or name is not None)
    return BadSample(sample.split, index, name, _shortened(sample.cause), certain, sample.data)


def _shortened(text: str) -> str:
    """By its middle, since paths differ at their ends."""
    half = (MOST_CHARACTERS - len("...")) // 2
    return text if len(text) <= MOST_CHARACTERS else f"{text[:half]}...{text[-half:]}"
