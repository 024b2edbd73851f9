"""The callbacks that a Stabilizer is made of."""

from lightning_stability import AdaptiveGradientClipping, AMPOverflowGuard, MemoryGrowthMonitor, NaNRollback

PARTS = {
    "rollback": NaNRollback,
    "clipping": AdaptiveGradientClipping,
    "amp": AMPOverflowGuard,
    "memory": MemoryGrowthMonitor,
}
