"""A step is not run again if what it writes cannot be put back, and the console says which attribute is why."""

import pytest
import torch

from lightning_stability.state import attributes
from tests.helpers import Net, actions, adamw, batches, fit, guard, sgd
from tests.salvage.support import Rows, Touchy, in_batches, salvaging


@pytest.mark.parametrize("written", [True, False])
def test_a_tensor_that_is_too_large_to_copy(written, monkeypatch, caplog):
    class Banked(Touchy):
        def training_step(self, batch, batch_idx):
            if written:
                self.bank[batch_idx] += 1
            return super().training_step(batch, batch_idx)

    monkeypatch.setattr(attributes, "_MOST_BYTES", 100)
    module, (callback, incidents) = Banked(sgd()), salvaging()
    module.bank = torch.zeros(100).mul_(2)
    fit(module, in_batches(Rows(32, {11: "gradient", 19: "gradient"})), callback)
    assert actions(incidents) == ["skip" if written else "salvage"] * 2 and module.bank.max() == written
    assert caplog.text.count("Banked.bank is written to") == written


class Trailing(torch.optim.AdamW):
    def step(self, closure=None):
        loss = super().step(closure)
        self.trail = [each.detach().clone() for each in self.param_groups[0]["params"]]
        return loss


def with_iterator():
    module = Net(adamw(30.0), norm=False)
    module.more = iter(range(9))
    return module


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (with_iterator, "the iterator Net.more"),
        (lambda: Net(lambda p: Trailing(p, 30.0), norm=False), "Trailing.trail"),
    ],
)
def test_trials(make, named, caplog):
    callback, incidents = guard()
    fit(make(), batches(40), callback)
    assert incidents and not any(each.details.get("trial_steps") for each in incidents)
    assert caplog.text.count(named) == 1
