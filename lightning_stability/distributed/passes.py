"""Finding out, on a rank whose forward pass has raised, whether the others got through theirs without it."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_stability.compat.collectives import collective_counts
from lightning_stability.distributed.hotline import Hotline
from lightning_stability.distributed.outline import Outlines
from lightning_stability.distributed.ranks import Ranks

_PATIENCE_SECONDS = 60.0  # with a rank that has died, or whose forward pass waits in a way that nothing counts
_MOST_PASSES = 1024  # of a step; one never ends if the module never steps its optimizers


class LeftWaiting(Exception):
    """Says why this rank cannot catch up with the others."""


@dataclass
class _Pass:
    number: int
    before: dict[str, int]
    made: dict[str, int] | None = None  # the collectives in it, by process group, once it is over
    raised: bool = False

    def so_far(self) -> dict[str, int]:
        return {group: count - self.before.get(group, 0) for group, count in collective_counts().items()}


@dataclass
class Others:
    """How the other ranks have ended a pass.

    Attributes:
        finished: Some have, and are on their way through the backward pass. Otherwise all have raised.
        outline: Of their graph, if it is still there.
    """

    finished: bool = False
    outline: Counter[str] | None = None
    pending: set[int] = field(default_factory=set)


class Passes:
    """The forward passes since the ranks last agreed. Only ``ask`` communicates, and by no collective."""

    def __init__(self, ranks: Ranks, hotline: Hotline, outlines: Outlines) -> None:
        self._ranks, self._hotline, self._outlines = ranks, hotline, outlines
        self._passes: list[_Pass] = []
        self._current = _Pass(0, {})
        self._graph: list[Any] | None = None  # the last loss, and its outline once that has been asked for
        hotline.sources["passes"] = self._status

    def begin(self) -> None:
        self._current = _Pass(self._current.number + 1, collective_counts())
        self._passes = [*self._passes[-_MOST_PASSES:], self._current]

    def end(self, loss: Tensor | None, *, raised: bool, sharded: bool) -> bool:
        """Return whether it has made any collective."""
        current = self._current
        made = current.so_far()
        if (communicated := any(made.values())) or sharded:
            self._graph = self._graph if raised else [loss, None]
        current.raised, current.made = raised, made
        return communicated

    def agreed(self) -> None:
        """No rank has any question about these now."""
        self._passes, self._graph = [], None

    def ask(self) -> Others:
        """Wait until each rank has ended the pass that has just raised here, or is seen to need this one for that."""
        others = Others(pending=set(range(self._ranks.size)) - {self._ranks.rank})
        heard = dict.fromkeys(others.pending, (None, time.monotonic()))  # by rank: its last beat, and when that came
        try:
            with self._hotline.asking():
                while others.pending:
                    if self._hotline.ending is not None:
                        raise LeftWaiting("another rank has ended the run")
                    for rank, status in self._hotline.statuses(others.pending).items():
                        # One that has yet to begin this pass may take as long as it likes, as for its data.
                        if not self._is_running(rank, status, others) and status["beat"] != heard[rank][0]:
                            heard[rank] = status["beat"], time.monotonic()
                    if late := [
                        rank for rank in others.pending if time.monotonic() - heard[rank][1] > _PATIENCE_SECONDS
                    ]:
                        raise LeftWaiting(
                            f"rank {late[0]} has not ended its forward pass in {_PATIENCE_SECONDS:g} seconds"
                        )
        except RuntimeError:
            raise LeftWaiting("the other ranks cannot be reached") from None
        return others

    def _is_running(self, rank: int, status: dict[str, Any], others: Others) -> bool:
        """Whether that rank is in the middle of this pass. If it has ended it, that is noted."""
        own = self._current
        assert own.made is not None
        if status["failure"]["failed"]:
            raise LeftWaiting(f"rank {rank} has failed too")
        if (theirs := status["passes"]["by_number"].get(str(own.number))) is None:
            return False
        ahead = [made - own.made[group] for group, made in theirs["made"].items() if group in own.made]
        if not ahead:
            raise LeftWaiting("the back end does not count its collectives, so those of the ranks cannot be compared")
        if max(ahead) > 0 or (theirs["over"] and min(ahead) < 0):
            late = f"rank {rank} is waiting in a collective of the forward pass that this one has not reached"
            raise LeftWaiting(late if max(ahead) > 0 else f"rank {rank} has missed a collective of the forward pass")
        if theirs["over"]:
            others.pending.remove(rank)
            if not theirs["raised"] and not others.finished:
                outline = status["passes"]["outline"]
                others.finished, others.outline = True, None if outline is None else Counter(outline)
        return not theirs["over"]

    def _status(self) -> dict[str, Any]:
        """The main thread goes on meanwhile, so a pass is taken to be running only if it still is after the count."""
        by_number = {}
        for each in self._passes:
            running = each.so_far() if each.made is None else {}
            made = each.made
            by_number[each.number] = {"made": made or running, "over": made is not None, "raised": each.raised}
        if (graph := self._graph) is not None and graph[1] is None:
            with suppress(Exception):  # the thread must go on answering
                graph[1] = self._outlines.of(graph[0])
        return {"by_number": by_number, "outline": graph and graph[1]}
