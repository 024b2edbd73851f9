"""Finding out, by running parts of them, which batches of a failed step are bad, and which of their rows."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice

import torch

from lightning_stability.incidents.bad_samples import BadSample
from lightning_stability.replay.batch import Batch
from lightning_stability.replay.rerun import Change
from lightning_stability.replay.runner import Runner
from lightning_stability.replay.subsets import Subsets, samples_of, whole_batch
from lightning_stability.salvage.policy import find_bad_rows
from lightning_stability.tensors.batches import row_count
from lightning_stability.tensors.rows import CannotCut, Cutter, nonfinite_fields
from lightning_stability.tensors.tree import as_container
from lightning_stability.util.names import as_index


@dataclass
class Findings:
    """What is to become of one batch.

    Attributes:
        kept: The batch without its bad rows; ``None`` if it has to go whole.
        rows: The bad ones, if they are known.
        share: Of its rows, that which is kept.
        fields: Those whose non-finite values were found to be behind it.
        name: Gives the samples in the bad rows, or else all that go, with the cause that it is handed.
    """

    batch: Batch
    kept: Batch | None
    rows: Sequence[int] = ()
    share: float = 1.0
    fields: Sequence[str] = ()
    name: Callable[[str], list[BadSample]] = lambda cause: []


def left_out_whole(batch: Batch, *, nan_is_meant: bool) -> Findings:
    """Without a replay. Rows that arrived non-finite are to blame, unless good batches have such rows too."""
    data = as_container(batch.data)
    fields = {} if nan_is_meant else nonfinite_fields(data, row_count(data, batch.indices))
    rows = sorted({row for rows in fields.values() for row in rows})
    if rows and samples_of(data, batch.draw, rows, "train", ""):
        return Findings(batch, None, rows, 0.0, name=partial(samples_of, data, batch.draw, rows, "train"))
    return Findings(batch, None, share=0.0, name=partial(whole_batch, data, batch.draw, "train"))


class Search:
    """For this rank's own batches, inside ``Runner.alone``, and with the step undone."""

    def __init__(self, runner: Runner, cutter: Cutter, nan_is_meant: Callable[[], bool]) -> None:
        self._runner, self._cutter, self._nan_is_meant = runner, cutter, nan_is_meant
        # What only fp16 cannot hold is no fault of the sample, and has another remedy.
        self._change = Change(dtype=torch.float32 if runner.trainer.precision == "16-mixed" else None)

    def examine(self, batch: Batch, suspected: Container[object], *, known_to_fail: bool) -> Findings:
        """``suspected`` are the dataset indices of samples that have failed before."""
        if not (known_to_fail and self._change.dtype is None):
            outcome = self._runner.replay([batch], self._change)
            if self._runner.in_turns if outcome is None else outcome.is_sound():  # another rank's may be in the way
                return Findings(batch, batch)
        try:
            found = self._examine_rows(batch, suspected)
        except Exception:  # `CannotCut`, or a failure in the user's `collate_fn`
            found = None
        return found or left_out_whole(batch, nan_is_meant=self._nan_is_meant())

    def shortened(self, batch: Batch, count: int) -> Batch | None:
        """Its first rows, if it can be cut."""
        try:
            subsets = Subsets(self._runner.trainer, self._cutter, batch.fresh_arguments()["batch"], batch.draw)
            rows = list(range(count))
            return batch.with_data(subsets.of(rows), batch.draw and batch.draw.of_rows(rows))
        except Exception:
            return None

    def is_too_short(self, batch: Batch, drawn: int, error: Exception) -> bool | None:
        """Whether it raises that again as it is, and not when it is filled up; ``None`` if that cannot be tried."""
        runner = self._runner
        with runner.ranks.solo():
            if (short := runner.replay([batch])) is None:
                return None
            if short.error is not type(error):
                return False
            try:
                subsets = Subsets(runner.trainer, self._cutter, batch.fresh_arguments()["batch"], batch.draw)
                filled = subsets.of(list(islice(cycle(range(subsets.count)), drawn)))
            except CannotCut:
                return None
            full = runner.replay([batch.with_data(filled, None)])
            return None if full is None else full.error is None

    def _examine_rows(self, batch: Batch, suspected: Container[object]) -> Findings | None:
        data = batch.fresh_arguments()["batch"]
        subsets = Subsets(self._runner.trainer, self._cutter, data, batch.draw)

        def only(rows: list[int]) -> Batch:
            return batch.with_data(subsets.of(rows), batch.draw and batch.draw.of_rows(rows))

        def is_sound(rows: list[int]) -> bool:
            """In lockstep they are repeated to fill the batch, since the ranks may exchange a tensor of its size."""
            tried = only(list(islice(cycle(rows), subsets.count)) if self._runner.in_turns else rows)
            outcome = self._runner.replay([tried], self._change)
            if outcome is None and self._runner.in_turns:
                raise CannotCut  # nothing can be said about these rows
            return outcome is not None and outcome.is_sound()

        fields = {} if subsets.collated else nonfinite_fields(data, subsets.count)
        nonfinite = {row for rows in fields.values() for row in rows}
        indices = found if isinstance(found := batch.indices, list) else []
        likely = nonfinite | {row for row, index in enumerate(indices) if as_index(index) in suspected}
        if subsets.count == 1:
            return Findings(batch, None, [0], 0.0, name=partial(subsets.samples, [0], "train"))
        if (bad := find_bad_rows(subsets.count, is_sound, likely)) is None:
            return None
        kept = [row for row in range(subsets.count) if row not in bad]
        harmful = list(fields) if len(fields) == 1 and nonfinite <= set(bad) else []
        name = partial(subsets.samples, bad, "train")
        return Findings(batch, only(kept), bad, len(kept) / subsets.count, harmful, name)
