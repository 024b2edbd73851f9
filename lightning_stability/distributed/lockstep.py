"""Running passes that communicate on all ranks at once, in such a way that none can be left waiting.

Ahead of each collective, and at the end, the ranks meet and say what comes next for them. If that is not the same, as
when one has raised or has a shorter batch, they all leave the passes at that point.

A step that uses ``send`` and ``recv``, or whose ranks make different collectives, therefore cannot be replayed.
"""

import enum
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from torch import Tensor

from lightning_stability.compat.collectives import Collective, ahead_of_collectives
from lightning_stability.compat.dispatch import running_node
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.tensors.devices import is_out_of_memory
from lightning_stability.tensors.values import nonfinite_in


class _Next(enum.IntEnum):
    COLLECTIVE, END, ERROR, OUT_OF_MEMORY, MESSAGE = range(5)


class _Leave(BaseException):
    """No ``except Exception`` on the way can swallow it."""


@dataclass
class Ending:
    """How the passes went. All but ``error`` is the same on all ranks.

    Attributes:
        error: What this rank raised.
        complete: All came to their end.
        raised: One raised.
        origins: The ranks that were the first to raise, or to have non-finite values. The others may have caught them.
    """

    error: type[Exception] | None = None
    complete: bool = False
    raised: bool = False
    out_of_memory: bool = False
    origins: tuple[int, ...] = ()


class Lockstep:
    """For one ``run``.

    Args:
        inspect: Is shown what this rank sends. Without it nothing is looked at, and there are no origins to speak of.
    """

    def __init__(self, ranks: Ranks, inspect: Callable[[Iterable[Tensor]], None] | None) -> None:
        self._ranks, self._inspect = ranks, inspect
        self._ending = Ending()
        self._meeting = self._over = False

    def run(self, passes: Callable[[], bool]) -> Ending:
        """``passes`` returns whether all was finite on this rank."""
        state, sound = _Next.END, False
        try:
            with ahead_of_collectives(self._ahead_of):
                sound = passes()
        except _Leave:
            pass
        except Exception as error:
            if not self._over:
                state, self._ending.error = _Next.OUT_OF_MEMORY if is_out_of_memory(error) else _Next.ERROR, type(error)
        self._ending.complete = not self._over and self._meet(state, "", 1, "", spoiled=not sound)
        return self._ending

    def _ahead_of(self, collective: Collective) -> None:
        if self._meeting:
            return
        if not self._over:
            spoiled = [] if self._inspect is None else list(filter(_is_spoiled, collective.sent))
            if self._inspect is not None and not self._ending.origins:
                self._inspect(spoiled)
            state = _Next.MESSAGE if collective.form is None else _Next.COLLECTIVE
            group, members, form, _ = collective
            self._over = not self._meet(state, group, members, form or "", spoiled=bool(spoiled))
        if self._over:
            raise _Leave

    def _meet(self, state: _Next, group: str, members: int, form: str, *, spoiled: bool) -> bool:
        """Return whether all can go on."""
        self._meeting = True
        try:
            rows = self._ranks.gather((state, group, form, spoiled, members))
        finally:
            self._meeting = False
        ending, states = self._ending, {row[0] for row in rows}
        ending.origins = ending.origins or tuple(rank for rank, row in enumerate(rows) if row[3])
        ending.raised, ending.out_of_memory = _Next.ERROR in states, _Next.OUT_OF_MEMORY in states
        alike = len({row[1] for row in rows}) == len({(row[1], row[2]) for row in rows})
        # Ranks may be bound for different groups, if each group is complete. Sibling groups may share a name.
        complete = not any(count % size for (_, size), count in Counter((row[1], row[4]) for row in rows).items())
        return alike and complete and states in ({_Next.COLLECTIVE}, {_Next.END})


def without_collectives(refusal: type[BaseException]) -> AbstractContextManager[None]:
    """For passes that one rank makes by itself: raise that, and not wait for ranks that will never come."""

    def refuse(collective: Collective) -> None:
        raise refusal

    return ahead_of_collectives(refuse)


def _is_spoiled(tensor: Tensor) -> bool:
    """A forward pass may well send a mask."""
    kinds = nonfinite_in(tensor)
    return bool(kinds - {"-inf"} if running_node() is None else kinds)
