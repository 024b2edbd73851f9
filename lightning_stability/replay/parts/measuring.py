"""Finding the law of each value that a step gives, by comparing some rows with two parts of them.

The rows are divided in two ways, one of them not contiguous. In training the gradients are compared too, since near
chance every weighting gives the same loss. A value that misses a law by less than the tolerance passes for it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lightning_stability.compat.patching import replaced
from lightning_stability.compat.pytorch import BATCH_NORMS, DROPOUTS
from lightning_stability.replay.parts.attempts import Attempts
from lightning_stability.replay.parts.divisors import Site
from lightning_stability.replay.parts.gradients import Gradients
from lightning_stability.replay.parts.laws import (
    GRADIENT,
    LOSS,
    Law,
    Laws,
    Pass,
    Path,
    as_tensor,
    combine,
    declared_laws,
    is_numeric,
    parts_of,
)
from lightning_stability.replay.parts.writes import add_written_values, way_to_add
from lightning_stability.state.forward import Savepoint
from lightning_stability.state.saved import SavedState, save_random_streams
from lightning_stability.tensors.devices import is_out_of_memory
from lightning_stability.tensors.values import differ, is_ordinary

MOST_ROWS = 32  # of a group; more would cost time and tell no more
_ENOUGH_ROWS, _MOST_GROUPS = 16, 4  # in a small group several laws may hold by chance, so others follow
# Relative. Kernels round differently at different batch sizes; more so in a backward pass, or in an accelerator's TF32.
_TOLERANCE, _TOLERANCE_ON_THE_HOST, _TOLERANCE_IN_16_BITS = 1e-3, 1e-4, 3e-2
_NEGLIGIBLE = 1e-6  # a logged value this small may be all rounding, as the mean of normalised features is
_REPEATS = 8  # of a step that draws random numbers, to know its noise
_ROUNDING = 1e-6  # relative; laws that differ by less are told apart by which is likelier
_HIDDEN = 10  # tolerances; a smaller change could miss its law by a tenth, and not show in the total
_SAME = 1e-4  # relative; two runs that differ by more have drawn random numbers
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
class Measured(Laws):
    """The laws of one step's values, with the evidence for them."""

    evidence: dict[Path, _Evidence] = field(default_factory=dict)

    def uneven_sites(self) -> set[Site]:
        """The reductions whose divisors are needed, since they do not go by rows."""
        uneven = (path for path, known in self.evidence.items() if known.misses.get(_ROWS, 0.0) > _ROUNDING)
        return {site for path in uneven if (site := self.known[path].site) is not None}

    def prove_the_cut(self, *, training: bool, matters: Callable[[str], bool] = bool) -> bool:
        """Whether the rows are shown to be independent: by the gradients, or in validation by all the values.

        A logged value counts if its name ``matters``.
        """
        if training:
            return GRADIENT in self.known and GRADIENT not in self.misses
        failing = [path for path in self.misses if path[0] != "writes" or way_to_add(path[1], self) is None]
        return bool(self.known) and not any(path[0] != "logs" or matters(path[1][0]) for path in failing)


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.scaled_dot_product_attention and len(args) < 5:
            kwargs = {**(kwargs or {}), "dropout_p": 0.0}
        return args[0] if func is functional.dropout and args else func(*args, **(kwargs or {}))


@contextmanager
def _without_batch_effects(module: nn.Module) -> Iterator[None]:
    """Dropout would blur the comparison, and BatchNorm is known to tie rows together."""
    with ExitStack() as stack:
        for part in module.modules():
            if isinstance(part, (*BATCH_NORMS, *DROPOUTS)):
                stack.enter_context(replaced(part, "training", False))
            elif isinstance(part, nn.RNNBase | nn.MultiheadAttention):  # cuDNN's backward pass needs training mode
                stack.enter_context(replaced(part, "dropout", 0.0))
        stack.enter_context(_NoDropout())
        yield


