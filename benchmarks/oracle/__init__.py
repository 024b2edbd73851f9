"""A differential test of salvage and micro-batches: each guarded run is compared with an unguarded one on good data."""
