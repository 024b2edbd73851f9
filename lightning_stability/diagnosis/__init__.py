"""Finding out why a step failed, and saying so."""
