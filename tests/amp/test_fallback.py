"""A forward pass that outgrows fp16 moves training to a wider precision."""

import math

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_stability import AMPOverflowGuard, NaNRollback, StabilityError
from tests.amp.support import amp_guard, company, in_large_units, kinds
from tests.helpers import (
    Net,
    actions,
    assert_identical,
    batches,
    fit,
    fp16,
    loader,
    logged,
    make_trainer,
    spoiled,
)
from tests.models import Counting as Counted
from tests.models import Rooted


def val_loss(trainer):
    return float(trainer.callback_metrics["val_loss"])


@company
@pytest.mark.parametrize(("fallback", "name"), [("auto", "bf16"), ("fp32", "fp32")])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_activations_that_outgrow_fp16_on_every_batch(fallback, name, accumulate, others):
    data, options = in_large_units(batches(150 * accumulate)), {"val": in_large_units(batches(4, seed=5))}
    options["accumulate_grad_batches"] = accumulate
    stock = fit(Net(), data[:20], plugins=fp16(), **options)
    assert_identical(stock.lightning_module.net[3].weight, Net().net[3].weight)
    callback, incidents = amp_guard(fallback=fallback)
    logger = CSVLogger("logs")
    trainer = fit(Net(), data, callback, *others(), plugins=fp16(), logger=logger, log_every_n_steps=1, **options)
    assert kinds(incidents) == [("forward_overflow", "skip")] * 3 + [("forward_overflow", "fallback")]
    assert incidents[-1].details == {"precision": name} and "net.0 (Linear)" in incidents[-1].message
    assert val_loss(trainer) < 1.3 * val_loss(fit(Net(), data[3 * accumulate :], **options))
    assert logged(logger, "precision_fallback") == [0] * 3 + [1] * 147
    assert set(logged(logger, "loss_scale")) == {65536} and logged(logger, "overflow_rate")[2] == 1


def test_later_evaluation_stays_in_the_wider_precision():
    data = in_large_units(batches(20))
    trainer = fit(Net(), data, AMPOverflowGuard(), val=data[:2], plugins=fp16())
    expected = val_loss(trainer)
    trainer.save_checkpoint("wide.ckpt")
    assert trainer.validate(trainer.lightning_module, loader(data[:2]), verbose=False) == [{"val_loss": expected}]
    fresh = make_trainer(AMPOverflowGuard(), plugins=fp16())
    assert fresh.validate(Net(), loader(data[:2]), "wide.ckpt", verbose=False) == [{"val_loss": expected}]
    assert "forward_context" not in vars(fresh.precision_plugin) | vars(trainer.precision_plugin)


def test_fp16_is_tried_again_at_growing_intervals():
    class Dtypes(Net):
        def loss(self, prediction, target):
            seen.append((self.global_step, torch.get_autocast_dtype("cpu")))
            return super().loss(prediction, target)

    seen = []
    callback, incidents = amp_guard()
    fit(Dtypes(), in_large_units(batches(320), range(5, 200)), callback, plugins=fp16(init_scale=256.0))
    assert actions(incidents) == ["skip"] * 3 + ["fallback", "switchback"]
    assert [step for step, dtype in seen if dtype is torch.float16 and step > 10] == [108, 308, *range(309, 320)]


def test_overflow_that_makes_the_loss_raise():
    class Strict(Net):
        def loss(self, prediction, target):
            if prediction.isnan().any():
                raise ValueError("bad prediction")
            return super().loss(prediction, target)

    callback, incidents = amp_guard()
    fit(Strict(), in_large_units(batches(10)), callback, plugins=fp16())
    assert actions(incidents) == ["skip"] * 3 + ["fallback"]


def test_overflow_between_modules_names_their_parent():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.norm = nn.Linear(8, 16), nn.LayerNorm(16)

        def forward(self, x):
            return self.norm(self.inner(x) * 1e6)

    module = Net()
    module.net[0] = Block()
    callback, incidents = amp_guard()
    fit(module, batches(2), callback, plugins=fp16())
    assert "in net.0 (Block)" in incidents[0].message


