"""Plain LightningModules, run by LightningCLI with configs that add the callbacks."""
