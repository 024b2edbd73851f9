"""Memory readings."""
