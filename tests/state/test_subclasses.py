"""Quantised weights, 8-bit optimizer state and other tensors that wrap others, with the real libraries."""

import os

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils._pytree import tree_map_only

from lightning_stability import AdaptiveGradientClipping, NaNRollback, Stabilizer
from lightning_stability.state.snapshot_files import load_snapshot, read_snapshot, write_snapshot
from lightning_stability.tensors.subclasses import plain_parts
from tests.helpers import (
    After,
    actions,
    adamw,
    assert_identical,
    batches,
    by_sample,
    fit,
    guard,
    poison_weight,
    spoiled,
    without,
)


@pytest.fixture(autouse=True)
def eagerly(monkeypatch):
    """torchao compiles its optimizers' step, which takes longer than all these tests."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


def ao_8_bit(lr=0.01):
    from torchao.optim import AdamW8bit

    return lambda parameters: AdamW8bit(parameters, lr)


def bnb_8_bit(lr=0.01):
    from bitsandbytes.optim import AdamW8bit

    return lambda parameters: AdamW8bit(parameters, lr)


def int8(layer):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(layer, Int8WeightOnlyConfig())
    return layer


def nf4(layer):
    from torchao.quantization import to_nf4
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4

    layer.weight = nn.Parameter(to_nf4(layer.weight.detach()), requires_grad=False)
    layer.forward = lambda x: linear_nf4(x, layer.weight)
    return layer


def bnb_4_bit(layer):
    from bitsandbytes.nn import Linear4bit

    other = Linear4bit(128, 128, bias=False, quant_type="nf4")
    other.load_state_dict(layer.state_dict())
    return other.to("cpu")


def trained_in_int8(layer):
    from torchao.prototype.quantized_training import Int8QuantizedTrainingLinearWeight

    layer.weight = nn.Parameter(Int8QuantizedTrainingLinearWeight.from_float(layer.weight))
    return layer


class Ragged(nn.Module):
    def __init__(self, layer, layout):
        super().__init__()
        parts = list(layer.weight.detach().split([28, 100]))
        self.weight = nn.Parameter(torch.nested.nested_tensor(parts, layout=layout))

    def forward(self, x):
        jagged = self.weight.layout is torch.jagged
        return x @ (self.weight.values() if jagged else torch.cat(self.weight.unbind())).T


class Fussy(nn.Parameter):
    """It takes part in a product, and knows no way to be measured or cloned."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        assert not any(word in func.__name__ for word in ("norm", "clone", "isfinite")), func
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def fussy(layer):
    layer.weight = Fussy(layer.weight.detach(), requires_grad=False)
    return layer


class Tuned(LightningModule):
    def __init__(self, middle=lambda layer: layer, optimizer=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle = nn.Linear(8, 128), middle(nn.Linear(128, 128, bias=False))
        self.adapter, self.last = nn.Linear(128, 128), nn.Linear(128, 1)
        self.make_optimizer = optimizer or adamw()

    def training_step(self, batch, batch_idx):
        hidden = self.first(batch[0]).relu()
        prediction = self.last((self.middle(hidden) + self.adapter(hidden)).relu()).squeeze(1)
        return (prediction - batch[1]).square().mean()

    def configure_optimizers(self):
        return self.make_optimizer([each for each in self.parameters() if each.requires_grad])


def by_hand(parameters):
    """No optimizer of torch's takes nested tensors of both layouts."""

    class Descent(torch.optim.Optimizer):
        def step(self, closure):
            closure()
            for each in self.param_groups[0]["params"]:
                for values, gradient in zip(plain_parts(each), plain_parts(each.grad), strict=True):
                    if values.is_floating_point():
                        values.data.sub_(gradient, alpha=self.param_groups[0]["lr"])

    return Descent(parameters, {"lr": 0.01})


MODELS = {
    "torchao's AdamW8bit": lambda: Tuned(optimizer=ao_8_bit()),
    "bitsandbytes' AdamW8bit": lambda: Tuned(optimizer=bnb_8_bit()),
    "int8": lambda: Tuned(int8),
    "NF4": lambda: Tuned(nf4, ao_8_bit()),
    "bitsandbytes' 4 bits": lambda: Tuned(bnb_4_bit),
    "trained in int8": lambda: Tuned(trained_in_int8, ao_8_bit()),
    "nested": lambda: Tuned(lambda layer: Ragged(layer, torch.strided), by_hand),
    "jagged": lambda: Tuned(lambda layer: Ragged(layer, torch.jagged), by_hand),
    "fussy": lambda: Tuned(fussy),
}
each_model = pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)


