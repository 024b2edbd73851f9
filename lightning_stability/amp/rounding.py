"""Noticing updates that are too small for 16-bit weights, as under ``bf16-true`` at a fine-tuning learning rate.

Only torch's own optimizers are checked, since others may carry the remainder over.
"""

from collections.abc import Iterator

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_stability.compat.pytorch import local
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.incidents.incident import compose
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.state.learning_rates import LearningRates
from lightning_stability.tensors.norms import parameters_of, read
from lightning_stability.tensors.subclasses import inner_tensors
from lightning_stability.tensors.values import HALF

_SPAN = 20  # updates. At a learning rate that works, most weights sit out any one update, but few sit out this many
_SAMPLES = 1024  # of each tensor
_STUCK_SHARE = 0.6  # of the weights that have a gradient
_WARMED_UP = 0.5  # of the configured learning rate


class RoundedUpdates:
    """Follows a sample of the weights over a few updates, once in a run: as soon as any warm-up is over.

    Later, a run that has converged or whose learning rate has decayed would look the same.
    """

    def __init__(self, trainer: Trainer, ranks: Ranks, lrs: LearningRates, reporter: Reporter) -> None:
        self._trainer, self._ranks, self._lrs, self._reporter = trainer, ranks, lrs, reporter
        self._applies = ranks.any(next(self._weights(), None) is not None)
        self.checked = False
        self._samples: list[tuple[Tensor, Tensor, Tensor]] = []  # a weight, its sample, and where that had a gradient
        self._first_lrs: list[float] | None = None
        self._updates = 0

    @property
    def due(self) -> bool:
        return self._applies and not self.checked

    def before_update(self) -> None:
        if self._first_lrs is not None:
            return
        self._first_lrs, self._updates = self._lrs.scheduled(), 0
        dense = [w for w in self._weights() if w.grad is not None and w.grad.layout is torch.strided]
        self._samples = [(w, _sample(w).clone(), _sample(w.grad) != 0) for w in dense if w.grad is not None]

    def after_update(self) -> None:
        self._updates += 1
        if self._first_lrs is None or self._updates < _SPAN:
            return
        lrs = self._lrs
        trend = zip(self._first_lrs, lrs.scheduled(), lrs.configured(), strict=False)
        at_full_lr = any(_WARMED_UP * configured <= then and now <= then for then, now, configured in trend if then)
        if self._ranks.all(at_full_lr and lrs.scale == 1 and not lrs.paused):
            self.checked = True
            self._judge()
        self.start_again()

    def start_again(self) -> None:
        self._samples, self._first_lrs = [], None

    def _judge(self) -> None:
        counts = []
        for weight, then, live in self._samples:
            stands_for = local(weight).numel() / max(1, len(then))
            counts += [mask.sum().float() * stands_for for mask in (live & (_sample(weight) == then), live)]
        values = read(counts)
        stuck, total = self._ranks.sum([sum(values[::2]), sum(values[1::2])])
        if total and (share := stuck / total) >= _STUCK_SHARE:
            message = compose(
                f"{share:.0%} of the 16-bit weights that have a gradient did not move in {_SPAN} steps. Their updates "
                "are smaller than the gap between two 16-bit numbers, and round away.",
                try_='keep the weights in fp32, with precision="bf16-mixed"; or use an optimizer with Kahan '
                "summation or stochastic rounding.",
            )
            self._reporter.report("update_underflow", "alert", message, {"share": share})

    def _weights(self) -> Iterator[Tensor]:
        """Only those of torch's own optimizers: another may carry what is rounded off over to later steps."""
        plain = [each for each in self._trainer.optimizers if type(each).step.__module__.startswith("torch.optim")]
        trained = (weight for weight in parameters_of(*plain) if weight.dtype in HALF and weight.requires_grad)
        return (weight for weight in trained if inner_tensors(weight) is None)


def _sample(tensor: Tensor) -> Tensor:
    values = local(tensor.detach()).reshape(-1)
    return values[:: len(values) // _SAMPLES | 1]  # an odd stride meets every column
