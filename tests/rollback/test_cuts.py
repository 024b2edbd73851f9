"""A learning rate is cut only where a trial shows that it pays, and only in the groups that need it."""

import copy
from itertools import pairwise

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn

from lightning_stability.rollback.lr_search import parts_by_rate
from tests.helpers import After, Net, actions, adamw, assert_identical, batches, fit, guard, outcome
from tests.rollback.support import DATA, Classifier, accuracy
from tests.state.rates import Used


class Offset(Net):
    """Its units saturate to reach the targets' mean, and only later tell the inputs apart."""

    def __init__(self, seed):
        super().__init__(adamw(0.02, weight_decay=0))
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))

    def training_step(self, batch, batch_idx):
        return (self.net(batch[0]).squeeze(1) - 50 * batch[1] - 500).square().mean()


@pytest.mark.parametrize("seed", range(3))
def test_model_that_must_first_find_its_targets_mean_is_left_alone(seed):
    (callback, incidents), data = guard(), batches(250, seed, size=4)
    assert_identical(outcome(fit(Offset(seed), data, callback)), outcome(fit(Offset(seed), data)))
    assert not incidents


class Grouped(Classifier):
    """Each layer has a group, and the head's bias another at the head's rate."""

    def __init__(self, body, head):
        super().__init__(body, activation=nn.ReLU)
        self.lrs = body, body, head, head

    def configure_optimizers(self):
        parts = self.net[0].parameters(), self.net[2].parameters(), [self.net[4].weight], [self.net[4].bias]
        return torch.optim.AdamW([{"params": part, "lr": lr} for part, lr in zip(parts, self.lrs, strict=True)])


@pytest.mark.parametrize(
    ("body", "head", "at_fault"),
    [(0.005, 5.0, [2, 3]), (0.005, 50.0, [2, 3]), (2.0, 0.005, [0, 1]), (2.0, 5.0, [0, 1, 2, 3])],
)
def test_only_the_groups_at_fault_are_cut(body, head, at_fault, caplog):
    (callback, incidents), module, used = guard(), Grouped(body, head), Used()
    assert accuracy(fit(module, DATA, callback, used)) > max(0.8, accuracy(fit(Grouped(body, head), DATA)))
    last = list(used.rates.values())[-1]
    assert [group for group, lr in enumerate(module.lrs) if last[group] != lr] == at_fault
    assert last[0] == last[1] and last[2] == last[3] and all(1e-3 < lr < 0.6 for lr in last)
    assert incidents[-1].details["suggested_lrs"] == (advised := ", ".join(f"{lr:.3g}" for lr in last))
    assert f"next time: {advised}, by parameter group" in caplog.text
    if len(at_fault) == 2:
        assert f"for parameter group {at_fault[0]}" in incidents[-1].message
        assert f"group {2 - at_fault[0]}" not in incidents[-1].message


