"""Real leaks, and healthy runs that resemble them."""

import math
import mmap
import random

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule
from torch.utils.data import DataLoader, Dataset
from torchmetrics import CatMetric

from lightning_stability import NaNRollback
from tests.helpers import loader, make_trainer, read_incidents
from tests.memory.support import (
    MIB,
    Tiny,
    above_present_use,
    isolated,
    mebibytes,
    monitor,
    only,
    rows,
    sees_into_graphs,
    watch,
)

ELSEWHERE = []


def assert_names(incident, cause, path, *words):
    assert (incident.kind, incident.action) == ("memory_growth", "alert"), incident.message
    assert (incident.details["cause"], incident.details["path"]) == (cause, path), incident.message
    assert all(word in incident.message for word in (path or "", *words)), incident.message


@isolated
def test_a_mebibyte_a_step_is_named_within_500_steps_and_only_once():
    incident = only(watch(Tiny(lambda module, _: module.kept.append(mebibytes())), 600))
    assert_names(incident, "tensors", "module.kept", "list, +1 tensor a step", "steps (")
    assert incident.step <= 500
    assert incident.details["bytes_per_step"] == pytest.approx(MIB, rel=0.1)
    assert read_incidents()[0]["message"] == incident.message


@sees_into_graphs
@isolated
def test_outputs_with_graphs_in_a_nested_container():
    def leak(module, loss):
        module.outputs["train"].append((loss * mebibytes(0.25)).exp().sum())  # a scalar; its graph has the bulk

    incident = only(watch(Tiny(leak), 80, max_epochs=5))
    assert_names(incident, "graphs", 'module.outputs["train"]', "+1 tensor a step", "each holding its graph", "detach")


@pytest.mark.parametrize(
    ("steps", "options"),
    [(10, {"max_epochs": 8}), (150, {"max_epochs": 5}), (500, {"val_check_interval": 100})],
    ids=["short epochs", "long epochs", "within an epoch"],
)
@isolated
def test_a_leak_in_validation(steps, options):
    module = Tiny(in_validation=lambda module: module.outputs["val"].append({"logits": mebibytes(4)}))
    incident = only(watch(module, steps, val=rows(10), **options))
    assert_names(incident, "tensors", 'module.outputs["val"]', "at once, every")
    per_step = 40 * MIB / options.get("val_check_interval", steps)
    assert incident.details["bytes_per_step"] == pytest.approx(per_step, rel=0.2)


@sees_into_graphs
@isolated
def test_a_running_sum_that_keeps_its_graph():
    def leak(module, loss):
        module.total = getattr(module, "total", 0) + (module.net[0].bias * mebibytes(0.5)).sum()

    assert_names(only(watch(Tiny(leak), 400)), "graphs", "module.total", "detach")


@isolated
def test_a_hidden_state_whose_graph_holds_only_nodes():
    def leak(module, loss):
        hidden = getattr(module, "hidden", loss)
        for _ in range(400):
            hidden = hidden + loss
        module.hidden = hidden

    assert_names(only(watch(Tiny(leak), 500)), "graphs", "module.hidden", "detach")


@isolated
def test_a_metric_that_is_never_reset():
    module = Tiny(lambda module, _: module.scores.update(mebibytes(0.5)))
    module.scores = CatMetric(nan_strategy="ignore")
    assert_names(only(watch(module, 50, max_epochs=8)), "metric", "module.scores.value", "reset()")


@isolated
def test_a_hook_registered_on_every_step():
    def leak(module, loss):
        held = mebibytes(0.5)
        module.net[0].register_forward_hook(lambda *_, held=held: None)

    assert_names(only(watch(Tiny(leak), 400)), "hooks", "module.net[0]._forward_hooks", "+1 hook a step", "remove()")


