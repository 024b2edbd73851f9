"""Running passes that communicate on all ranks at once, in such a way that none can be left waiting.

Ahead of each collective, and at the end, the ranks meet and say what comes next for them. If that is not the same, as
when one has raised or has a shorter batch, they all leave the passes at that point.

A step that uses ``send`` and ``recv``, or whose ranks make different collectives, therefore cannot be replayed.
"""

import enum
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import compress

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
        self._ending.complete = not self._over and self._meet(state, Collective("", 1, "", []), spoiled=not sound)
        return self._ending

    def _ahead_of(self, collective: Collective) -> None:
        if self._meeting:
            return
        if not self._over:
            spoiled = [] if self._inspect is None else list(filter(_is_spoiled, collective.sent))
            if self._inspect is not None and not self._ending.origins:
                self._inspect(spoiled)
            state = _Next.MESSAGE if collective.form is None else _Next.COLLECTIVE
            self._over = not self._meet(state, collective, spoiled=bool(spoiled))
        if self._over:
            raise _Leave

    def _meet(self, state: _Next, collective: Collective, *, spoiled: bool) -> bool:
        """Return whether all can go on."""
        self._meeting = True
        try:
            own = int(state), spoiled, collective._replace(sent=[])
            states, spoiled_on, collectives = zip(*self._ranks.gather(own), strict=True)
        finally:
            self._meeting = False
        ending = self._ending
        ending.origins = ending.origins or tuple(compress(range(len(states)), spoiled_on))
        ending.raised, ending.out_of_memory = _Next.ERROR in states, _Next.OUT_OF_MEMORY in states
        return set(states) in ({_Next.COLLECTIVE}, {_Next.END}) and _fit_together(collectives)


def _fit_together(collectives: Sequence[Collective]) -> bool:
    """Ranks may be bound for different groups, if each group is complete. Sibling groups may share a name."""
    alike = len({each.group for each in collectives}) == len({(each.group, each.form) for each in collectives})
    bound_for = Counter((each.group, each.members) for each in collectives)
    complete = all(count % members == 0 for (_, members), count in bound_for.items())
    outgoing = {part for each in collectives for part in each.outgoing}
    return alike and complete and outgoing == {part for each in collectives for part in each.incoming}


def without_collectives(refusal: type[BaseException]) -> AbstractContextManager[None]:
    """For passes that one rank makes by itself: raise that, and not wait for ranks that will never come."""

    def refuse(collective: Collective) -> None:
        raise refusal

    return ahead_of_collectives(refuse)


def _is_spoiled(tensor: Tensor) -> bool:
    """A forward pass may well send a mask."""
    kinds = nonfinite_in(tensor)
    return bool(kinds - {"-inf"} if running_node() is None else kinds)
