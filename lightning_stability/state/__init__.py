"""Saving, checking and restoring training state."""
