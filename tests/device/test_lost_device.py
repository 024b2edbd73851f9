"""A device-side assert cannot be skipped, but the state in host memory can be saved."""

from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader, TensorDataset

from lightning_stability import MemoryGrowthMonitor, StabilityError, Stabilizer
from tests.device.running import on_devices
from tests.helpers import (
    NAN,
    After,
    Net,
    actions,
    assert_identical,
    batches,
    finite,
    fit,
    guard,
    read_incidents,
    spoiled,
)
from tests.state.rates import Descent, cut


class Binary(Net):
    def loss(self, prediction, target):
        with torch.autocast(self.device.type, enabled=False):
            return nn.functional.binary_cross_entropy(prediction.float().sigmoid(), (target > 0).float())


class States(Callback):
    def __init__(self):
        self.at = {}

    def on_train_batch_start(self, trainer, pl_module, *_):
        if trainer.global_step not in self.at and trainer.global_step % 4 == 0:
            state = dict(pl_module.state_dict()), trainer.optimizers[0].state_dict()["state"]
            self.at[trainer.global_step] = tree_map_only(torch.Tensor, lambda t: t.to("cpu", copy=True), state)


def samples(count, bad=()):
    x, y = (torch.cat(parts) for parts in zip(*batches(count, size=4), strict=True))
    x[list(bad)] = NAN
    return DataLoader(TensorDataset(x, y), 4)


def watchers():
    return ModelCheckpoint("best", monitor="val_loss"), EarlyStopping("val_loss", patience=99)


@on_devices
def struck(device, precision, options):
    accumulate = options["accumulate_grad_batches"]
    (callback, incidents), states, bad = guard(snapshot_every=4), States(), 10 * accumulate
    with device.asserts(), pytest.raises(StabilityError) as caught:
        data, scaler = samples(24, [4 * bad + 1]), {"init_scale": 128.0}
        device.fit(Binary(), data, callback, states, *watchers(), precision=precision, scaler=scaler, **options)
    [incident], path = incidents, caught.value.checkpoint_path
    assert isinstance(caught.value, torch.AcceleratorError) and isinstance(caught.value.__cause__, RuntimeError)
    assert (incident.kind, incident.action, incident.step) == ("device_lost", "stop", 10)
    assert read_incidents()[0]["details"] == {"checkpoint": path} and path.endswith("last_good.ckpt")
    assert f"dataset indices {4 * bad}, {4 * bad + 1}," in incident.message and "_with_logits" in incident.message
    assert "the state of step 8, from host memory; resume" in incident.message

    saved = torch.load(path, weights_only=True)
    assert all(leaf.is_cpu for leaf in tree_leaves(saved) if isinstance(leaf, torch.Tensor))
    assert_identical((dict(saved["state_dict"]), saved["optimizer_states"][0]["state"]), states.at[8])
    assert all(state.get("best_model_score", state.get("best_score", 0)) < 1e3 for state in saved["callbacks"].values())
    assert len(saved["callbacks"]) == 3 and saved.get("MixedPrecision", {"scale": 128})["scale"] == 128


@pytest.mark.parametrize(("precision", "accumulate"), [("32-true", 1), ("16-mixed", 2)])
def test_assert_leaves_an_incident_and_a_checkpoint_to_resume_from(device, precision, accumulate):
    """It resumes on the CPU, in this process: one whose CUDA has died cannot even set a seed."""
    options = {"val": batches(1), "val_check_interval": 6, "enable_checkpointing": True}
    options |= {"accumulate_grad_batches": accumulate}
    struck(device, precision=precision, options=options)
    path = read_incidents()[0]["details"]["checkpoint"]
    resumed = fit(Binary(), samples(24), guard()[0], *watchers(), ckpt_path=path, **options)
    assert resumed.global_step == 24 // accumulate and finite(resumed.lightning_module.state_dict())


@on_devices
def test_checkpoint_is_written_without_what_only_the_device_had(device):
    class Asks(Callback):
        def state_dict(self):
            return {"size": float(module.net[0].weight.sum())}

    module, first = Binary(), dict(Binary().state_dict())
    with device.asserts(), pytest.raises(StabilityError, match="without the state of Asks") as caught:
        device.fit(module, spoiled(batches(3), [0]), Stabilizer(), Asks())
    assert_identical(dict(torch.load(caught.value.checkpoint_path)["state_dict"]), first)


