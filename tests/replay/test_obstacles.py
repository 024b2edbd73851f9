"""A step is not run again if what it writes cannot be put back, and the console says which attribute is why."""

from pathlib import Path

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


@pytest.mark.parametrize("lazily", [True, False])
def test_such_a_tensor_is_found_wherever_and_whenever_it_is_made(lazily, monkeypatch):
    class Banked(Net):
        def training_step(self, batch, batch_idx):
            self.banks = self.banks or [torch.zeros(100), torch.zeros(100)]
            self.banks[0][0] += 1
            return super().training_step(batch, batch_idx)

    monkeypatch.setattr(attributes, "_MOST_BYTES", 100)
    module, (callback, incidents) = Banked(adamw(30.0), norm=False), guard()
    module.banks = [] if lazily else [torch.zeros(100), torch.zeros(100)]
    fit(module, batches(40), callback)
    assert incidents and module.banks[0][0] == 40


def test_good_batches_beside_a_bad_one_are_not_listed_for_want_of_a_replay(monkeypatch):
    class Banked(Touchy):
        def training_step(self, batch, batch_idx):
            self.bank += 1
            return super().training_step(batch, batch_idx)

    monkeypatch.setattr(attributes, "_MOST_BYTES", 100)
    (module := Banked(sgd())).bank = torch.zeros(100)
    fit(module, in_batches(Rows(48, {28: "nan"})), salvaging()[0], accumulate_grad_batches=2)
    assert Path("stability/bad_samples.jsonl").read_text().count("\n") == 1


def test_an_optimizer_may_hold_anything():
    def holding(parameters):
        (optimizer := adamw()(parameters)).notes = {}
        optimizer.notes["itself"] = optimizer.notes
        return optimizer

    assert fit(Net(holding), batches(3), guard()[0]).global_step == 3


class Trailing(torch.optim.AdamW):
    def step(self, closure=None):
        loss = super().step(closure)
        self.trail = [each.detach().clone() for each in self.param_groups[0]["params"]]
        return loss


def test_no_trial_if_an_optimizer_keeps_state_of_its_own(caplog):
    callback, incidents = guard()
    fit(Net(lambda p: Trailing(p, 30.0), norm=False), batches(40), callback)
    assert incidents and not any(each.details.get("trial_steps") for each in incidents)
    assert caplog.text.count("Trailing.trail") == 1
