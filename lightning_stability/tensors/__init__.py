"""Walking, measuring and writing to tensors, batches and other trees of them."""
