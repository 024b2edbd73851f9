"""Finding, checking, copying and restoring training state."""
