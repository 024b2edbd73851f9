"""How many faults are too many."""

from dataclasses import dataclass, field


@dataclass
class Budget:
    """Allows ``limit`` events in any ``window`` consecutive steps, however long the run."""

    limit: int
    window: int
    recent: list[int] = field(default_factory=list)

    def allows(self, now: int) -> bool:
        """Whether one more event at step ``now`` would be within the budget."""
        return len(self._in_window(now)) < self.limit

    def spend(self, now: int) -> bool:
        """Record an event at step ``now``, and return whether it was still within the budget."""
        self.recent = [*self._in_window(now), now]
        return len(self.recent) <= self.limit

    def _in_window(self, now: int) -> list[int]:
        return [step for step in self.recent if step > now - self.window]


def is_milestone(count: int) -> bool:
    """Whether this occurrence of an event deserves attention: the first three, the 10th, the 100th and so on."""
    return count <= 3 or str(count).rstrip("0") == "1"
