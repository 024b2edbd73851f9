"""Every use of the private API of Lightning, torch and torchmetrics. ``tests/compat/`` pins what it relies on."""
