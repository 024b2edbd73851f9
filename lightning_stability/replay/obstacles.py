"""State that could not be put back after a step, and that therefore keeps it from being run again."""

import weakref
from collections.abc import Callable, Iterator

from torch import Tensor

from lightning_stability.compat.pytorch import version_of
from lightning_stability.state.attributes import held_iterator, uncopied_tensors
from lightning_stability.state.inventory import Training
from lightning_stability.state.writes import SMALL, copy_of
from lightning_stability.tensors.tree import tensors_in
from lightning_stability.tensors.values import differ


class Obstacles:
    """Each is named once on the console, when it first gets in the way. Ranks may differ in what they find."""

    def __init__(self, training: Training, mention: Callable[[str, str], None]) -> None:
        self._training, self._mention = training, mention
        large = uncopied_tensors(training.lightning_module)
        self._large = [(name, weakref.ref(tensor), version_of(tensor)) for name, tensor in large.items()]
        self._tables = {name: copy_of(tensor) for name, tensor in self._outside_the_state() if tensor.numel() <= SMALL}

    def prevent_replays(self) -> bool:
        """Whether training writes to a tensor that is too large to copy."""
        for name, held, version in self._large:
            if (tensor := held()) is not None and version_of(tensor) != version:
                self._mention(name, f"No batch is replayed, since {name} is written to and is too large to copy.")
                return True
        return False

    def prevent_trials(self) -> bool:
        """They make many steps from an earlier snapshot, so iterators and all of an optimizer's state matter too."""
        if name := held_iterator(self._training.lightning_module):
            self._mention(name, f"No learning rate is tried, since the iterator {name} could not be rewound.")
            return True
        for name, tensor in self._outside_the_state():
            if name not in self._tables or differ(copy_of(tensor), self._tables[name]):  # or else it is a constant
                self._mention("optimizer", f"No learning rate is tried, since no snapshot holds {name}.")
                return True
        return self.prevent_replays()

    def _outside_the_state(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors that optimizers keep for themselves, such as the slow weights of some Lookaheads."""
        for optimizer in self._training.optimizers:
            in_state = set(map(id, tensors_in(dict(optimizer.state))))
            for key in vars(optimizer).keys() - {"state", "param_groups", "defaults"}:
                for number, tensor in enumerate(tensors_in(vars(optimizer)[key])):
                    if tensor.is_floating_point() and not tensor.requires_grad and id(tensor) not in in_state:
                        yield f"{type(optimizer).__name__}.{key}[{number}]", tensor
