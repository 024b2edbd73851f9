"""Memory readings, and finding what grows."""
