"""Incidents and the trace, and the places they go."""
