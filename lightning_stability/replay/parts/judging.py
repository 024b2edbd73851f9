"""Choosing the reduction of each value, from rounds in which some rows were run whole and in two parts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_stability.replay.parts.divisors import Site
from lightning_stability.replay.parts.reductions import (
    GRADIENT,
    LOSS,
    Part,
    Path,
    Reduction,
    Reductions,
    as_tensor,
    combine,
    declared_reductions,
    is_numeric,
    parts_of,
)
from lightning_stability.replay.parts.writes import add_written_values, way_to_add
from lightning_stability.tensors.values import differ, is_ordinary

_NEGLIGIBLE = 1e-6  # a logged value this small may be all rounding, as the mean of normalised features is
_ROUNDING = 1e-6  # relative; reductions that differ by less are told apart by which is likelier
_HIDDEN = 10  # tolerances; a smaller change could miss its reduction by a tenth, and not show in the total
_NOISE = 0.2  # of the tolerance; two runs that differ by more have drawn random numbers
_ADDS_UP = 1e-3  # relative, for a count, to which a step may have added a little
_LIKELY, _CERTAIN = 3, 6  # standard errors within which a reduction is taken, and past which it is said to fail
_CLEARLY = 4  # times nearer than the likelier reduction must another be, to take its place
_ROWS, _SUM = Reduction(), Reduction("sum")


class Tolerance(NamedTuple):
    """Relative. Kernels round differently at different batch sizes, and a ReLU that flips changes a gradient."""

    values: float
    gradient: float

    def of(self, path: Path) -> float:
        return self.gradient if path == GRADIENT else self.values


class _Trial(NamedTuple):
    whole: tuple[Part, Any]
    parts: list[tuple[Part, Any]]


@dataclass
class _Evidence:
    """On one value: the reduction of the very operation that gives it, and the worst that each has missed by."""

    own: Reduction = _ROWS
    misses: dict[Reduction, float] = field(default_factory=dict)


@dataclass
class Measured(Reductions):
    """The reductions of one step's values, with the evidence for them, and the ``sites`` of its terms."""

    evidence: dict[Path, _Evidence] = field(default_factory=dict)
    sites: set[Site] = field(default_factory=set)

    def prove_the_cut(self, *, training: bool, matters: Callable[[str], bool] = bool) -> bool:
        """Whether the rows are shown to be independent: by the gradients, or in validation by all the values.

        A logged value counts if its name ``matters``.
        """
        if training:
            return GRADIENT in self.known and GRADIENT not in self.misses
        failing = [path for path in self.misses if path[0] != "writes" or way_to_add(path[1], self) is None]
        return bool(self.known) and not any(path[0] != "logs" or matters(path[1][0]) for path in failing)


def _values(passes: list[Part]) -> list[dict[Path, Any]]:
    add_written_values(passes)
    return [dict(parts_of(run.values)) for run in passes]


def learn(rounds: list[list[Part]], noisy: set[Path], known: Measured, tolerances: Tolerance) -> None:
    rounds = [passes for passes in rounds if passes[0].loss is None or passes[0].loss.isfinite().all()]  # no bad row
    if not rounds:
        return
    known.noisy |= bool(noisy)
    known.sites.update(site for passes in rounds for run in passes for site in run.terms())
    tables, declared = list(map(_values, rounds)), declared_reductions([rounds[0][0]])
    joined = set[Path]()
    for path in dict.fromkeys(path for whole, *_ in tables for path in whole):
        is_inside_joined = any(path[:end] in joined for end in range(len(path)))
        trials = list(filter(None, map(partial(_trial, path), rounds, tables)))
        if is_inside_joined or not trials or (path == GRADIENT and path in noisy):
            continue
        miss, tolerance = 0.0, tolerances.of(path)
        if (reduction := _joining(trials)) is not None:
            joined.add(path)
            miss = 0.0 if path in noisy else _miss_when_joined(trials, steady=not noisy)
            known.known[path], miss = reduction, miss * (miss > tolerance)
        elif not all(map(_has_one_shape, trials)) or any(map(_fails_in_a_part, trials)):
            miss = math.inf
        elif all(map(_is_constant, trials)) and path not in known.evidence:
            known.known[path] = _ROWS
        elif path[:1] == ("logs",) and all(map(_is_negligible, trials)):
            continue
        elif weighed := list(filter(_can_be_weighed, trials)):
            is_new = path not in known.known
            evidence = known.evidence.setdefault(path, _Evidence(declared.get(path, _ROWS)))
            rounding = _rounding_of_a_change(weighed, tables, path)
            known.known[path], miss = _choose(weighed, evidence, tolerance, rounding, noisy=path in noisy, path=path)
            if known.known[path].kind != "sum" and _hides_its_change(weighed, tables, path, tolerance):
                miss = math.inf
            if is_new and all(len(trial.parts) < 2 for trial in weighed):  # one part's value obeys any reduction
                del known.known[path]
        elif type(trials[0].whole[1]) in (list, tuple):
            known.known[path] = Reduction("each")
        if miss:
            known.misses[path] = max(miss, known.misses.get(path, 0.0))


