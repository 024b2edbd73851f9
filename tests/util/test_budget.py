"""A limit on the events of the latest steps."""

from hypothesis import given
from hypothesis import strategies as st

from lightning_stability.util.budget import Budget
from tests.util.support import times


@given(times, st.integers(0, 10), st.integers(1, 100))
def test_budget_counts_exactly_the_events_in_its_window(events, limit, window):
    budget = Budget(limit, window)
    for now in events:
        assert budget.spend(now) == (sum(now - window < event <= now for event in events) <= limit)
        assert len(budget.recent) <= window
