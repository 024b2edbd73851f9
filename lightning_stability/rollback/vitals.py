"""Telling a model that has stopped learning from plain numbers: its gradients' norms and zeros, and its layers' spread.

Units die, or attention collapses, and nothing explodes. The gradients then fade: most tensors lose their share of the
norm, or ever more of their values are exactly zero. That is cheap to see, and only a sign: unused experts and a model
that has converged show it too. The evidence is a forward pass in which the rows of a batch all come out alike.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# Fading is counted in units. One is a fall of the share to a tenth, or this rise of the zeros.
_ZEROS_A_UNIT = 0.3
FADING = 1.0  # healthy runs stay below this, with few exceptions
FADED = 1.6  # worth an alert, where no trial can look into it

NO_SHARE = 1e-7  # of the norm: rounding error, as for a bias ahead of BatchNorm
_STARVING, _STARVED = 30.0, 0.1  # after such a fall of the share, a layer with so little of the best has no gradient
_ALIKE = 3e-3  # rows that differ by less than this share of their size are the same
_ALIKE_AT_THE_END = 3e-2  # and of what the first layers told apart, since a large offset is no collapse


def gradient_share(norms: Sequence[float]) -> float | None:
    """The lower quartile of the tensors' shares of the gradient norm; ``None`` if there is none to share."""
    total = math.hypot(*norms)
    return sorted(norms)[len(norms) // 4] / total if 0 < total < math.inf else None


@dataclass
class Vitals:
    """One optimizer's gradients, now and at their best. ``zeros`` is the part of their values that is exactly zero."""

    share: float = 0.0
    zeros: float = 0.0
    best_share: float = 0.0
    best_zeros: float = 1.0
    tensors: int = 0

    def observe(self, steps: Sequence[Sequence[float]], zeros: float | None) -> None:
        """Take in each tensor's gradient norm in the last few steps."""
        if (tensors := max(map(len, steps), default=0)) > self.tensors:  # layers were unfrozen
            steps = [norms for norms in steps if len(norms) == tensors]
            self.tensors, self.best_share, self.best_zeros = tensors, 0.0, 1.0
        if shares := [share for share in map(gradient_share, steps) if share is not None]:
            self.share = statistics.median_high(shares)
            # A collapse may take only two steps, and adapters have no gradient in the first.
            self.best_share = max(self.best_share, self.share) if self.best_share > NO_SHARE else max(shares)
        if zeros is not None:
            self.zeros, self.best_zeros = zeros, min(self.best_zeros, zeros)

    def has_faded(self, norms: Sequence[float]) -> bool:
        """By this one step's norms alone."""
        return (gradient_share(norms) or 0.0) * 10**FADING <= self.best_share

    @property
    def fall(self) -> float:
        """By how many times the share has fallen."""
        return max(self.best_share, NO_SHARE) / max(self.share, NO_SHARE)

    @property
    def fading(self) -> float:
        return max(math.log10(self.fall), (self.zeros - self.best_zeros) / _ZEROS_A_UNIT)

    @property
    def starved_below(self) -> float:
        """The share at which a layer has, in effect, no gradient."""
        return max(NO_SHARE, _STARVED * self.best_share if self.fall > _STARVING else 0.0)

    def describe(self) -> str:
        if math.log10(self.fall) < self.fading:
            return f"{self.zeros:.0%} of the gradients' values are zero, up from {self.best_zeros:.0%}."
        shares = f"{self.share:.1g} of the gradient norm or less, down from {self.best_share:.1g}"
        return f"A quarter of the tensors have {shares}."


@dataclass(frozen=True)
class Spread:
    """How much the rows of a batch differ, and how large they are; both as a root mean square."""

    between_rows: float
    size: float

    @property
    def alike(self) -> bool:
        return self.between_rows <= _ALIKE * self.size


NO_ROWS = Spread(1.0, 0.0)  # to compare, so they are not alike and only the gradients can tell


@dataclass(frozen=True)
class Layer:
    """A submodule's call in a step."""

    name: str
    given: Spread
    gave: Spread
    share: float | None = None  # of the gradient norm, that of its own largest tensor, if it trains any
    reads_data: bool = False  # nothing that is trained comes before it
    frozen: bool = False  # it has weights, and trains none


@dataclass(frozen=True)
class DeadEnd:
    """Where the output stops depending on the input."""

    submodule: str
    where: str  # that in words
    left: float  # of the signal, at the output
    input_size: float | None = None  # of the input's rows, if they were alike already


def find_dead_end(layers: Sequence[Layer], starved_below: float) -> DeadEnd | None:
    """Where the output stops depending on the input, if it does. The layers are in the order of their calls.

    The last layers may give the same for every row by design, as a learned prior does, so the signal must also be seen
    to end. Dropout makes rows differ again, so it is enough that no gradient reaches any layer that reads the data.
    """
    used = [index for index, layer in enumerate(layers) if layer.share or layer.frozen]
    layers = layers[: max(used, default=len(layers)) + 1]  # not a head that the loss leaves out
    entries = [layer for layer in layers if layer.reads_data and layer.share is not None]
    readers = [layer for layer in entries if not layer.given.alike]
    fed = [layer for layer in readers if (layer.share or 0.0) >= starved_below]
    weighted = [layer for layer in layers if layer.share is not None or layer.frozen]
    if not entries:
        return None
    output, varied = weighted[-1].gave, [layer.gave for layer in entries if layer.gave.size and not layer.gave.alike]
    told_apart = max((spread.between_rows for spread in varied), default=math.inf)
    one_answer = output.alike and output.between_rows <= _ALIKE_AT_THE_END * told_apart
    carriers = [layer for layer in weighted if not (layer.gave.alike or layer.given.alike)]
    alike = [layer for layer in layers[max(map(layers.index, carriers), default=-1) + 1 :] if layer.gave.alike]
    ends = one_answer and (not alike[0].given.alike or not fed)
    if not ends and (fed or not readers or any(layer.frozen for layer in layers)):  # frozen layers may carry the signal
        return None
    left = output.between_rows / (output.size or 1.0)
    for layer in alike if one_answer else [layer for layer in layers if layer.gave.alike]:
        before = layers[: layers.index(layer)]
        after = f", after {before[-1].name}" if before else ""
        place = "just ahead of" if layer.given.alike else "in"
        input_size = None if readers else sum(entry.given.size for entry in entries)
        return DeadEnd(layer.name, f"The signal dies {place} {layer.name}{after}", left, input_size)
    last = [layer for layer in weighted if (layer.share or 0.0) < starved_below][-1]
    return DeadEnd(last.name, f"The signal dies at {last.name}: no gradient gets back that far", left)


def worst(vitals: Mapping[int, Vitals]) -> Vitals:
    return max(vitals.values(), key=lambda each: each.fading, default=Vitals())
