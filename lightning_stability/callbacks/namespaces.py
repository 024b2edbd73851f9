"""Lightning ships twice, as ``lightning.pytorch`` and as ``pytorch_lightning``, with classes that are unrelated."""

import importlib
import sys
from typing import Any

_PACKAGES = ("pytorch_lightning", "lightning.pytorch")


def _import_both() -> None:
    """The copy imported last takes over the logger of messages such as "GPU available". Leave it with the user's."""
    shared = vars(importlib.import_module("lightning_utilities.core.rank_zero"))
    chosen = shared.get("log") if any(name in sys.modules for name in _PACKAGES) else None
    for name in _PACKAGES:
        importlib.import_module(name)
    if chosen is not None:
        shared["log"] = chosen


_import_both()

from lightning.pytorch import Callback  # noqa: E402

_Twin: Any = sys.modules["pytorch_lightning"].Callback  # to a type checker, the two have incompatible hooks


class EitherCallback(Callback, _Twin):  # type: ignore[misc]
    """A callback that the Trainer and the LightningCLI of both packages take for one of their own."""


def release_of(trainer: object) -> str:
    """The package that this Trainer comes from, and its version. The two packages need not be of the same release."""
    packages = (cls.__module__.partition(".")[0] for cls in type(trainer).__mro__)
    package = next(name for name in packages if name in ("lightning", "pytorch_lightning"))
    return f"{package} {sys.modules[package].__version__}"
