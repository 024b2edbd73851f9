"""Only a former home of the clipping rules."""
