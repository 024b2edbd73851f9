"""Configs saved with older releases of jsonargparse name the clipping rules by this path."""

from lightning_stability.clipping import AGC, AdaGC, AutoClip, ClippingRule, MedianClip, ZClip

__all__ = ["AGC", "AdaGC", "AutoClip", "ClippingRule", "MedianClip", "ZClip"]