def test_many_rates_are_searched_in_a_few_parts_of_neighbours():
    lrs = {f"0.{group}": 0.8 ** (group // 2) for group in range(48)}
    parts = parts_by_rate(lrs)
    assert len(parts) == 4 and sorted(key for part in parts for key in part) == sorted(lrs)
    assert all(max(map(lrs.get, low)) < min(map(lrs.get, high)) for low, high in pairwise(parts))


def test_cut_that_does_not_pay_is_given_back():
    """Without trials, the saturated units pass for a collapse."""
    (callback, incidents), data = guard(replay=False), batches(400, size=4)
    fit(Offset(0), data, callback)
    [back] = [incident for incident in incidents if "did not pay" in incident.message]
    assert actions(incidents)[0] == "rollback" and incidents[0].details["lr_scale"] == 0.1
    assert back.details["lr_scale"] == 1


@pytest.mark.parametrize(("high", "rollbacks"), [([170], []), (range(170, 200), [171])], ids=["once", "lasting"])
def test_one_high_loss_that_passes_costs_no_rollback_at_a_rate_that_has_worked(high, rollbacks):
    """The weights for an input that is mostly zero have grown."""
    data, (callback, incidents) = batches(200), guard()
    for index, (x, y) in enumerate(data):
        y -= x[:, 4] / 7 * (index not in high)
        x[:, 4] *= index in high
    grow = After([169], lambda _, module: module.net[0].weight[:, 4].copy_(4 * module.net[3].weight[0].sign()))
    fit(Net(norm=False), data, callback, grow)
    assert [incident.step for incident in incidents] == rollbacks


def test_advice_names_a_group_that_was_added_later():
    class Unfreezing(Classifier):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.net[4].parameters(), 0.01)

    def unfreeze(trainer, module):
        module.zero_grad()
        trainer.optimizers[0].add_param_group({"params": list(module.net[:4].parameters()), "lr": 20.0})

    callback, incidents = guard()
    fit(Unfreezing(0.01, activation=nn.ReLU), DATA, callback, After([3], unfreeze))
    assert "in place of 20 for parameter group 1." in incidents[-1].message and "group 0" not in incidents[-1].message


class Policy(Net):
    """REINFORCE on 200 actions, of which one pays. Its loss is about zero until then, and rises as it learns."""

    def __init__(self, bonus, seed):
        super().__init__(adamw(0.01, weight_decay=0))
        torch.manual_seed(seed)
        self.net, self.bonus = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 200)), bonus
        nn.init.orthogonal_(self.net[2].weight, 0.01)
        nn.init.zeros_(self.net[2].bias)

    def training_step(self, batch, batch_idx):
        policy = torch.distributions.Categorical(logits=self.net(batch[0]))
        actions = policy.sample()
        return -((actions == 0) * policy.log_prob(actions) + self.bonus * policy.entropy()).mean()


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("bonus", "size"), [(0, 4), (1e-3, 16), (1e-2, 4)])
def test_loss_that_rises_as_a_policy_learns_is_no_divergence(bonus, size, seed):
    (callback, incidents), data = guard(), batches(350, size=size)
    guarded, plain = fit(Policy(bonus, seed), data, callback), fit(Policy(bonus, seed), data)
    assert_identical(outcome(guarded), outcome(plain))
    assert not incidents and plain.lightning_module.net(data[0][0]).softmax(1)[:, 0].mean() > 0.5


class Values(Net):
    """Regression on a reward plus its own earlier estimate, so the targets and the loss grow as it learns."""

    def __init__(self, seed):
        super().__init__(adamw(0.01, weight_decay=0))
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))
        self.target = copy.deepcopy(self.net).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        x, y = batch
        goes_on = y.abs() < 3
        return (self.net(x)[:, 0] - 10 - 0.99 * goes_on * self.target(x.roll(1, 0))[:, 0]).square().mean()

    def on_train_batch_end(self, *_):
        if self.global_step % 5 == 0:
            self.target.load_state_dict(self.net.state_dict())


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("seed", range(2))
def test_loss_that_climbs_after_a_moving_target_is_no_divergence(seed, replay):
    (callback, incidents), data = guard(replay=replay), batches(300, seed, size=64)
    guarded, plain = fit(Values(seed), data, callback), fit(Values(seed), data)
    assert_identical(outcome(guarded), outcome(plain))
    assert not incidents and plain.lightning_module.training_step(data[0], 0) > 300


def test_noisy_start_on_the_way_to_large_targets_is_not_cut_blindly():
    class Linear(LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(4)
            self.net = nn.Linear(8, 1)

        def training_step(self, batch):
            return (self.net(batch[0])[:, 0] - batch[1]).abs().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1.0)

    torch.manual_seed(13)
    weights = 50 * torch.randn(8)
    data = [(x := torch.randn(16, 8), x @ weights + 150) for _ in range(70)]
    callback, incidents = guard(replay=False)
    assert_identical(outcome(fit(Linear(), data, callback)), outcome(fit(Linear(), data)))
    assert not incidents
