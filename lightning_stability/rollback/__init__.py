"""``NaNRollback`` during a fit."""
