"""Clipping when more parameters begin to get gradients in the middle of a fit."""

import pytest
import torch
from torch import nn

from lightning_stability import AdaptiveGradientClipping, NaNRollback
from tests.clipping.support import Norms, with_outliers
from tests.helpers import (
    After,
    Net,
    actions,
    batches,
    fit,
    poison_weight,
    sgd,
)

BY_METHOD = pytest.mark.parametrize(("method", "headroom"), [("precedent", 2.5), ("median", 1)])


class Backboned(Net):
    """The first layer's gradient dwarfs the head's."""

    def __init__(self, frozen=True):
        super().__init__(sgd(1e-5), norm=False)
        self.net[0].weight.register_hook(lambda gradient: gradient * 300)
        self.net[0].requires_grad_(not frozen)


def unfreeze(trainer, module):
    module.requires_grad_()


@BY_METHOD
@pytest.mark.parametrize("adds_a_group", [False, True])
def test_unfreezing_is_no_spike_and_later_ones_are_cut(adds_a_group, method, headroom):
    def thaw(trainer, module):
        unfreeze(trainer, module)
        if adds_a_group:
            trainer.optimizers[0].add_param_group({"params": module.net[0].parameters()})

    module, incidents, norms = Backboned(), [], Norms()
    if adds_a_group:
        module.make_optimizer = lambda _: torch.optim.SGD(module.net[3].parameters(), 1e-5)
    fit(
        module,
        with_outliers(40, [35]),
        AdaptiveGradientClipping(method=method, on_incident=incidents.append),
        norms,
        After([20], thaw),
    )
    assert min(norms.before[20:]) > 10 * max(norms.before[:20])
    assert norms.after[20:35] == pytest.approx(norms.before[20:35])
    assert norms.after[35] < headroom * max(norms.before[20:35])
    assert [incident.step for incident in incidents] == [35]


def test_unfreezing_survives_a_rollback_to_before_it():
    callback, norms, incidents = NaNRollback(snapshot_every=16), Norms(), []
    clipping = AdaptiveGradientClipping(on_incident=incidents.append)
    fit(Backboned(), batches(30), callback, clipping, norms, After([20], unfreeze), After([22], poison_weight))
    assert actions(incidents) == ["rollback"] and norms.after[-5:] == pytest.approx(norms.before[-5:])


def test_unfreezing_between_a_checkpoint_and_its_resume():
    fit(Backboned(), batches(20), AdaptiveGradientClipping()).save_checkpoint("head.ckpt")
    fit(
        Backboned(False), batches(20), AdaptiveGradientClipping(), norms := Norms(), ckpt_path="head.ckpt", max_epochs=2
    )
    assert len(norms.after) == 20 and norms.after == pytest.approx(norms.before)


@BY_METHOD
def test_spike_in_a_branch_that_was_unused_is_cut(method, headroom):
    class Branching(Net):
        def __init__(self):
            super().__init__(sgd(1e-5), norm=False)
            self.rare = nn.Parameter(torch.ones(()))

        def loss(self, prediction, target):
            return super().loss(prediction, target) + (1000 * self.rare if self.global_step == 10 else 0)

    fit(Branching(), batches(12), AdaptiveGradientClipping(method=method), norms := Norms())
    assert norms.before[10] > 1000 and norms.after[10] < headroom * max(norms.before[:10])
