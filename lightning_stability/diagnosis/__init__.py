"""Looking into batches, and working out why a step failed."""
