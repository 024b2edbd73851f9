"""Accumulation, frozen parameters and the wider precision, on a device."""

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_stability import NaNRollback, Stabilizer
from lightning_stability.tensors.norms import all_on
from tests.amp.support import amp_guard, in_large_units
from tests.device.running import on_devices
from tests.helpers import Net, actions, batches, finite, guard, spoiled
from tests.models import Quantizing, Tagger, labelled


@on_devices
def test_nan_loss_under_accumulation_costs_no_update_and_its_batches_no_wait(device):
    class Tally(Callback):
        def on_train_batch_start(self, *_):
            totals.append(waits())

    counts, (callback, incidents) = [], guard()
    for callbacks in ([], [callback]):
        totals = []
        with device.counting_waits() as waits:
            trainer = device.fit(Tagger(), labelled(24, [1]), Tally(), *callbacks, accumulate_grad_batches=4)
        counts.append(torch.tensor(totals).diff())
    assert actions(incidents) == ["alert"] and finite(dict(trainer.callback_metrics))
    assert (counts[1] - counts[0])[16:].tolist() == [0, 0, 0, 1, 0, 0, 0]


@on_devices
def test_frozen_codebook_is_taken_back(device):
    callback, incidents = guard()
    with device.no_float64():
        device.fit(Quantizing(10_000), spoiled(batches(8), [3, 6]), callback)
    assert actions(incidents) == ["skip"] * 2


@on_devices
def test_updates_that_round_away(device):
    incidents = []
    module = Net(lambda parameters: torch.optim.Adam(parameters, 2e-5))
    device.fit(module, batches(22), Stabilizer(clipping=False, on_incident=incidents.append), precision="bf16-true")
    assert [incident.kind for incident in incidents] == ["update_underflow"]


@pytest.mark.parametrize(("recurrent", "wider"), [(False, "bf16"), (True, "fp32")])
@on_devices
def test_wider_precision_suits_the_model(device, recurrent, wider):
    device.need_the_stand_in()  # which has bf16
    module, (callback, incidents) = Net(), amp_guard()
    module.spare = nn.GRU(2, 2) if recurrent else None
    device.fit(module, in_large_units(batches(4)), callback, precision="16-mixed", scaler={"init_scale": 64.0})
    assert incidents[-1].details["precision"] == wider


@on_devices
def test_replay_leaves_a_random_state_alone_that_has_not_moved(device):
    device.need_the_stand_in()
    sets, (callback, incidents) = [], guard()
    device.module.set_rng_state = lambda *args: sets.append(args)  # which on CUDA reseeds cuDNN's dropout
    device.fit(Net(), spoiled(spoiled(batches(4), [2]), [2], part=1), callback)
    assert actions(incidents) == ["skip"] and not sets


@on_devices
def test_large_batches_of_a_step_are_not_kept_on_the_device(device):
    class Peak(Callback):
        def on_train_batch_end(self, *_):
            held.append(device.allocated())

    class Wide(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch[:2], batch_idx)

    held, ballast = [], torch.zeros(2**21)  # 8 MiB
    device.fit(Wide(), [(*batch, ballast) for batch in batches(8)], NaNRollback(), Peak(), accumulate_grad_batches=8)
    assert max(held) - held[0] < 17 * 2**20


@on_devices
def test_norms_on_the_host_reach_the_device_in_one_transfer(device):
    class Uploads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.count += func is torch.Tensor.to and args[0].is_cpu and not result.is_cpu
            return result

    scalars = [torch.full((), float(n), device="cpu" if n % 5 else device.torch) for n in range(20)]
    with Uploads() as uploads:
        moved = all_on(device.torch, torch.float32, scalars)
    assert uploads.count == 1 and torch.stack(moved).tolist() == list(range(20))
