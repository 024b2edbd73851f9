"""``AdaptiveGradientClipping`` during a fit."""

import copy
import math
from collections import defaultdict
from operator import itemgetter
from typing import Any

from lightning.pytorch import Trainer

from lightning_stability.clipping import AGC, AdaGC, ClippingRule, MedianClip
from lightning_stability.clipping.spikes import SpikeWatch
from lightning_stability.clipping.units import clip_units, exclusions
from lightning_stability.distributed.sharding import Sharding
from lightning_stability.engine.guard import Guard
from lightning_stability.engine.step import Step
from lightning_stability.incidents.incident import Detail, compose
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.state.inventory import ParameterNames
from lightning_stability.state.saved import Saved, SavedValues
from lightning_stability.tensors.norms import parameters_of, scale_gradients
from lightning_stability.tensors.reading import Reading

_BY_PARTS = (AGC, AdaGC)
_ROUNDING = 1e-6  # a norm that has shrunk by less than this share was not clipped


class ClippingGuard(Guard):
    """Clips as soon as the gradients are measured, and learns from them only once the step is accepted."""

    order = 1  # learns before a snapshot is taken of what it has learned

    def __init__(
        self,
        trainer: Trainer,
        reporter: Reporter,
        sharding: Sharding,
        method: ClippingRule | AGC | AdaGC,
        max_norm: float,
    ) -> None:
        if isinstance(method, AGC) and sharding.sharded:
            raise ValueError("AGC needs whole output units, and this model's are sharded. Use another method.")
        if isinstance(method, AdaGC) and sharding.flattened:
            raise ValueError("AdaGC needs each tensor apart, and FSDP has flattened them. Set use_orig_params=True.")
        self._trainer, self._reporter, self._prototype, self._max_norm = trainer, reporter, method, max_norm
        self._methods: defaultdict[int, Any] = defaultdict(lambda: copy.deepcopy(method))
        self._watches: defaultdict[int, SpikeWatch] = defaultdict(SpikeWatch)
        self._most_gradients: defaultdict[int, int] = defaultdict(int)
        self._most_trainable: dict[int, int] = {}  # all four by optimizer
        self._by_parts = isinstance(method, _BY_PARTS)
        self._names = ParameterNames(trainer)
        self._is_excluded = (
            exclusions(trainer.lightning_module, method, self._names) if isinstance(method, AGC) else bool
        )
        self._was_finite = True

    def start(self, state: dict[str, Any] | None) -> None:
        if state is not None:
            self._load(state)

    def save(self) -> Saved:
        return SavedValues("clipping", self.state_dict(), self._load)

    def state_dict(self) -> dict[str, Any]:
        return {
            "method": type(self._prototype).__name__,
            "history": {index: method.state_dict() for index, method in self._methods.items()},
            "watches": {index: watch.state_dict() for index, watch in self._watches.items()},
            "trainable": dict(self._most_trainable),
        }

    def _load(self, state: dict[str, Any]) -> None:
        self._methods.clear()
        self._watches.clear()
        self._most_gradients.clear()
        self._most_trainable = dict(state.get("trainable", {}))
        if state["method"] == type(self._prototype).__name__:  # another method's history would mean nothing
            for index, history in state["history"].items():
                self._methods[index].load_state_dict(history)
        for index, watch in state["watches"].items():
            self._watches[index].load_state_dict(watch)

    def adjust(self, reading: Reading) -> None:
        # A factor worked out from one NaN would spread it to every gradient.
        if not reading.finite or not reading.parameters:
            return
        if len(reading.parameters) > self._most_gradients[reading.optimizer]:
            self._most_gradients[reading.optimizer] = len(reading.parameters)
            self._start_afresh_if_unfrozen(reading.optimizer)
        method = self._methods[reading.optimizer]
        if self._by_parts:
            (threshold, norm), limit = self._clip_parts(method, reading), self._max_norm
        else:
            threshold = float(method.threshold(reading.norm))  # a user's rule may give a NumPy number or a tensor
            if not threshold >= 0:
                raise ValueError(f"{type(method).__name__}.threshold() returned {threshold}; it must be 0 or more.")
            norm, limit = reading.norm, min(threshold, self._max_norm)
        if norm > limit:
            scale_gradients(reading.parameters, limit / norm)
        reading.threshold, reading.clipped_norm = min(threshold, self._max_norm), min(norm, limit)

    def accepted(self, step: Step) -> None:
        for reading in step.readings:
            if reading.finite and reading.parameters:
                self._learn(step, reading)
            elif not reading.finite and reading.loss_scale is None and self._was_finite:
                message = compose(
                    "the loss or its gradients were not finite. Clipping cannot fix that, and left them as they were.",
                    try_="add NaNRollback, which skips such a step.",
                )
                self._reporter.report("nonfinite_gradient", "alert", message, {})
            self._was_finite = reading.finite

    def _start_afresh_if_unfrozen(self, index: int) -> None:
        """A head's norms say nothing of the whole model's. A branch that was trainable but unused changes nothing."""
        trainable = sum(parameter.requires_grad for parameter in parameters_of(self._trainer.optimizers[index]))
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

    def _learn(self, step: Step, reading: Reading) -> None:
        method, watch = self._methods[reading.optimizer], self._watches[reading.optimizer]
        if not self._by_parts:
            method.learn(reading.norm)
        elif isinstance(method, AdaGC):
            method.learn(self._by_name(reading))
        clipped = reading.clipped_norm < reading.norm * (1 - _ROUNDING)
        if (usual := watch.observe(reading.norm, clipped)) is not None:
            self._report_spike(step, reading, usual, clipped=clipped)
        if step.logged:
            metrics = {
                "grad_norm": reading.norm,
                "grad_norm_clipped": reading.clipped_norm,
                "grad_threshold": reading.threshold,
                "clipped_share": sum(watch.clipped) / len(watch.clipped),
            }
            suffix = f"/optimizer_{reading.optimizer}" if len(self._trainer.optimizers) > 1 else ""
            self._reporter.log_metrics({name + suffix: v for name, v in metrics.items() if math.isfinite(v)})

    def _report_spike(self, step: Step, reading: Reading, usual: float, *, clipped: bool) -> None:
        norm, (name, largest) = reading.norm, max(self._by_name(reading).items(), key=itemgetter(1))
        outcome = f"It was clipped to {reading.clipped_norm:.3g}." if clipped else "The method let it through."
        message = compose(
            f"the gradient norm spiked to {norm:.3g} in {step.where()}, {norm / usual:.0f}x the usual. {outcome}",
            cause=f"{name} makes up {(largest / norm) ** 2:.0%} of the squared norm",
            try_="if spikes keep coming, look at those batches and at that layer's inputs.",
        )
        details: dict[str, Detail] = {"norm": norm, "usual_norm": usual, "norm_after": reading.clipped_norm}
        self._reporter.report("gradient_spike", "clip" if clipped else "alert", message, {**details, "parameter": name})

    def _by_name(self, reading: Reading) -> dict[str, float]:
        return dict(zip(map(self._names.of, reading.parameters), reading.norms, strict=True))
