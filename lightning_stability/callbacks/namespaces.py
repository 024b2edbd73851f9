"""Lightning ships twice, as ``lightning.pytorch`` and as ``pytorch_lightning``, with classes that are unrelated."""

import functools
import importlib
import sys
from collections.abc import Callable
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

from lightning_stability.compat.callbacks import callbacks_of  # noqa: E402

_Twin: Any = sys.modules["pytorch_lightning"].Callback  # to a type checker, the two have incompatible hooks


class EitherCallback(Callback, _Twin):  # type: ignore[misc]
    """A callback that the Trainer and the LightningCLI of both packages take for one of their own."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for hook in vars(cls).keys() & {"setup", "on_exception"}:
            setattr(cls, hook, _for_instances(vars(cls)[hook]))


def _for_instances(hook: Callable[..., None]) -> Callable[..., None]:
    """A Trainer that was given the class arrives in the place of ``self``: in ``setup``, and then with its error."""

    @functools.wraps(hook)
    def checked(self: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(self, EitherCallback):
            hook(self, *args, **kwargs)
        elif hook.__name__ == "setup":
            name = next(entry.__name__ for entry in callbacks_of(self) if isinstance(entry, type))
            raise TypeError(f"The Trainer was given the class {name}, without parentheses. Write callbacks=[{name}()].")

    return checked


def release_of(trainer: object) -> str:
    """The package that this Trainer comes from, and its version. The two packages need not be of the same release."""
    packages = (cls.__module__.partition(".")[0] for cls in type(trainer).__mro__)
    package = next(name for name in packages if name in ("lightning", "pytorch_lightning"))
    return f"{package} {sys.modules[package].__version__}"
