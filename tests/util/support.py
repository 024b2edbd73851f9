"""Hypothesis strategies."""

from hypothesis import strategies as st

times = st.lists(st.integers(0, 500), unique=True, min_size=2, max_size=40).map(sorted)
