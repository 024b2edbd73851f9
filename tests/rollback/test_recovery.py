"""A learning rate that is too high is measured and replaced; a passing fault costs none."""

import dataclasses
import random

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.optim import lr_scheduler as schedules
from torch.utils.data import DataLoader

from lightning_stability import Stabilizer
from tests.helpers import (
    After,
    Net,
    actions,
    adamw,
    assert_identical,
    batches,
    error_on,
    fit,
    fp16,
    guard,
    logged,
    outcome,
    poison_weight,
    sgd,
)
from tests.rollback.support import DATA, Classifier, accuracy, rate, stabilizer


class ByHand(Classifier):
    def __init__(self, lr):
        super().__init__(lr)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


def warm_up(optimizer):
    return schedules.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 100))


@pytest.mark.parametrize(
    ("module", "options"),
    [
        (lambda: Classifier(0.4, activation=nn.ReLU), dict),
        (lambda: Classifier(2.0), dict),
        (lambda: Classifier(2.0, warm_up, nn.ReLU), dict),
        (lambda: Classifier(4.0, lambda o: schedules.OneCycleLR(o, 4.0, total_steps=121)), dict),
        (lambda: Classifier(2.0), lambda: {"accumulate_grad_batches": 2}),
        (lambda: Classifier(2.0), lambda: {"plugins": fp16(init_scale=256.0)}),
        (lambda: Classifier(2.0, optimizer=lambda lr: adamw(lr, fused=True)), dict),
        (lambda: ByHand(2.0), dict),
    ],
    ids=["quiet", "loud", "warm-up", "one cycle", "accumulation", "fp16", "fused", "manual"],
)
def test_run_ends_about_as_well_as_a_tuned_one(module, options):
    clipped = fit(module(), DATA, Stabilizer(rollback=False, memory=False), **options())
    callback, incidents = stabilizer()
    assert accuracy(clipped) < 0.5 and accuracy(fit(module(), DATA, callback, **options())) > 0.75
    assert actions(incidents).count("rollback") == 1
    assert 0 < incidents[-1].details["trial_steps"] <= 80 and 0.002 < incidents[-1].details["suggested_lr"] < 0.1


def test_optimizer_that_reads_its_rate_before_the_closure_pauses_too():
    callback, incidents = guard()
    module = Classifier(50.0, optimizer=lambda lr: lambda parameters: torch.optim.LBFGS(parameters, lr, max_iter=2))
    fit(module, DATA[:12], callback)
    assert actions(incidents)[:2] == ["rollback", "rescale"]


def test_incident_names_a_rate_that_needs_no_rescue():
    callback, incidents = stabilizer()
    logger = CSVLogger("logs")
    fit(Classifier(0.5), DATA, callback, logger=logger, log_every_n_steps=10)
    [incident] = incidents
    suggested, scale = incident.details["suggested_lr"], incident.details["lr_scale"]
    assert f"configure a learning rate of {suggested:.3g}" in incident.message and suggested == 0.5 * scale
    assert logged(logger, "lr_scale")[-5:] == pytest.approx([scale] * 5)
    callback, incidents = stabilizer()
    assert accuracy(fit(Classifier(suggested), DATA, callback)) > 0.75 and not incidents


class Annealer:
    calls = 0


class Noisy(Classifier):
    """Has all that a trial could leave a trace in."""

    def __init__(self, lr):
        super().__init__(lr)
        self.net.insert(1, nn.Dropout(0.1))
        self.net.insert(1, nn.BatchNorm1d(32))
        self.seen = []
        self.annealer, self.centre = Annealer(), torch.zeros(8)
        self.own_torch, self.own_numpy = torch.Generator().manual_seed(0), np.random.default_rng(0)

    def training_step(self, batch, batch_idx):
        CALLS.append(batch_idx)
        self.annealer.calls += 1
        self.centre += batch[0].mean(0)
        self.seen.append([random.random(), self.own_numpy.random(), torch.rand(1, generator=self.own_torch)])
        self.seen.append([self.annealer.calls, self.centre.clone()])
        loss = super().training_step(batch, batch_idx)
        self.mse.update(loss.detach(), torch.zeros(()))
        self.log("loss", loss, on_epoch=True)
        self.log("mse", self.mse, on_epoch=True, on_step=False)
        return loss


CALLS = []


@pytest.mark.parametrize("options", [dict, lambda: {"plugins": fp16(init_scale=256.0)}], ids=["fp32", "fp16"])
def test_forbidden_change_is_an_alert_and_its_trials_leave_no_trace(options):
    class Counting(Callback):
        count = 0

        def on_before_optimizer_step(self, *_):
            self.count += 1

    callback, incidents = guard(lower_lr=False)
    results = []
    for callbacks in ([], [callback]):
        random.seed(0)
        CALLS.clear()
        module, counting = Noisy(0.5), Counting()
        trainer = fit(module, DATA[:40], counting, *callbacks, **options())
        results.append((outcome(trainer), module.seen, counting.count, torch.get_rng_state(), random.random()))
    assert_identical(*results)
    [incident] = incidents
    assert incident.action == "alert" and "lower_lr=False" in incident.message
    assert incident.details["suggested_lr"] < 0.1
    assert len(CALLS) == 40 + incident.details["trial_steps"]


