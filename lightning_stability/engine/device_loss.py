"""Ending a run whose device has failed for good, as a CUDA device does after a device-side assert.

Every later call to it raises, so no batch can be skipped. What is in host memory can still be saved.

The checkpoint has a snapshot's weights and optimizer state. A learning rate that is kept on the device may be as old as
that, and a callback's state is left out if it needs the device for more than a score. A callback that saves on
exceptions fails in its turn, so the user may see torch's error last.
"""

from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_stability.compat.loop import batch_index, raise_after_teardown
from lightning_stability.engine.services import Services
from lightning_stability.engine.step import Step
from lightning_stability.errors import StabilityError
from lightning_stability.incidents.incident import compose
from lightning_stability.incidents.sinks import say
from lightning_stability.replay.batch import StepBatches
from lightning_stability.state.handover import NothingSaved
from lightning_stability.tensors.batches import name_indices
from lightning_stability.util.quoting import quote
from lightning_stability.util.text import first

_AFTER_AN_ASSERT = (
    "a NaN that reaches binary_cross_entropy or multinomial does this, and so does a label or an index out of range. "
    "Use binary_cross_entropy_with_logits, or raise if `not x.isfinite().all()` ahead of the call: that batch is then "
    "skipped. To find the line, run that batch on the CPU, or set CUDA_LAUNCH_BLOCKING=1."
)
_OTHERWISE = "run that batch on the CPU, or set CUDA_LAUNCH_BLOCKING=1, to find the line; or check the device's health."
_TorchError: Any = getattr(torch, "AcceleratorError", RuntimeError)  # from torch 2.8


class _DeviceLost(StabilityError, _TorchError):  # type: ignore[misc]
    """Code that catches torch's own error catches this too."""


def stop_for_lost_device(services: Services, error: BaseException) -> None:
    """From ``on_exception``, on this rank alone: the others are out of reach."""
    on_rank = services.ranks.naming(services.ranks.rank)
    words, where = quote(error, first_line=True), _whereabouts(services.trainer, services.undo.step, services.batches)
    say(f"[stability] The device failed{on_rank}: {where}. Saving what is left.")  # NCCL may abort us meanwhile
    with services.ranks.solo():
        path, saved = _save(services)
    message = compose(
        f"stopped training. The device failed{on_rank}, and takes no more work from this process.",
        cause=words,
        batch=where,
        saved=saved,
        try_=_AFTER_AN_ASSERT if "assert" in words or "CUBLAS" in words else _OTHERWISE,
    )
    incident = services.reporter.report("device_lost", "stop", message, {"checkpoint": path}, alone=True)
    say(f"[stability] {incident.message}")  # the process may abort before it can show the error
    raise_after_teardown(services.trainer, _DeviceLost(incident.message, path), error)


def _save(services: Services) -> tuple[str | None, str]:
    trainer = services.trainer
    whole = not services.sharding.sharded and not any(hasattr(o, "consolidate_state_dict") for o in trainer.optimizers)
    try:
        found = services.hooks.first("device_lost", whole)
        if not whole:
            return None, "nothing, since other ranks hold a part of the state. Resume from your last checkpoint."
        if found is None:
            return None, "nothing, since only NaNRollback keeps the state in host memory."
        trainer.strategy.checkpoint_io.save_checkpoint(found[0], path := services.stopper.path("last_good.ckpt"))
    except NothingSaved as why:
        return None, f"nothing: {why!r}."
    except Exception as failure:
        return None, f"nothing: {quote(failure)}."
    return path, f"{found[1]}; resume in a new process with ckpt_path={path!r}"


def _whereabouts(trainer: Trainer, step: Step | None, batches: StepBatches) -> str:
    """The host learns of the failure at its next wait, and waits once in each step."""
    last = batch_index(trainer)
    if trainer.validating or step is None:
        where = (step or Step(trainer, last)).where()
        return f"in validation, after {where}" if trainer.validating else f"between steps, at {where}"
    named = []
    with suppress(Exception):
        for index, draw in batches.draws().items():
            if draw is not None and (samples := name_indices(draw.indices())):
                named.append(samples if step.first_batch == last else f"{index} had {samples}")
    return "; ".join([step.where(), *first(named[::-1], 16)])