def measure_what_fits(
    attempts: Attempts,
    rows: Sequence[int],
    piece: int,
    known: Measured,
    gradients: Gradients | None,
    is_shortage: Callable[[Exception], bool] = is_out_of_memory,
    *,
    every_row: bool = False,
) -> Exception | None:
    """In ever smaller groups, and at last without a graph. If that cannot be done, return why."""
    failure = None
    modes = (
        [(nullcontext, gradients), (torch.no_grad, None)] if gradients else [(torch.no_grad, None), (nullcontext, None)]
    )
    for mode, wanted in modes:
        size = min(max(2, piece), MOST_ROWS, len(rows))
        while size > 1:
            try:
                with mode():
                    measure(attempts, rows, size, known, wanted, every_row=every_row)
                    if _let_meters_run(attempts.savepoint, known):
                        measure(attempts, rows, size, known, wanted, every_row=every_row)
                return None
            except Exception as error:
                of_the_step, no_room = attempts.came_from_the_step(error), is_shortage(error)
                if not (of_the_step or no_room):
                    raise
                size = -(-size // 2) if no_room else 0
                failure = error if failure is None or (is_shortage(failure) and not no_room) else failure
    return failure


def _let_meters_run(savepoint: Savepoint, known: Measured) -> bool:
    """An attribute that follows no law may be made from its neighbours, as a meter's average is from its sum and count.

    Such an object is tried again, going on from part to part. Return whether there is a new one.
    """
    places = {path[1] for path in known.misses if path[0] == "writes" and way_to_add(path[1], known) is None}
    owners = {place[:-1] for place in places if isinstance(place[0], int)} - savepoint.running
    savepoint.running |= owners
    for table in (known.known, known.misses, known.evidence):
        for path in [path for path in table if path[:1] == ("writes",) and path[1][:-1] in owners]:
            del table[path]
    return bool(owners)


def measure(
    attempts: Attempts,
    rows: Sequence[int],
    size: int,
    known: Measured,
    gradients: Gradients | None = None,
    *,
    every_row: bool = False,
) -> None:
    """Add to what is ``known``, from groups of up to ``size`` of these rows, and leave no trace.

    Groups are spread, as a batch may be sorted by length. Contiguous parts are uneven, to show a mean's weights.
    """
    trainer, stride = attempts.trainer, math.ceil(len(rows) / size)
    firsts = range(stride if every_row else min(stride, _MOST_GROUPS, math.ceil(_ENOUGH_ROWS / size)))
    groups = [list(rows[start::stride]) for start in firsts]
    groups = [group if len(group) > 1 else [rows[0], *group] for group in groups]
    eager = replace(attempts, eager=True, setting=_without_batch_effects)  # or each new shape is compiled

    def backward(run: Pass) -> None:
        if gradients is not None and run.loss is not None:
            run.values[GRADIENT[0]] = gradients.sample(run.loss)

    def passes(*parts: list[int]) -> list[Pass]:
        attempts.savepoint.restore()
        return [eager.run(part, backward) for part in parts]

    def compare(number: int) -> list[Pass]:
        group = groups[number % len(groups)]
        cut = max(min(2, len(group) // 2), len(group) // 4)
        return passes(group) + (passes(group[::2], group[1::2]) if number % 2 else passes(group[:cut], group[cut:]))

    saved = SavedState([attempts.savepoint, save_random_streams(trainer.strategy.root_device)])
    try:
        rounds = list(map(compare, range(max(2, len(groups)))))
        first, again = _values([rounds[0][0], *passes(groups[0])])
        noisy = {path for path in first if _is_comparable(first[path]) and not _is_close(first[path], again.get(path))}
        rounds += map(compare, range(len(rounds), _REPEATS if noisy else 0))
    finally:
        torch.clear_autocast_cache()  # or later passes would use casts of the weights that have no graph
        saved.restore()
    tolerance = (
        _TOLERANCE_ON_THE_HOST if gradients is None and trainer.strategy.root_device.type == "cpu" else _TOLERANCE
    )
    _learn(
        rounds, noisy, known, tolerance if str(trainer.precision).startswith(("32", "64")) else _TOLERANCE_IN_16_BITS
    )


def _values(passes: list[Pass]) -> list[dict[Path, Any]]:
    add_written_values(passes)
    return [dict(parts_of(run.values)) for run in passes]


def _learn(rounds: list[list[Pass]], noisy: set[Path], known: Measured, tolerance: float) -> None:
    rounds = [passes for passes in rounds if passes[0].loss is None or passes[0].loss.isfinite().all()]  # no bad row
    if not rounds:
        return
    tables, declared = list(map(_values, rounds)), declared_laws([rounds[0][0]])
    joined = set[Path]()
    for path in dict.fromkeys(path for whole, *_ in tables for path in whole):
        is_inside_joined = any(path[:end] in joined for end in range(len(path)))
        trials = list(filter(None, map(partial(_trial, path), rounds, tables)))
        if is_inside_joined or not trials or (path == GRADIENT and path in noisy):
            continue
        miss = 0.0
        if (law := _joining(trials)) is not None:
            joined.add(path)
            miss = 0.0 if path in noisy else max(map(_error_when_joined, trials))
            known.known[path], miss = law, miss * (miss > tolerance)
        elif not all(map(_has_one_shape, trials)):
            miss = math.inf
        elif all(map(_is_constant, trials)) and path not in known.evidence:
            known.known[path] = _ROWS
        elif path[:1] == ("logs",) and all(map(_is_negligible, trials)):
            continue
        elif weighed := list(filter(_can_be_weighed, trials)):
            evidence = known.evidence.setdefault(path, _Evidence(declared.get(path, _ROWS)))
            allowed = tolerance + _rounding_of_a_change(weighed, tables, path)
            known.known[path], miss = _choose(weighed, evidence, allowed, noisy=path in noisy, path=path)
            if known.known[path].kind != "sum" and _hides_its_change(weighed, tables, path, tolerance):
                miss = math.inf
        elif type(trials[0].whole[1]) in (list, tuple):
            known.known[path] = Law("each")
        if miss:
            known.misses[path] = max(miss, known.misses.get(path, 0.0))


def _trial(path: Path, passes: list[Pass], tables: list[dict[Path, Any]]) -> _Trial | None:
    """Of one round, if the whole and a part have a value there."""
    whole, *parts = ((run, table.get(path)) for run, table in zip(passes, tables, strict=True))
    parts = [part for part in parts if part[1] is not None]
    return _Trial(whole, parts) if whole[1] is not None and parts else None


def _has_one_shape(trial: _Trial) -> bool:
    """A part may have added nothing to a list."""
    shapes = {_shape(value) for _, value in trial.parts if type(value) is not list or value}
    return shapes <= {_shape(trial.whole[1])}


def _is_constant(trial: _Trial) -> bool:
    """Whether it is a tensor that does not depend on the rows, as a cached mask or a teacher's weight is."""
    whole, parts = trial.whole[1], [value for _, value in trial.parts]
    if not (isinstance(whole, Tensor) and whole.ndim and len(parts) > 1 and is_ordinary(whole)):
        return False
    return all(part is whole or (isinstance(part, Tensor) and not differ(part, whole)) for part in parts) and bool(
        whole.any()
    )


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
    rounding = max(
        torch.finfo(each.dtype).eps * float(each.norm()) if each.is_floating_point() else 0 for each in totals
    )
    return _CLEARLY * rounding / min(float(_on_host(trial.whole[1]).norm()) or math.inf for trial in trials)


def _error_when_joined(trial: _Trial) -> float:
    """The parts' order is not the whole's, so sorted values are compared. Padding of their own hides them."""
    values = [value for _, value in (trial.whole, *trial.parts)]
    if not all(_is_comparable(value) and as_tensor(value).is_floating_point() for value in values):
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


def _is_close(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if not is_numeric(other) or (one := _on_host(one)).shape != (other := _on_host(other)).shape:
        return False
    one, other = one.nan_to_num(0, 0, 0), other.nan_to_num(0, 0, 0)
    return float((one - other).norm()) <= _SAME * float(one.norm())


def _shape(value: Any) -> tuple[int, ...]:
    return (len(value),) if type(value) in (list, tuple) else tuple(getattr(value, "shape", ()))


def _joining(trials: list[_Trial]) -> Law | None:
    """If the parts' lengths along some dimension always add up to the whole's."""
    shapes = [(_shape(trial.whole[1]), [_shape(value) for _, value in trial.parts]) for trial in trials]
    shapes = [(whole, parts) for whole, parts in shapes if len(parts) > 1]
    alike = [(whole, parts) for whole, parts in shapes if all(len(part) == len(whole) for part in parts)]
    for dimension in range(min((len(whole) for whole, _ in alike), default=0)):
        sizes = [(whole[dimension], sum(part[dimension] for part in parts)) for whole, parts in alike]
        if all(size == total for size, total in sizes) and any(size for size, _ in sizes):
            return Law("joined", dimension=dimension)
    return None


def _is_a_count(law: Law, trials: Sequence[_Trial]) -> bool:
    """Whether its divisors add up. A constant, as in ``(first + second) / 2``, would weigh all pieces alike."""

    def divisor(run: Pass) -> float:
        return (found.divisor or 0.0) if (found := run.reductions.get(law.site)) else 0.0  # type: ignore[arg-type]

    totals = ((divisor(trial.whole[0]), sum(divisor(run) for run, _ in trial.parts)) for trial in trials)
    return law.site is None or all(math.isclose(*pair, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE) for pair in totals)


def _can_be_weighed(trial: _Trial) -> bool:
    values = [value for _, value in (trial.whole, *trial.parts)]
    alike = all(map(_is_comparable, values)) and len(set(map(_shape, values))) == 1
    numbers = list(map(_on_host, values)) if alike else []
    return all(each.isfinite().all() for each in numbers) and any(each.any() for each in numbers)  # zeros obey any law


def _choose(
    trials: Sequence[_Trial], evidence: _Evidence, tolerance: float, *, noisy: bool, path: Path
) -> tuple[Law, float]:
    """The likeliest law that has always held; or else the nearer of a mean and a sum, and what it misses by."""
    wholes = [(run, run.loss if path == GRADIENT else value) for run, value in (trial.whole for trial in trials)]
    evidence.own = next((law for run, value in wholes if (law := run.guess(value)) != _ROWS), evidence.own)
    laws = [evidence.own, _ROWS, _SUM]
    if not noisy:  # noise would let any of the far-fetched ones through
        found = [(site, each.divisor, run.rows) for run, _ in wholes for site, each in reversed(run.reductions.items())]
        others = [Law("mean", site, divisor / rows) for site, divisor, rows in found if divisor]
        laws[2:] = [*others, *evidence.misses, _SUM, *([] if path in (LOSS, GRADIENT) else [Law("max"), Law("min")])]
    are_integers = not as_tensor(trials[0].whole[1]).is_floating_point()  # small ones fit far-fetched means by chance
    noise = {law: 0.0 for law in laws if law.site is None or (_is_a_count(law, trials) and not are_integers)}
    for law in noise:
        errors = torch.stack([_error(law, trial) for trial in trials])
        if noisy and len(trials) > 1:
            evidence.misses[law], noise[law] = float(errors.mean()), float(errors.std()) / math.sqrt(len(trials))
        else:
            evidence.misses[law] = max(evidence.misses.get(law, 0.0), float(errors.abs().max()))
    misses = {law: abs(evidence.misses[law]) for law in noise}
    near = min(tolerance, _CLEARLY * min(misses.values()) + _ROUNDING)
    if holds := [law for law, miss in misses.items() if miss - _LIKELY * noise[law] <= near]:
        return holds[0], 0.0
    mean = next(law for law in misses if law.kind == "mean")
    law = _SUM if _CLEARLY * misses[_SUM] <= misses[mean] else mean
    return law, misses[law] if misses[law] - _CERTAIN * noise[law] > tolerance else 0.0


def _error(law: Law, trial: _Trial) -> Tensor:
    """Relative to the largest value. That of a single number keeps its sign, so that noise averages out."""
    whole, parts = _on_host(trial.whole[1]), [(run, _on_host(value)) for run, value in trial.parts]
    error = (whole - combine(law, parts)) / (max(float(x.norm()) for x in (whole, *(x for _, x in parts))) or 1.0)
    return error.sum() if error.numel() == 1 else error.norm()