def test_bad_batches_in_the_wider_precision():
    callback, incidents = amp_guard()
    trainer = fit(
        Rooted(), spoiled(in_large_units(batches(12)), [8], 0.0, part=1), callback, plugins=fp16(growth_interval=1)
    )
    assert kinds(incidents)[-1] == ("nonfinite_gradient", "skip")
    assert trainer.precision_plugin.scaler.get_scale() == 65536


def test_fallback_can_be_forbidden():
    with pytest.raises(StabilityError, match=r"outgrew fp16 in net\.0"):
        fit(Net(), in_large_units(batches(260)), AMPOverflowGuard(fallback="none"), plugins=fp16())


def test_fallback_without_replays():
    calls = []
    callback, incidents = amp_guard(replay=False)
    fit(Counted(lambda: calls.append(1)), in_large_units(batches(10)), callback, plugins=fp16())
    assert len(calls) == 10 and actions(incidents) == ["skip"] * 3 + ["fallback"]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize(("amp", "rollback"), [(True, True), (False, True), (True, False)])
def test_either_callback_turns_replays_off(amp, rollback, half, order):
    calls = []
    callbacks = [AMPOverflowGuard(replay=amp), NaNRollback(replay=rollback)][::order]
    data = spoiled(batches(5), [2], 0.0, part=1)
    fit(Counted(lambda: calls.append(1)), data, *callbacks, plugins=fp16(init_scale=8.0) if half else None)
    assert (len(calls) > 5) == (amp and rollback)


class Popping(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(self.net(batch.pop(0)).squeeze(1), batch.pop(0))


class MissingLabels(Net):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [*batch, torch.tensor(math.nan)]

    def training_step(self, batch, batch_idx):
        return super().training_step(batch[:2], batch_idx)


class OnEvenSteps(Net):
    def training_step(self, batch, batch_idx):
        return super().training_step((batch[0] / (1e5 if self.global_step % 2 else 1), batch[1]), batch_idx)


class LargeConstant(Net):
    def training_step(self, batch, batch_idx):
        self.net[0](batch[0] / 1e5).masked_fill(torch.tensor(True), -1e9)
        return super().training_step((batch[0] / 1e5, batch[1]), batch_idx)


@company
@pytest.mark.parametrize("module", [Popping, MissingLabels, OnEvenSteps, LargeConstant])
def test_fallback_for_steps_that_are_hard_to_replay(module, others):
    callback, incidents = amp_guard()
    fit(module(), in_large_units(batches(10)), callback, *others(), plugins=fp16(init_scale=64.0))
    assert kinds(incidents) == [("forward_overflow", "skip")] * 3 + [("forward_overflow", "fallback")]


def test_faults_early_in_each_accumulated_step():
    options = {"accumulate_grad_batches": 4}
    callback, incidents = amp_guard()
    fit(Net(), in_large_units(batches(24), range(0, 24, 4)), callback, plugins=fp16(init_scale=64.0), **options)
    assert actions(incidents) == ["skip"] * 3 + ["fallback"]
    data = spoiled(batches(100), range(5, 100, 5), 0.0, part=1)
    trainer = fit(Rooted(), data, AMPOverflowGuard(), plugins=fp16(init_scale=1024.0), **options)
    assert trainer.precision_plugin.scaler.get_scale() == 1024


@pytest.mark.parametrize("fits_from", [0, 2, 99])
def test_wider_replay_that_runs_out_of_memory_says_nothing_against_the_batch(fits_from):
    class Tight(Net):
        def training_step(self, batch, batch_idx):
            if not torch.is_autocast_enabled("cpu") and batch_idx < fits_from:
                torch.empty(2**46)
            return super().training_step(batch, batch_idx)

    callback, incidents = amp_guard(fallback="fp32")
    fit(Tight(), in_large_units(batches(5)), callback, plugins=fp16(init_scale=64.0))
    assert {incident.kind for incident in incidents} == {"forward_overflow"}
    assert actions(incidents) == ["skip"] * 3 + (["fallback"] if fits_from < 3 else ["skip"] * 2)
    assert ("ran out of memory when replayed in fp32" in incidents[0].message) == (fits_from > 0)
