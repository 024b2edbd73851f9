"""Deciding, as a validation ends, whether it is to count or to be run again with what it has shown.

It runs again after a score that fails with non-finite inputs left in, after an error about a shape with samples left
out, and on several ranks once it is known that batches need not keep their size. For an exception it does so only on
one rank, and only with replays.
"""

from collections import Counter
from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping
from torch import Tensor

from lightning_stability.diagnosis.exceptions import could_be_numerical
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.salvage.policy import is_about_a_size
from lightning_stability.salvage.validation.exchanges import Exchanges, Method
from lightning_stability.salvage.validation.running import ValidationRunner
from lightning_stability.salvage.validation.stored import RAISED
from lightning_stability.state.attributes import SavedAttributes
from lightning_stability.state.inventory import filled, weight_slots
from lightning_stability.state.saved import OnRestore, SavedState
from lightning_stability.tensors.devices import is_out_of_memory
from lightning_stability.tensors.fingerprints import fingerprints
from lightning_stability.tensors.norms import read


class ValidationRepeats:
    """A pass that does not count ends as a sanity check does, so nothing stops or saves because of it.

    Args:
        edits: Samples may be left out.

    Attributes:
        left_in: By field, the non-finite rows that this pass has kept.
        repeated: This pass is not its validation's first.
    """

    def __init__(
        self, runner: ValidationRunner, ranks: Ranks, exchanges: Exchanges, *, edits: bool, replay: bool
    ) -> None:
        self._runner, self._ranks, self._exchanges, self._edits = runner, ranks, exchanges, edits
        self.may_repeat = edits and replay
        self._wary = ranks.several  # the hooks have yet to be seen at work
        self._fixed_size = False  # the module has raised on short batches
        self._at_the_start, self._inference = SavedState(), False
        self.left_in: Counter[str] = Counter()
        self._weights: list[Tensor] = []
        self.repeated = False

    @property
    def exchange_rows(self) -> bool:
        """Whether the ranks are known to make collectives, whose tensors may have a row for each sample."""
        in_the_step = self._ranks.share_batches or (self._runner.communicates and not self._runner.sharded)
        return self._exchanges.seen or in_the_step

    @property
    def keep_size(self) -> bool:
        return self._wary or self._fixed_size or self.exchange_rows

    @contextmanager
    def beginning(self) -> Iterator[None]:
        """Around the hooks that start a validation. The state is kept after them, as they may let go of old outputs.

        What they write is left to the hooks, since those at the end may take it back, as when weights are swapped.
        """
        self._inference, runner = torch.is_inference_mode_enabled(), self._runner
        before = runner.save_outputs() if self.may_repeat else None
        self._weights = self._fingerprints() if self.may_repeat and not self._ranks.several else []
        yield
        if before is not None:
            theirs = {write.place[:2] for write in before.writes()}
            before.let_go()
            after = OnRestore(partial(_restore_all_but, runner.save_outputs(), theirs))
            stop = OnRestore(partial(setattr, runner.trainer, "should_stop", runner.trainer.should_stop))
            self._at_the_start = SavedState([runner.save_metrics(), stop, before, after])

    def again(self, failed: set[str], *, lost: bool) -> bool:
        """On all ranks together, unless none has anything to tell. ``failed`` are the scores that are non-finite."""
        own = failed, self.left_in, lost, self.exchange_rows
        by_rank, left_in, losses, exchanges = zip(*self._ranks.gather(own), strict=True)
        if self.may_repeat and self._wary and any(losses) and not any(exchanges):
            self._wary = False  # the repeats that filled the gaps were not needed, and have skewed the scores
            return True
        changed = self._edits and self._runner.stored.judge(set().union(*by_rank), sum(left_in, Counter[str]()))
        return changed and self.may_repeat

    def again_after(self, error: Exception, *, lost: bool) -> bool:
        """One rank cannot tell the others, which may be anywhere by now. A bug raises again in the next pass."""
        if not self.may_repeat or self._ranks.several:
            return False
        if lost and not self._fixed_size and is_about_a_size(error) and not is_out_of_memory(error):
            self._fixed_size = True
            return True
        stored = self._runner.stored
        return (stored.on_trial or could_be_numerical(error)) and stored.judge({RAISED}, self.left_in)

    def undo(self, *, begun: bool) -> None:
        if begun:
            with torch.inference_mode(self._inference), torch.no_grad():
                self._runner.loop.abandon_run(self._at_the_start.restore)
        self._at_the_start, self.left_in, self.repeated = SavedState(), Counter(), True

    def weights_are_back(self) -> bool:
        """An exception may have cut short the hook that swaps them back, after a validation of their average."""
        return read(self._weights) == read(self._fingerprints())

    def _fingerprints(self) -> list[Tensor]:
        return list(fingerprints(dict(filled(weight_slots(self._runner.trainer)))).values())

    def end(self) -> None:
        # Many hooks do nothing in the sanity check. It is gone by only where no validation can be run again.
        self._wary &= self.may_repeat and self._runner.trainer.sanity_checking
        self._at_the_start, self.left_in, self.repeated = SavedState(), Counter(), False


def _restore_all_but(saved: SavedAttributes, attributes: Container[object]) -> None:
    staying = [write for write in saved.writes() if write.place[:2] in attributes]
    saved.restore()
    for write in staying:
        write.put(write.after)


def last_hooks(module: object, callbacks: list[Callback]) -> list[Method]:
    """Those that may gather outputs. Callbacks that save or stop make collectives there for their own ends."""
    own = [callback for callback in callbacks if not isinstance(callback, Checkpoint | EarlyStopping)]
    return [(owner, "on_validation_end") for owner in (module, *own)]
