"""The one way to make a smaller batch, and what proves it right.

In order of trust: the module says how; torch's default collate function made the batch, and no hook has touched it;
its samples are loaded, collated and transferred again. A trial cut comes last, and has no proof until it is measured.

Measuring needs replays, room for two rows and an unsharded model. It allows for rounding, which on a GPU is 2% of the
gradient, or 25% in 16 bits. It fails for a loss that compares samples, and for a step that draws random numbers other
than for dropout. No row is dropped from a measured batch that has met a transfer hook, that holds a number or tensor
which is not per row, or whose rows could be time steps.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_stability.compat.batch_hooks import (
    has_batch_hooks,
    has_start_hooks,
    has_transfer_hooks,
    stacks_by_default,
)
from lightning_stability.compat.graphs import sizes_and_versions
from lightning_stability.compat.loop import to_device
from lightning_stability.incidents.bad_samples import BadSample
from lightning_stability.replay.naming import samples_at, samples_of
from lightning_stability.replay.samples import Draw
from lightning_stability.replay.transfer import transferring_again
from lightning_stability.state.saved import save_random_streams
from lightning_stability.tensors.batches import row_count, row_names
from lightning_stability.tensors.devices import is_out_of_memory
from lightning_stability.tensors.rows import (
    CannotCut,
    TrialCut,
    cut_stacked,
    nonfinite_fields,
    rows_in,
    with_own_tensors,
)
from lightning_stability.tensors.tree import Tree, as_container
from lightning_stability.tensors.values import differ
from lightning_stability.util.quoting import in_words


@dataclass(frozen=True)
class Subsets:
    """One way to make smaller batches of a batch, as the step gets it.

    Attributes:
        count: The batch's rows.
        of: Makes the batch of some of them, or raises ``CannotCut``.
        samples: Takes rows, a split and a cause, and gives the samples that an index or a name tells.
        data: The batch, if the rows are its own. Otherwise they are its samples, as they were drawn.
        proven: It is right without a measurement.
        may_drop: Rows may be left out, since nothing that stays can have been made from them, as by a mixing hook.
        with_shuffled_columns: Like ``of``, for a trial cut whose samples could be along the second dimension.
    """

    count: int
    of: Callable[[Sequence[int]], Any]
    samples: Callable[[Sequence[int], str, str], list[BadSample]]
    data: Any = None
    proven: bool = True
    may_drop: bool = True
    with_shuffled_columns: Callable[[Sequence[int]], Any] | None = None

    @property
    def collated(self) -> bool:
        return self.data is None

    def other_than(self, rows: Iterable[int]) -> list[int]:
        return sorted(set(range(self.count)).difference(rows))

    def nonfinite_rows(self, *, masks_too: bool = False) -> list[int]:
        fields = partial(nonfinite_fields, masks_too=masks_too)
        if self.collated:
            return [row for row in range(self.count) if fields(as_container(self.of([row])), None)]
        return rows_in(fields(as_container(self.data), self.count))


class Source:
    """How the batches of one loader reach the step.

    Args:
        loader: The number of a validation loader; ``None`` in training.

    Attributes:
        watches: The user has a hook at the start of a training batch, which is not yet known to change any.
        hooked: The user's code may change a batch between the loader and the step.
        attributes: The module's own, if the user has hooks between two training batches that may assign to them.
    """

    def __init__(self, trainer: Trainer, loader: int | None = None) -> None:
        self._trainer, self._loader, self._transformed = trainer, loader, has_transfer_hooks(trainer)
        self.watches = loader is None and has_start_hooks(trainer, "train")
        # In validation they are taken to, since tensors keep no count of their writes there.
        self._edited = loader is not None and has_start_hooks(trainer, "validation")
        self.hooked = self._edited or self._transformed
        self.attributes = vars(trainer.lightning_module) if self._transformed or has_batch_hooks(trainer) else {}
        self._arrived: tuple[Tree, list[int]] | None = None

    def before_hooks(self, data: Any) -> None:
        tree = Tree(data)
        self._arrived = tree, sizes_and_versions(tree.tensors)[1]

    def after_hooks(self, data: Any) -> None:
        if self._arrived is not None:
            (tree, versions), self._arrived = self._arrived, None
            self._edited = sizes_and_versions(tree.tensors)[1] != versions or not tree.holds_the_same_as(Tree(data))
            self.watches, self.hooked = not self._edited, self._edited or self._transformed

    @property
    def stacked(self) -> bool:
        """Whether the step gets just what torch's default collate function made."""
        return not self.hooked and stacks_by_default(self._trainer, self._loader)

    def ways(self, data: Any, draw: Draw | None) -> Iterator[Subsets]:
        """Those that are worth a search for bad rows. A fault of a random augmentation may be in this draw alone."""
        cut = self.cut(data, draw)
        if cut is None or not cut.proven:
            collated = self.collated(data, draw)
            if collated is not None:
                yield collated
                if cut is None or _gives(collated, data):
                    return
        if cut is not None and cut.may_drop:
            yield cut

    def proven(self, data: Any, draw: Draw | None) -> Subsets | None:
        return way if (way := next(self.ways(data, draw), None)) is not None and way.proven else None

    def cut(self, data: Any, draw: Draw | None) -> Subsets | None:
        """From the batch itself."""
        module: Any = self._trainer.lightning_module
        subsets = partial(Subsets, samples=partial(samples_of, data, draw), data=data)
        if hasattr(module, "stability_select"):
            return subsets(module.stability_rows(data), lambda rows: module.stability_select(_copy(data), list(rows)))
        with suppress(CannotCut):
            if self.stacked and (tensors := Tree(data).tensors) and tensors[0].ndim:
                cut_stacked(data, count := len(tensors[0]), [0])
                return subsets(count, partial(cut_stacked, data, count))
        with suppress(CannotCut):
            if count := row_count(data, _keys(draw)) or 0:
                cut = TrialCut(data, count)
                may_drop, shuffled = not (cut.shares or self._transformed), cut.with_shuffled_columns()
                return subsets(count, cut, proven=False, may_drop=may_drop, with_shuffled_columns=shuffled)
        return None

    def collated(self, data: Any, draw: Draw | None) -> Subsets | None:
        """From its samples. Hooks at the start of a batch cannot be run again, so they must have left it as it was."""
        if draw is None or not (keys := _keys(draw)):
            return None
        trainer, loader = self._trainer, draw.loader

        def of(rows: Sequence[int]) -> Any:
            def make() -> Any:
                with _users_code(trainer):
                    batch = loader.collate_fn([_copy(samples[row]) for row in rows])
                    return to_device(trainer, batch, self._loader or 0)

            return transferring_again(trainer, make) if self._transformed else make()

        def named(rows: Sequence[int], split: str, cause: str) -> list[BadSample]:
            found = zip(samples_at(loader, split, [(keys[row], cause) for row in rows]), rows, strict=False)
            return [replace(sample, name=row_names([[samples[row]]], 1).get(0)) for sample, row in found]

        try:
            with _users_code(trainer):  # a dataset may be readable only in its workers
                samples = loader.samples(keys)
        except CannotCut:
            return None
        subsets = Subsets(len(keys), of, named)
        return subsets if not self._edited or _gives(subsets, data) else None


