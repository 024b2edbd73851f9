"""Recognising a hyperparameter sweep, without importing its library.

A loop that the user has written, Optuna's ``ask`` and ``tell`` included, shows no sign. Nor does a worker of Ray Train
that does not report to Tune.
"""

import os
import sys
import traceback
from contextlib import suppress
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lightning_stability.compat.callbacks import callbacks_of
from lightning_stability.errors import StabilityError

# By the start of the module that has called the fit, or that a callback comes from.
_LIBRARIES = {"optuna.": "Optuna", "optuna_integration.": "Optuna", "ray.tune.": "Ray Tune"}
# By what they put into the environment of a trial.
_SERVICES = {
    "WANDB_SWEEP_ID": "W&B",
    "NNI_TRIAL_JOB_ID": "NNI",
    "KATIB_TRIAL_NAME": "Katib",
    "CLOUD_ML_TRIAL_ID": "Vertex AI",
}
_HANDED_ON = "_sweep_of_the_launcher"


def sweep_of(trainer: Trainer) -> str | None:
    """The name of the library whose trial this fit is."""
    callbacks = callbacks_of(trainer)
    handed_on = (getattr(callback, _HANDED_ON, None) for callback in callbacks)
    return next(filter(None, handed_on), None) or _sweep(callbacks)


def sweep_to_hand_on() -> dict[str, str]:
    """Attributes for a callback that is being pickled. A spawned rank cannot see who has called its launcher."""
    sweep = None if get_spawning_popen() is None else _sweep([])
    return {_HANDED_ON: sweep} if sweep else {}


def _sweep(callbacks: list[Any]) -> str | None:
    modules = {kind.__module__ for callback in callbacks + _callbacks_of_ray_train() for kind in type(callback).__mro__}
    modules |= {str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe())}
    found = [name for start, name in _LIBRARIES.items() if any(module.startswith(start) for module in modules)]
    found += [name for variable, name in _SERVICES.items() if os.environ.get(variable, "") not in ("", "0")]
    return found[0] if found else "Hydra" if _hydra_sweeps() else None


def _callbacks_of_ray_train() -> list[Any]:
    """Its workers are processes of their own, and only the callbacks of their run tell them of Tune."""
    with suppress(Exception):  # this is no such worker
        context = sys.modules["ray.train.v2._internal.execution.context"].get_train_context()
        return list(context.train_run_context.run_config.callbacks)
    return []


def _hydra_sweeps() -> bool:
    """Whether this is a job of a multirun, unless that only serves to send one job to a cluster."""
    try:
        hydra = sys.modules["hydra.core.hydra_config"].HydraConfig.get()
    except (KeyError, ValueError):
        return False
    if "num" not in hydra.job:
        return False
    with suppress(Exception):  # only the basic sweeper leaves that file
        launch = sys.modules["yaml"].safe_load(Path(hydra.runtime.cwd, hydra.sweep.dir, "multirun.yaml").read_bytes())
        parser = sys.modules["hydra.core.override_parser.overrides_parser"].OverridesParser.create()
        overrides = parser.parse_overrides(launch["hydra"]["overrides"]["task"])
        return bool(hydra.sweeper.get("params")) or any(each.is_sweep_override() for each in overrides)
    return True


def error_for_a_hopeless_run(trainer: Trainer) -> type[StabilityError]:
    """Any other error than its own would end Optuna's whole study, where a run that gives NaN does not."""
    pruned = getattr(sys.modules.get("optuna"), "TrialPruned", None) if sweep_of(trainer) == "Optuna" else None
    if pruned is None:
        return StabilityError
    return type(StabilityError.__name__, (StabilityError, pruned), {"__reduce__": _as_a_plain_error})


def _as_a_plain_error(error: StabilityError) -> tuple[object, ...]:
    """A class that is made on the spot cannot be pickled."""
    return StabilityError, (str(error), error.checkpoint_path)
