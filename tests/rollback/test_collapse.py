"""A run that stops learning is brought back, or told why it cannot be. One that only looks so is left alone."""

import json
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lightning_stability import NaNRollback
from tests.helpers import After, Net, actions, adamw, assert_identical, batches, fit, guard, outcome, sgd
from tests.rollback import collapsing
from tests.rollback.collapsing import ClosingGate, Experts, Gan, Gate, Lookup, Model, PostNorm, Scaled, perceptron
from tests.rollback.support import accuracy, rate, stabilizer

DATA = batches(200, size=32)
with_and_without_trials = pytest.mark.parametrize("replay", [True, False], ids=["trials", "no trials"])


def kinds(incidents):
    return [(incident.kind, incident.action) for incident in incidents]


@pytest.mark.parametrize(
    ("module", "replay"),
    [
        (lambda: Model(perceptron, 0.2), True),
        (lambda: Model(perceptron, 1.0, sgd), False),
        (lambda: Model(perceptron, 1.0, sgd), True),
        (lambda: Model(partial(PostNorm, 0.1), 0.2), False),
    ],
    ids=["units die", "no trials", "slowly", "attention, behind dropout"],
)
def test_collapsed_run_learns_again(module, replay, caplog):
    callback, incidents = stabilizer(replay=replay)
    trainer = fit(module(), DATA, callback)
    [rollback] = [incident for incident in incidents if incident.action == "rollback"]
    assert rollback.kind == "collapse" and rollback.details["restored_step"] == 0
    assert accuracy(trainer) > 0.7 > 0.3 > accuracy(fit(module(), DATA[:100]))
    assert f"to configure next time: {rate(trainer):.3g}" in caplog.text


def test_late_collapse_goes_back_to_before_it_and_its_rate_is_not_given_back():
    def overshoot(trainer, module):
        trainer.optimizers[0].param_groups[0]["lr"] = 0.3

    callback, incidents = stabilizer()
    trainer = fit(Model(perceptron), batches(330, size=32), callback, After([110], overshoot))
    assert incidents[0].action == "rollback" and 50 <= incidents[0].details["restored_step"] <= 110
    assert rate(trainer) < 0.1 and accuracy(trainer) > 0.8


def test_layer_that_a_stray_write_kills_costs_no_rate():
    callback, incidents = stabilizer()
    trainer = fit(Model(perceptron), DATA, callback, After([110], lambda _, module: module.net[2].bias.fill_(-20)))
    assert actions(incidents) == ["rollback"] and rate(trainer) == 0.01 and accuracy(trainer) > 0.8


@with_and_without_trials
def test_forbidden_change_is_one_alert_about_the_rate(replay):
    callback, incidents = guard(lower_lr=False, replay=replay)
    guarded = fit(Model(perceptron, 0.2), DATA[:140], callback)
    assert actions(incidents) == ["alert"] and "too high" in incidents[0].message
    assert_identical(outcome(guarded), outcome(fit(Model(perceptron, 0.2), DATA[:140])))


def ignores_its_input(module, x):
    return functional.cross_entropy(module.net(torch.ones_like(x)), x.argmax(1))


@with_and_without_trials
@pytest.mark.parametrize(
    ("module", "submodule"),
    [
        (lambda: Model(lambda: perceptron(Gate())), "net.3 (Gate)"),
        (lambda: Model(partial(collapsing.dead_units, dropout=0.2)), "net.1 (ReLU)"),
        (lambda: Model(collapsing.one_feature), "net.1 (LayerNorm)"),
        (lambda: Model(perceptron, loss=ignores_its_input), "net.0 (Linear)"),
        (lambda: Model(perceptron, optimizer=partial(adamw, weight_decay=30)), "net.2 (Linear)"),
        (lambda: Model(collapsing.OnlyPositions), "net.gate (Gate)"),
    ],
    ids=["gate", "dead units", "one feature", "no input", "weight decay", "only positions"],
)
def test_model_that_no_rate_mends_gets_one_alert(module, submodule, replay):
    callback, incidents = guard(replay=replay)
    guarded = fit(module(), DATA[:135], callback)
    [alert] = incidents
    assert kinds(incidents) == [("collapse", "alert")] and alert.details == {"submodule": submodule}
    assert "output no longer depends on its input" in alert.message and submodule in alert.message
    assert_identical(outcome(guarded), outcome(fit(module(), DATA[:135])))


@with_and_without_trials
def test_fault_that_comes_later_leaves_the_rate_as_it_was(replay):
    callback, incidents = guard(replay=replay)
    trainer = fit(ClosingGate(70), DATA, callback)
    assert kinds(incidents) == [("collapse", "rollback")] * (not replay) + [("collapse", "alert")]
    assert incidents[-1].details["submodule"] == "net.3 (Gate)" and rate(trainer) == pytest.approx(0.01)


def test_cut_that_worked_outlasts_a_later_fault():
    module, (callback, incidents) = ClosingGate(140), stabilizer()
    module.make_optimizer = adamw(0.2)
    trainer = fit(module, batches(250, size=32), callback)
    assert actions(incidents) == ["rollback", "alert"] and rate(trainer) < 0.05


