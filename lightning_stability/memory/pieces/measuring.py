"""Finding the law of each value that a step gives, by comparing some rows with two parts of them.

A loss that follows no law, as contrastive and Dice losses do not, is combined by the nearest. One that misses a law by
less than the tolerance passes for it, with no alert. If no two rows fit together, nothing can be measured: a value then
goes by the operation that made it or by its ``reduce_fx``, or else is averaged.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_stability.compat.patching import replaced
from lightning_stability.compat.pytorch import BATCH_NORMS, DROPOUTS
from lightning_stability.memory.pieces.divisors import Site
from lightning_stability.memory.pieces.laws import (
    LOSS,
    Law,
    Pass,
    Path,
    as_tensor,
    combine,
    declared_laws,
    is_numeric,
    parts_of,
)

MOST_ROWS = 32  # of a group; more would cost time and tell no more
_ENOUGH_ROWS, _MOST_GROUPS = 16, 4  # in a small group several laws may hold by chance, so others follow
_LARGEST = 2**16  # elements of a value that is compared
_REPEATS = 8  # of a step that draws random numbers, to know its noise
_ROUNDING = 1e-6  # relative; laws that differ by less are told apart by which is likelier
_LIKELY, _CERTAIN = 3, 6  # standard errors within which a law is taken, and past which it is said to fail
_CLEARLY = 4  # times nearer than the likelier law must another be, to take its place
_ROWS, _SUM = Law(), Law("sum")


class _Trial(NamedTuple):
    whole: tuple[Pass, Any]
    parts: list[tuple[Pass, Any]]


@dataclass
class _Evidence:
    """On one value: the law of the very operation that gives it, and the worst that each law has missed by."""

    own: Law = _ROWS
    misses: dict[Law, float] = field(default_factory=dict)


@dataclass
class Measured:
    """The ``laws``, and the values that follow none and are combined by the nearest."""

    laws: dict[Path, Law] = field(default_factory=dict)
    inexact: set[Path] = field(default_factory=set)
    evidence: dict[Path, _Evidence] = field(default_factory=dict)

    def uneven_sites(self) -> set[Site]:
        """The reductions whose divisors are needed, since they do not go by rows."""
        uneven = (path for path, known in self.evidence.items() if known.misses.get(_ROWS, 0.0) > _ROUNDING)
        return {site for path in uneven if (site := self.laws[path].site) is not None}


@contextmanager
def without_batch_effects(module: nn.Module) -> Iterator[None]:
    """Dropout would blur the comparison, and BatchNorm is known to tie rows together."""
    with ExitStack() as stack:
        for part in module.modules():
            if isinstance(part, (*BATCH_NORMS, *DROPOUTS, nn.RNNBase, nn.MultiheadAttention)):
                stack.enter_context(replaced(part, "training", False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # or each new shape and mode is compiled
        yield


def measure(run: Callable[[list[int]], Pass], count: int, piece: int, known: Measured, tolerance: float) -> None:
    """Add to what is ``known``, from groups of ``piece`` rows out of ``count``.

    Groups are spread, as a batch may be sorted by length. Their parts are uneven, so that a mean shows its weights.
    """
    cut, stride = max(min(2, piece // 2), piece // 4), count // piece
    firsts = range(min(stride, _MOST_GROUPS, math.ceil(_ENOUGH_ROWS / piece)))
    groups = [[start + row * count // piece for row in range(piece)] for start in firsts]

    def compare(rows: list[int]) -> list[tuple[Pass, dict[Path, Any]]]:
        return [(each, dict(parts_of(each.values))) for each in map(run, (rows, rows[:cut], rows[cut:]))]

    rounds = list(map(compare, groups))
    again, first = dict(parts_of(run(groups[0]).values)), rounds[0][0][1]
    numbers = (path for path, value in first.items() if _is_comparable(value) and path in again)
    noisy = {path for path in numbers if not _is_close(first[path], again[path])}
    rounds += [compare(groups[number % len(groups)]) for number in range(len(groups), _REPEATS if noisy else 0)]
    declared = declared_laws([rounds[0][0][0]])
    for path in first:
        found = [[(each, values.get(path)) for each, values in passes] for passes in rounds]
        trials = [_Trial(whole, [part for part in parts if part[1] is not None]) for whole, *parts in found]
        trials = [trial for trial in trials if trial.whole[1] is not None and trial.parts]
        if trials and (joined := _joining(trials[0])) is not None:
            known.laws[path] = joined
        elif weighed := list(filter(_can_be_weighed, trials)):
            evidence = known.evidence.setdefault(path, _Evidence(declared.get(path, _ROWS)))
            known.laws[path], exact = _choose(weighed, evidence, tolerance, noisy=path in noisy, loss=path == LOSS)
            known.inexact |= set() if exact else {path}
        elif trials and type(trials[0].whole[1]) in (list, tuple):
            known.laws[path] = _ROWS  # each of its items goes by its own


def _is_comparable(value: Any) -> bool:
    return is_numeric(value) and as_tensor(value).numel() <= _LARGEST and not as_tensor(value).is_complex()


def _on_host(value: Any) -> Tensor:
    return as_tensor(value).to_dense().cpu().double()


def _is_close(one: Any, other: Any) -> bool:
    if not is_numeric(other) or (one := _on_host(one)).shape != (other := _on_host(other)).shape:
        return False
    return torch.allclose(one, other, rtol=1e-4, atol=1e-6, equal_nan=True)


def _shape(value: Any) -> tuple[int, ...]:
    return (len(value),) if type(value) in (list, tuple) else tuple(getattr(value, "shape", ()))


def _joining(trial: _Trial) -> Law | None:
    """If the parts' lengths along some dimension add up to the whole's."""
    whole, parts = _shape(trial.whole[1]), [_shape(value) for _, value in trial.parts]
    if len(parts) < 2 or any(len(part) != len(whole) for part in parts):
        return None
    adds_up = (d for d, size in enumerate(whole) if size and size == sum(part[d] for part in parts))
    return next((Law("joined", dimension=dimension) for dimension in adds_up), None)


def _can_be_weighed(trial: _Trial) -> bool:
    values = [value for _, value in (trial.whole, *trial.parts)]
    alike = all(map(_is_comparable, values)) and len(set(map(_shape, values))) == 1
    numbers = list(map(_on_host, values)) if alike else []
    return all(each.isfinite().all() for each in numbers) and any(each.any() for each in numbers)  # zeros obey any law


def _choose(
    trials: Sequence[_Trial], evidence: _Evidence, tolerance: float, *, noisy: bool, loss: bool
) -> tuple[Law, bool]:
    """The likeliest law that has always held; or else the nearer of a mean and a sum, and False."""
    wholes = [trial.whole for trial in trials]
    evidence.own = next((law for run, value in wholes if (law := run.guess(value)) != _ROWS), evidence.own)
    laws = [evidence.own, _ROWS, _SUM]
    if not noisy:  # noise would let any of the far-fetched ones through
        found = [(site, each.divisor, run.rows) for run, _ in wholes for site, each in reversed(run.reductions.items())]
        others = [Law("mean", site, divisor / rows) for site, divisor, rows in found if divisor]
        laws[2:] = [*others, *evidence.misses, _SUM, *([] if loss else [Law("max"), Law("min")])]
    noise = dict.fromkeys(laws, 0.0)
    for law in noise:
        errors = torch.stack([_error(law, trial) for trial in trials])
        if noisy and len(trials) > 1:
            evidence.misses[law], noise[law] = float(errors.mean()), float(errors.std()) / math.sqrt(len(trials))
        else:
            evidence.misses[law] = max(evidence.misses.get(law, 0.0), float(errors.abs().max()))
    misses = {law: abs(evidence.misses[law]) for law in noise}
    near = min(tolerance, _CLEARLY * min(misses.values()) + _ROUNDING)
    if holds := [law for law, miss in misses.items() if miss - _LIKELY * noise[law] <= near]:
        return holds[0], True
    mean = next(law for law in misses if law.kind == "mean")
    law = _SUM if _CLEARLY * misses[_SUM] <= misses[mean] else mean
    return law, misses[law] - _CERTAIN * noise[law] <= tolerance


def _error(law: Law, trial: _Trial) -> Tensor:
    """Relative to the largest value. That of a single number keeps its sign, so that noise averages out."""
    whole, parts = _on_host(trial.whole[1]), [(run, _on_host(value)) for run, value in trial.parts]
    error = (whole - combine(law, parts)) / (max(float(x.norm()) for x in (whole, *(x for _, x in parts))) or 1.0)
    return error.sum() if error.numel() == 1 else error.norm()
