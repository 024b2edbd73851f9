"""The public callbacks: options, checkpoint state and wiring."""
