"""``AdaptiveGradientClipping`` during a fit."""

import copy
import math
from collections import defaultdict
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from lightning_stability.clipping import AGC, AdaGC, ClippingRule, MedianClip
from lightning_stability.clipping.spikes import SpikeWatch
from lightning_stability.clipping.units import clip_units
from lightning_stability.compat.logs import logs_this_step
from lightning_stability.engine.engine import GuardedStep
from lightning_stability.engine.guard import Guard
from lightning_stability.engine.step import Window
from lightning_stability.incidents.incident import compose
from lightning_stability.state.inventory import ParameterNames
from lightning_stability.tensors.gradients import scale_gradients
from lightning_stability.tensors.norms import Reading, parameters_of

_BY_PARTS = (AGC, AdaGC)


@dataclass(slots=True)
class _Clip:
    reading: Reading
    threshold: float
    norm_after: float
    clipped: bool


class ClippingGuard(Guard):
    """Clips as soon as a step is judged, and learns from it only once its window is accepted."""

    order = 0  # learns before a snapshot is taken of what it has learned
    vetoes = False

    def __init__(self, step: GuardedStep, method: ClippingRule | AGC | AdaGC, max_norm: float) -> None:
        self._step = step
        self._prototype = method
        self._max_norm = max_norm
        self._methods: defaultdict[int, ClippingRule | AGC | AdaGC] = defaultdict(lambda: copy.deepcopy(method))
        self._watches: defaultdict[int, SpikeWatch] = defaultdict(SpikeWatch)
        self._most_gradients: defaultdict[int, int] = defaultdict(int)
        self._most_trainable: dict[int, int] = {}  # all four by optimizer
        if isinstance(method, AGC) and step.sharding.sharded:
            raise ValueError("AGC needs whole output units, and this model's are sharded. Use another method.")
        if isinstance(method, AdaGC) and step.sharding.flattened:
            raise ValueError("AdaGC needs each tensor apart, and FSDP has flattened them. Set use_orig_params=True.")
        self._names = ParameterNames(step.trainer)
        self._excluded: dict[str, bool] = {}
        self._patterns = self._agc_patterns(method) if isinstance(method, AGC) else ()
        self._clips: list[_Clip] = []
        self._was_finite = True

    def start(self, state: dict[str, Any] | None) -> None:
        if state is not None:
            self.rewind(state)

    def state_dict(self) -> dict[str, Any]:
        return {
            "method": type(self._prototype).__name__,
            "history": {index: method.state_dict() for index, method in self._methods.items()},
            "watches": {index: watch.state_dict() for index, watch in self._watches.items()},
            "trainable": dict(self._most_trainable),
        }

    def rewind(self, state: dict[str, Any]) -> None:
        self._methods.clear()
        self._watches.clear()
        self._most_gradients.clear()
        self._most_trainable = dict(state.get("trainable", {}))
        if state["method"] == type(self._prototype).__name__:  # another method's history would mean nothing
            for index, history in state["history"].items():
                self._methods[index].load_state_dict(history)
        for index, watch in state["watches"].items():
            self._watches[index].load_state_dict(watch)

    def before_window(self) -> None:
        self._clips = []

    def adjust(self, reading: Reading) -> None:
        # A factor worked out from one NaN would spread it to every gradient.
        if not reading.finite or not reading.parameters:
            return
        if len(reading.parameters) > self._most_gradients[reading.optimizer]:
            self._most_gradients[reading.optimizer] = len(reading.parameters)
            self._start_afresh_if_unfrozen(reading.optimizer)
        method = self._methods[reading.optimizer]
        if whole := not isinstance(method, _BY_PARTS):
            threshold = float(method.threshold(reading.norm))  # a user's rule may give a NumPy number or a tensor
            if not threshold >= 0:
                raise ValueError(f"{type(method).__name__}.threshold() returned {threshold}; it must be 0 or more.")
            norm = reading.norm
        else:
            threshold, norm = self._clip_parts(method, reading)
        threshold = min(threshold, self._max_norm)
        limit = threshold if whole else self._max_norm
        if norm > limit:
            scale_gradients(reading.parameters, limit / norm)
        after = min(norm, limit)
        self._clips.append(_Clip(reading, threshold, after, clipped=after < reading.norm * (1 - 1e-6)))

    def accepted(self, window: Window) -> None:
        for reading in window.readings:
            # An optimizer that evaluates several times in a step has a clip for each, and a reading for the first.
            for clip in self._clips:
                if clip.reading is reading:
                    self._learn(clip)
                    break
            if not reading.finite and reading.loss_scale is None and self._was_finite:
                message = compose(
                    "the loss or its gradients were not finite. Clipping cannot mend that, and left them as they were.",
                    try_="add NaNRollback, which skips such a step.",
                )
                self._step.reporter.report("nonfinite_gradient", "alert", message, {})
            self._was_finite = reading.finite

    def figures(self) -> dict[str, float]:
        return {"grad_threshold": self._clips[0].threshold} if self._clips else {}

    def _start_afresh_if_unfrozen(self, index: int) -> None:
        """A head's norms say nothing of the whole model's. A branch that was trainable but unused changes nothing."""
        trainable = sum(parameter.requires_grad for parameter in parameters_of(self._step.trainer.optimizers[index]))
        if trainable > self._most_trainable.setdefault(index, trainable):
            self._most_trainable[index] = trainable
            self._watches.pop(index, None)
            if isinstance(self._prototype, MedianClip):  # the others keep to their papers, or are the user's
                self._methods.pop(index, None)

    def _clip_parts(self, method: AGC | AdaGC, reading: Reading) -> tuple[float, float]:
        """Clip tensor by tensor or unit by unit; return the norm of all the limits, and of the gradients now."""
        norms = self._by_name(reading)
        if isinstance(method, AdaGC):
            pairs = list(zip(norms.values(), method.thresholds(norms).values(), strict=True))
            scale_gradients(reading.parameters, [limit / norm if norm > limit else 1.0 for norm, limit in pairs])
            return math.hypot(*(limit for _, limit in pairs)), math.hypot(*map(min, pairs))
        clipped = [p for p, name in zip(reading.parameters, norms, strict=True) if not self._is_excluded(name)]
        after, limits = clip_units(clipped, method.ratio, method.eps, reading.loss_scale or 1.0)
        return math.hypot(*limits), math.hypot(*after, *(n for name, n in norms.items() if self._is_excluded(name)))

    def _learn(self, clip: _Clip) -> None:
        reading = clip.reading
        method, watch = self._methods[reading.optimizer], self._watches[reading.optimizer]
        if not isinstance(method, _BY_PARTS):
            method.learn(reading.norm)
        elif isinstance(method, AdaGC):
            method.learn(self._by_name(reading))
        if (usual := watch.observe(reading.norm, clip.clipped)) is not None:
            self._report_spike(clip, usual)
        trainer = self._step.trainer
        if logs_this_step(trainer):
            metrics = {
                "grad_norm": reading.norm,
                "grad_norm_clipped": clip.norm_after,
                "grad_threshold": clip.threshold,
                "clipped_share": sum(watch.clipped) / len(watch.clipped),
            }
            suffix = f"/optimizer_{reading.optimizer}" if len(trainer.optimizers) > 1 else ""
            self._step.reporter.log_metrics({name + suffix: v for name, v in metrics.items() if math.isfinite(v)})

    def _report_spike(self, clip: _Clip, usual: float) -> None:
        norm = clip.reading.norm
        name, largest = max(self._by_name(clip.reading).items(), key=lambda item: item[1])
        outcome = f"It was clipped to {clip.norm_after:.3g}." if clip.clipped else "The method let it through."
        message = compose(
            f"the gradient norm spiked to {norm:.3g} in {self._step.where()}, {norm / usual:.0f}x the usual. {outcome}",
            cause=f"{name} makes up {(largest / norm) ** 2:.0%} of the squared norm",
            try_="if spikes keep coming, look at those batches and at that layer's inputs.",
        )
        details = {"norm": norm, "usual_norm": usual, "norm_after": clip.norm_after}
        action = "clip" if clip.clipped else "alert"
        self._step.reporter.report("gradient_spike", action, message, {**details, "parameter": name})

    def _by_name(self, reading: Reading) -> dict[str, float]:
        return dict(zip(map(self._names.of, reading.parameters), reading.norms, strict=True))

    def _is_excluded(self, name: str) -> bool:
        if name not in self._excluded:
            self._excluded[name] = any(_covers(pattern, name) for pattern in self._patterns)
        return self._excluded[name]

    def _agc_patterns(self, method: AGC) -> tuple[str, ...]:
        parameters = dict(self._step.trainer.lightning_module.named_parameters(remove_duplicate=False))
        if method.exclude is None:
            trainable = [name for name, parameter in parameters.items() if parameter.requires_grad]
            patterns = tuple(name.rpartition(".")[0] or name for name in trainable[-1:])
        else:
            patterns = method.exclude
        for pattern in patterns:
            if not any(_covers(pattern, name) for name in parameters):
                layers = list(dict.fromkeys(name.rpartition(".")[0] or name for name in parameters))
                raise ValueError(
                    f"AGC's `exclude` names {pattern!r}, which matches no layer. The last are {layers[-5:]}."
                )
        # A tied parameter goes by its first name, whichever of its names was given.
        covered = (p for name, p in parameters.items() if any(_covers(pattern, name) for pattern in patterns))
        return (*patterns, *map(self._names.of, covered))


def _covers(pattern: str, name: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
