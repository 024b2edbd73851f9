"""``NaNRollback``'s care for single samples: leaving out the bad ones, in loading, training and validation."""