def _trial(path: Path, passes: list[Part], tables: list[dict[Path, Any]]) -> _Trial | None:
    """Of one round, if the whole and a part have a value there."""
    whole, *parts = ((run, table.get(path)) for run, table in zip(passes, tables, strict=True))
    parts = [part for part in parts if part[1] is not None]
    return _Trial(whole, parts) if whole[1] is not None and parts else None


def _has_one_shape(trial: _Trial) -> bool:
    """A part may have added nothing to a list."""
    shapes = {_shape(value) for _, value in trial.parts if type(value) is not list or value}
    return shapes <= {_shape(trial.whole[1])}


def _fails_in_a_part(trial: _Trial) -> bool:
    """As a variance does on one row."""
    values = [value for _, value in (trial.whole, *trial.parts)]
    whole, *parts = (not _is_comparable(value) or bool(_on_host(value).isfinite().all()) for value in values)
    return whole and not all(parts)


def _is_constant(trial: _Trial) -> bool:
    """Whether it is a tensor that does not depend on the rows, as a cached mask or a teacher's weight is."""
    whole, parts = trial.whole[1], [value for _, value in trial.parts]
    if not (isinstance(whole, Tensor) and whole.ndim and len(parts) > 1 and is_ordinary(whole)):
        return False
    alike = all(part is whole or (isinstance(part, Tensor) and not differ(part, whole)) for part in parts)
    return alike and bool(whole.any())


def _hides_its_change(trials: list[_Trial], tables: list[list[dict[Path, Any]]], path: Path, tolerance: float) -> bool:
    """Whether it is a running total so large that it would pass for a mean, whatever was added to it."""
    changes = [whole[change] for whole, *_ in tables if (change := (*path[:2], "change")) in whole]
    if path[:1] + path[2:] != ("writes", "value") or not changes:
        return False
    value = max(float(_on_host(trial.whole[1]).norm()) for trial in trials)
    return max(float(_on_host(each).norm()) for each in changes) < _HIDDEN * tolerance * value


def _rounding_of_a_change(trials: list[_Trial], tables: list[list[dict[Path, Any]]], path: Path) -> float:
    """Relative to the change. It is that of the running total, and so may be large."""
    if path[:1] + path[2:] != ("writes", "change"):
        return 0.0
    totals = [as_tensor(whole[*path[:2], "value"]) for whole, *_ in tables if path in whole]
    rounding = max(torch.finfo(x.dtype).eps * float(x.norm()) if x.is_floating_point() else 0 for x in totals)
    return _CLEARLY * rounding / min(float(_on_host(trial.whole[1]).norm()) or math.inf for trial in trials)


def _miss_when_joined(trials: list[_Trial], *, steady: bool) -> float:
    """Rounding may flip a predicted class now and then. Whole numbers that go by a row's position miss every time."""
    errors = list(map(_error_when_joined, trials))
    whole = trials[0].whole[1]
    return max(errors) if _is_comparable(whole) and as_tensor(whole).is_floating_point() else min(errors) * steady


def _error_when_joined(trial: _Trial) -> float:
    """The parts' order is not the whole's, so sorted values are compared. Padding of their own hides them."""
    values = [value for _, value in (trial.whole, *trial.parts)]
    if not all(map(_is_comparable, values)):
        return 0.0
    whole, *parts = (as_tensor(value).to_dense().cpu().flatten().float().nan_to_num(0, 0, 0) for value in values)
    if len(whole) != sum(map(len, parts)) or not whole.any():
        return 0.0
    return float((whole.sort().values - torch.cat(parts).sort().values).norm() / whole.norm())


def _is_negligible(trial: _Trial) -> bool:
    values = [value for _, value in (trial.whole, *trial.parts)]
    return all(_is_comparable(value) and bool(_on_host(value).norm() < _NEGLIGIBLE) for value in values)


def _is_comparable(value: Any) -> bool:
    return is_numeric(value) and not as_tensor(value).is_complex()


def _on_host(value: Any) -> Tensor:
    return as_tensor(value).to_dense().cpu().double()


def _shape(value: Any) -> tuple[int, ...]:
    return (len(value),) if type(value) in (list, tuple) else tuple(getattr(value, "shape", ()))


def _joining(trials: list[_Trial]) -> Reduction | None:
    """If the parts' lengths along some dimension always add up to the whole's."""
    shapes = [(_shape(trial.whole[1]), [_shape(value) for _, value in trial.parts]) for trial in trials]
    shapes = [(whole, parts) for whole, parts in shapes if len(parts) > 1]
    alike = [(whole, parts) for whole, parts in shapes if all(len(part) == len(whole) for part in parts)]
    for dimension in range(min((len(whole) for whole, _ in alike), default=0)):
        sizes = [(whole[dimension], sum(part[dimension] for part in parts)) for whole, parts in alike]
        if all(size == total for size, total in sizes) and any(size for size, _ in sizes):
            by_row = all(_shape(trial.whole[1])[dimension:][:1] == (trial.whole[0].rows,) for trial in trials)
            return Reduction("joined", per_row=by_row, dimension=dimension)
    return None


