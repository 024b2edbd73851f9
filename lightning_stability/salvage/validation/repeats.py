"""Deciding, as a validation ends, whether it is to count or to be run again with what it has shown.

It runs again after a score that fails with non-finite inputs left in, after an error about a shape with samples left
out, and on several ranks once it is known that batches need not keep their size. For an exception it does so only on
one rank, and only with replays.
"""

from collections import Counter

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping

from lightning_stability.diagnosis.exceptions import could_be_numerical
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.salvage.policy import is_about_a_size
from lightning_stability.salvage.validation.exchanges import Exchanges, Method
from lightning_stability.salvage.validation.running import ValidationRunner
from lightning_stability.salvage.validation.stored import RAISED
from lightning_stability.state.saved import SavedState
from lightning_stability.tensors.devices import is_out_of_memory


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
        self.repeated = False

    @property
    def exchange_rows(self) -> bool:
        """Whether the ranks are known to make collectives, whose tensors may have a row for each sample."""
        in_the_step = self._ranks.share_batches or (self._runner.communicates and not self._runner.sharded)
        return self._exchanges.seen or in_the_step

    @property
    def keep_size(self) -> bool:
        return self._wary or self._fixed_size or self.exchange_rows

    def begin(self) -> None:
        """After the hooks that start a validation, which may let go of the last one's outputs."""
        self._inference = torch.is_inference_mode_enabled()
        if self.may_repeat:
            self._at_the_start = SavedState([self._runner.save_metrics(), self._runner.save_outputs()])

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

    def end(self) -> None:
        # Many hooks do nothing in the sanity check. It is gone by only where no validation can be run again.
        self._wary &= self.may_repeat and self._runner.trainer.sanity_checking
        self._at_the_start, self.left_in, self.repeated = SavedState(), Counter(), False


def last_hooks(module: object, callbacks: list[Callback]) -> list[Method]:
    """Those that may gather outputs. Callbacks that save or stop make collectives there for their own ends."""
    own = [callback for callback in callbacks if not isinstance(callback, Checkpoint | EarlyStopping)]
    return [(owner, "on_validation_end") for owner in (module, *own)]
