"""Lightning's own tests, with the guards added to every Trainer."""