def test_model_that_comes_alive_is_watched_again():
    module = Model(lambda: perceptron(Gate()))
    opens = After([60], lambda _, module: setattr(module.net[3], "factor", 1.0))
    dies = After([210], lambda _, module: module.net[2].bias.fill_(-20))
    callback, incidents = guard()
    assert accuracy(fit(module, batches(270, size=32), callback, opens, dies)) > 0.7
    assert actions(incidents) == ["alert", "rollback"]


def test_data_that_changes_at_a_resume_is_not_held_against_the_rate():
    fit(Model(perceptron), DATA[:110], NaNRollback()).save_checkpoint("before.ckpt")
    module = Model(perceptron, loss=lambda module, x: functional.cross_entropy(module.net(255 * (x + 2)), x.argmax(1)))
    callback, incidents = guard(replay=False)
    fit(module, DATA[:90], callback, ckpt_path="before.ckpt", max_epochs=2)
    assert kinds(incidents) == [("loss_after_resume", "alert")]


def test_alert_is_not_repeated_after_a_resume():
    fit(Model(collapsing.one_feature), DATA[:90], NaNRollback()).save_checkpoint("dead.ckpt")
    callback, incidents = guard()
    fit(Model(collapsing.one_feature), DATA[:90], callback, ckpt_path="dead.ckpt", max_epochs=2)
    assert not incidents and len(Path("stability/incidents.jsonl").read_text().splitlines()) == 1


def unfrozen_late():
    module = Model(lambda: nn.Sequential(perceptron(), nn.Linear(8, 8)))
    optimizer = module.configure_optimizers()
    module.configure_optimizers = lambda: optimizer
    module.net[0].requires_grad_(False)
    module.on_train_batch_start = lambda batch, index: module.net.requires_grad_() and None if index == 40 else None
    return module


def sigmoids():
    return nn.Sequential(*[layer for _ in range(4) for layer in (nn.Linear(8, 8), nn.Sigmoid())], nn.Linear(8, 8))


LOOK_ALIKES = {
    "experts": lambda: Model(partial(Experts, dense=True), 0.05),
    "idle experts": lambda: Model(partial(Experts, dense=False)),
    "lora": lambda: Model(collapsing.adapted),
    "sparse": lambda: Model(partial(Lookup, sparse=True), 0.1, lambda lr: partial(torch.optim.SparseAdam, lr=lr)),
    "prior": lambda: Model(collapsing.LearnedPrior),
    "layer scale": lambda: Model(lambda: nn.Sequential(Scaled(), Scaled())),
    "converged": lambda: Model(perceptron, loss=collapsing.hinge),
    "offset": lambda: Model(collapsing.offset, loss=collapsing.far_from_zero),
    "slow": lambda: Model(sigmoids, 0.03),
    "frozen": unfrozen_late,
    "start token": lambda: Model(collapsing.FromAStartToken, 0.03),
    "unused head": lambda: Model(collapsing.UnusedHead),
    "ramped loss": lambda: Model(collapsing.small_weights, 0.003, loss=collapsing.ramped_in),
}


