"""Ending a run whose device has failed for good, as a CUDA device does after a device-side assert.

Every later call to it raises, so no batch can be skipped. What is in host memory can still be saved.
"""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch

from lightning_stability.compat.loop import batch_index, raise_after_teardown
from lightning_stability.errors import StabilityError
from lightning_stability.incidents.incident import compose
from lightning_stability.incidents.sinks import say
from lightning_stability.tensors.batches import name_indices
from lightning_stability.tensors.devices import is_out_of_memory
from lightning_stability.util.text import first

if TYPE_CHECKING:
    from lightning_stability.engine.engine import GuardedStep

_AFTER_AN_ASSERT = (
    "a NaN that reaches binary_cross_entropy or multinomial does this, and so does a label or an index out of range. "
    "Use binary_cross_entropy_with_logits, or raise if `not x.isfinite().all()` ahead of the call: that batch is then "
    "skipped. To find the line, run that batch on the CPU, or set CUDA_LAUNCH_BLOCKING=1."
)
_OTHERWISE = "run that batch on the CPU, or set CUDA_LAUNCH_BLOCKING=1, to find the line; or check the device's health."
_TorchError: Any = getattr(torch, "AcceleratorError", RuntimeError)  # from torch 2.8


class _DeviceLost(StabilityError, _TorchError):  # type: ignore[misc]
    """Code that catches torch's own error catches this too."""


def is_lost(device: torch.device, error: BaseException) -> bool:
    """The first error may be any library's, so the device is asked."""
    if device.type == "cpu" or not isinstance(error, RuntimeError) or isinstance(error, StabilityError):
        return False
    try:
        torch.ones((), device=device).add(1).item()
    except RuntimeError as answer:
        return not is_out_of_memory(answer)
    return False


def stop_for_lost_device(step: "GuardedStep", error: BaseException) -> None:
    """From ``on_exception``, on this rank alone: the others are out of reach."""
    trainer = step.trainer
    on_rank = step.ranks.naming(step.ranks.rank)
    with step.ranks.solo(), step.replayer.switched_off():
        path, saved = _save(step)
    words = str(error).strip().partition("\n")[0].rstrip(".")
    message = compose(
        f"stopped training. The device failed{on_rank}, and takes no more work from this process.",
        cause=f"{type(error).__name__}: {words}",
        batch=_whereabouts(step),
        saved=saved,
        try_=_AFTER_AN_ASSERT if "assert" in words or "CUBLAS" in words else _OTHERWISE,
    )
    incident = step.reporter.report("device_lost", "stop", message, {"checkpoint": path}, alone=True)
    say(f"[stability] {incident.message}")  # the process may abort before it can show the error
    raise_after_teardown(trainer, _DeviceLost(incident.message, path), error)


def _save(step: "GuardedStep") -> tuple[str | None, str]:
    if step.sharding.sharded or any(hasattr(each, "consolidate_state_dict") for each in step.trainer.optimizers):
        for guard in step.guards:
            guard.device_lost(save=False)
        return None, "nothing, since other ranks hold a part of the state. Resume from your last checkpoint."
    try:
        found = next(filter(None, [guard.device_lost(save=True) for guard in step.guards]), None)
        if found is None:
            return None, "nothing, since only NaNRollback keeps the state in host memory."
        path = step.stopper.path("last_good.ckpt")
        step.trainer.strategy.checkpoint_io.save_checkpoint(found[0], path)
    except Exception as failure:
        return None, f"nothing: {failure!r}."
    return path, f"{found[1]}; resume in a new process with ckpt_path={path!r}"


def _whereabouts(step: "GuardedStep") -> str:
    """The host learns of the failure at its next wait, and waits once in each step."""
    if step.trainer.validating:
        return f"in validation, after {step.where()}"
    if step.window is None:
        return f"between steps, at {step.where()}"
    named = []
    with suppress(Exception):
        for index, draw in step.replayer.draws().items():
            if draw is not None and (samples := name_indices(draw.indices())):
                named.append(
                    samples if step.window.first_batch == batch_index(step.trainer) else f"{index} had {samples}"
                )
    return "; ".join([step.where(), *first(named[::-1], 16)])
