"""AMPOverflowGuard, with real fp16 and a real GradScaler."""

import math

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_stability import AdaptiveGradientClipping, AMPOverflowGuard, NaNRollback, StabilityError
from tests.amp.support import amp_guard, company, in_large_units, kinds
from tests.helpers import (
    After,
    Net,
    TwoPlayers,
    actions,
    adamw,
    assert_identical,
    batches,
    error_on,
    finite,
    fit,
    fp16,
    outcome,
    poison_weight,
    sgd,
    spoiled,
    without,
)
from tests.models import Rooted


class Scales(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, *_):
        self.seen.append(trainer.precision_plugin.scaler.get_scale())


def constant(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)


@company
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("fused", [False, True])
def test_routine_overflows_are_the_scalers_business_but_hold_the_schedule(fused, accumulate, others):
    def run(*callbacks):
        scales, options = Scales(), {"accumulate_grad_batches": accumulate}
        plugins = fp16(init_scale=2.0**26, growth_interval=8)
        trainer = fit(
            Net(adamw(fused=fused), constant), batches(60 * accumulate), scales, *callbacks, plugins=plugins, **options
        )
        return outcome(trainer), scales.seen

    callback, incidents = amp_guard()
    (stock, stock_scales), (guarded, scales) = run(), run(*others(), callback)
    updates = int(guarded["optimizers"][0][0]["step"])
    assert stock.pop("schedules") == [60] and guarded.pop("schedules") == [updates] and updates < 50
    assert_identical(guarded, stock)
    assert scales == stock_scales and not incidents


def test_several_optimizers_on_one_scaler():
    stock, scales = Scales(), Scales()
    callback, incidents = amp_guard()
    fit(TwoPlayers(0.0), batches(12), stock, plugins=fp16(init_scale=2.0**24))
    trainer = fit(TwoPlayers(0.0), batches(12), scales, callback, plugins=fp16(init_scale=2.0**24))
    assert scales.seen == stock.seen and not incidents
    first, second = outcome(trainer)["schedules"]
    assert first == outcome(trainer)["optimizers"][0][0]["step"]
    assert 24 - first - second == 24 - math.log2(scales.seen[-1])


@company
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("module", "value", "part"), [(Net, math.nan, 0), (Rooted, 0.0, 1)])
def test_every_fifth_batch_is_bad(module, value, part, fused, others):
    bad = range(0, 60, 5)
    data = spoiled(batches(60), bad, value, part)
    stock = fit(module(adamw(fused=fused)), data, plugins=fp16(init_scale=1024.0))
    assert stock.precision_plugin.scaler.get_scale() < 1
    callback, incidents = amp_guard()
    guarded = fit(module(adamw(fused=fused)), data, callback, *others(salvage=False), plugins=fp16(init_scale=1024.0))
    clean = fit(module(adamw(fused=fused)), without(data, bad), plugins=fp16(init_scale=1024.0))
    assert_identical(outcome(guarded), outcome(clean))
    assert guarded.precision_plugin.state_dict() == clean.precision_plugin.state_dict()
    assert actions(incidents) == ["skip"] * 12 and "forward_overflow" not in dict(kinds(incidents))


@company
def test_one_huge_input_before_batch_norm(others):
    data = spoiled(batches(10), [4], 1e7)
    stock = fit(Net(), data, val=batches(1), plugins=fp16(init_scale=256.0))
    assert stock.callback_metrics["val_loss"].isnan()
    callback, incidents = amp_guard()
    guarded = fit(Net(), data, callback, *others(), val=batches(1), plugins=fp16(init_scale=256.0))
    assert_identical(
        outcome(guarded), outcome(fit(Net(), without(data, [4]), val=batches(1), plugins=fp16(init_scale=256.0)))
    )
    assert kinds(incidents) == [("forward_overflow", "skip")] and "net.0 (Linear)" in incidents[0].message