@pytest.mark.parametrize("on_device", [False, True], ids=["a number", "a tensor"])
@on_devices
def test_checkpoint_has_the_lowered_learning_rate(device, on_device):
    def optimizer(parameters):
        return Descent(parameters, torch.tensor(0.5, device=device.torch) if on_device else 0.5)

    module = Binary(optimizer, lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0))
    with device.asserts(), pytest.raises(StabilityError) as caught:
        device.fit(module, spoiled(batches(9), [6]), *cut({2: 0.25}))
    saved = torch.load(caught.value.checkpoint_path)
    assert saved["optimizer_states"][0]["param_groups"][0]["lr"] == saved["lr_schedulers"][0]["base_lrs"][0] == 0.125
    assert saved["callbacks"]["NaNRollback"]["rates"]["lowered"]["0.0"] == [0.5, 0.125]


@on_devices
def test_without_snapshots_there_is_still_an_incident(device):
    with device.asserts(), pytest.raises(StabilityError, match=r"batch 2 of epoch 0(.|\n)*only NaNRollback") as caught:
        device.fit(Binary(), spoiled(batches(4), [2]), MemoryGrowthMonitor())
    assert caught.value.checkpoint_path is None


@on_devices
def test_advice_works(device):
    class Checking(Binary):
        def loss(self, prediction, target):
            if not prediction.isfinite().all():
                raise ValueError("not finite")
            return super().loss(prediction, target)

    class Reads(Callback):
        def on_train_batch_end(self, trainer, pl_module, outputs, *_):
            devices.add(outputs["loss"].device)

    devices, (callback, incidents) = set(), guard()
    with device.asserts():
        device.fit(Checking(), spoiled(batches(4), [2]), callback, Reads())
    assert actions(incidents) == ["skip"] and devices == {device.torch}  # the stand-in loss too


@on_devices
def test_other_errors_are_left_as_they_are(device):
    class Buggy(Net):
        def loss(self, prediction, target):
            return prediction @ target[:3]

    with pytest.raises(RuntimeError) as caught:
        device.fit(Buggy(), batches(2), Stabilizer())
    assert type(caught.value) is RuntimeError


@on_devices(ranks=2)
def test_rank_that_is_struck_saves_by_itself(device):
    device.need_the_stand_in()  # NCCL would leave the other rank waiting for a launcher to end it
    with device.asserts(), pytest.raises(RuntimeError) as caught:
        try:
            device.fit(Binary(), spoiled(batches(6), [3] * device.rank), Stabilizer())
        finally:
            torch.distributed.destroy_process_group()
    if device.rank == 1:
        assert "failed on rank 1" in read_incidents()[0]["message"]
        assert finite(torch.load(caught.value.checkpoint_path)["state_dict"])


@on_devices(ranks=2)
def test_rank_that_is_struck_collects_the_parts_that_the_others_keep(device):
    device.need_the_stand_in()
    module, states = Binary(), States()
    module.net = nn.Sequential(nn.Linear(8, 160), nn.Linear(160, 160), nn.Linear(160, 160), nn.Linear(160, 1))
    with device.asserts(), pytest.raises(RuntimeError) as caught:
        try:
            device.fit(module, spoiled(batches(8), [6] * device.rank), guard(snapshot_every=4)[0], states)
        finally:
            torch.distributed.destroy_process_group()
    if device.rank == 1:
        saved = torch.load(caught.value.checkpoint_path, weights_only=True)
        assert_identical((dict(saved["state_dict"]), saved["optimizer_states"][0]["state"]), states.at[4])
        assert not list(Path("stability").glob("parts-*"))


@on_devices
def test_with_no_snapshots_the_incident_names_a_checkpoint(device):
    save = After([2], lambda trainer, _: trainer.save_checkpoint("mine.ckpt"))
    with device.asserts(), pytest.raises(StabilityError, match=r"nothing: there is no snapshot.*/mine\.ckpt"):
        device.fit(Binary(), spoiled(batches(6), [4]), guard(max_snapshots=0)[0], save)


@on_devices
def test_the_batch_is_named_before_anything_is_saved(device):
    said = []
    with (
        patch("lightning_stability.engine.device_loss.say", said.append),
        patch.object(TorchCheckpointIO, "save_checkpoint", lambda *_, **__: said.append("saving")),
        device.asserts(),
        pytest.raises(StabilityError),
    ):
        device.fit(Binary(), samples(6, [13]), guard()[0])
    assert "dataset indices 12, 13" in said[0] and said[1] == "saving"
