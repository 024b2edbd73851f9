"""``AMPOverflowGuard`` during a fit."""