def test_suspicion_that_trials_clear_leaves_no_trace():
    callback, incidents = guard()
    results = []
    for callbacks in ([], [callback]):
        CALLS.clear()
        results.append(outcome(fit(Noisy(0.14), DATA[:40], *callbacks)))
    assert_identical(*results)
    assert not incidents and len(CALLS) > 60


@pytest.mark.parametrize("steps", [[60], [60, 64], [4, 8], [60, 64, 68]], ids=str)
def test_corrupt_weights_cost_no_rate(steps):
    callback, incidents = stabilizer()
    trainer = fit(Classifier(0.01), DATA, callback, After(steps, poison_weight))
    assert actions(incidents) == ["rollback"] * len(steps) + ["rescale"] * (len(steps) > 1)
    assert incidents[-1].details["lr_scale"] == 1 and incidents[-1].step <= steps[-1] + 10
    assert rate(trainer) > 0.009 and accuracy(trainer) > 0.75


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("part", [0, 1], ids=["inputs", "targets"])
def test_bad_stretch_of_data_gives_the_rate_back(part, replay):
    data = batches(300)
    for batch in data[80:110]:
        batch[part].mul_(300)
    callback, incidents = guard(replay=replay, max_rollbacks=20)
    trainer = fit(Net(sgd(), norm=False), data, callback)
    assert "rollback" in actions(incidents)
    assert rate(trainer) > 0.017 and error_on(trainer.lightning_module) < 0.1


def test_curriculum_that_undoes_all_progress_is_left_alone():
    class Curriculum(Classifier):
        def labels(self, x):
            noise = torch.rand(len(x)) < (self.global_step - 20) / 60
            return torch.where(noise, torch.randint(8, (len(x),)), x.argmax(1))

    callback, incidents = guard()
    assert_identical(outcome(fit(Curriculum(0.03), DATA, callback)), outcome(fit(Curriculum(0.03), DATA)))
    assert not incidents


