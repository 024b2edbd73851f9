"""A lowered learning rate holds under every kind of schedule, and an impossible one is named."""

import math

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LearningRateMonitor, StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger
from torch.optim import lr_scheduler as schedules

from lightning_stability import NaNRollback, StabilityError
from lightning_stability.compat.callbacks import Muted
from tests.helpers import (
    After,
    TwoPlayers,
    assert_identical,
    batches,
    finite,
    fit,
    fp16,
    guard,
    logged,
    poison_weight,
    read_incidents,
    sgd,
)
from tests.state.rates import SCHEDULES, Lean, Unscheduled, Used, cut, two_groups


class Steep(Callback):
    """Makes the learning rate of SGD a thousand times too high, in trials too, and leaves the schedule as it is."""

    def on_train_start(self, trainer, pl_module):
        for parameter in pl_module.parameters():
            parameter.register_hook(lambda gradient: 1000 * gradient)


def assert_cut(make_module, trouble=Steep, others=list, epochs=4, rel=1e-6):
    """From the last incident on, the learning rates are those of an unguarded run times each group's factor."""
    plain, lowered = Used(), Used()
    callback, incidents = guard()
    fit(make_module(), batches(15), plain, *others(), max_epochs=epochs)
    fit(make_module(), batches(15), callback, lowered, trouble(), *others(), max_epochs=epochs)
    scale, positions = incidents[-1].details["lr_scale"], list(lowered.rates)
    spared = callback.state_dict()["rates"]["spared"]
    assert scale <= 0.1
    for position in positions[len(positions) // 2 :] if len(positions) > 10 else positions[-1:]:
        expected = [rate * spared.get(f"0.{index}", scale) for index, rate in enumerate(plain.rates[position])]
        assert lowered.rates[position] == pytest.approx(expected, rel=rel)


@pytest.mark.parametrize("name", SCHEDULES)
def test_lowered_rate_follows_the_schedule(name):
    scheduler, config = SCHEDULES[name]
    assert_cut(lambda: Lean(two_groups, scheduler, **config))


def test_rate_held_in_a_tensor():
    assert_cut(lambda: Lean(lambda parameters: two_groups(parameters, torch.tensor)))


def test_swa_takes_over_the_schedule():
    def swa():
        return [StochasticWeightAveraging(0.004, 2, 2)]

    # It anneals from a learning rate that has had two steps less of decay.
    assert_cut(lambda: Lean(sgd(), norm=False), others=swa, epochs=5, rel=2e-3)


@pytest.mark.parametrize("hook", ["optimizer_step", "on_before_optimizer_step", "on_train_batch_start"])
def test_warm_up_written_by_hand(hook):
    class WarmUp(Lean):
        def configure_optimizers(self):
            return sgd()(self.parameters())

    def set_rate(self, *args):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.02 * min(1, (self.global_step + 1) / 30)
        return getattr(Lean, hook)(self, *args)

    setattr(WarmUp, hook, set_rate)
    assert_cut(WarmUp)


def test_schedulers_stepped_by_hand():
    assert_cut(TwoPlayers, lambda: After([4, 8], poison_weight), epochs=1)


@pytest.mark.parametrize("name", ["step, by epoch", "lambda"])
def test_scheduler_stepped_by_hand_at_the_end_of_an_epoch(name):
    class ByHand(Lean):
        def __init__(self):
            super().__init__(two_groups, SCHEDULES[name][0])
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx)["loss"])
            self.optimizers().step()

        def on_train_epoch_end(self):
            self.lr_schedulers().step()

    assert_cut(ByHand)


def test_rate_monitor_shows_the_schedule_and_the_factor_is_logged_beside_it():
    monitor, used, logger = LearningRateMonitor("step"), Used(), CSVLogger("logs")
    fit(Lean(sgd(5.0)), batches(20), monitor, used, NaNRollback(), logger=logger, log_every_n_steps=1)
    scheduled, scale = monitor.lrs["lr-SGD"][-1], logged(logger, "lr_scale")[-1]
    assert scheduled > 4.9 and scheduled * scale == pytest.approx(list(used.rates.values())[-1][0]) and scale < 0.02


