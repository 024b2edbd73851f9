"""Letting each rank ask for replays of its own, where every replay needs all ranks.

They go in rounds. A rank that wants none runs a batch that it holds to be good, only to keep the others company.
Ranks that share a batch get the same answers, so that they go on to try the same rows.
"""

from collections.abc import Callable
from dataclasses import replace

from lightning_stability.distributed.ranks import Ranks
from lightning_stability.replay.batch import Batch, StepBatches
from lightning_stability.replay.rerun import Change, Outcome


class Turns:
    """``run`` makes one replay on all ranks, and gives this rank's outcome."""

    def __init__(self, ranks: Ranks, batches: StepBatches, run: Callable[[Batch, Change], Outcome | None]) -> None:
        self._ranks, self._run = ranks, run
        self._company = {batch.index: batch for batch in batches.known}

    def ask(self, batch: Batch, change: Change) -> Outcome | None:
        """``None`` if it cannot be told whether this batch is sound, since another rank's is not."""
        rank = self._ranks.rank
        ours = self._ranks.sharing_with(rank) if change.watch is None else {rank}  # a watch sees only this rank
        while True:
            found = self._round(batch, change)
            assert found is not None
            askers, outcome = found
            if rank not in askers:
                continue
            if outcome is None or not ours.isdisjoint(outcome.origins):
                return outcome and replace(outcome, unsound_rank=rank)
            if outcome.is_sound() and (len(ours) == 1 or not outcome.origins):  # or else another's shard may not be
                self._company[batch.index] = batch
                return outcome
            # A rank that has spoiled this round has its answer, and goes on to other rows. A watch serves only once.
            if change.watch is not None or askers.isdisjoint(outcome.origins):
                return None

    def serve(self) -> None:
        """Until no rank has anything left to ask."""
        while self._round(None, Change()) is not None:
            pass

    def _round(self, batch: Batch | None, change: Change) -> tuple[set[int], Outcome | None] | None:
        """Return whose turn it was, and the outcome. Earlier batches go first, so later company has been looked at."""
        own = batch and (batch.index, change.dtype, change.loss_scale)
        wishes, known = zip(*self._ranks.gather((own, set(self._company))), strict=True)
        if not any(wishes):
            return None
        index, dtype, loss_scale = chosen = min(filter(None, wishes), key=lambda wish: wish[0])
        askers = {rank for rank, wish in enumerate(wishes) if wish == chosen}
        if not all(index in known[rank] for rank in set(range(len(known))) - askers):
            return askers, None
        if batch is None or own != chosen:
            batch, change = self._company[index], Change(dtype=dtype, loss_scale=loss_scale)
        return askers, self._run(batch, change)
