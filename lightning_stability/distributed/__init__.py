"""Several ranks: agreeing, and how parameters are sharded."""
