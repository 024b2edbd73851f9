"""The public callbacks: options, checkpoint state and wiring."""

from lightning_stability.callbacks import namespaces  # noqa: F401 (it must be the first to import Lightning)