@pytest.mark.parametrize("module", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_healthy_run_that_looks_collapsed_is_left_alone(module):
    unguarded = outcome(fit(module(), DATA[:135]))
    for replay in (True, False):
        callback, incidents = guard(replay=replay)
        assert_identical(outcome(fit(module(), DATA[:135], callback)), unguarded)
        assert not incidents


class Wrapped(nn.Module):
    """Has a bias ahead of BatchNorm, whose missing gradient sets off a probe."""

    def __init__(self, how):
        super().__init__()
        self.first, self.rest, self.how = nn.Linear(8, 8), perceptron(nn.BatchNorm1d(32)), how

    def forward(self, x):
        return self.rest(self.how(self.first, x))


@pytest.mark.filterwarnings("error:.*global hooks")
@pytest.mark.parametrize("how", ["vmap", "checkpoint", "traced", "compiled function", "compiled module"])
def test_probe_changes_nothing(how):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def build():
        torch.compiler.reset()
        calls = {
            "vmap": lambda layer, x: torch.vmap(layer)(x.view(4, -1, 8)).flatten(0, 1),
            "checkpoint": partial(checkpoint, use_reentrant=False),
            "compiled function": torch.compile(lambda layer, x: layer(x), backend=backend),
        }
        net = Wrapped(calls.get(how, lambda layer, x: layer(x)))
        net.first = torch.jit.trace(net.first, DATA[0][0]) if how == "traced" else net.first
        return torch.compile(net, backend=backend) if how == "compiled module" else net

    callback, incidents = guard()
    assert_identical(outcome(fit(Model(build), DATA[:20], callback)), outcome(fit(Model(build), DATA[:20])))
    assert not incidents and len(graphs) == 2 * how.startswith("compiled")
    assert not torch.nn.modules.module._global_forward_hooks


def test_loss_that_leaps_and_stays_up_is_mended_without_trials():
    callback, incidents = stabilizer(replay=False)
    assert accuracy(fit(Model(collapsing.adapted, 0.3), DATA, callback)) > 0.7
    assert kinds(incidents) == [("divergence", "rollback")] and incidents[0].step < 20


@pytest.mark.parametrize(("lr", "expected"), [(0.003, []), (0.1, ["rollback"])])
def test_adversaries(lr, expected):
    callback, incidents = stabilizer()
    fit(Gan(lr), DATA[:110], callback)
    assert actions(incidents) == expected


@pytest.mark.parametrize("changed", [0, 3, 40], ids=["the same", "for a moment", "for good"])
def test_loss_after_a_resume(changed):
    fit(Model(perceptron, 0.003), DATA, NaNRollback()).save_checkpoint("before.ckpt")

    def shifted(module, x):
        return functional.cross_entropy(module.net(x), (x.argmax(1) + (module.global_step < 200 + changed)) % 8)

    callback, incidents = guard()
    trainer = fit(Model(perceptron, 0.003, loss=shifted), DATA[:40], callback, ckpt_path="before.ckpt", max_epochs=2)
    assert kinds(incidents) == [("loss_after_resume", "alert")] * (changed == 40) and rate(trainer) == 0.003
    for alert in incidents:
        assert "learning rate" not in alert.message and alert.details["loss_after"] > 3 * alert.details["loss_before"]


def test_trace_has_the_signs():
    fit(Model(perceptron, 0.2), DATA[:140], guard(lower_lr=False)[0])
    blocks = [json.loads(line) for line in Path("stability/trace.jsonl").read_text().splitlines()]
    shares, zeros = ([block[name][1] for block in blocks if name in block] for name in ("grad_share", "grad_zeros"))
    assert min(shares) < shares[0] / 100 and max(zeros) > zeros[0] + 0.3


class SmallAtFirst(Net):
    """Its weights rightly grow many times over, while its noisy loss has yet to fall."""

    def __init__(self, lr, std, depth=2):
        super().__init__(adamw(lr))
        torch.manual_seed(0)
        layers = []
        for inputs, outputs in pairwise([8, *[64] * (depth - 1), 1]):
            layers += [layer := nn.Linear(inputs, outputs), nn.ReLU()]
            nn.init.normal_(layer.weight, std=std)
            nn.init.zeros_(layer.bias)
        self.net = nn.Sequential(*layers[:-1])

    def training_step(self, batch, batch_idx):
        x, _ = batch
        return (self.net(x) - x[:, :1] * x[:, 1:2] - x[:, 2:3]).square().mean()


@pytest.mark.parametrize(("lr", "std"), [(0.003, 0.005), (0.03, 0.005), (0.03, 0.02)])
def test_small_first_weights_are_not_held_against_the_rate_without_trials(lr, std):
    callback, incidents = guard(replay=False)
    guarded, plain = (outcome(fit(SmallAtFirst(lr, std), DATA[:100], *callbacks)) for callbacks in ([callback], []))
    assert incidents == []
    assert_identical(guarded, plain)


def test_trials_from_small_first_weights_choose_a_rate_that_learns():
    (callback, incidents), module = guard(), SmallAtFirst(0.3, 0.005)
    [unseen] = batches(1, 99, size=1024)
    first = module.training_step(unseen, 0)
    fit(module, DATA[:150], callback)
    assert "rollback" in actions(incidents) and module.training_step(unseen, 0) < 0.1 * first


@pytest.mark.parametrize("depth", [3, 5])
def test_rough_start_from_small_first_weights_is_left_alone_if_no_trial_does_better(depth):
    (callback, incidents), [unseen] = guard(), batches(1, 99, size=1024)
    guarded, plain = (fit(SmallAtFirst(0.1, 0.005, depth), DATA[:150], *callbacks) for callbacks in ([callback], []))
    assert_identical(outcome(guarded), outcome(plain))
    first = SmallAtFirst(0.1, 0.005, depth).training_step(unseen, 0)
    assert not incidents and plain.lightning_module.training_step(unseen, 0) < 0.15 * first


def test_leap_that_kills_many_units_is_undone_without_trials():
    callback, incidents = stabilizer(replay=False)
    assert accuracy(fit(Model(perceptron, 0.1), DATA, callback)) > 0.8 > accuracy(fit(Model(perceptron, 0.1), DATA))
    assert kinds(incidents) == [("collapse", "rollback")]


class Overshooting(Net):
    """Momentum carries it past its targets, which are far from zero, and many of its units die on the way."""

    def __init__(self, depth):
        super().__init__(sgd(0.03))
        torch.manual_seed(0)
        hidden = [layer for inputs in [8] + [64] * (depth - 2) for layer in (nn.Linear(inputs, 64), nn.ReLU())]
        self.net = nn.Sequential(*hidden, nn.Linear(64, 1))

    def training_step(self, batch, batch_idx):
        x, _ = batch
        return (self.net(x) - 5 - x[:, :1] * x[:, 1:2] - x[:, 2:3]).square().mean()


@pytest.mark.parametrize("depth", [3, 5])
def test_run_that_has_come_far_may_overshoot_without_trials(depth):
    callback, incidents = guard(replay=False)
    fit(Overshooting(depth), DATA[:100], callback)
    assert incidents == []
