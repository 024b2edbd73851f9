"""Recognising a hyperparameter sweep, without importing its library."""

import os
import sys

from lightning.pytorch import Trainer

from lightning_stability.compat.callbacks import callbacks_of
from lightning_stability.errors import StabilityError

# By the start of the module that one of their callbacks comes from.
_LIBRARIES = {"optuna.": "Optuna", "optuna_integration.": "Optuna", "ray.tune.": "Ray Tune"}


def sweep_of(trainer: Trainer) -> str | None:
    """The name of the library whose trial this fit is."""
    modules = {kind.__module__ for callback in callbacks_of(trainer) for kind in type(callback).__mro__}
    found = (name for start, name in _LIBRARIES.items() if any(module.startswith(start) for module in modules))
    return next(found, "W&B" if os.environ.get("WANDB_SWEEP_ID") else None)


def error_for_a_hopeless_run(trainer: Trainer) -> type[StabilityError]:
    """Any other error than its own would end Optuna's whole study, where a run that gives NaN does not."""
    pruned = getattr(sys.modules.get("optuna"), "TrialPruned", None) if sweep_of(trainer) == "Optuna" else None
    if pruned is None:
        return StabilityError
    return type(StabilityError.__name__, (StabilityError, pruned), {"__reduce__": _as_a_plain_error})


def _as_a_plain_error(error: StabilityError) -> tuple[object, ...]:
    """A class that is made on the spot cannot be pickled."""
    return StabilityError, (str(error), error.checkpoint_path)
