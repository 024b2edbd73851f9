"""Running a batch again."""
