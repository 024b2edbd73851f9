"""The one way to run batches again: for a diagnosis, a check of the precision, or a trial of a learning rate.

What a replay cannot undo happens twice: a write to a trainable weight or to a tensor of the batch, a draw from an
iterator, any output. Python's and NumPy's random states are put back after a replay, but not rewound for it. On CUDA,
putting torch's back reseeds cuDNN's RNN dropout, so such a model then draws other masks than it would have.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from lightning.pytorch import Trainer

from lightning_stability.compat.callbacks import callbacks_of
from lightning_stability.compat.collectives import broadcast_buffers
from lightning_stability.compat.optimization import Optimization
from lightning_stability.compat.patching import replaced
from lightning_stability.compat.pytorch import takes_step_hooks, without_step_hooks
from lightning_stability.distributed.ranks import Ranks, average_gradients
from lightning_stability.distributed.sharding import Sharding
from lightning_stability.replay.batch import Batch, StepBatches, in_common
from lightning_stability.replay.rerun import CannotRerun, Change, Company, InPieces, Outcome, Rerun
from lightning_stability.replay.shards import UntrainedShards
from lightning_stability.replay.signals import HeldSignals
from lightning_stability.replay.training import Training
from lightning_stability.replay.turns import Turns
from lightning_stability.state.attributes import SavedAttributes
from lightning_stability.state.buffers import SavedBuffers
from lightning_stability.state.frozen import FrozenWeights
from lightning_stability.state.inventory import (
    filled,
    find_metrics,
    parameter_slots,
    private_optimizers,
    with_base,
    with_inner,
)
from lightning_stability.state.learning_rates import LearningRates
from lightning_stability.state.optimizers import SavedGradients, SavedScheduler, save_for_update
from lightning_stability.state.records import SavedRecords
from lightning_stability.state.saved import SavedState, save_random_streams
from lightning_stability.tensors.devices import is_out_of_memory
from lightning_stability.tensors.norms import parameters_of

R = TypeVar("R", bound=Rerun)

LOWEST_LOSS_SCALE = 2.0**-10
"""Gradients that are non-finite at this loss scale are not so because of the scale."""


@dataclass
class Runner:
    """Sets the real run aside for a ``Rerun``, and then undoes that or keeps it.

    Attributes:
        allowed: ``training_step`` may run again at all.
        self_contained: Tells whether it needs no other rank for that. Otherwise they all run it in lockstep.
        ran_out_of_memory: The last replay did.
    """

    trainer: Trainer
    mode: Optimization
    ranks: Ranks
    batches: StepBatches
    lrs: LearningRates
    signals: HeldSignals
    frozen: FrozenWeights
    sharding: Sharding
    allowed: bool
    self_contained: Callable[[], bool]
    lowest_loss_scale: float
    ran_out_of_memory: bool = False
    in_pieces: InPieces | None = None
    untrained_shards: UntrainedShards | None = None
    _turns: Turns | None = None
    _unchanged: "tuple[weakref.ref[Batch], Outcome] | None" = None

    @property
    def possible(self) -> bool:
        return self.batches.replayable and self.allowed

    @property
    def in_turns(self) -> bool:
        """Inside ``alone``, whether the other ranks take part in this one's replays."""
        return self._turns is not None

    def needs_lockstep(self) -> bool:
        """On all ranks together."""
        return self.ranks.any(not self.self_contained())

    @contextmanager
    def alone(self) -> Iterator[None]:
        """All ranks enter it. Inside, each makes what replays it likes, and gets the outcomes of its own batches."""
        turns = None
        if self.ranks.several and self.possible and self.needs_lockstep():
            everyone = copy(self.ranks)  # `solo` does not reach this one
            turns = Turns(everyone, self.batches, partial(self._replay_together, everyone))
        serve = turns.serve if turns else lambda: None
        try:
            with self.ranks.solo(), replaced(self, "_turns", turns or self._turns):
                yield
        except Exception:
            serve()
            raise
        serve()

    def replay(
        self,
        batches: Sequence[Batch],
        change: Change | None = None,
        passes: Callable[[Outcome], bool] = Outcome.is_sound,
    ) -> Outcome | None:
        """Run each batch by itself and leave no trace, up to the first that fails; ``None`` if that cannot be done.

        Where a pass needs no other rank, they may know different batches, and agree only at the end.
        """
        if not self.possible:
            return None
        change = change or Change()
        change = replace(change, loss_scale=change.loss_scale or self.lowest_loss_scale)
        if self._turns is None and not self.needs_lockstep():
            return self._replay_apart(batches, change, passes)
        if self._turns is None and not self.ranks.several:
            return None  # the others are out of reach
        outcome: Outcome | None = Outcome()
        for batch in in_common(self.ranks, batches):
            if self._turns is not None:
                outcome = self._turns.ask(batch, change)
            elif (outcome := self._replay_together(self.ranks, batch, change)) is not None:
                outcome = outcome.agreed(self.ranks)
            if outcome is None or not passes(outcome):
                break
        return outcome

    def _replay_apart(
        self, batches: Sequence[Batch], change: Change, passes: Callable[[Outcome], bool]
    ) -> Outcome | None:
        outcome, failures = Outcome(), list[bool]()
        with _noting(failures):
            for batch in batches:
                with self._ready_for(batch, change, None) as rerun:
                    outcome = rerun.run([batch])
                if not passes(outcome):
                    break
        return outcome.agreed(self.ranks) if self._none_of(self.ranks, failures) else None

    def _replay_together(self, ranks: Ranks, batch: Batch, change: Change) -> Outcome | None:
        """This rank's outcome; ``None`` on all ranks, if on any."""
        failures = list[bool]()
        with ExitStack() as stack:
            with _noting(failures):
                rerun = stack.enter_context(self._ready_for(batch, change, ranks))
            if not self._none_of(ranks, failures):
                return None
            with _noting(failures):
                return rerun.run([batch])
        self.ran_out_of_memory = any(failures)
        return None

    def _ready_for(self, batch: Batch, change: Change, ranks: Ranks | None) -> AbstractContextManager[Rerun]:
        if not batch.replayable:
            raise CannotRerun
        return self.running(Rerun(self.trainer, self.mode, change), together=ranks)

    def _none_of(self, ranks: Ranks, failures: list[bool]) -> bool:
        failures = [failure for own in ranks.gather(failures) for failure in own]
        self.ran_out_of_memory = any(failures)
        return not failures

    def replay_batch(self, change: Change | None = None) -> Outcome | None:
        """The batch in hand."""
        return None if self.batches.current is None else self.replay([self.batches.current], change)

    def replay_step(self, change: Change, passes: Callable[[Outcome], bool] = Outcome.is_sound) -> Outcome | None:
        """The batch in hand, after those of its step that are still known."""
        return None if self.batches.current is None else self.replay(self.batches.known, change, passes)

    def replay_step_unchanged(self) -> Outcome | None:
        """Made only once, however often it is asked for."""
        if self._unchanged is None or self._unchanged[0]() is not self.batches.current or self.batches.current is None:
            outcome, batch = self.replay_step(Change()), self.batches.current
            self._unchanged = None if outcome is None or batch is None else (weakref.ref(batch), outcome)
        return self._unchanged and self._unchanged[1]

    def run_for_update(
        self, batches: Sequence[Batch], accumulate: float, *, lockstep: bool, in_pieces: InPieces | None = None
    ) -> Rerun | None:
        """On all ranks together. If it succeeds on all, its gradients stay, and have been through the usual hooks."""
        rerun, ranks, failures = Rerun(self.trainer, self.mode, Change()), self.ranks, list[bool]()
        rerun.callbacks = callbacks_of(self.trainer)
        with self.running(rerun, together=ranks if lockstep else None):
            broadcast_buffers(self.trainer.strategy.model)
            rerun.in_pieces = in_pieces or rerun.in_pieces
            with _noting(failures):
                failures += [False] * (rerun.run(batches, accumulate).error is not None)
            rerun.in_pieces = None
            if not self._none_of(ranks, failures):
                return None
            if ranks.several and not rerun.sharded:
                average_gradients(ranks, parameters_of(*self.trainer.optimizers))
            rerun.call_hook("on_after_backward")
            rerun.keep()
        return rerun

    @contextmanager
    def running(self, rerun: R, *, together: Ranks | None = None) -> Iterator[R]:
        """Call no callbacks, and send the module's backward passes and optimizer steps to ``rerun``.

        Afterwards all that it may have changed is put back, other than trained weights and the Trainer's optimizers.
        If it is kept, only the random streams and the learning rates are. It is made in lockstep if there are ranks
        to make it ``together``.
        """
        trainer, rerun.in_pieces = self.trainer, self.in_pieces if self.self_contained() else None
        rerun.company = None if together is None else Company(together, self.sharding)
        self.signals.hold()
        self.sharding.reshard()
        with self.lrs.borrowed(), self.signals.checkpoints_deferred(), ExitStack() as stack:
            stack.callback(save_random_streams(self.ranks.device).restore)
            saved = self._save(rerun)
            gradients = SavedGradients(tensor for _, tensor in filled(parameter_slots(trainer)))
            stack.callback(lambda: gradients.accumulate() if rerun.kept else SavedState([saved, gradients]).restore())
            stack.enter_context(replaced(trainer, "callbacks", []))
            stack.enter_context(replaced(trainer.strategy, "backward", rerun.backward))
            stack.enter_context(replaced(trainer.strategy, "optimizer_step", rerun.optimizer_step))
            for optimizer in filter(takes_step_hooks, trainer.optimizers):
                for stepped in with_base(optimizer):
                    stack.enter_context(stepped.register_step_pre_hook(partial(rerun.raw_step, optimizer)))
            stack.enter_context(torch.enable_grad())
            yield rerun

    @contextmanager
    def training(self, set_lrs: Callable[[], None] | None) -> Iterator[Training]:
        """Likewise for real updates, which the optimizers' own hooks do not hear of."""
        optimizers = [inner for outer in self.trainer.optimizers for inner in with_inner(outer)]
        with ExitStack() as stack:
            stack.callback(SavedAttributes(optimizers).restore)
            for optimizer in optimizers:
                stack.enter_context(without_step_hooks(optimizer))
            training = Training(self.trainer, self.mode, self.ranks, set_lrs, same_passes=self.needs_lockstep())
            yield stack.enter_context(self.running(training, together=self.ranks if self.ranks.several else None))

    def _save(self, rerun: Rerun) -> SavedState:
        trainer, module = self.trainer, self.trainer.lightning_module
        records, buffers = SavedRecords(trainer), SavedBuffers(module)
        records.follow(find_metrics(trainer))
        records.save()
        buffers.survey(self.frozen.to_undo_a_replay())
        buffers.save()
        rerun.buffers = buffers.checked
        schedulers = [SavedScheduler(config.scheduler) for config in self.mode.own_schedulers]
        private_updates = map(save_for_update, private_optimizers(trainer))
        shards = [] if self.untrained_shards is None else self.untrained_shards.save()
        return SavedState([records, buffers, *schedulers, SavedAttributes(module.modules()), *private_updates, *shards])


@contextmanager
def _noting(failures: list[bool]) -> Iterator[None]:
    """If the replay itself fails, add whether that was for lack of memory."""
    try:
        yield
    except CannotRerun as error:
        failures.append(error.out_of_memory)
    except Exception as error:  # in the copies that were made for it
        if not is_out_of_memory(error):
            raise
        failures.append(True)
