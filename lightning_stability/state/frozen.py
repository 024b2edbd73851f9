"""Finding the parameters that a step itself writes to: a teacher's weights, registered or not, or a codebook.

Writes through ``.data`` leave no mark on a tensor, and a frozen model is too large to copy. So it is fingerprinted.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext

from torch import Tensor

from lightning_stability.compat.optimization import Optimization
from lightning_stability.compat.pytorch import version_of
from lightning_stability.state.inventory import (
    Slot,
    Training,
    average_slots,
    filled,
    parameter_slots,
    private_optimizers,
)
from lightning_stability.state.writes import WritesUndone
from lightning_stability.tensors.fingerprints import bit_sum
from lightning_stability.tensors.norms import host_norms, parameters_of, read
from lightning_stability.tensors.values import is_ordinary

_SMALL = 2**16  # elements; cheap enough to copy on suspicion
_REPEATS_WATCHED = 3  # in a row that move no trained weight; each costs two passes over them
_ROUNDING = 1e-6  # of a weight's norm, as when noise is added and taken away again


class FrozenWeights:
    """Looks before a step now and then, and after that same step, which tells the step's writes from a hook's."""

    def __init__(self, training: Training, mode: Optimization, *, enabled: bool) -> None:
        self._training = training
        self._mode = mode  # by hand, not every update is seen
        self._enabled = enabled
        self._frozen: list[tuple[Slot, Tensor]] = []
        self._fingerprints: dict[str, tuple[int, int, float]] = {}
        self._restless: set[str] = set()  # have changed at any time
        self._written: set[str] = set()  # by a step
        self._trained: set[int] = set()
        self._moved: dict[str, Slot] = {}  # trained ones that the step itself moves
        self._quiet_repeats = 0
        self._surveys = self._reported = 0  # the latter counts the written ones that `after_step` has told of
        self.watching = self.has_unsaved_writes = False  # the latter: a moved weight is known since the last survey

    def survey(self) -> None:
        """Just before a step."""
        self._surveys += 1
        self.watching = self.has_unsaved_writes = False
        self._look()
        self.watching = bool(self._frozen)

    def after_step(self) -> bool:
        """Return whether it has written to any that was not known for that."""
        self._look()
        found_more = len(self._written) > self._reported
        self.watching, self._reported = False, len(self._written)
        return found_more or self.has_unsaved_writes

    def watch_for_writes(self) -> Callable[[], list[str]]:
        """Inside a step. The result names those that have been written to since, and that ``to_undo_steps`` lacked."""
        known = {slot.name for slot in self.to_undo_steps()}
        self._look()
        self.watching = bool(self._frozen)

        def unsaved() -> list[str]:
            self._look()
            return [slot.name for slot in self.to_undo_steps() if slot.name not in known and slot.name in self._written]

        return unsaved

    @contextmanager
    def repeating(self) -> Iterator[list[str]]:
        """Around a step on rows that it has already seen. The result names the trained weights that it moves again.

        Decay by hand does so, and a clamp does not. That is undone, and from then on they are saved as a teacher is.
        """
        trained = self.trained() if self._quiet_repeats < _REPEATS_WATCHED else {}
        before, names = host_norms(list(trained.values())), list[str]()
        with WritesUndone(trained.values()) if trained else nullcontext() as watch:
            yield names
            after = host_norms(list(trained.values()))
        for slot, then, now in zip(trained, before, after, strict=True):
            if abs(now - then) > _ROUNDING * then and self._moved.setdefault(slot.name, slot) is slot:
                names.append(slot.name)
        self.has_unsaved_writes |= bool(names)
        self._written.update(names)
        self.watching |= bool(names)
        self._quiet_repeats = 0 if names else self._quiet_repeats + bool(watch and watch.saw_backward)

    def trained(self) -> dict[Slot, Tensor]:
        held = filled(parameter_slots(self._training), floating=True) if self._enabled else []
        return {slot: tensor for slot, tensor in held if tensor.requires_grad and is_ordinary(tensor)}

    def note_trained(self, parameters: Iterable[Tensor]) -> None:
        """These have had a gradient."""
        self._trained.update(map(id, parameters))

    def note_broken(self, names: set[str]) -> None:
        """Whatever has written to these so rarely that it was never seen, it is worth undoing."""
        self._written |= names

    def to_undo_steps(self) -> list[Slot]:
        """The slots to save before each step: those that a step has written to, and small ones that one might."""

        def suspected(slot: Slot, tensor: Tensor) -> bool:
            return tensor.numel() <= _SMALL and (
                slot.name in self._restless or (self._surveys == 1 and not tensor.requires_grad)
            )

        frozen = [slot for slot, tensor in self._frozen if slot.name in self._written or suspected(slot, tensor)]
        return self._with_moved(frozen)

    def to_undo_a_replay(self) -> list[Slot]:
        """Those, and any that have ever changed. A replay repeats a step that was made, so it writes to no others."""
        self._look()
        return self._with_moved([*self.to_undo_steps(), *(s for s, _ in self._frozen if s.name in self._restless)])

    def _with_moved(self, slots: list[Slot]) -> list[Slot]:
        return list(({slot.name: slot for slot in slots} | self._moved).values())

    def _look(self) -> None:
        self._frozen = self._find() if self._enabled else []
        sums = read([bit_sum(tensor) for _, tensor in self._frozen])
        for (slot, tensor), total in zip(self._frozen, sums, strict=True):
            fingerprint = id(tensor), version_of(tensor), total
            before, self._fingerprints[slot.name] = self._fingerprints.get(slot.name, fingerprint), fingerprint
            if self.watching and before != fingerprint:
                self._written.add(slot.name)
            if before[-1] != total or slot.name in self._written:  # not for a swap and back, as an average makes
                self._restless.add(slot.name)

    def _find(self) -> list[tuple[Slot, Tensor]]:
        """Those that no optimizer updates. A teacher may be frozen only by ``no_grad``, and be in the optimizer too."""
        training = self._training
        trainable = [p for p in parameters_of(*training.optimizers) if p.requires_grad]
        self.note_trained(p for p in trainable if self._mode.manual or p.grad is not None)
        # By hand, the module may also leave a player frozen between its turns.
        trained = self._trained if self._mode.manual else self._trained.intersection(map(id, trainable))
        slots = [*parameter_slots(training), *(slot for slot, _ in average_slots(training, callbacks=False))]
        found = [(slot, t) for slot, t in filled(slots) if id(t) not in trained and is_ordinary(t)]
        private = set(map(id, parameters_of(*private_optimizers(training)))) if found else set()
        return [(slot, tensor) for slot, tensor in found if id(tensor) not in private]
