"""Running a batch that does not fit in micro-batches, for the same result."""