def _is_a_count(reduction: Reduction, trials: Sequence[_Trial]) -> bool:
    """Whether its divisors add up. A constant, as in ``(first + second) / 2``, would weigh all micro-batches alike."""
    if (site := reduction.site) is None:
        return True

    def divisor(given: tuple[Part, Any]) -> float:
        return given[0].divisor_at(site, given[1]) or 0.0

    totals = ((divisor(trial.whole), sum(map(divisor, trial.parts))) for trial in trials)
    return all(math.isclose(*pair, rel_tol=_ADDS_UP, abs_tol=_ADDS_UP) for pair in totals)


def _can_be_weighed(trial: _Trial) -> bool:
    values = [value for _, value in (trial.whole, *trial.parts)]
    alike = all(map(_is_comparable, values)) and len(set(map(_shape, values))) == 1
    numbers = list(map(_on_host, values)) if alike else []
    tell_something = any(each.any() for each in numbers)  # zeros obey any reduction
    return tell_something and all(each.isfinite().all() for each in numbers)


def _choose(
    trials: Sequence[_Trial], evidence: _Evidence, tolerance: float, rounding: float, *, noisy: bool, path: Path
) -> tuple[Reduction, float]:
    """The likeliest reduction that has always held; or else the nearer of a mean and a sum, and what it misses by.

    These trials may miss by their ``rounding`` too. Their errors are scaled for it, since later trials have their own.
    """
    wholes = [(run, run.loss if path == GRADIENT else value) for run, value in (trial.whole for trial in trials)]
    evidence.own = next((reduction for run, value in wholes if (reduction := run.guess(value)) != _ROWS), evidence.own)
    reductions = [evidence.own, _ROWS, _SUM]
    if not noisy:  # noise would let any of the far-fetched ones through
        found = [(site, each.divisor, run.rows) for run, _ in wholes for site, each in reversed(run.scalar_ops.items())]
        others = [Reduction("mean", site, divisor / rows) for site, divisor, rows in found if divisor]
        extremes = [] if path in (LOSS, GRADIENT) else [Reduction("max"), Reduction("min")]
        reductions[2:] = [*others, *evidence.misses, _SUM, *extremes]
    are_integers = not as_tensor(trials[0].whole[1]).is_floating_point()  # small ones fit far-fetched means by chance
    noise = {each: 0.0 for each in reductions if each.site is None or (_is_a_count(each, trials) and not are_integers)}
    for reduction in noise:
        errors = torch.stack([_error(reduction, trial) for trial in trials]) / (1 + rounding / tolerance)
        if noisy and len(trials) > 1:
            evidence.misses[reduction] = float(errors.mean())
            noise[reduction] = float(errors.std()) / math.sqrt(len(trials))
        else:
            evidence.misses[reduction] = max(evidence.misses.get(reduction, 0.0), float(errors.abs().max()))
    misses = {reduction: abs(evidence.misses[reduction]) for reduction in noise}
    near = min(tolerance, _CLEARLY * min(misses.values()) + _ROUNDING)
    if holds := [reduction for reduction, miss in misses.items() if miss - _LIKELY * noise[reduction] <= near]:
        return holds[0], 0.0
    mean = next(reduction for reduction in misses if reduction.kind == "mean")
    reduction = _SUM if _CLEARLY * misses[_SUM] <= misses[mean] else mean
    return reduction, misses[reduction] if misses[reduction] - _CERTAIN * noise[reduction] > tolerance else 0.0


def _error(reduction: Reduction, trial: _Trial) -> Tensor:
    """Relative to the largest value. That of a single number keeps its sign, so that noise averages out."""
    whole, parts = _on_host(trial.whole[1]), [(run, _on_host(value)) for run, value in trial.parts]
    error = (whole - combine(reduction, parts)) / (max(float(x.norm()) for x in (whole, *(x for _, x in parts))) or 1.0)
    return error.sum() if error.numel() == 1 else error.norm()


def differing_paths(one: Part, other: Part, tolerance: Tolerance, *, in_any_order: bool = False) -> set[Path]:
    """The values that differ by more than rounding between two runs on the same rows."""

    def numbers(value: Any) -> Tensor:
        flat = _on_host(value).flatten().nan_to_num(0, 0, 0)
        return flat.sort().values if in_any_order else flat

    def is_close(path: Path, value: Any, again: Any) -> bool:
        if not is_numeric(again) or (value := numbers(value)).shape != (again := numbers(again)).shape:
            return False
        return bool((value - again).norm() <= _NOISE * tolerance.of(path) * value.norm())

    first, second = _values([one, other])
    pairs = ((path, value, second.get(path)) for path, value in first.items() if _is_comparable(value))
    return {path for path, value, again in pairs if not (value is again or is_close(path, value, again))}
