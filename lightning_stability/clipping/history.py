"""Keeping a clipping method's history in checkpoints, as plain values."""

import copy
import inspect
import numbers
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from lightning_stability.util.quantiles import Recent


class ClippingMethod:
    """What every method has in common: each optimizer gets its own deep copy, whose history goes into checkpoints."""

    def on_unfreezing(self) -> None:
        """The optimizer has gained trainable parameters, so its norms may leap. By default the history stays."""

    def state_dict(self) -> dict[str, Any]:
        """Every attribute that is not named after an argument of ``__init__``, as plain values."""
        arguments = _arguments(type(self).__init__)
        history = {name: value for name, value in vars(self).items() if name.lstrip("_") not in arguments}
        return {name: _plain(value, f"{type(self).__name__}.{name}") for name, value in history.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in copy.deepcopy(dict(state)).items():
            setattr(self, name, _like(getattr(self, name, None), value))


@lru_cache(maxsize=32)
def _arguments(function: Callable[..., None]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _plain(value: Any, name: str) -> Any:
    """What ``torch.load(weights_only=True)`` accepts, in new containers."""
    if value is None or isinstance(value, bool | str) or type(value) in (int, float):
        return value
    if isinstance(value, dict):
        return {_plain(key, name): _plain(item, name) for key, item in value.items()}
    if isinstance(value, list | tuple | deque | Recent):
        if type(value) is not tuple and set(map(type, value)) <= {bool, int, float}:
            return list(value)
        return (tuple if isinstance(value, tuple) else list)(_plain(item, name) for item in value)
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise TypeError(
        f"{name} holds a {type(value).__name__}, which cannot go into a checkpoint. Use numbers, lists, dicts and "
        "deques, or override `state_dict` and `load_state_dict`."
    )


def _like(model: Any, value: Any) -> Any:
    """Put a plain ``value`` back into the kinds of container that ``model`` has, such as a ``Counter``."""
    if isinstance(model, deque | Recent):
        return (deque if isinstance(model, deque) else Recent)(value, model.maxlen)
    if not (isinstance(model, dict) and isinstance(value, dict)):
        return value
    restored = copy.copy(model)
    restored.clear()
    for key, item in value.items():
        restored[key] = _like(model[key] if isinstance(model, defaultdict) else model.get(key), item)
    return restored
