"""The tensor operations that led up to an exception."""

import sys
import traceback
from collections import deque
from contextlib import suppress
from types import FrameType
from typing import Any

from lightning_stability.compat import dispatch
from lightning_stability.diagnosis.sites import IGNORES_NAN, deciding_lines, sites
from lightning_stability.tensors.batches import leaves
from lightning_stability.tensors.values import as_floating, is_floating, nonfinite_in
from lightning_stability.util.origin import in_loop

_REMEMBERED = 8  # operations; a test of a tensor takes a few, and older ones say little about the exception
_A_NUMBER = "a number that the step checked or read"
_Stack = list[tuple[FrameType, int]]  # frames and their lines, innermost first


class LastOperations(dispatch.OperatorWatch):
    """Watches a replay, to see whether it ended while non-finite values were being inspected.

    That finds the values which have no name, as in ``if not torch.isfinite(net(x)).all(): raise``.

    Attributes:
        nonfinite_operand: Of one of the failing code's last operations: a NaN, or an infinity that it inspected or
            failed on.
        failed_check: What the step found non-finite at any point, and may have replaced. A test for missing labels is
            not that.
        cast_to_integer: A non-finite tensor that the step has made indices of.
    """

    def __init__(self) -> None:
        super().__init__()
        self._recent: deque[tuple[str, Any, _Stack]] = deque(maxlen=_REMEMBERED)
        self._scalars: deque[_Stack] = deque(maxlen=_REMEMBERED)  # where a non-finite number was read, however long ago
        self._raised = False
        self.nonfinite_operand: str | None = None
        self.failed_check: str | None = None
        self.cast_to_integer: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, stack = dispatch.operator_name(func), list(traceback.walk_stack(sys._getframe(1)))
        self._recent.append((name, dispatch.operands(name, args), stack))
        self._raised = True
        result = func(*args, **(kwargs or {}))
        self._raised = False
        if name in IGNORES_NAN:
            self._recent.clear()
        if name in dispatch.CHECKS and args[0].numel() == 1 and nonfinite_in(args[0]):
            self._scalars.append(stack)
            self.failed_check = _A_NUMBER
        if name in dispatch.CHECKS and args[0].requires_grad and nonfinite_in(args[0]):
            self.failed_check = self.failed_check or "a result that the step checked"
        if name == dispatch.CAST and not is_floating(result) and nonfinite_in(args[0]):
            self.cast_to_integer = "a tensor that was cast to integers"
        return result

    def __exit__(self, exc_type: Any, exc_val: Any, exc_tb: Any) -> None:
        super().__exit__(exc_type, exc_val, exc_tb)
        with suppress(Exception):  # the replay's own exception must come through
            self.nonfinite_operand = None if exc_val is None else self._find_operand(exc_val)
        self._recent.clear()  # their frames hold the activations
        self._scalars.clear()

    def _find_operand(self, error: BaseException) -> str | None:
        if in_loop(next(sites(error.__traceback__)).frame) and not self._raised:
            return None  # Lightning refuses shapes and types, never values
        lines = deciding_lines(error)

        def led_to_error(stack: _Stack) -> bool:
            return next((line in lines[frame] for frame, line in stack if frame in lines), True)

        if any(map(led_to_error, self._scalars)):
            return _A_NUMBER
        if not self._recent or not (self._raised or self._recent[-1][0] in dispatch.READS):
            return None  # the exception did not follow from any tensor's values
        for age, (name, arguments, stack) in enumerate(reversed(self._recent)):
            inspected = name in dispatch.INSPECTIONS or age == 0
            for _, leaf in leaves(arguments) if led_to_error(stack) else ():
                values = as_floating(leaf)
                if values is not None and (~values.isfinite() if inspected else values.isnan()).any():
                    return f"an input of {name}"
        return None
