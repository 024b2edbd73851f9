"""Updates that are too small for 16-bit weights."""

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR

from lightning_stability import Stabilizer
from tests.helpers import Net, adamw, assert_identical, batches, fit, outcome


def run(make, steps=70, precision="bf16-true", **options):
    incidents = []
    trainer = fit(
        make(), batches(steps), Stabilizer(clipping=False, on_incident=incidents.append), precision=precision, **options
    )
    return trainer, incidents


def warming_up(optimizer):
    return LambdaLR(optimizer, lambda step: min(1, (step + 1) / 30) ** 4 * min(1, 10 ** ((60 - step) / 5)))


@pytest.mark.parametrize("scheduler", [None, lambda optimizer: LambdaLR(optimizer, lambda step: min(1, step / 30))])
def test_one_alert_where_most_updates_round_away(scheduler):
    trainer, [incident] = run(lambda: Net(adamw(2e-5), scheduler))
    assert (incident.kind, incident.action) == ("update_underflow", "alert") and incident.details["share"] > 0.8
    assert "bf16-mixed" in incident.message
    assert_identical(outcome(trainer), outcome(fit(Net(adamw(2e-5), scheduler), batches(70), precision="bf16-true")))
    trainer.save_checkpoint("end.ckpt")
    assert not run(lambda: Net(adamw(2e-5), scheduler), ckpt_path="end.ckpt", max_epochs=2)[1]


class Compensating(torch.optim.Optimizer):
    """Carries what is rounded off over to the next step."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 2e-5})

    def step(self, closure=None):
        closure()
        for parameter in self.param_groups[0]["params"]:
            exact = self.state[parameter].setdefault("exact", parameter.detach().float())
            parameter.data.copy_(exact.sub_(parameter.grad.sign(), alpha=2e-5))


@pytest.mark.parametrize(
    ("make", "precision"),
    [
        (lambda: Net(adamw(1e-3)), "bf16-true"),
        (lambda: Net(adamw(1e-2), warming_up), "bf16-true"),
        (lambda: Net(Compensating), "bf16-true"),
        (lambda: Net(adamw(2e-5)), "bf16-mixed"),
    ],
    ids=["a rate that works", "warm-up and decay", "compensated", "fp32 weights"],
)
def test_no_alert(make, precision):
    assert not run(make, 110, precision)[1]