class NaNGradients(Callback):
    """Out of a replay's sight, so that only the floor stands between the scale and zero."""

    def __init__(self, steps):
        self.steps = steps

    def on_after_backward(self, trainer, pl_module):
        if trainer.global_step in self.steps:
            pl_module.net[0].weight.grad.fill_(math.nan)


@company
@pytest.mark.parametrize("start", [0, 20])
def test_200_steps_of_nan_gradients(start, others):
    callback, incidents = amp_guard()
    scales, module = Scales(), Net()
    patch = NaNGradients(range(start, start + 200))
    fit(module, batches(340), callback, *others(), patch, scales, plugins=fp16(init_scale=1024.0))
    assert min(scales.seen) == 2**-10 and scales.seen[start + 240] >= 128
    assert error_on(module) < 0.5
    assert set(actions(incidents)) == {"skip", "alert"} and actions(incidents).count("alert") == 1


@company
def test_overflow_at_the_floor_for_good_is_a_clear_stop(others):
    module = Net()
    with pytest.raises(StabilityError, match="steps were skipped") as caught:
        fit(
            module, batches(400), AMPOverflowGuard(min_scale=4), *others(), NaNGradients(range(10, 400)), plugins=fp16()
        )
    assert finite(module.state_dict()) and torch.load(caught.value.checkpoint_path)["MixedPrecision"]["scale"] == 4


class Amplified(Net):
    """Gradients are 1e4x as large in the given steps."""

    def __init__(self, steps):
        super().__init__(adamw(0.001))
        self.steps = steps

    def loss(self, prediction, target):
        return super().loss(prediction, target) * (1e4 if self.global_step in self.steps else 1)


def test_scale_climbs_back_after_a_patch_of_large_gradients():
    scales = Scales()
    fit(Amplified(range(20, 70)), batches(110), AMPOverflowGuard(), scales, plugins=fp16(init_scale=4096.0))
    assert scales.seen[69] < 4 and scales.seen[-1] == 4096


def test_scale_stays_down_after_a_lasting_rise():
    stock, scales = Scales(), Scales()
    fit(Amplified(range(20, 999)), batches(110), stock, plugins=fp16(init_scale=4096.0))
    fit(Amplified(range(20, 999)), batches(110), AMPOverflowGuard(), scales, plugins=fp16(init_scale=4096.0))
    assert scales.seen == stock.seen


def test_broken_weights_are_rolled_back_or_stop_the_run():
    with pytest.raises(StabilityError, match=r"net\.0\.weight holds NaN"):
        fit(Net(), batches(20), AMPOverflowGuard(), After([10], poison_weight), plugins=fp16())
    callback, incidents = amp_guard()
    fit(Net(), batches(20), callback, NaNRollback(), After([10], poison_weight), plugins=fp16())
    assert actions(incidents) == ["rollback"]


@pytest.mark.parametrize("large", [range(0), range(10, 999)], ids=["in fp16", "in the wider precision"])
def test_resumed_run_is_bit_identical(large):
    def run(*others, **options):
        guards = [AMPOverflowGuard(), NaNRollback(), AdaptiveGradientClipping(), NaNGradients(range(14, 28))]
        data = in_large_units(batches(30), large)
        trainer = fit(Net(), data, *guards, *others, max_epochs=3, plugins=fp16(), **options)
        return outcome(trainer), trainer.precision_plugin.state_dict(), guards[0].state_dict()["guard"]

    whole = run(ModelCheckpoint("saved", "{epoch}", save_top_k=-1), enable_checkpointing=True)
    assert_identical(run(ckpt_path="saved/epoch=0.ckpt"), whole)


def test_lasting_high_share_of_overflows_is_one_alert():
    callback, incidents = amp_guard()
    fit(Net(), batches(220), callback, plugins=fp16(growth_interval=1))
    assert kinds(incidents) == [("frequent_overflows", "alert")]


