"""Each guard does on a device what it does on the CPU."""

import pytest
import torch
from torch import nn

from lightning_stability import AdaptiveGradientClipping, Stabilizer
from tests.amp.support import amp_guard, in_large_units
from tests.clipping.support import METHODS, with_outliers
from tests.device.one_rank import recover_by_trials
from tests.device.running import on_devices
from tests.helpers import (
    After,
    History,
    Net,
    actions,
    adamw,
    assert_as_if_unseen,
    assert_identical,
    batches,
    finite,
    fit,
    guard,
    outcome,
    poison_weight,
    spoiled,
)
from tests.models import Rooted
from tests.rollback.support import assert_restored

precisions = pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
LOW_SCALE = {"init_scale": 256.0}  # at which no healthy step overflows


class Dropping(Net):
    """Draws from the device's random stream."""

    def __init__(self):
        super().__init__()
        self.net.insert(3, nn.Dropout(0.2))


@precisions
@on_devices
def test_healthy_run_is_bit_identical(device, precision):
    def run(*callbacks):
        options = {"precision": precision, "scaler": LOW_SCALE, "val": batches(2), "max_epochs": 2}
        return outcome(device.fit(Dropping(), batches(28), *callbacks, **options))

    incidents = []
    assert_identical(run(Stabilizer(clipping=False, on_incident=incidents.append)), run())
    assert not incidents


@pytest.mark.parametrize("fused", [False, True])
@precisions
@on_devices
def test_bad_batch_is_as_if_unseen(device, precision, fused):
    data = spoiled(batches(20), [15])
    [incident] = assert_as_if_unseen(lambda: Net(adamw(fused=fused)), data, [15], lambda: device.options(precision))
    assert "batch[0]" in incident.details["cause"]


@on_devices
def test_diagnosis_names_the_operation_and_the_row(device):
    callback, incidents = guard()
    device.fit(Rooted(), spoiled(batches(5), [2], 0.0, part=1), callback)
    [incident] = incidents
    assert incident.details["cause"].startswith("sqrt of 0 in the backward pass of models.py:")
    assert "for row 3 of the batch (dataset item 2)" in incident.message


@pytest.mark.parametrize("storage", ["host", "disk"])
@on_devices
def test_rollback(device, storage):
    callback, incidents = guard(snapshot_every=4, snapshot_storage=storage)
    history = History()
    device.fit(Net(), batches(30), callback, history, After([22], poison_weight))
    assert actions(incidents) == ["rollback"] and incidents[0].details["restored_step"] == 20
    assert_restored(history, incidents[0])


@on_devices
def test_trials_find_a_learning_rate(device):
    recover_by_trials(device)


@pytest.mark.parametrize("method", METHODS)
@on_devices
def test_clipping_is_as_on_the_cpu(device, method):
    def weights(run, *callbacks):
        module = Net(lambda parameters: torch.optim.SGD(parameters, 0.001), norm=False)
        return outcome(run(module, with_outliers(30, [20], 100.0), *callbacks))["model"]

    clipped = weights(device.fit, AdaptiveGradientClipping(method=METHODS[method]()))
    torch.testing.assert_close(clipped, weights(fit, AdaptiveGradientClipping(method=METHODS[method]())))
    assert torch.dist(clipped["net.0.weight"], weights(fit)["net.0.weight"]) > 0.01


@pytest.mark.parametrize("fused", [False, True])
@on_devices
def test_clipping_and_fallback_under_fp16(device, fused):
    callback, incidents = amp_guard()
    data = in_large_units(batches(60), range(20, 60))
    trainer = device.fit(Net(adamw(fused=fused)), data, callback, AdaptiveGradientClipping(), precision="16-mixed")
    assert "fallback" in actions(incidents) and finite(outcome(trainer))


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@on_devices
def test_resumed_run_is_bit_identical(device, precision):
    def run(epochs, **options):
        data = spoiled(with_outliers(20, [15], 30.0), [7])
        return device.fit(Net(), data, Stabilizer(), precision=precision, max_epochs=epochs, **options)

    run(1).save_checkpoint("first.ckpt")
    assert_identical(outcome(run(2, ckpt_path="first.ckpt")), outcome(run(2)))
