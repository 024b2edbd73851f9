"""Plain LightningModules, run by LightningCLI with configs that add the callbacks.

No module imports ``lightning_stability``. Each example runs from the repository's root, and writes to ``runs/NAME/``.
To guard one with a single callback, add an option such as ``--trainer.callbacks=lightning_stability.NaNRollback``.
"""
