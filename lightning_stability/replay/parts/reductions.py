"""How the values that a step gives for the micro-batches of a batch combine into those for the whole."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lightning_stability.compat.logs import LogCall
from lightning_stability.replay.parts.divisors import DECLARED, ScalarOp, Site
from lightning_stability.state.writes import Write
from lightning_stability.tensors.tree import children, is_container, rebuilt

Path = tuple[Any, ...]
LOSS: Path = ("output", "loss")
GRADIENT: Path = ("gradient",)
_OVER_PARTS: dict[str, Callable[[Tensor, int], Tensor]] = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}
_WORDS = (str, bytes, torch.device)
_DEEPEST, _MOST_ITEMS = 8, 64  # a longer list has an item for each row, or each token


@dataclass(frozen=True)
class Reduction:
    """One way to combine.

    Attributes:
        kind: Under ``each``, a list's items go by reductions of their own.
        site: Of a mean, the operation whose divisor weighs each micro-batch; ``None`` for its rows.
        per_row: That divisor for a usual row. Of what is joined, 1 if each row has one entry, and otherwise 0.
        dimension: Along which they are joined.
    """

    kind: Literal["mean", "sum", "max", "min", "joined", "each"] = "mean"
    site: Site | None = None
    per_row: float = field(default=1.0, compare=False)
    dimension: int = 0


@dataclass
class Reductions:
    """How each value combines, by its path.

    Attributes:
        misses: For the values that follow no reduction, the relative error of the one that they are combined by.
        guessed: Those that had to be combined without having been measured.
        noisy: Two runs on the same rows have differed.
    """

    known: dict[Path, Reduction] = field(default_factory=dict)
    misses: dict[Path, float] = field(default_factory=dict)
    guessed: set[Path] = field(default_factory=set)
    noisy: bool = False

    def kinds_under(self, path: Path) -> set[str]:
        return {str(reduction.kind) for inner, reduction in self.known.items() if inner[: len(path)] == path} - {"each"}

    def fail_under(self, path: Path) -> bool:
        return any(inner[: len(path)] == path for inner in self.misses)

    def hold_under(self, path: Path) -> bool:
        return not self.fail_under(path) and not any(inner[: len(path)] == path for inner in self.guessed)


@dataclass
class Part:
    """One run of a step on some rows.

    Attributes:
        values: Its ``"output"``; and what it has logged, as ``"logs"`` and ``"batch_sizes"``.
        logs: The calls that are yet to be made, by their name and their number among those of that name.
    """

    rows: int
    values: dict[str, Any]
    logs: dict[tuple[str, int], LogCall]
    scalar_ops: dict[Site, ScalarOp]
    writes: list[Write]

    @property
    def loss(self) -> Tensor | None:
        loss = output.get("loss") if isinstance(output := self.values["output"], dict) else None
        return loss if isinstance(loss, Tensor) else None

    def terms(self) -> list[Site]:
        """Its scalar operations that gave something. A zero, as for an absent class, obeys any reduction."""
        return [site for site, found in self.scalar_ops.items() if found.result != 0]

    def drop_graphs(self) -> None:
        """A backward pass frees neither their nodes, nor what a value outside the loss has saved."""
        self.values = _detached(self.values)
        self.logs = {key: call._replace(value=_detached(call.value)) for key, call in self.logs.items()}
        for write in self.writes:
            write.after = _detached(write.after)

    def weight(self, reduction: Reduction, value: Any) -> float:
        if reduction.site is None:
            return self.rows
        if (divisor := self.divisor_at(reduction.site, value)) is not None:
            return divisor
        # The step has taken another way here; or it had nothing to average, and put a zero in its place.
        return self.rows * reduction.per_row * bool(torch.as_tensor(value).any())

    def divisor_at(self, site: Site, value: Any) -> float | None:
        """In a loop, as over the classes that are present, it is that of the turn which gave this value."""
        source = self._source(value)
        op = self.scalar_ops.get(source if source is not None and source[:2] == site[:2] else site)
        return None if op is None else op.divisor

    def guess(self, value: Any) -> Reduction:
        """The reduction of the last operation that gave this very number."""
        if (site := self._source(value) or (DECLARED if DECLARED in self.scalar_ops else None)) is None:
            return Reduction()
        divisor = self.scalar_ops[site].divisor
        return Reduction("sum") if divisor is None else Reduction("mean", site, divisor / self.rows)

    def is_plain_to_see(self, value: Any) -> bool:
        """Whether that guess can be relied on."""
        if (site := self._source(value)) is None:
            return DECLARED in self.scalar_ops
        return not (found := self.scalar_ops[site]).plain or found.divisor == self.rows

    def _source(self, value: Any) -> Site | None:
        """The mean of one row equals its sum, so only the very tensor is taken for a sum."""
        with suppress(TypeError, ValueError, RuntimeError):  # it is no one number
            number = float(torch.as_tensor(value).detach())
            for site, found in reversed(self.scalar_ops.items()):
                itself = isinstance(value, Tensor) and value.data_ptr() == found.given.data_ptr()
                if float(found.result) == number and (itself or (number and found.divisor is not None)):
                    return site
        return None


def _detached(value: Any, depth: int = 0) -> Any:
    if isinstance(value, Tensor):
        return value.detach() if value.requires_grad else value
    if not is_container(type(value)) or depth >= _DEEPEST:
        return value
    parts = {key: (item, _detached(item, depth + 1)) for key, _, item in children(value, "")}
    changed = any(old is not new for old, new in parts.values())
    return rebuilt(value, {key: new for key, (_, new) in parts.items()}) if changed else value


def declared_reductions(passes: Sequence[Part]) -> dict[Path, Reduction]:
    """What the arguments of ``self.log`` suggest, for values that have not been measured."""
    reductions: dict[Path, Reduction] = {}
    last = {key: run for run in passes for key in run.logs}
    for key, run in last.items():
        reduce_fx = (call := run.logs[key]).options["reduce_fx"]
        kind: Any = getattr(reduce_fx, "__name__", reduce_fx)
        if kind in ("sum", "max", "min") and run.guess(call.value) == Reduction():
            reductions["logs", key] = Reduction(kind)
        own = run.guess(call.value).site
        counts = [run.rows] if own is None else [run.rows, run.scalar_ops[own].divisor]
        sizes = [each.values["batch_sizes"][key] for each in passes if key in each.logs]
        if any(size != sizes[0] for size in sizes) or sizes[-1] in counts:  # or else it is a setting
            reductions["batch_sizes", key] = Reduction("sum")
    return reductions


def is_numeric(value: object) -> bool:
    return isinstance(value, Tensor | Real) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")


def parts_of(value: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """It and all that is in it."""
    yield path, value
    if is_container(type(value)) and len(path) < _DEEPEST:
        for key, _, item in islice(children(value, ""), _MOST_ITEMS if type(value) is list else None):
            yield from parts_of(item, (*path, key))


def merge(reductions: Reductions, given: Sequence[tuple[Part, Any]], path: Path = ()) -> Any:
    """What the whole batch would have given, from what each pass gave. What cannot be combined is the first's."""
    given = [(run, value) for run, value in given if value is not None]
    if len(given := [pair for pair in given if type(pair[1]) is not list or pair[1]] or given[:1]) < 2:
        return given[0][1] if given else None
    reduction, first = reductions.known.get(path), given[0][1]
    if all(is_numeric(value) for _, value in given):
        if reduction is None:
            by_row = getattr(first, "ndim", 0) and all(len(value) == run.rows for run, value in given)
            reduction = Reduction("joined") if by_row else _guess(reductions, given, path)
        elif reduction.kind == "joined" and reduction.per_row and not _go_by_rows(given, reduction.dimension):
            reductions.guessed.add(path)  # the measured parts were too small to tell, as for `x[:4]`
        return like(first, combine(reduction, given))
    if all(isinstance(value, set) for _, value in given):
        return set().union(*(value for _, value in given))
    if not all(type(value) is type(first) for _, value in given) or not is_container(type(first)):
        if not all(value is first or (isinstance(value, _WORDS) and value == first) for _, value in given):
            reductions.guessed.add(path)
        return first
    if type(first) in (list, tuple):
        by_row = all(len(value) == run.rows for run, value in given) or len({len(value) for _, value in given}) > 1
        if reduction is None and not by_row:
            reductions.guessed.update([path] * (path[:1] == ("writes",)))  # each may as well have added one sample's
        if reduction.kind == "joined" if reduction else by_row:
            return type(first)(chain.from_iterable(value for _, value in given))
    if len(path) >= _DEEPEST:
        return first
    tables = [(run, {key: item for key, _, item in children(value, "")}) for run, value in given]
    keys = dict.fromkeys(key for _, table in tables for key in table)
    merged = {key: merge(reductions, [(run, table.get(key)) for run, table in tables], (*path, key)) for key in keys}
    return rebuilt(first, merged)


