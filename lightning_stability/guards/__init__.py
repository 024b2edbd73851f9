"""What each callback does during a fit, as a participant in the guarded step."""