@isolated
def test_a_callback_and_a_data_module_are_searched():
    class Plotter(Callback):
        def __init__(self):
            self.figures = {}

        def on_train_batch_end(self, trainer, *_):
            self.figures[trainer.global_step] = np.ones(MIB // 8)
            trainer.datamodule.seen.append(mebibytes(0.5))

    class Data(LightningDataModule):
        def train_dataloader(self):
            self.seen = []
            return loader(rows(400))

    callback, incidents = monitor()
    make_trainer(callback, Plotter(), limit_val_batches=0).fit(Tiny(), Data())
    assert_names(only(incidents), "objects", "Plotter.figures", "datamodule.seen")


class Caching(Dataset):
    def __init__(self, count, size):
        self.count, self.size, self.cache = count, size, {}

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.cache[index] = mebibytes(self.size)
        return torch.ones(8)


@isolated
def test_a_data_set_that_caches_in_its_workers():
    incident = only(watch(Tiny(), DataLoader(Caching(500, 1), num_workers=2, multiprocessing_context="fork")))
    assert_names(incident, "workers", None, "DataLoader workers")
    assert incident.details["bytes_per_step"] == pytest.approx(MIB, rel=0.3)


@isolated
def test_workers_are_not_blamed_for_the_pages_they_inherit():
    data = DataLoader(Caching(60, 0), num_workers=2, multiprocessing_context="fork")
    incidents = watch(Tiny(lambda module, _: module.kept.append(mebibytes())), data, max_epochs=8)
    assert_names(only(incidents), "tensors", "module.kept")


@isolated
def test_growth_outside_tensors_blames_no_bystander():
    def leak(module, loss):
        ELSEWHERE.append(b"x" * MIB)
        module.kept.append(loss.detach())
        module.outputs["train"].append(mebibytes(0.75))

    module = Tiny(leak, at_epoch_end=lambda module: module.outputs["train"].clear())
    incident = only(watch(module, 50, max_epochs=10))
    assert_names(incident, "outside_tensors", None, "outside any tensor")
    assert "module." not in incident.message


@isolated
def test_tensors_out_of_reach_are_unknown():
    def leak(module, loss):
        ELSEWHERE.append(mebibytes())
        module.kept.append(loss.item())

    assert_names(only(watch(Tiny(leak), 500)), "unknown", None, "unknown")


@isolated
def test_a_list_cleared_every_epoch_can_only_alarm_in_the_first():
    module = Tiny(lambda module, _: module.kept.append(mebibytes(0.5)), at_epoch_end=lambda module: module.kept.clear())
    incidents = watch(module, 350, max_epochs=4)
    assert len(incidents) <= 1
    assert all(incident.epoch == 0 and "first epoch" in incident.message for incident in incidents)


@isolated
def test_start_up_and_one_off_jumps_are_no_leak():
    def warm_up(module, loss):
        if module.global_step < 100 or module.global_step == 400:
            module.kept.append(mebibytes(2 if module.global_step < 100 else 200))

    assert not watch(Tiny(warm_up), 100, max_epochs=8)


@pytest.mark.parametrize("jumps", [{250}, {300}, {130, 470, 520}], ids=str)
@isolated
def test_steps_up_while_memory_settles_are_no_leak(jumps):
    def settle(module, loss):
        step = module.global_step
        ELSEWHERE.append(mebibytes(0.67 * math.exp(-step / 150)))
        if step in jumps:
            module.kept.append(mebibytes(150))

    assert not watch(Tiny(settle), 50, max_epochs=14)


@isolated
def test_steps_up_after_two_epochs_in_a_row_are_no_leak():
    module = Tiny(at_epoch_end=lambda module: module.current_epoch in (1, 2) and module.kept.append(mebibytes(150)))
    assert not watch(module, 100, max_epochs=6, options={"host_limit": above_present_use(1200)})


@isolated
def test_stairs_that_follow_no_epoch_are_a_leak():
    module = Tiny(lambda module, _: module.global_step % 50 == 49 and module.kept.append(mebibytes(40)))
    incident = only(watch(module, 500))
    assert incident.kind == "memory_growth" and incident.details["bytes_per_step"] == pytest.approx(0.8 * MIB, rel=0.2)


@isolated
def test_variable_length_batches_are_no_leak():
    generator = random.Random(0)
    lengths = [int(generator.lognormvariate(9.5, 0.7)) + 1 for _ in range(200)]
    data = DataLoader(lengths, batch_size=None, shuffle=True, collate_fn=lambda length: torch.ones(length, 8))
    assert not watch(Tiny(), data, max_epochs=4)


@isolated
def test_our_own_snapshots_are_no_leak():
    module = Tiny()
    module.wide = torch.nn.Parameter(mebibytes(20))
    assert not watch(module, 500, NaNRollback(snapshot_every=25, max_snapshots=18, snapshot_storage="host"))


@isolated
def test_reading_through_a_mapped_file_is_no_leak():
    with open("data", "w+b") as file:
        file.truncate(400 * MIB // 2)
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def read(module, loss):
        mapped[module.global_step * MIB // 2 : (module.global_step + 1) * MIB // 2]

    assert not watch(Tiny(read), 400, options={"host_limit": above_present_use(450)})


@isolated
def test_peaks_that_follow_the_input_are_told_from_a_leak():
    class Hungry(Tiny):
        def training_step(self, batch, batch_idx):
            mebibytes(len(batch))
            return super().training_step(batch, batch_idx)

    lengths = [{10: 100, 20: 200, 30: 300, 40: 480}.get(step, 1) for step in range(60)]
    data = [torch.ones(length, 8) for length in lengths]
    assert not watch(Hungry(), data[:38], options={"host_limit": above_present_use(4000)})
    data[10], data[20], data[30] = (torch.ones(length, 8) for length in (330, 360, 390))  # the old peak still stands
    incident = only(watch(Hungry(), data, options={"host_limit": above_present_use(550)}))
    assert (incident.kind, incident.details["largest_input"]) == ("memory_peaks", 480 * 8), incident.message
    assert "not a leak" in incident.message


@isolated
def test_an_optimizer_whose_state_is_not_all_by_parameter():
    class Counting(Tiny):
        def on_train_start(self):
            self.trainer.optimizers[0].state["k"] = torch.zeros(1)

    module = Counting(lambda module, _: module.kept.append(mebibytes()))
    incidents = watch(module, 200, options={"host_limit": above_present_use(600)})
    assert_names(incidents[0], "tensors", "module.kept")
