"""Benchmarks on the three examples. Run them from the repository's root, as ``python -m benchmarks.<name>``."""
