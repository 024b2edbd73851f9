"""Gathering a few batches, and trying learning rates on them in a way that leaves the run as it was."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from lightning_stability.engine.engine import GuardedStep
from lightning_stability.engine.step import Window
from lightning_stability.replay.batch import Batch
from lightning_stability.replay.training import Apprentice, TrialsFailed
from lightning_stability.rollback.divergence import largest_growth
from lightning_stability.rollback.history import GoodState
from lightning_stability.rollback.lr_search import TRIAL_STEPS, Baseline, Choice, Trial, search
from lightning_stability.state.attributes import holds_an_iterator, mark_attributes
from lightning_stability.state.health import Health
from lightning_stability.state.snapshots import Snapshot
from lightning_stability.tensors.tree import map_leaves
from lightning_stability.util.limits import host_room

_FRESH = 100  # steps for which a search tells what another would find


class RateTrials:
    """Batches are kept only once they are wanted, so a run that gives no cause pays nothing for them."""

    def __init__(self, step: GuardedStep, health: Health, good: GoodState) -> None:
        self._step = step
        self._health = health
        self._good = good
        self._windows: list[list[Batch]] = []
        self._failures_left = 2
        self._best = -math.inf, math.inf  # of the last search: its time and its score
        self.host_bytes = 0
        self.steps = 0  # made in trials, in this fit

    def possible(self) -> bool:
        """Whether there is one loss to judge by, a rate to change, and a step that can be run again and undone."""
        step = self._step
        module, losses = step.trainer.lightning_module, len(self._good.losses_are_from)
        undoable = not any(map(_has_hidden_state, step.trainer.optimizers)) and not holds_an_iterator(module)
        one_loss = losses == 1 or not (losses or self._good.updates)
        here = step.replayer.possible and undoable and one_loss and bool(step.rates.scheduled())
        return self._failures_left > 0 and all(step.ranks.gather(here))

    def give_up(self) -> None:
        """Make no more trials in this fit."""
        self._failures_left = 0
        self.drop_batches()

    def start_gathering(self) -> None:
        self.drop_batches()
        self._step.replayer.keeps_originals = True

    def gather(self, window: Window) -> bool:
        """Keep an accepted window. Return whether there are enough now, or no more can be kept."""
        batches = self._step.replayer.originals
        # A trial leaves out the batches that have no loss to judge by. By hand, the update may be one of theirs.
        usable = not window.lost or self._step.trainer.lightning_module.automatic_optimization
        if batches and usable and any(reading.loss is not None for reading in window.readings):
            size = sum(batch.host_bytes for batch in batches)
            fits = 4 * size * (TRIAL_STEPS - len(self._windows)) < host_room()
            if not all(self._step.ranks.gather(fits and all(batch.replayable for batch in batches))):
                self.give_up()
                return True
            lost = {entry.batch for entry in window.lost if entry.rank == self._step.ranks.rank}
            self._windows.append([batch for batch in batches if batch.index not in lost])
            self.host_bytes += size
        return len(self._windows) >= TRIAL_STEPS or (bool(batches) and not self._good.losses_are_from)

    @property
    def ready(self) -> bool:
        return len(self._windows) >= TRIAL_STEPS and self.possible()

    def drop_batches(self) -> None:
        self._windows, self.host_bytes, self._step.replayer.keeps_originals = [], 0, False

    @contextmanager
    def set_aside(self) -> Iterator[Snapshot | None]:
        """Yield a snapshot of the present, and go back to it afterwards; ``None`` if no trials can be made now.

        A trial that cannot be made ends the block.
        """
        present = self._good.snapshot_now(self._health.scan(self._step.trainer)) if self.ready else None
        put_attributes_back = mark_attributes(self._step.trainer.lightning_module)
        try:
            with self._using_up_the_batches():
                yield present
        finally:
            if present is not None:
                self._restore(present)
                put_attributes_back()

    @contextmanager
    def from_the_target(self) -> Iterator[Snapshot | None]:
        """Likewise for the snapshot that a rollback would restore. The present is given up."""
        try:
            with self._using_up_the_batches():
                yield self._good.hold_target() if self.ready else None
        finally:
            self._good.restore(self._health.scan(self._step.trainer), before_the_climb=True, further_back=False)

    @contextmanager
    def _using_up_the_batches(self) -> Iterator[None]:
        try:
            yield
        except TrialsFailed:
            self._failures_left -= 1
        finally:
            self.drop_batches()

    def baseline(self, start: Snapshot) -> Baseline:
        if not (untrained := self.losses_at(start)).complete:
            raise TrialsFailed
        return Baseline(untrained)

    def losses_at(self, state: Snapshot) -> Trial:
        return self._run(state, None, lambda _: False)

    def train(self, start: Snapshot, rates: Sequence[float], until: Callable[[Trial], bool], scale: float) -> Trial:
        """Train from ``start`` at ``scale`` times these rates, one for each group, and stop early if ``until`` says."""
        return self._run(start, partial(self._step.rates.write, [rate * scale for rate in rates]), until)

    def search(self, start: Snapshot, baseline: Baseline, top: float, *, may_keep_top: bool) -> Choice | None:
        choice = search(partial(self.train, start, self._good.coming_rates()), baseline, top, may_keep_top=may_keep_top)
        if choice is not None:
            self._best = self._good.clock, choice.best.score
        return choice

    def could_beat(self, loss: float) -> bool:
        """False if a recent search did not get that low."""
        return self._good.clock - self._best[0] > _FRESH or self._best[1] < loss

    def _run(self, start: Snapshot, set_rates: Callable[[], None] | None, until: Callable[[Trial], bool]) -> Trial:
        step, trial = self._step, Trial([])
        self._restore(start)
        apprentice = Apprentice(step.trainer, step.ranks, set_rates)
        with step.replayer.occupied() as undo, apprentice.at_work(undo):
            for window in self._windows:
                if step.ranks.sum([step.signals.overdue])[0]:
                    raise TrialsFailed
                loss, growth = apprentice.train_on(window), trial.growth
                self.steps += 1
                if set_rates is not None and math.isnan(loss) and not trial.losses:
                    raise TrialsFailed  # the rate has had no effect yet
                if set_rates is not None:
                    sizes = self._health.scan(step.trainer, optimizers=False).sizes
                    growth = max(growth, largest_growth(start.scan.sizes, sizes)[0])
                trial = Trial([*trial.losses, loss], growth)
                if math.isnan(loss) or until(trial):
                    break
        return trial

    def _restore(self, state: Snapshot) -> None:
        self._step.signals.hold()
        state.restore(self._step.trainer, self._health.scan(self._step.trainer, optimizers=False))


def _tensors(value: object) -> list[Tensor]:
    found: list[object] = []
    map_leaves(value, found.append)
    return [leaf for leaf in found if isinstance(leaf, Tensor)]


def _has_hidden_state(optimizer: object) -> bool:
    """Whether it keeps tensors where no snapshot would find them, such as the slow weights of some Lookaheads."""
    others = [value for name, value in vars(optimizer).items() if name not in ("state", "param_groups", "defaults")]
    return any(tensor.is_floating_point() and not tensor.requires_grad for tensor in _tensors(others))
