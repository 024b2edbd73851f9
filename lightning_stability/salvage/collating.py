"""Finding the samples that can be collated together, where each can be alone."""

from collections.abc import Callable


def largest_group(count: int, go_together: Callable[[list[int]], bool]) -> list[int]:
    """At least half of the rows, or else none. Groups are grown from several rows, as any may be the odd one."""
    for seed in dict.fromkeys((0, count - 1, count // 2)):
        kept, waiting = [seed], [[row for row in range(count) if row != seed]]
        while waiting:
            group = waiting.pop()
            if go_together(sorted(kept + group)):
                kept = sorted(kept + group)
            elif len(group) > 1:
                waiting += [group[len(group) // 2 :], group[: len(group) // 2]]
        if 2 * len(kept) >= count:
            return kept
    return []