@contextmanager
def unless_it_cannot_be_cut() -> Iterator[None]:
    """Leave the block if there is no way to make a smaller batch, or no room for one."""
    try:
        yield
    except Exception as error:
        if not (isinstance(error, CannotCut) or is_out_of_memory(error)):
            raise


def _keys(draw: Draw | None) -> Any:
    return draw.keys() if draw is not None and draw.loader.batches else None


def _copy(value: Any) -> Any:
    return with_own_tensors(Tree(value).build(own_classes=True))


def _gives(subsets: Subsets, data: Any) -> bool:
    """Whether all its rows make this very batch."""
    try:
        ours, theirs = Tree(subsets.of(range(subsets.count))).tensors, Tree(data).tensors
    except CannotCut:
        return False
    return len(ours) == len(theirs) and not any(map(_differ, ours, theirs))


def _differ(one: Tensor, other: Tensor) -> bool:
    return one.is_nested or other.is_nested or differ(one.to_dense(), other.to_dense())


@contextmanager
def _users_code(trainer: Trainer) -> Iterator[None]:
    """It leaves the random streams as they were, and its failure only means that this way is closed."""
    streams = save_random_streams(trainer.strategy.root_device)
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise CannotCut(f"making a smaller batch raised {in_words(error)}") from None
    finally:
        streams.restore()
