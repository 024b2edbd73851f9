"""The clipping methods, made-up norms, batches with outliers, and a record of gradient norms."""

import math
import random

from lightning.pytorch import Callback

from lightning_stability.clipping import AGC, AdaGC, AutoClip, MedianClip, PrecedentClip, ZClip
from tests.helpers import batches

METHODS = {
    "precedent": PrecedentClip,
    "median": MedianClip,
    "autoclip": AutoClip,
    "zclip": lambda: ZClip(warmup_steps=5),
    "agc": AGC,
    "adagc": lambda: AdaGC(warmup_steps=5),
}


def run(rule, norms):
    """The norms after clipping."""
    kept = []
    for norm in norms:
        kept.append(min(norm, rule.threshold(norm)))
        rule.learn(norm)
    return kept


def noisy(count, sigma=0.3, seed=0):
    generator = random.Random(seed)
    return [generator.lognormvariate(0, sigma) for _ in range(count)]


def total_norm(parameters):
    return math.hypot(*(float(p.grad.to_dense().abs().double().norm()) for p in parameters if p.grad is not None))


class Norms(Callback):
    """The gradient norm after backward, and as the optimizer gets it."""

    def __init__(self):
        self.before, self.after = [], []

    def on_after_backward(self, trainer, pl_module):
        self.latest = total_norm(pl_module.parameters())

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.before.append(self.latest)
        self.after.append(total_norm(p for group in optimizer.param_groups for p in group["params"]))


def with_outliers(count, indices, factor=1000.0):
    return [(x, y * factor if index in indices else y) for index, (x, y) in enumerate(batches(count))]
