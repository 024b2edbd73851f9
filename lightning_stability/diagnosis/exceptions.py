"""Deciding whether an exception was raised because of non-finite values.

Its wording proves nothing either way, so the evidence is the values: those in the frames of its traceback, and those
that the last operations before it were working on.
"""

import math
import re
import traceback
from collections import deque
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_stability.diagnosis.batch import as_floating, leaves
from lightning_stability.errors import StabilityError
from lightning_stability.state.health import is_floating

_NEVER_ABOUT_VALUES = (
    AttributeError,
    ImportError,
    StabilityError,
    KeyError,
    MemoryError,
    NameError,
    NotImplementedError,
    OSError,
    StopIteration,
    SyntaxError,
    TypeError,
    torch.OutOfMemoryError,
)
# How torch words mistakes of shape, dtype and device, and failures of the machine. A NaN nearby does not cause these.
_TORCH_MISUSE = re.compile(
    r"shapes cannot be multiplied|must match the size of tensor|Sizes of tensors must match|invalid for input of size"
    r"|size mismatch|to be equal size|Dimension out of range|to have \d+ channels|must match the existing size"
    r"|doesn't match the broadcast shape|to match target batch_size|must be the same as input size"
    r"|must have the same dtype|expected scalar type|Expected all tensors to be on"
    r"|modified by an inplace operation|backward through the graph a second time|can't allocate memory|CUDA error"
)
_BAD_INDEX = re.compile(r"out of bounds|out of range")
_FINITENESS_TESTS = frozenset({"isnan", "isinf", "isfinite"})
# The first argument of these may be fresh memory, with anything in it.
OVERWRITES = frozenset({"copy_", "fill_", "zero_", "bernoulli_", "normal_", "uniform_", "exponential_"})
_LOOP_MODULES = ("lightning.", "pytorch_lightning.", "lightning_stability.")


def could_be_numerical(error: Exception) -> bool:
    if isinstance(error, _NEVER_ABOUT_VALUES) or type(error).__name__ == "MisconfigurationException":
        return False
    return not (type(error) in (RuntimeError, ValueError, IndexError) and _TORCH_MISUSE.search(str(error)))


def about_indices(error: Exception) -> bool:
    return isinstance(error, IndexError) or (type(error) is RuntimeError and bool(_BAD_INDEX.search(str(error))))


def about_constant_loss(error: Exception) -> bool:
    """Whether backward was given a loss without a graph: a stand-in for a non-finite one, or a detached one."""
    return type(error) is RuntimeError and "does not require grad" in str(error)


def nonfinite_local(error: BaseException) -> str | None:
    """The name of a variable that held NaN when the exception was raised.

    Infinite tensors are too often deliberate to count. So are plain floats, except in a function that tests them.
    """
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").startswith(_LOOP_MODULES):
            continue
        testing = isinstance(error, OverflowError) or not _FINITENESS_TESTS.isdisjoint(frame.f_code.co_names)
        for name, value in frame.f_locals.items():
            for path, leaf in leaves(value, name):
                if type(leaf) is float:
                    found = testing and not math.isfinite(leaf)
                else:
                    found = (values := as_floating(leaf)) is not None and bool(values.isnan().any())
                if found:
                    return f"`{path}` in {frame.f_code.co_name}()"
    return nonfinite_local(error.__cause__) if error.__cause__ is not None else None


def release_frames(error: BaseException | None) -> None:
    """Free the activations that the tracebacks of a survived exception hold."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def _nonfinite(value: object) -> bool:
    return (values := as_floating(value)) is not None and not values.isfinite().all()


class LastOperations(TorchDispatchMode):
    """Watches a replay, to see whether it ended while non-finite values were being inspected.

    That finds the values which have no name, as in ``if not torch.isfinite(net(x)).all(): raise``.
    """

    # How values reach Python or NumPy.
    _READS = frozenset({"_local_scalar_dense", "is_nonzero", "equal", "allclose", "detach", "alias", "_to_copy"})
    # How they are tested. `isfinite` is made of `abs`, `eq` and `ne`.
    _INSPECTIONS = frozenset(
        {"isnan", "isinf", "isposinf", "isneginf", "isfinite", "eq", "ne", "lt", "le", "gt", "ge"}
        | {"_local_scalar_dense", "linalg_cholesky_ex", "linalg_inv_ex", "_linalg_solve_ex"}
    )
    _CHECKS = frozenset({"_local_scalar_dense", "isnan", "isinf", "eq", "ne"})

    def __init__(self) -> None:
        super().__init__()
        self._recent: deque[tuple[str, Any]] = deque(maxlen=8)
        self._raised = False
        self._scalar: str | None = None
        self._output: str | None = None
        self.cast_to_integer: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        self._recent.append((name, args[1:] if name in OVERWRITES else args))
        self._raised = True
        result = func(*args, **(kwargs or {}))
        self._raised = False
        if name in self._CHECKS and args[0].numel() == 1 and _nonfinite(args[0]):
            self._scalar = "a number that the step checked or read"  # however long ago
        if name in self._CHECKS and args[0].requires_grad and _nonfinite(args[0]):
            self._output = "a result that the step checked"
        if name == "_to_copy" and not is_floating(result) and _nonfinite(args[0]):
            self.cast_to_integer = "a tensor that was cast to integers"
        return result

    def failed_check(self) -> str | None:
        """What the step found non-finite at any point, and may have replaced. A test for missing labels is not that."""
        return self._scalar or self._output

    def nonfinite_operand(self) -> str | None:
        """One of the last operations, if it was given a NaN, or inspected or failed on an infinity."""
        if self._scalar is not None:
            return self._scalar
        if not self._recent or not (self._raised or self._recent[-1][0] in self._READS):
            return None  # the exception did not follow from any tensor's values
        for age, (name, arguments) in enumerate(reversed(self._recent)):
            inspected = name in self._INSPECTIONS or age == 0
            for _, leaf in leaves(arguments):
                values = as_floating(leaf)
                if values is not None and (~values.isfinite() if inspected else values.isnan()).any():
                    return f"an input of {name}"
        return None
