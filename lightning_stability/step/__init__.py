"""The guarded optimizer step that all callbacks of one Trainer share."""
