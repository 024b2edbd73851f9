"""Pure decisions on plain numbers. Nothing here imports Lightning or torch."""
