"""``MemoryGrowthMonitor`` during a fit."""