def _guess(reductions: Reductions, given: Sequence[tuple[Part, Any]], path: Path) -> Reduction:
    """For a value that has not been measured. A bad row's NaN does not show how it was made, and stays NaN anyway.

    But single rows may all give NaN where their batch would not, as for a variance.
    """
    telling = [(run, value) for run, value in given if not as_tensor(value).isnan().all()]
    are_plain = all(run.is_plain_to_see(value) or not as_tensor(value).any() for run, value in telling)
    if not (are_plain and (telling or given[0][0].rows > 1)):
        reductions.guessed.add(path)
    run, value = (telling or given)[0]
    return run.guess(value)


def _go_by_rows(given: Sequence[tuple[Part, Any]], dimension: int) -> bool:
    return all(run.rows == 1 or as_tensor(value).shape[dimension:][:1] == (run.rows,) for run, value in given)


def combine(reduction: Reduction, given: Sequence[tuple[Part, Any]]) -> Tensor:
    first = given[0][1]
    if reduction.kind == "mean" and isinstance(first, Tensor) and all(each is first for _, each in given):
        return first.detach()
    tensors = [as_tensor(value) for _, value in given]
    tensors = [tensor.to(tensors[0].device) for tensor in tensors]
    if reduction.kind == "joined" or len({tensor.shape for tensor in tensors}) > 1:
        return _joined([torch.atleast_1d(tensor) for tensor in tensors], reduction.dimension)
    stacked = torch.stack(tensors)
    if reduction.kind != "mean":
        return _OVER_PARTS[reduction.kind](stacked, 0)
    weights = [run.weight(reduction, value) for run, value in given]
    if any(weights) and bool((stacked == stacked[0]).all()):  # a constant stays exact, and of its type
        return tensors[0]
    wide = stacked.to(torch.promote_types(stacked.dtype, torch.float32))
    mean = sum((weight * part for weight, part in zip(weights, wide, strict=True) if weight), 0 * wide[0].nan_to_num())
    mean = mean / sum(weights) if any(weights) else wide.mean(0)
    return mean.to(stacked.dtype) if stacked.is_floating_point() else mean


def as_tensor(value: Any) -> Tensor:
    return value.detach() if isinstance(value, Tensor) else torch.as_tensor(np.array(value), device="cpu")


def like(first: Any, tensor: Tensor) -> Any:
    return tensor if isinstance(first, Tensor) else tensor.numpy() if isinstance(first, np.ndarray) else tensor.item()


def _joined(tensors: list[Tensor], dimension: int) -> Tensor:
    """Micro-batches that are padded to lengths of their own are padded further, with zeros."""
    if len({tensor.ndim for tensor in tensors}) > 1:  # `squeeze` has taken the dimension of a single row
        most = max(tensor.ndim for tensor in tensors)
        tensors = [tensor if tensor.ndim == most else tensor.unsqueeze(dimension) for tensor in tensors]
    widest = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]

    def padded(tensor: Tensor) -> Tensor:
        missing = [(widest[d] - size) * (d != dimension) for d, size in enumerate(tensor.shape)]
        after = [end for each in reversed(missing) for end in (0, each)]
        return torch.nn.functional.pad(tensor, after) if any(missing) else tensor

    return torch.cat([padded(tensor) for tensor in tensors], dimension)
