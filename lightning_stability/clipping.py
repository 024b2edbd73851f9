"""The methods of ``AdaptiveGradientClipping``, for setting their options, and the base class for rules of your own."""

from lightning_stability.policies.clipping import AGC, AdaGC, AutoClip, ClippingRule, MedianClip, ZClip

__all__ = ["AGC", "AdaGC", "AutoClip", "ClippingRule", "MedianClip", "ZClip"]