def test_sudden_new_classes_are_not_held_against_the_rate():
    generator = torch.Generator().manual_seed(0)
    centres = torch.randn(8, 8, generator=generator)
    labels = [torch.randint(2, (32,), generator=generator) + 2 * (step // 45) for step in range(130)]
    data = [(centres[y] + torch.randn(32, 8, generator=generator), y) for y in labels]

    class Incremental(Classifier):
        def __init__(self):
            super().__init__(0.01, activation=nn.ReLU)
            for layer in self.net[::2]:
                nn.init.normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)

        def training_step(self, batch, batch_idx):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    callback, incidents = guard()
    assert_identical(outcome(fit(Incremental(), data, callback)), outcome(fit(Incremental(), data)))
    assert not incidents


def test_resume_before_the_rate_is_measured():
    class Save(Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            trainer.save_checkpoint("early.ckpt")

    callback, incidents = guard()
    fit(Net(sgd(5.0)), DATA[:6], callback, Save())
    assert actions(incidents) == ["rollback", "alert"]
    callback, incidents = guard()
    trainer = fit(Net(sgd(5.0)), DATA, callback, ckpt_path="early.ckpt", max_epochs=2)
    assert actions(incidents) == ["rescale"] and incidents[0].step < 20
    assert error_on(trainer.lightning_module) < 0.3


def test_checkpoint_from_before_the_rate_is_measured_has_the_configured_one():
    fit(Net(sgd(5.0)), DATA[:6], guard()[0]).save_checkpoint("early.ckpt")
    assert torch.load("early.ckpt")["optimizer_states"][0]["param_groups"][0]["lr"] > 4.9


def test_batch_of_an_odd_type_that_the_step_writes_to():
    @dataclasses.dataclass(frozen=True)
    class Pixels:
        values: torch.Tensor

    class Normalising(Classifier):
        def transfer_batch_to_device(self, batch, *_):
            return batch

        def training_step(self, batch, batch_idx):
            return super().training_step([batch.values.div_(256)], batch_idx)

    data = DataLoader(DATA[:30], batch_size=None, collate_fn=lambda batch: Pixels(batch[0] * 256))
    edited, plain = fit(Normalising(0.5), data, stabilizer()[0]), fit(Classifier(0.5), DATA[:30], stabilizer()[0])
    assert_identical(outcome(edited), outcome(plain))
    assert rate(edited) < 0.1


def test_second_loader_is_never_drawn_from_in_a_trial():
    class TwoSources(Classifier):
        def training_step(self, batch, batch_idx):
            return super().training_step(next(self.source), batch_idx)

    module = TwoSources(0.2)
    module.source = iter(DATA[:41])
    fit(module, DATA[:40], guard()[0])
    assert len(list(module.source)) == 1


def test_loss_that_lightning_never_sees_leaves_no_run_paused():
    class Unseen(ByHand):
        def manual_backward(self, loss):
            loss.backward()

    trainer = fit(Unseen(0.01), DATA, guard()[0], After([10, 20], poison_weight))
    assert rate(trainer) > 0.009 and accuracy(trainer) > 0.75


@pytest.mark.parametrize(("lr", "failures", "poisoned"), [(0.5, 1, []), (0.01, 99, [10, 20])], ids=["once", "always"])
def test_trials_that_run_out_of_memory(lr, failures, poisoned):
    left = [failures]

    class Tight(Classifier):
        def training_step(self, batch, batch_idx):
            if batch_idx < self.trainer.fit_loop.epoch_loop.batch_idx and left[0]:
                left[0] -= 1
                raise torch.OutOfMemoryError
            return super().training_step(batch, batch_idx)

    trainer = fit(Tight(lr), DATA, stabilizer()[0], After(poisoned, poison_weight))
    assert left[0] < failures and 0.009 < rate(trainer) < 0.1 and accuracy(trainer) > 0.75


def test_bad_data_in_the_first_steps_gives_the_rate_back():
    data = [(x * 10, y) if 10 <= index < 14 else (x, y) for index, (x, y) in enumerate(DATA)]
    callback, incidents = guard()
    assert rate(fit(Net(sgd(), norm=False), data, callback)) > 0.018 and "rollback" in actions(incidents)


def test_step_that_cannot_be_run_again_gets_a_fixed_cut():
    done = set()

    class Once(Net):
        def training_step(self, batch, batch_idx):
            if batch_idx in done:
                raise KeyError(batch_idx)
            done.add(batch_idx)
            return super().training_step(batch, batch_idx)

    callback, incidents = guard()
    trainer = fit(Once(sgd(1.0), norm=False), DATA, callback)
    assert rate(trainer) <= 0.1 and "could not tell" in incidents[1].message


@pytest.mark.parametrize("options", [{}, {"lower_lr": False}], ids=["rollback", "alert"])
@pytest.mark.parametrize("lr", [0.5, 2.0])
def test_summary_ends_with_the_rate_to_use(lr, options, caplog):
    callback, incidents = stabilizer(**options)
    fit(Classifier(lr), DATA[:40], callback)
    rates = [incident.details["suggested_lr"] for incident in incidents if "suggested_lr" in incident.details]
    lines = [line for line in caplog.records[-1].message.splitlines() if "next time" in line]
    assert lines == [f"  Learning rate to configure next time: {rate:.3g}" for rate in rates[-1:]]
    assert rates or options


def test_summary_names_no_rate_once_it_is_given_back(caplog):
    callback, incidents = guard(replay=False)
    fit(Classifier(0.01), DATA[:40], callback, After([4, 8], poison_weight))
    assert incidents[1].details["suggested_lr"] == pytest.approx(0.001) and incidents[-1].details["lr_scale"] == 1
    assert "This fit had" in caplog.records[-1].message and "next time" not in caplog.records[-1].message


class Narrow(Net):
    """Its loss is NaN once a prediction is large, as that of an exponential would be."""

    def loss(self, prediction, target):
        return super().loss(prediction, target) + 0 * (30 - prediction.abs()).sqrt().mean()


def test_one_reckless_update_that_spoils_every_batch_is_undone_without_a_replay():
    callback, incidents = guard(replay=False)
    trainer = fit(Narrow(adamw(1.0), norm=False), batches(120), callback)
    assert actions(incidents).count("skip") < 20 and rate(trainer) <= 0.1
    assert trainer.callback_metrics["loss_step"] < 1


def test_many_bad_batches_after_calm_updates_cost_no_rollback_without_a_replay():
    callback, incidents = guard(replay=False)
    data = batches(60)
    data[2:40] = [(1e4 * x, y) for x, y in data[2:40]]
    fit(Narrow(adamw(0.01), norm=False), data, callback)
    assert actions(incidents) == ["skip"] * 38


class FarFromItsTargets(Net):
    """Its bias rightly grows many times over in the first updates."""

    def __init__(self):
        super().__init__(sgd(0.05))
        self.net = nn.Linear(8, 1)

    def training_step(self, batch, batch_idx):
        x, _ = batch
        return (self.net(x) - 10 - x[:, :1]).square().mean() + 0 * (100 - x.abs()).sqrt().mean()


@pytest.mark.parametrize("options", [{}, {"max_snapshots": 0}, {"max_rollbacks": 0}], ids=str)
@pytest.mark.parametrize("good", [1, 2, 3])
def test_bad_batches_after_a_fast_and_healthy_start_do_no_harm_without_a_replay(good, options):
    callback, incidents = guard(replay=False, **options)
    data = batches(100)
    data[good : good + 8] = [(1e4 * x, y) for x, y in data[good : good + 8]]
    trainer = fit(FarFromItsTargets(), data, callback)
    assert rate(trainer) > 0.04 and trainer.lightning_module.net.bias.item() == pytest.approx(10, abs=0.3)
    unproven = good == 1 and not options  # no loss has shown what that one update did
    assert [action for action in actions(incidents) if action != "skip"] == ["rollback"] * unproven
