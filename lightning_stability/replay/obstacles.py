"""State that could not be put back after a step, and that therefore keeps it from being run again."""

from collections.abc import Callable, Iterator

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_stability.compat.pytorch import version_of
from lightning_stability.state.attributes import uncopied_tensors
from lightning_stability.state.inventory import Training
from lightning_stability.state.reach import IN_TRAINING, stream_used_by
from lightning_stability.state.writes import SMALL, copy_of
from lightning_stability.tensors.subclasses import plain_parts
from lightning_stability.tensors.tree import survey
from lightning_stability.tensors.values import differ


class Obstacles:
    """Each is named once on the console, when it first gets in the way. Ranks may differ in what they find."""

    def __init__(self, training: Training, mention: Callable[[str, str], None]) -> None:
        self._training, self._mention = training, mention
        large = uncopied_tensors(training.lightning_module)
        self._versions = WeakIdKeyDictionary({tensor: version_of(tensor) for _, tensor in large})
        small = ((name, tensor) for name, tensor in self._outside_the_state() if tensor.numel() <= SMALL)
        self._tables = {name: copy_of(tensor) for name, tensor in small}

    def prevent_replays(self) -> bool:
        """Whether training uses an iterator or a file, or writes to a tensor that is too large to copy."""
        if stream := stream_used_by(self._training.lightning_module, IN_TRAINING):
            remedy = "Use it in on_train_batch_start or on_train_batch_end, which run only once."
            self._mention(stream, f"No batch is replayed or split, since {stream} could not be rewound. {remedy}")
            return True
        for name, tensor in uncopied_tensors(self._training.lightning_module):
            if version_of(tensor) != self._versions.get(tensor, 0):
                self._mention(name, f"No batch is replayed, since {name} is written to and is too large to copy.")
                return True
        return False

    def prevent_trials(self) -> bool:
        """They make many steps from an earlier snapshot, so all of an optimizer's state matters too."""
        for name, tensor in self._outside_the_state():
            if name not in self._tables or differ(copy_of(tensor), self._tables[name]):  # or else it is a constant
                self._mention("optimizer", f"No learning rate is tried, since no snapshot holds {name}.")
                return True
        return self.prevent_replays()

    def _outside_the_state(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors that optimizers keep for themselves, such as the slow weights of some Lookaheads."""
        for optimizer in self._training.optimizers:
            in_state = {id(tensor) for state in optimizer.state.values() for _, tensor in _tensors(state, "")}
            for key in vars(optimizer).keys() - {"state", "param_groups", "defaults"}:
                for name, tensor in _tensors(vars(optimizer)[key], f"{type(optimizer).__name__}.{key}"):
                    if tensor.is_floating_point() and not tensor.requires_grad and id(tensor) not in in_state:
                        yield from ((f"{name}.{n}" if n else name, part) for n, part in enumerate(plain_parts(tensor)))


def _tensors(value: object, path: str) -> list[tuple[str, Tensor]]:
    return survey(value, path, lambda kind: issubclass(kind, Tensor)).found
