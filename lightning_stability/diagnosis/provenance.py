"""Following non-finite values through a replay, back to the operation that made the one that mattered.

The first infinity is often innocent (a mask), and the first NaN often comes long after the guilty infinity. So each
non-finite tensor carries its origin, and the one that reaches the loss or a gradient is asked for it.
"""

import math
import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_stability.diagnosis.batch import as_floating, leaves, nonfinite_rows
from lightning_stability.diagnosis.submodules import Submodules
from lightning_stability.state.health import nonfinite_kinds
from lightning_stability.state.origin import in_framework, is_users
from lightning_stability.step import seam
from lightning_stability.step.seam import dispatch


@dataclass(frozen=True)
class Origin:
    """Where a non-finite value came from.

    Attributes:
        operation: Its name; for the backward pass, that of the forward operation.
        step: The operation that really ran, such as the division inside the backward pass of a square root.
        operand: What it was given there: ``"zero"``, ``"negative"``, ``"masked"``, ``"large"``, ``"empty"`` or ``""``.
        place: The user's ``file.py:line``.
        deliberate: A constant, a buffer or an input, whose path is then the ``operation``: not computed in this step.
    """

    operation: str
    step: str = ""
    made: str = ""
    operand: str = ""
    backward: bool = False
    place: str = ""
    module: str = ""
    rows: tuple[int, ...] = ()
    deliberate: bool = False


_GIVEN = Origin("a constant, a buffer or an input", deliberate=True)


class Provenance(dispatch.TorchDispatchMode):
    """A watch for a replay. Afterwards ``culprit`` is the answer, if there is one."""

    def __init__(self, root: nn.Module, batch_size: int | None, batch: object) -> None:
        super().__init__()
        self._submodules = Submodules(root)
        self._batch_size = batch_size
        self._origins = dispatch.WeakIdKeyDictionary()  # by storage, so that views share theirs
        for path, leaf in leaves(batch):
            if isinstance(leaf, Tensor) and _kinds(leaf):
                self._origins[_storage(leaf)] = Origin(path, deliberate=True)
        self._sites: dict[int, tuple[str, str]] = {}  # by the autograd node's sequence number
        self._hooks = ExitStack()
        self._reached: Origin | None = None
        self._last_used: Origin | None = None
        self._paused = False

    @property
    def culprit(self) -> Origin | None:
        """What reached the loss or a gradient; or, if the step raised first, what it was last working on."""
        return self._reached or self._last_used

    def inspect(self, tensors: Iterable[Tensor]) -> None:
        """Called by the replay with each loss, and with the gradients."""
        self._paused = True
        for tensor in tensors if self._reached is None else ():
            if _kinds(tensor):
                self._reached = self._origins.get(_storage(tensor), _GIVEN)
                break
        self._paused = False

    def __enter__(self) -> "Provenance":
        self._hooks.enter_context(self._submodules.followed())
        super().__enter__()
        return self

    def __exit__(self, exc_type: Any, exc_val: Any, exc_tb: Any) -> None:
        self._hooks.close()
        super().__exit__(exc_type, exc_val, exc_tb)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = dispatch.operator_name(func)
        if self._paused or "empty" in name:
            return func(*args, **(kwargs or {}))
        node = dispatch.running_node()
        if node is None:
            site = (user_line(), self._submodules.innermost)
            self._sites.setdefault(dispatch.newest_node_number(), site)
        else:
            site = self._sites.get(seam.node_number(node), ("", ""))
        arguments = (*dispatch.operands(name, args), *(kwargs or {}).values())
        given = [item for value in arguments for item in (value if isinstance(value, list | tuple) else [value])]
        parents = [
            (kinds, self._origins.get(_storage(leaf), _GIVEN) if isinstance(leaf, Tensor) else _GIVEN)
            for leaf in given
            if (kinds := _kinds(leaf))
        ]
        self._last_used = next((origin for _, origin in parents if not origin.deliberate), self._last_used)
        if name.endswith("_") and given and isinstance(given[0], Tensor):  # it is about to be written over
            given[0] = given[0].clone()
        result = func(*args, **(kwargs or {}))
        for _, output in leaves(result):
            if isinstance(output, Tensor) and (kinds := _kinds(output)):
                self._origins[_storage(output)] = _inherited(name, kinds, parents) or Origin(
                    operation=name.strip("_") if node is None else _forward_name(node.name()),
                    made="NaN" if "NaN" in kinds else min(kinds),
                    operand="masked" if parents else _operand(output, given),
                    step=name.strip("_"),
                    backward=node is not None,
                    place=site[0],
                    module=site[1],
                    rows=nonfinite_rows(output, self._batch_size),
                )
        return result


def user_line() -> str:
    """The innermost line of the user's own code; failing that, of a library other than torch."""
    frame, fallback = sys._getframe(1), ""
    while frame.f_back is not None and frame.f_code.co_name != "call_training_step":
        path = frame.f_code.co_filename
        if not in_framework(frame):
            line = f"{os.path.basename(path)}:{frame.f_lineno}"
            if is_users(path):
                return line
            fallback = fallback or line
        frame = frame.f_back
    return fallback


def _inherited(name: str, kinds: set[str], parents: list[tuple[set[str], Origin]]) -> Origin | None:
    """The origin that an operation only passed on; ``None`` if it is to blame itself."""
    given: set[str] = set().union(*(parent_kinds for parent_kinds, _ in parents))
    if given == {"-inf"} and (("NaN" in kinds and "softmax" in name) or ("inf" in kinds and "exp" in name)):
        return None  # however the mask was made, as by the log of zero
    ranked = sorted(parents, key=lambda pair: ("NaN" not in pair[0], "inf" not in pair[0], pair[1] is _GIVEN))
    if not ranked or ("NaN" not in given and not kinds <= given and all(origin.deliberate for _, origin in ranked)):
        return None
    return next(origin for _, origin in ranked if kinds <= given or "NaN" in given or not origin.deliberate)


def _kinds(value: object) -> set[str]:
    if isinstance(value, float):
        return set() if math.isfinite(value) else {"NaN" if math.isnan(value) else str(value)}
    values = as_floating(value)
    return set() if values is None or values.isfinite().all() else set(nonfinite_kinds(values))


def _operand(output: Tensor, given: list[object]) -> str:
    """What the operation's last tensor operand held where the result is not finite."""
    if any(isinstance(operand, Tensor) and not operand.numel() for operand in given):
        return "empty"
    for operand in reversed(given):
        if isinstance(operand, Tensor) and operand is not output and output.layout is torch.strided:
            try:
                values = operand.expand_as(output)[~output.isfinite()]
            except RuntimeError:  # not elementwise
                continue
            if (values == 0).all():
                return "zero"
            if not values.is_complex():
                large = (values.abs() > 10).all() and not output.isnan().any()
                return "large" if large else "negative" if (values <= 0).all() else ""
    return "zero" if any(isinstance(operand, int | float) and operand == 0 for operand in given[1:2]) else ""


def _forward_name(node: str) -> str:
    name = node.partition("Backward")[0].rpartition("::")[2]
    return "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in name).strip("_")


def _storage(tensor: Tensor) -> object:
    return tensor.untyped_storage() if tensor.layout is torch.strided else tensor
