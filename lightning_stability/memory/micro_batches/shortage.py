"""Telling that a pass has failed for lack of memory, and getting back the room and the kernels for another."""

import gc
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from lightning_stability.compat.graphs import free_graphs
from lightning_stability.diagnosis.exceptions import release_frames
from lightning_stability.tensors.devices import is_out_of_memory
from lightning_stability.util.limits import process_limits

_NO_ROOM_FOR_A_KERNEL = "could not create a primitive"  # oneDNN's words
_LAST_NOTED = 64  # of a list on a module; a pass has appended no more than that


class Shortage:
    """oneDNN compiles a CPU kernel for each new shape. Once ``ulimit`` has refused it the room, it never works again.

    So it is then turned off for good, and ``tell`` is called with the error.
    """

    def __init__(self, tell: Callable[[Exception], None]) -> None:
        self._tell = tell

    def is_behind(self, error: Exception) -> bool:
        if type(error) is not RuntimeError or error.args != (_NO_ROOM_FOR_A_KERNEL,) or not process_limits():
            return is_out_of_memory(error)
        if torch.backends.mkldnn.enabled:
            torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
            self._tell(error)
        return True


def free_memory(error: Exception, module: nn.Module, losses: Sequence[Tensor | None] = ()) -> list[Tensor]:
    """Release what a failed pass holds: in its frames, in its losses' graphs, and in what modules have noted of it.

    Return the leaves that the graphs of the ``losses`` reach.
    """
    release_frames(error)
    leaves = free_graphs(loss for loss in losses if loss is not None)
    noted = [value for part in module.modules() for value in vars(part).values()]
    inner = [x for v in noted if type(v) in (list, dict) for x in (v.values() if type(v) is dict else v[-_LAST_NOTED:])]
    free_graphs(value for value in (*noted, *inner) if type(value) is Tensor)
    gc.collect(1)  # what the pass has made is young, and a full collection can take longer than many steps
    return leaves
