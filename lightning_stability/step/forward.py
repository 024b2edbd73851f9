"""Surviving one rank's exception in the forward pass, under DDP.

The other ranks are on their way to the gradient all-reduce, so this one must get there too. The exception is caught
inside DDP's forward, a zero loss stands in, and the step is vetoed on all ranks when they next agree.
"""

import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_stability.diagnosis.exceptions import release_frames
from lightning_stability.reporting.sinks import say
from lightning_stability.step import seam
from lightning_stability.step.sharding import Sharding

_TRACEBACKS_SHOWN = 3
_OUTSIDE_FORWARD = "it came after the forward pass, when the ranks may be exchanging gradients"


class ForwardShield:
    """Wraps ``training_step`` for one call at a time; a lasting wrapper would break pickling and signature checks."""

    def __init__(self, trainer: Trainer, sharding: Sharding, excuse: Callable[[Exception], bool]) -> None:
        self._trainer = trainer
        self._sharding = sharding
        self._excuse = excuse
        self.logs = seam.SyncedLogs(trainer)
        self.used: Sequence[Tensor] = []  # the parameters that had gradients in the last good step
        self._synced_norm = trainer.world_size > 1 and any(
            isinstance(m, nn.SyncBatchNorm) for m in trainer.lightning_module.modules()
        )
        self._collectives: int | None = None  # the most that a forward pass has made
        self._survived = 0
        self.stood_in = False
        self._refusal: str | None = None

    @property
    def self_contained(self) -> bool:
        """Whether a forward pass is known to need no other rank, as far as can be told."""
        return not (self._sharding.sharded or self._synced_norm or self._collectives)

    def training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        module = self._trainer.lightning_module
        real = module.training_step
        self.stood_in, self._refusal = False, _OUTSIDE_FORWARD

        def once(*args: Any, **kwargs: Any) -> Any:
            patch.close()
            before = seam.collectives_made()
            try:
                output = real(*args, **kwargs)
            except Exception as error:
                self._refusal = self._why_fatal(seam.collectives_made() - before)
                shown = traceback.format_exc()
                if self._refusal is not None or not self._excuse(error):
                    raise
                self._show(shown)
                release_frames(error)
                self._refusal = _OUTSIDE_FORWARD
                return self._stand_in()
            self._collectives = max(self._collectives or 0, seam.collectives_made() - before)
            return output

        with ExitStack() as patch, ExitStack() as holding:
            if module.automatic_optimization and not self._sharding.sharded:
                holding.enter_context(self.logs.held())
            patch.enter_context(seam.replaced(module, "training_step", once))
            return original(*args, **kwargs)

    def explain(self) -> str:
        """A note for an exception that ends the run."""
        where = f"This is rank {self._trainer.global_rank}."
        return where if self._refusal is None else f"{where} No exception can be survived here, since {self._refusal}."

    def _why_fatal(self, collectives: int) -> str | None:
        if self._sharding.sharded:
            return "the model is sharded, and the other ranks are waiting for this one's part"
        if not self._trainer.lightning_module.automatic_optimization:
            return "under manual optimization the other ranks' backward passes cannot be matched"
        unknown = self._collectives is None and (collectives or self._synced_norm)
        if unknown or collectives < (self._collectives or 0):
            return "the other ranks are waiting in a collective of the forward pass, such as SyncBatchNorm's"
        return None

    def _show(self, text: str) -> None:
        self._survived += 1
        if self._survived <= _TRACEBACKS_SHOWN:
            say(f"[stability] Rank {self._trainer.global_rank} raised this, and all ranks will skip the step:\n{text}")

    def _stand_in(self) -> Tensor:
        self.stood_in = True
        module = self._trainer.lightning_module
        sparse = {id(m.weight) for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse}
        # A static graph must be walked exactly as before. Otherwise DDP is content with all parameters.
        static = self.used and getattr(self._trainer.strategy.model, "static_graph", False)
        total = torch.zeros((), device=self._trainer.strategy.root_device)
        for parameter in self.used if static else module.parameters():
            if parameter.requires_grad:
                first = torch.zeros(1, dtype=torch.long, device=parameter.device)
                part = nn.functional.embedding(first, parameter, sparse=True) if id(parameter) in sparse else parameter
                total = total + 0 * part.sum().real
        return total
