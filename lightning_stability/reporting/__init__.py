"""Incidents, and the places they go."""