def state(trainer):
    values = [list(trainer.lightning_module.parameters()), list(trainer.optimizers[0].state.values())]
    with torch._C.DisableTorchFunctionSubclass():
        return tree_map_only(torch.Tensor, lambda each: [x.detach().clone() for x in plain_parts(each)], values)


@each_model
def test_healthy_steps_are_identical_and_a_bad_batch_is_as_if_unseen(make):
    data, incidents = spoiled(batches(30), [9]), []
    guarded = fit(make(), data, Stabilizer(clipping=False, on_incident=incidents.append))
    assert_identical(state(guarded), state(fit(make(), without(data, [9]))))
    assert actions(incidents) == ["skip"]


@pytest.mark.parametrize("storage", ["host", "disk"])
@each_model
def test_a_rollback_restores_every_bit(make, storage):
    seen, (callback, incidents) = {}, guard(snapshot_every=10, snapshot_storage=storage)
    noting = After(range(1, 43), lambda trainer, _: seen.update({trainer.global_step: state(trainer)}))
    fit(make(), batches(42), callback, noting, After([41], poison_weight))
    assert actions(incidents) == ["rollback"] and incidents[0].details["restored_step"] > 0
    assert_identical(seen[42], seen[incidents[0].details["restored_step"]])


@each_model
def test_an_outlier_is_clipped(make):
    incidents = []
    fit(make(), spoiled(batches(40), [35], 1e4, part=1), AdaptiveGradientClipping(on_incident=incidents.append))
    assert actions(incidents) == ["clip"]


@pytest.mark.parametrize("optimizer", [ao_8_bit, bnb_8_bit])
def test_trials_find_a_rate_for_an_8_bit_optimizer(optimizer):
    callback, incidents = guard()
    fit(Tuned(int8, optimizer(3.0)), batches(60), callback)
    assert any(each.details.get("trial_steps") and each.details["lr_scale"] < 0.1 for each in incidents)


def test_nan_in_8_bit_state_is_found():
    def poison(trainer, module):
        trainer.optimizers[0].state[module.adapter.weight]["exp_avg"].scale[0] = torch.nan

    callback, incidents = guard()
    fit(Tuned(optimizer=ao_8_bit()), batches(5), callback, After([5], poison))
    assert actions(incidents) == ["rollback"] and "exp_avg for adapter.weight holds NaN" in incidents[0].message


def test_a_snapshot_file_holds_the_inner_tensors():
    callback, seen = NaNRollback(snapshot_every=10), {}

    def note_and_write(trainer, _):
        seen[trainer.global_step] = state(trainer)
        if trainer.global_step == 40:
            snapshots = callback._joined[1]._snapshots
            write_snapshot(trainer, snapshots.kept[-2], None, os.path.abspath("snapshot"), ())
            seen["ranks"] = snapshots.kept[-2].weights.replicas.ranks

    trainer = fit(MODELS["trained in int8"](), batches(40), callback, After(range(1, 41), note_and_write))
    load_snapshot(trainer, content := read_snapshot("snapshot", seen["ranks"]), torch.device("cpu"))
    assert_identical(state(trainer), seen[content["global_step"]])


class Opaque(torch.Tensor):
    @staticmethod
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (300, 300))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def test_state_that_cannot_be_read_is_left_out_with_one_alert():
    module, incidents, data = Tuned(), [], spoiled(batches(60), [9])
    module.middle.register_buffer("table", Opaque())
    guarded = fit(module, data, Stabilizer(clipping=False, on_incident=incidents.append))
    assert_identical(state(guarded), state(fit(Tuned(), without(data, [9]))))
    assert actions(incidents) == ["alert", "skip"] and "middle.table cannot be read" in incidents[0].message


def bnb_int8(layer):
    from bitsandbytes.nn import Linear8bitLt

    other = Linear8bitLt(128, 128, bias=False, has_fp16_weights=False)
    other.load_state_dict(layer.state_dict())
    return other.to("cpu")


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
def test_scales_that_move_in_the_first_forward_pass_survive_its_undoing():
    guarded, plain, data = Tuned(bnb_int8), Tuned(bnb_int8), spoiled(batches(3), [0])
    fit(guarded, by_sample(data), NaNRollback(salvage="always"))
    fit(plain, without(data, [0]))
    assert_identical(guarded.middle.state.SCB, plain.middle.state.SCB)
