"""The guarded step, which all our callbacks in one Trainer share."""