@pytest.mark.parametrize(("factor", "expected"), [(1e-8, [("gradient_underflow", "alert")]), (1e-2, []), (0.0, [])])
def test_gradients_that_underflow_at_a_low_scale(factor, expected):
    class Faint(Net):
        def loss(self, prediction, target):
            return factor * super().loss(prediction, target)

    callback, incidents = amp_guard()
    fit(Faint(), batches(120), callback, plugins=fp16(init_scale=1.0))
    assert kinds(incidents) == expected


def test_adams_eps_under_true_fp16():
    assert not finite(fit(Net(), batches(3), precision="16-true").lightning_module.state_dict())
    module = Net()
    with pytest.raises(StabilityError, match="eps=1e-08 in parameter group 0 of AdamW is zero in fp16"):
        fit(module, batches(3), AMPOverflowGuard(), precision="16-true")
    assert_identical(module.state_dict(), Net().half().state_dict())
    for optimizer in (adamw(eps=1e-3), sgd()):
        assert finite(outcome(fit(Net(optimizer), batches(3), AMPOverflowGuard(), precision="16-true")))


def test_fp16_weights_under_a_scaler():
    with pytest.raises(StabilityError, match="cannot unscale"):
        fit(Net().half(), batches(3), AMPOverflowGuard(), plugins=fp16())


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_bf16_is_guarded_against_nonfinite_steps(precision):
    data = spoiled(spoiled(batches(10), [3]), [6], 0.0, part=1)
    guarded = fit(Rooted(), data, AMPOverflowGuard(), precision=precision)
    assert_identical(outcome(guarded), outcome(fit(Rooted(), without(data, [3, 6]), precision=precision)))


def test_does_nothing_in_fp32():
    callback, incidents = amp_guard()
    assert not finite(outcome(fit(Net(), spoiled(batches(5), [2]), callback)))
    assert not incidents and not callback.state_dict()


@pytest.mark.parametrize("options", [{"min_scale": 0}, {"min_scale": "1"}, {"fallback": "fp8"}])
def test_bad_argument_is_named(options):
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(options))}`"):
        AMPOverflowGuard(**options)


def test_fused_sgd_whose_first_step_overflows():
    runs = [
        fit(Net(sgd(fused=fused)), batches(20), AMPOverflowGuard(), plugins=fp16(init_scale=2.0**20))
        for fused in (True, False)
    ]
    torch.testing.assert_close(*(outcome(run)["model"] for run in runs), rtol=0.02, atol=0.01)


@pytest.mark.parametrize("scale", [0.0, 1e-15])
def test_resuming_an_unguarded_run_whose_scale_collapsed(scale):
    fit(Net(), batches(1), plugins=fp16()).save_checkpoint("stock.ckpt")
    checkpoint = torch.load("stock.ckpt")
    checkpoint["MixedPrecision"]["scale"] = scale
    torch.save(checkpoint, "stock.ckpt")
    callback, incidents = amp_guard()
    trainer = fit(Net(), batches(80), callback, plugins=fp16(), ckpt_path="stock.ckpt", max_epochs=2)
    assert kinds(incidents) == [("collapsed_loss_scale", "alert")]
    assert trainer.precision_plugin.scaler.get_scale() > 64 and error_on(trainer.lightning_module) < 0.5


def test_scheduler_stepped_by_hand_after_the_batch_counts_updates():
    class ByHand(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx)["loss"])
            self.optimizers().step()

        def on_train_batch_end(self, *_):
            self.lr_schedulers().step()

    result = outcome(fit(ByHand(), batches(20), AMPOverflowGuard(), plugins=fp16(init_scale=2.0**22)))
    assert result["schedules"] == [result["optimizers"][0][0]["step"]] != [20]


def test_eps_that_is_barely_there_in_fp16():
    callback, incidents = amp_guard()
    fit(Net(adamw(eps=1e-7)), batches(1), callback, precision="16-true")
    assert kinds(incidents) == [("invalid_precision_setting", "alert")]
