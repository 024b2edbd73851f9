"""``lightning-stability report``: reads what a run has left under ``stability/``. Nothing here needs torch."""
