"""Which samples keep failing, and so are passed over; and when each gets another try.

A sample is passed over only where its index is sure to be its own. It is not with an iterable dataset, reloaded
loaders, several ranks without a ``DistributedSampler``, or a row cut from a batch of the user's own ``collate_fn``.
What is known from a checkpoint, from an earlier list, or from before the dataset's length changed, may be of other
samples or of repaired ones. So each of those must fail once more.
"""

from collections.abc import Iterable, Mapping
from typing import Any

_MOST_REMEMBERED = 10_000  # samples, so that checkpoints stay small
_IN_A_ROW = 2  # failures; one may be chance, as of a random crop or a network drive
_IN_A_ROW_BY_CHANCE = 5  # where most samples that fail do well the next time, two in a row prove nothing
_FIRST_REST, _LONGEST_REST = 3, 48  # draws that are passed over; the rest doubles with each further failure

Index = int | str


class Failures:
    """By dataset index. Rests are counted in draws, since an epoch need not draw each sample once.

    Attributes:
        counts: The failures since the sample last did well.
    """

    def __init__(self) -> None:
        self.counts: dict[Index, int] = {}
        self._passed_over: dict[Index, int] = {}  # since its last failure, if that was in this run
        self._recoveries = self._relapses = 0  # what came of a first failure

    def state_dict(self) -> dict[str, Any]:
        return {"failures": dict(self.counts), "second_tries": [self._recoveries, self._relapses]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts.update(state["failures"])
        self._recoveries, self._relapses = state["second_tries"]
        self.try_all_again()

    def expect(self, counts: Mapping[Index, int]) -> None:
        """Those of another run. A single failure is nothing to go by, since the same seed repeats a chance."""
        self.counts.update({index: _IN_A_ROW for index, count in counts.items() if count >= _IN_A_ROW})

    def try_all_again(self) -> None:
        self._passed_over.clear()

    def add(self, index: Index) -> None:
        if index in self.counts or len(self.counts) < _MOST_REMEMBERED:
            self.counts[index], self._passed_over[index] = self.counts.get(index, 0) + 1, 0
            self._relapses += self.counts[index] == 2

    def forgive(self, indices: Iterable[Index]) -> None:
        for index in indices:
            self._recoveries += self.counts.pop(index, 0) == 1
            self._passed_over.pop(index, None)

    def pass_over(self, indices: Iterable[Index]) -> None:
        for index in indices:
            if index in self._passed_over:
                self._passed_over[index] += 1

    def is_resting(self, index: Index) -> bool:
        return index in self._passed_over and self._passed_over[index] < self._rest(index)

    def _rest(self, index: Index) -> int:
        excess = self.counts[index] - (_IN_A_ROW_BY_CHANCE if self._recoveries > self._relapses else _IN_A_ROW)
        return 0 if excess < 0 else min(_FIRST_REST << min(excess, 30), _LONGEST_REST)
