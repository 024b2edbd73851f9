"""Running a batch that does not fit in pieces, for the same result."""
