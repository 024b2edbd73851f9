"""Finding out whether the non-finite inputs that a step only stores are what spoils a score at the epoch's end."""

from collections import Counter
from collections.abc import Set

RAISED = "an exception"
"""Stands among the names of the scores that have failed."""

_MOST_TRIED_ALONE = 3  # fields; each costs a whole validation


class StoredValues:
    """A stored NaN may be a missing label that is masked later, so a field is blamed only once a score is cured by it.

    All ranks are told the same, and so decide alike.

    Attributes:
        blamed: The fields whose non-finite rows are to be left out, for good or on trial.
    """

    def __init__(self) -> None:
        self.blamed: frozenset[str] = frozenset()
        self._proven: frozenset[str] = frozenset()
        self._untried: list[frozenset[str]] = []
        self._question: tuple[frozenset[str], frozenset[str]] = frozenset(), frozenset()  # scores, and fields
        self._in_vain: set[tuple[frozenset[str], frozenset[str]]] = set()

    @property
    def on_trial(self) -> bool:
        return self.blamed != self._proven

    def judge(self, failed: Set[str], left_in: Counter[str]) -> bool:
        """Return whether the next validation will differ from this one. ``left_in`` counts non-finite rows by field."""
        if self.on_trial and (RAISED in failed or self._question[0] <= failed):
            if not self._untried:
                self._in_vain.add(self._question)
            self._try_the_next()
            return True
        self._proven, fields = self.blamed, frozenset(left_in) - self.blamed
        self._question = frozenset(failed), fields
        if not (failed and fields) or self._question in self._in_vain:
            return False
        rarest = sorted(fields, key=lambda name: (left_in[name], name))[:_MOST_TRIED_ALONE]
        self._untried = list(dict.fromkeys([*(frozenset([name]) for name in rarest), fields]))
        self._try_the_next()
        return True

    def _try_the_next(self) -> None:
        self.blamed = self._proven | (self._untried.pop(0) if self._untried else frozenset())
