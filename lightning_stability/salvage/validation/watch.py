"""Telling which of the things that a validation step records have turned non-finite."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_stability.compat.evaluation import LogCall
from lightning_stability.compat.logs import metric_states, metric_updated
from lightning_stability.state.inventory import find_metrics
from lightning_stability.state.saved import OnRestore
from lightning_stability.tensors.batches import leaves
from lightning_stability.tensors.tree import as_container
from lightning_stability.tensors.values import HALF, as_floating, nonfinite_in

_MOST_LISTS = 64  # in one attribute, as for each loader or class; a container with more is data


class Probe(NamedTuple):
    """A scalar that is still on the device. For a running sum, ``before`` is what it was a batch earlier."""

    name: str
    now: Tensor
    before: Tensor | None = None


def total(values: Tensor) -> Tensor:
    """Non-finite if any of the values is, and far cheaper than asking each."""
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return values.sum(dtype=torch.float32 if values.dtype in HALF else None)


def finite(scalars: Sequence[Tensor]) -> list[bool]:
    """With one wait for each device."""
    places, answers = defaultdict(list), [True] * len(scalars)
    for place, scalar in enumerate(scalars):
        places[scalar.device].append(place)
    for group in places.values():
        for place, answer in zip(group, torch.stack([scalars[i] for i in group]).isfinite().tolist(), strict=True):
            answers[place] = answer
    return answers


def spoiled(batches: Sequence[Sequence[Probe]]) -> list[list[str]]:
    """For each batch, the names of what it has made non-finite."""
    scalars = [scalar for probes in batches for probe in probes for scalar in probe[1:] if scalar is not None]
    sound = dict(zip(map(id, scalars), finite(scalars), strict=True))
    return [
        list(dict.fromkeys(p.name for p in probes if not sound[id(p.now)] and sound.get(id(p.before), True)))
        for probes in batches
    ]


def probe_values(named: Iterable[tuple[str, object]]) -> list[Probe]:
    found = ((name, as_floating(value)) for name, value in named)
    return [Probe(name, total(values) if values.ndim else values) for name, values in found if values is not None]


def probe_logs(calls: Iterable[LogCall]) -> list[Probe]:
    return probe_values((call.name, call.value) for call in calls)


class MetricWatch:
    """Follows the states of torchmetrics, without a wait."""

    def __init__(self, trainer: Trainer) -> None:
        paths = {id(module): path for path, module in trainer.lightning_module.named_modules()}
        metrics = (metric for metric in find_metrics(trainer) if isinstance(metric, Metric))
        self._metrics = [(paths.get(id(metric), type(metric).__name__), metric) for metric in metrics]
        self._last: dict[tuple[int, str], Any] = {}  # a metric's attributes, a state's total, or a list's length
        self.probe()

    def probe(self) -> list[Probe]:
        """Those that have been updated since the last call."""
        probes, last = [], self._last
        for name, metric in self._metrics:
            known, now = last.get((id(metric), "")), vars(metric)
            if known is not None and not metric_updated(known, now):
                continue
            last[id(metric), ""] = now.copy()
            for state in metric_states(now):
                key, value = (id(metric), state), now.get(state)
                if isinstance(value, list):
                    start = last[key] if type(last.get(key)) is int and last[key] <= len(value) else 0
                    probes += probe_values((name, item) for item in (value[start:] if known else ()))
                    last[key] = len(value)
                elif (values := as_floating(value)) is not None:
                    probes.append(Probe(name, total(values), last[key] if isinstance(last.get(key), Tensor) else None))
                    last[key] = probes[-1].now
        return probes

    def save(self) -> OnRestore:
        saved = dict(self._last)
        return OnRestore(lambda: setattr(self, "_last", dict(saved)))


class KeptOutputs:
    """What a step adds to the module's own lists and running sums from now on. Looking at it waits for the device."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._lengths = {path: len(value) for path, value in self._lists()}
        self._spoiled = set(self._nonfinite_sums())

    def added(self) -> list[tuple[str, object]]:
        news = ((path, islice(value, self._lengths.get(path, 0), None)) for path, value in self._lists())
        sums = [(path, float("nan")) for path in self._nonfinite_sums() if path not in self._spoiled]
        return [*((path, item) for path, items in news for item in items), *sums]

    def _held(self) -> Iterator[tuple[str, object]]:
        for name, value in vars(self._module).items():
            yield f"self.{name}", value
            if isinstance(value, dict | list) and len(value) <= _MOST_LISTS:
                inner = value.items() if isinstance(value, dict) else enumerate(value)
                kinds = (list, deque, float, Tensor) if isinstance(value, dict) else (list, deque)
                yield from ((f"self.{name}[{key!r}]", item) for key, item in inner if isinstance(item, kinds))

    def _lists(self) -> Iterator[tuple[str, Any]]:
        return ((path, value) for path, value in self._held() if isinstance(value, list | deque))

    def _nonfinite_sums(self) -> Iterator[str]:
        for path, value in self._held():
            if (type(value) is float or (type(value) is Tensor and not value.ndim)) and nonfinite_in(value):
                yield path


def nonfinite_outputs(named: Iterable[tuple[str, object]], batch: object) -> list[str]:
    """The names of those that hold non-finite values. A part of ``batch`` that is only passed on does not count."""
    given = [as_floating(leaf) for _, leaf in leaves(as_container(batch)) if nonfinite_in(leaf)]
    return [
        name
        for name, output in named
        for _, leaf in leaves(output)
        if nonfinite_in(leaf) and not any(_is_copy(as_floating(leaf), part) for part in given)
    ]


def _is_copy(values: Tensor | None, of: Tensor | None) -> bool:
    if values is None or of is None or values.numel() != of.numel():
        return False
    if values.shape != of.shape and not of.isfinite().any():  # as a loss is like the label of a batch of one
        return False
    return torch.allclose(values.flatten(), of.flatten().to(values), equal_nan=True)
