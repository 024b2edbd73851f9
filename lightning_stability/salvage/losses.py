"""What one batch has lost on its way from the loader, and whether a loader has lost too much to go on."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from lightning_stability.compat.loaders import LoaderInternals
from lightning_stability.incidents.bad_samples import BadSample
from lightning_stability.replay.naming import samples_at
from lightning_stability.salvage.fetching import Shortened

_ENOUGH_TO_JUDGE = 40, 4  # unreadable samples, and batches that are mostly of them


@dataclass
class Arrival:
    """What became of one batch on its way from the loader.

    Attributes:
        unreadable: With ``nonfinite``, the samples that have just failed.
        excluded: The indices of those that had failed before.
        unended: The shards that have stopped without an end marker, which proves no loss.
        rows: The non-finite rows that were cut out, whether or not their samples are known; and in which ``fields``.
        retried: The error of a batch that failed to load, and then loaded whole.
        death: How a worker has died; and that with what it was doing.
        kept: Its rows, of those ``drawn``.
        blank: It counts for nothing: it has none of them, or they may be paired with another loader's.
        filled: Other samples are trained on in place of those that were left out.
    """

    unreadable: list[BadSample] = field(default_factory=list)
    nonfinite: list[BadSample] = field(default_factory=list)
    excluded: list[Any] = field(default_factory=list)
    unended: list[BadSample] = field(default_factory=list)
    rows: tuple[int, ...] = ()
    fields: tuple[str, ...] = ()
    retried: str | None = None
    death: tuple[str, str] | None = None
    kept: int = 1
    drawn: int = 1
    blank: bool = False
    filled: bool = False
    split: str = "train"

    @property
    def short(self) -> bool:
        return not self.blank and 0 < self.kept < self.drawn

    @property
    def lost(self) -> float:
        """The share of a training batch's samples that it has gone without."""
        count = len(self.unreadable + self.excluded) + len(self.rows)
        return 1.0 if self.blank else min(1.0, count / self.drawn) * self.split.startswith("train")

    @classmethod
    def of(cls, found: Shortened, loader: LoaderInternals, split: str) -> "Arrival":
        arrival = cls(samples_at(loader, split, found.unreadable), kept=len(found.keys), drawn=found.size, split=split)
        arrival.retried = None if found.unreadable else found.cause
        return arrival


@dataclass
class Losses:
    """Of one loader in this fit. A sampler may draw on only a part of the dataset, of which a probe tells nothing.

    Attributes:
        whole: The sampler is known to draw on all of it.
        batches: Of those ``given``, the ones that were mostly unreadable; and the ``samples`` that they lost.
        surplus: Of a stream, by how many records the good outnumber the bad in the batches that had any bad.
        unended: Some shard has had no end marker.
        deaths: Of its workers, by the key that they were reading.
        lethal: The indices of the samples that have killed two, with words for that; ``None`` until it has started.
        reading: Where its workers leave word of that key.
    """

    whole: bool
    batch_size: int
    given: int = 0
    batches: int = 0
    samples: int = 0
    surplus: int = 0
    unended: bool = False
    deaths: Counter[int] = field(default_factory=Counter)
    lethal: dict[int | str, str] | None = None
    reading: Any = None

    def are_too_many(self, shortened: Shortened, loader: LoaderInternals) -> bool:
        if loader.streams:  # its fetcher sees to that, until the end tells all
            self.batches += 1
            self.surplus += len(shortened.keys) - len(shortened.unreadable)
            return False
        if len(shortened.unreadable) <= len(shortened.keys) or (self.whole and shortened.probed):
            return False
        self.batches, self.samples = self.batches + 1, self.samples + len(shortened.unreadable)
        enough = self.samples >= _ENOUGH_TO_JUDGE[0] and self.batches >= _ENOUGH_TO_JUDGE[1]
        with suppress(TypeError):  # the sampler has no length
            enough = enough or self.given >= len(loader.sampler)
        return enough and 2 * self.batches > self.given

    @property
    def were_most_of_a_stream(self) -> bool:
        return self.surplus + (self.given - self.batches) * self.batch_size < 0
