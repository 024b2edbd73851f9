"""PyTorch Lightning callbacks that keep a training run alive and say what went wrong."""

from lightning_stability.callbacks.amp_overflow import AMPOverflowGuard
from lightning_stability.callbacks.gradient_clipping import AdaptiveGradientClipping
from lightning_stability.callbacks.memory_growth import MemoryGrowthMonitor
from lightning_stability.callbacks.nan_rollback import NaNRollback
from lightning_stability.callbacks.stabilizer import Stabilizer
from lightning_stability.errors import StabilityError
from lightning_stability.reporting.incident import Incident

__all__ = [
    "AMPOverflowGuard",
    "AdaptiveGradientClipping",
    "Incident",
    "MemoryGrowthMonitor",
    "NaNRollback",
    "StabilityError",
    "Stabilizer",
]
