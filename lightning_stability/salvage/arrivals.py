"""Leaving samples out of a training batch before the module sees it: unreadable ones, and those known to be bad.

On several ranks, gaps are filled with repeats if the model is sharded, is optimized by hand, or makes collectives in
its forward pass. A batch with no good sample is then replaced by other samples.
"""

from collections.abc import Callable, Iterable
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DistributedSampler

from lightning_stability.compat.loaders import LoaderInternals
from lightning_stability.engine.forward import naming_collectives
from lightning_stability.incidents.bad_samples import BadSample
from lightning_stability.replay.naming import samples_of
from lightning_stability.replay.samples import Draw, SampleLog, dataset_indices, whole_dataset
from lightning_stability.replay.subsets import Source
from lightning_stability.salvage.failures import Failures
from lightning_stability.salvage.loading import Feed, Loaders
from lightning_stability.salvage.losses import Arrival
from lightning_stability.salvage.policy import LEAST_KEPT, Costs, repeated
from lightning_stability.tensors.batches import row_count
from lightning_stability.tensors.rows import CannotCut, cut_stacked, nonfinite_fields, rows_in
from lightning_stability.util.names import as_index


class Arrivals:
    """Works on the host, ahead of the transfer, and so never waits for the device.

    Args:
        may_shorten: Whether this rank's batch may differ in size from the others', or count for nothing.

    Attributes:
        latest: Of the batch in hand, if that is short.
        harmful: The fields in which a non-finite value is known to spoil the step.
        too_few: The module raises on a short batch of this many rows, so those with no more are filled with repeats.
    """

    def __init__(
        self, trainer: Trainer, costs: Costs, source: Source, may_shorten: Callable[[], bool], loaders: Loaders | None
    ) -> None:
        self._trainer, self._costs, self._source, self._may_shorten = trainer, costs, source, may_shorten
        self._loaders, self._received = loaders, list[Arrival]()
        if loaders is not None:
            gathers = bool(naming_collectives(trainer))  # as a validation's hooks may
            loaders.may_shorten = lambda rows, training: (
                may_shorten() and (rows > self.too_few if training else not gathers)
            )
        self._log: SampleLog | None = None
        self._feed: Feed | None = None
        self._excluded_at: dict[int, tuple[list[Any], int]] = {}  # by the position of a draw; with its size
        self._spare: list[Any] = []  # the keys of a recent batch with no known bad sample
        self._dataset: Any = None
        self._dataset_size: int | None = None
        self.latest: Arrival | None = None
        self.failures = Failures()
        self.harmful: set[str] = set()
        self.too_few, self.indices_are_certain = 0, False
        if loaders is not None and loaders.earlier:
            costs.forced = costs.salvaging = True  # a listed sample that fails again must not cost its step
            self.failures.expect(loaders.earlier.failures())

    def state_dict(self) -> dict[str, Any]:
        return {**self.failures.state_dict(), "fields": sorted(self.harmful)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.failures.load_state_dict(state)
        self.harmful = set(state["fields"])

    def follow(self, iterator: object, log: SampleLog | None) -> None:
        """Take the batches of this iterator from now on; of none, for ``None``."""
        if self._feed is not None:
            self._feed.receive = None
        self._feed, self._log, self._excluded_at = Feed.of(iterator), log, {}
        if self._feed is None or log is None:
            return
        self._feed.receive, log.edit = self._receive, self._edit
        loader = log.current().loader
        sampler = getattr(getattr(loader.sampler, "sampler", None), "sampler", None)
        # With a sampler of the user's own, each rank may have a dataset of its own. A new loader may have a new one.
        shared = self._trainer.world_size == 1 or isinstance(sampler, DistributedSampler)
        self.indices_are_certain = shared and not self._trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        self._dataset = whole_dataset(loader.dataset)

    def take(self, *, all_of_them: bool = False) -> list[Arrival]:
        """What has happened in any loader, up to the batch in hand."""
        found, self._received = self._received, []
        if self._loaders is not None and self._loaders.waiting:
            found += self._loaders.arrivals(all_of_them=all_of_them)
        self.latest = None
        for each in reversed(found):
            self.latest = each if each.short and each.split.startswith("train") else self.latest
        return found

    def remember(self, samples: Iterable[BadSample]) -> None:
        for sample in samples:
            own = sample.split == "train" and self._log is not None
            if own and sample.index is not None and sample.certain and self.indices_are_certain:
                self._check_dataset()
                self.failures.add(sample.index)

    def suspects_in(self, draws: Iterable[Draw | None]) -> list[int | str]:
        """The indices of the samples that have failed before."""
        found = (indices for draw in draws if draw is not None and isinstance(indices := draw.indices(), list))
        return [index for indices in found for index in map(as_index, indices) if index in self.failures.counts]

    def _check_dataset(self) -> None:
        """In a dataset that has changed, as it does when people clean it, the indices mean other samples."""
        size = len(self._dataset) if hasattr(self._dataset, "__len__") else None
        if size != self._dataset_size:
            self.failures.try_all_again()
        self._dataset_size = size

    def _known_bad(self, loader: LoaderInternals, keys: Any) -> dict[int, Any]:
        """By row, their indices."""
        if not (self.failures.counts and self._costs.salvaging and self.indices_are_certain and loader.batches):
            return {}
        self._check_dataset()
        indices = dataset_indices(loader.dataset, list(keys)) or ()
        return {row: index for row, index in enumerate(indices) if self.failures.is_resting(as_index(index))}

    def _edit(self, position: int, draw: Any) -> Any:
        """Ahead of the workers, so that they load no sample in vain, and ``collate_fn`` never sees it."""
        bad = self._known_bad(self._log.current().loader, draw) if self.failures.counts and self._log else {}
        if not bad or len(bad) == len(draw):
            return draw
        self._excluded_at[position] = list(bad.values()), len(draw)
        return self._filled([key for row, key in enumerate(draw) if row not in bad], len(draw))

    def _filled(self, kept: list[Any], count: int) -> list[Any]:
        return kept if self._may_shorten() and len(kept) > self.too_few else repeated(kept, count)

    def _receive(self, data: Any, arrival: Arrival | None = None, keys: list[Any] | None = None) -> Any:
        """With an ``arrival``, some samples were unreadable, and the batch is of those ``keys``."""
        if (log := self._log) is None or not (arrival or self._costs.salvaging or self._excluded_at):
            return data
        loader = log.current().loader
        if arrival is None:
            count = len(log.current(ahead=1).keys() or [None]) if loader.batches else 1
            arrival = Arrival(kept=count, drawn=count)
        elif loader.batches:
            log.amend(keys)
        arrival.excluded, arrival.drawn = self._excluded_at.pop(loader.batches_given, ([], arrival.drawn))
        if self._costs.salvaging and not arrival.blank:
            data = self._without_known_bad(data, arrival, log)
        if self._costs.salvaging and not arrival.blank and self.harmful and self._source.stacked:
            data = self._without_nonfinite(data, arrival, log)
        if arrival.lost or arrival.retried:
            arrival.blank &= self._may_shorten()  # or else the stand-in is trained on
            if loader.batches:
                arrival.kept = len(log.current(ahead=1).keys() or ()) or arrival.drawn
            arrival.filled = not arrival.blank and not arrival.short
            self._received.append(arrival)
        return data

    def _without_known_bad(self, data: Any, arrival: Arrival, log: SampleLog) -> Any:
        """For the draws that ``_edit`` has missed: the first of an epoch, and those with nothing else in them."""
        draw = log.current(ahead=1)
        if not (bad := self._known_bad(draw.loader, keys := draw.keys() or [])):
            self._spare = keys
            return data
        kept = self._filled([key for row, key in enumerate(keys) if row not in bad], len(keys))
        if not (kept or self._may_shorten() or (kept := self._filled(self._spare, len(keys)))):
            return data  # something must be trained on, and there is nothing else
        if kept:
            try:
                data = draw.loader.fetch(kept)
            except Exception:  # it may be readable only in a worker
                return data
            log.amend(kept)
        arrival.excluded, arrival.blank = [*arrival.excluded, *bad.values()], not kept
        return data

    def _without_nonfinite(self, data: Any, arrival: Arrival, log: SampleLog) -> Any:
        """A shared batch is left to the search, in which the ranks agree: the others may have read other values."""
        if self._feed is None or self._feed.shared:
            return data
        draw = log.current(ahead=1)
        count = row_count(data, draw.keys() if draw.loader.batches else None)
        fields = {name: rows for name, rows in nonfinite_fields(data, count).items() if name in self.harmful}
        bad = rows_in(fields)
        if count is None or not 0 < len(bad) <= (1 - LEAST_KEPT) * count:
            return data
        kept = self._filled([row for row in range(count) if row not in bad], count)
        try:
            cut = cut_stacked(data, count, kept)
        except CannotCut:
            return data
        arrival.rows, arrival.fields = tuple(bad), tuple(fields)
        for name, rows in fields.items():
            arrival.nonfinite += samples_of(data, draw, rows, "train", f"{name} held non-finite values")
        log.amend(draw.of_rows(kept).keys())
        return cut