EDITS = {
    "subtracts": lambda lr, step: lr - 4e-4,
    "has a floor": lambda lr, step: max(0.8 * lr, 0.005),
    "sets a low one": lambda lr, step: 2e-4 if step > 10 else lr,
    "adds": lambda lr, step: lr + 1e-4,
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("precision", [dict, lambda: {"plugins": fp16(init_scale=4.0)}], ids=["fp32", "fp16"])
@pytest.mark.parametrize(
    "hook", ["on_train_batch_start", "on_after_backward", "on_before_optimizer_step", "on_train_batch_end"]
)
def test_hook_sees_its_own_rate_whatever_it_does_with_it(hook, edit, precision):
    def run(*callbacks):
        seen, used = [], Used()

        def edit_rate(self, trainer, *_):
            seen.append((group := trainer.optimizers[0].param_groups[0])["lr"])
            group["lr"] = EDITS[edit](group["lr"], trainer.global_step)

        editor = type("Editor", (Callback,), {hook: edit_rate})()
        fit(Unscheduled(), batches(30), editor, used, *callbacks, **precision())
        return seen, [rates[0] for rates in used.rates.values()]

    (seen, plain), (guarded_seen, used) = run(), run(*cut({5: 0.1, 20: 1.0}))
    assert guarded_seen == seen
    assert used == [rate * (0.1 if 5 <= step < 20 else 1) for step, rate in enumerate(plain)]


@pytest.mark.parametrize(
    ("lr", "factor"), [(lambda first: 1e-4, 1), (lambda first: first / 2, 0.1)], ids=["low already", "derived"]
)
def test_group_that_is_added_after_a_cut_is_never_above_its_rate(lr, factor):
    def add_group(trainer, module):
        optimizer = trainer.optimizers[0]
        optimizer.add_param_group({"params": [torch.zeros(1)], "lr": lr(optimizer.param_groups[0]["lr"])})

    used = Used()
    fit(Unscheduled(), batches(30), used, After([10], add_group), *cut({5: 0.1, 20: 1.0}))
    assert [rates[1] for rates in list(used.rates.values())[10:]] == [lr(0.02) * factor] * 10 + [lr(0.02)] * 10


@pytest.mark.parametrize("write", [lambda lr: 0.99 * lr, lambda lr: 0.01], ids=["multiplies", "sets"])
def test_optimizer_that_writes_its_own_rate(write):
    class Writing(torch.optim.SGD):
        def step(self, closure):
            self.param_groups[0]["lr"] = write(self.param_groups[0]["lr"])
            return super().step(closure)

    plain, used = Used(), Used()
    fit(Unscheduled(Writing), batches(20), plain)
    fit(Unscheduled(Writing), batches(20), used, *cut({5: 0.1}))
    assert used.rates[None, 19][0] == pytest.approx(0.1 * plain.rates[None, 19][0])


def test_optimizer_that_is_stepped_in_a_hook_is_lowered_too():
    class Late(Unscheduled):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx)["loss"])

        def on_train_batch_end(self, *_):
            self.optimizers().step()
            self.optimizers().zero_grad()

    used = Used()
    fit(Late(), batches(12), used, *cut({0: 0.1}))  # Lightning counts no such step
    assert used.rates == {(None, 0): [0.002]}


def test_noam_schedule_with_a_model_size_of_minus_one():
    def noam():
        return Lean(scheduler=lambda o: schedules.LambdaLR(o, lambda step: (-1) ** -0.5 * (step + 1) * 100**-1.5))

    with pytest.raises(RuntimeError, match=r"(?i)complex|without overflow"):
        fit(noam(), batches(5))
    module = noam()
    with pytest.raises(StabilityError, match=r"group 0 of AdamW is complex \(.*j\)+; its scheduler is LambdaLR"):
        fit(module, batches(5), NaNRollback())
    assert_identical(module.state_dict(), noam().state_dict())
    assert [(line["kind"], line["action"]) for line in read_incidents()] == [("invalid_learning_rate", "stop")]


@pytest.mark.parametrize(
    ("factor", "word"), [(-1.0, "negative"), (math.nan, "NaN"), (math.inf, "infinite"), (1j, "complex")]
)
def test_rate_that_turns_impossible_mid_run(factor, word):
    def scheduler(optimizer):
        return schedules.LambdaLR(optimizer, [lambda step: 1.0, lambda step: 1.0 if step < 6 else factor])

    module = Lean(two_groups, scheduler)
    with pytest.raises(StabilityError, match=f"step 6: .* group 1 of SGD is {word}") as caught:
        fit(module, batches(10), guard()[0])
    assert_identical(
        module.state_dict(), fit(Lean(two_groups, scheduler), batches(10)[:6]).lightning_module.state_dict()
    )
    factor = 0.5  # the schedule is corrected
    resumed = fit(Lean(two_groups, scheduler), batches(10), guard()[0], ckpt_path=caught.value.checkpoint_path)
    assert resumed.global_step == 10 and finite(resumed.lightning_module.state_dict())


def test_zero_is_a_possible_rate():
    callback, incidents = guard()
    fit(Lean(scheduler=lambda o: schedules.LambdaLR(o, lambda step: 0.0)), batches(4), callback)
    assert not incidents


@pytest.mark.parametrize("hook", ["on_before_optimizer_step", "on_after_backward", "training_step"])
@pytest.mark.parametrize("floor", [0.0, 1e-5])
def test_decay_written_by_hand_is_kept_through_a_pause_and_trials(hook, floor):
    class Decaying(Lean):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 3.0)

    def decay(self, *args):
        if hook == "training_step" and type(self.trainer.callbacks) is Muted:  # in a replay, which must leave no trace
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5
        else:
            group = self.trainer.optimizers[0].param_groups[0]
            group["lr"], self.decays = max(group["lr"] * 0.999, floor), self.decays + 1
        return getattr(Lean, hook)(self, *args)

    setattr(Decaying, hook, decay)
    module, (callback, incidents) = Decaying(norm=False), guard()
    module.decays = 0
    trainer = fit(module, batches(60), callback)
    scale = incidents[-1].details["lr_scale"]
    assert any("idles" in incident.message for incident in incidents) and 1e-3 < scale < 0.2
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(3.0 * 0.999**module.decays * scale)


def test_tensor_rate_that_groups_share_is_lowered_once():
    def shared(parameters):
        first, *rest = parameters
        return torch.optim.SGD([{"params": [first]}, {"params": rest}], lr=torch.tensor(0.02), momentum=0.9)

    assert_cut(lambda: Lean(shared, lambda optimizer: schedules.LambdaLR(optimizer, lambda step: 0.99**step)))
