"""Naming what makes the scores of a fit's validation non-finite, and leaving its bad samples out."""
