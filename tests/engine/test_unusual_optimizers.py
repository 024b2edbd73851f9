"""Optimizers that are swapped, extended, kept from Lightning or stepped past it."""

import math

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn

from tests.helpers import (
    After,
    Net,
    actions,
    adamw,
    assert_as_if_unseen,
    assert_identical,
    batches,
    error_on,
    finite,
    fit,
    guard,
    outcome,
    poison_weight,
    sgd,
    spoiled,
)
from tests.models import Rooted


def test_optimizer_mode_set_in_on_train_start_survives_a_rollback_to_step_0():
    class ScheduleFree(Net):
        def on_train_start(self):
            self.trainer.optimizers[0].param_groups[0]["train_mode"] = True

    module = ScheduleFree(lambda parameters: torch.optim.SGD([{"params": parameters, "train_mode": False}], 0.01))
    trainer = fit(module, batches(8), guard()[0], After([4], poison_weight))
    assert trainer.optimizers[0].param_groups[0]["train_mode"]


def test_optimizer_swapped_in_mid_fit():
    class Swap(Callback):
        def on_train_epoch_start(self, trainer, pl_module):
            if trainer.current_epoch == 1:
                trainer.optimizers = [sgd(1.0)(pl_module.parameters())]

    callback, incidents = guard()
    module = Net(norm=False)
    fit(module, batches(120), callback, Swap(), max_epochs=3)
    assert set(actions(incidents)) == {"rollback", "rescale"} and len(incidents) < 6 and error_on(module) < 1


def test_group_added_by_fine_tuning_is_lowered_once():
    class Unfreeze(BaseFinetuning):
        def freeze_before_training(self, pl_module):
            self.freeze(pl_module.net[3])

        def finetune_function(self, pl_module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(pl_module.net[3], optimizer)

    class Frozen(Net):
        def configure_optimizers(self):
            return adamw()([parameter for parameter in self.parameters() if parameter.requires_grad])

    callback, _ = guard(replay=False)
    trainer = fit(Frozen(), batches(12), Unfreeze(), callback, After([4, 8], poison_weight), max_epochs=2)
    assert outcome(trainer)["rates"] == pytest.approx([0.01 / 10, 0.001 / 10])


class Probed(Rooted):
    """Trains a probe on the side, with an optimizer that Lightning does not know of."""

    def __init__(self):
        super().__init__()
        self.probe = nn.Linear(8, 1)
        self.probe_optimizer = adamw()(self.probe.parameters())

    def configure_optimizers(self):
        return adamw()(self.net.parameters())


def test_private_optimizer_is_rolled_back():
    class Online(Callback):
        def on_train_start(self, trainer, pl_module):
            self.optimizer = vars(pl_module).pop("probe_optimizer")

        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            self.optimizer.zero_grad()
            pl_module.probe(batch[0]).square().mean().backward()
            self.optimizer.step()

    (callback, incidents), module = guard(), Probed()
    fit(module, spoiled(batches(20), [5]), callback, Online())
    assert actions(incidents) == ["skip", "rollback"] and finite(module.state_dict())


def test_replays_do_not_step_a_private_optimizer():
    class InTheStep(Probed):
        def training_step(self, batch, batch_idx):
            self.probe_optimizer.zero_grad()
            self.probe(batch[0]).square().mean().backward()
            self.probe_optimizer.step()
            return super().training_step(batch, batch_idx)

    data, replayed, plain = spoiled(batches(6), [2], 0.0, part=1), InTheStep(), InTheStep()
    fit(replayed, data, guard()[0])
    fit(plain, data, guard(replay=False)[0])
    assert_identical(replayed.state_dict(), plain.state_dict())


@pytest.mark.parametrize(("replaced_at", "fault_at"), [(20, 21), (10, 18)], ids=["between epochs", "within one"])
def test_head_replaced_since_the_snapshot(replaced_at, fault_at):
    class NewHead(Callback):
        def on_train_batch_start(self, trainer, pl_module, *_):
            if trainer.global_step == replaced_at:
                pl_module.net[3] = nn.Sequential(nn.Linear(16, 4), nn.Linear(4, 1))
                trainer.strategy.setup_optimizers(trainer)

    (callback, incidents), module = guard(), Net()
    poison = After([fault_at], lambda trainer, module: module.net[3][1].bias.fill_(math.nan))
    fit(module, batches(20), callback, NewHead(), poison, max_epochs=3)
    assert actions(incidents) == ["rollback"] and error_on(module) < 1


@pytest.mark.parametrize("closure", [False, True], ids=["two steps", "raw step with a closure"])
def test_sharpness_aware_optimizer_stepped_by_hand(closure):
    class SAM(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.base = sgd()(self.param_groups)
            self.param_groups = self.base.param_groups

        def first_step(self):
            for parameter in self.param_groups[0]["params"]:
                self.state[parameter]["before"] = parameter.data
                parameter.data = parameter.data + 0.01 * parameter.grad
            self.zero_grad()

        def second_step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data = self.state.pop(parameter)["before"]
            self.base.step()
            self.zero_grad()

        def step(self, closure=None):
            self.first_step()
            closure()
            self.second_step()

    class Sharp(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            def evaluate():
                self.manual_backward(Net.training_step(self, batch, batch_idx)["loss"])

            optimizer = self.optimizers(use_pl_optimizer=False)
            evaluate()
            if closure:
                optimizer.step(evaluate)
            else:
                optimizer.first_step()
                evaluate()
                optimizer.second_step()

        def configure_optimizers(self):
            return SAM(self.parameters())

    data = spoiled(batches(8), [3], part=1)
    if closure:  # the weights have moved by the time that the closure is judged
        (callback, incidents), module = guard(), Sharp()
        fit(module, data, callback)
        assert actions(incidents) == ["rollback"] and finite(module.state_dict())
    else:
        assert_as_if_unseen(Sharp, data, [3])


def test_optimizer_stepped_in_a_hook_has_recent_snapshots():
    class Late(Net):
        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx)["loss"])

        def on_train_batch_end(self, *_):
            self.optimizers().step()
            self.optimizers().zero_grad()

    (callback, incidents), module = guard(snapshot_every=5), Late()
    module.automatic_optimization = False
    fit(module, spoiled(batches(60), [58]), callback)
    assert "rollback" in actions(incidents) and error_on(module) < 1
