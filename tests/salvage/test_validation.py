"""Bad samples in the validation of a fit, on one process."""

import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset, default_collate
from torchmetrics import MeanMetric

from lightning_stability import NaNRollback, Stabilizer
from tests.helpers import Net, actions, assert_identical, batches, finite, loader, make_trainer
from tests.salvage.scoring import TRUNCATED, Masked, Scored, guarded, only_the_good, rows, scores
from tests.salvage.support import assert_close

BAD = {1: "nan", 9: TRUNCATED, 10: "nan", 12: "nan"}


def listed():
    lines = map(json.loads, Path("stability/bad_samples.jsonl").read_text().splitlines())
    return sorted({(line["split"], line["index"]) for line in lines})


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("size", [1, 2, 8])
def test_scores_are_those_of_the_good_samples(size, raises):
    data = rows(30, BAD)
    found, [incident] = guarded(Scored(raises), DataLoader(data, size), num_sanity_val_steps=-1)
    assert_close(found, scores(Scored(), only_the_good(data, size)))
    assert (incident.kind, incident.action, incident.details["left_out"]) == ("bad_validation_samples", "salvage", 4)
    assert listed() == [("val", index) for index in BAD]


def test_early_stopping_and_checkpoints_work_with_persistent_workers():
    best, incidents = ModelCheckpoint(monitor="val_loss"), []
    callbacks = Stabilizer(on_incident=incidents.append), EarlyStopping("val_loss"), best
    val = DataLoader(rows(30, BAD), 8, num_workers=1, persistent_workers=True)
    scores(Scored(), val, *callbacks, max_epochs=3, enable_checkpointing=True, num_sanity_val_steps=2)
    assert "epoch=2" in best.best_model_path and actions(incidents) == ["salvage"] * 3
    assert "batch 0, row 1 (dataset index 1)" in incidents[2].message and "batch[0] held" in incidents[2].message


def test_several_loaders():
    first, second = rows(16), rows(30, BAD)
    found, _ = guarded(Scored(), [DataLoader(first, 8), DataLoader(second, 8)])
    assert_close(found, scores(Scored(), [only_the_good(first), only_the_good(second)]))
    assert listed() == [("val/1", index) for index in BAD]


def test_hooks_fire_once_and_get_the_batch_of_their_outputs():
    calls = []

    class Hooks(Callback):
        def on_validation_batch_start(self, *_):
            calls.append("start")

        def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
            calls.append((len(batch[0]), len(outputs["prediction"]), finite(batch)))

    guarded(Scored(), DataLoader(rows(16, BAD), 8), Hooks())
    assert calls == ["start", (7, 7, True), "start", (5, 5, True)]


class KeepsOutputs(Net):
    def on_validation_epoch_start(self):
        self.outputs = []

    def validation_step(self, batch, batch_idx):
        self.outputs.append({"prediction": self.net(batch[0]).squeeze(1), "target": batch[1]})

    def on_validation_epoch_end(self):
        prediction, target = (torch.cat([output[key] for output in self.outputs]) for key in self.outputs[0])
        self.log("val_loss", (prediction - target)[~target.isnan()].square().mean())


class ScoresInAHook(Net):
    def validation_step(self, batch, batch_idx):
        return self.net(batch[0]).squeeze(1)

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.log("val_loss", (outputs - batch[1]).square()[~batch[1].isnan()].mean())


class WritesToItsBatch(Masked):
    def validation_step(self, batch, batch_idx):
        return super().validation_step((batch[0].mul_(2), batch.pop()), batch_idx)


class CentresItsBatch(Masked):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] - batch[0].mean(), batch[1]


@pytest.mark.parametrize("module", [Masked, KeepsOutputs, ScoresInAHook, WritesToItsBatch, CentresItsBatch])
def test_only_the_rows_that_do_harm_go(module):
    data = rows(30, BAD, unlabelled=[2, 11, 20])
    found, [incident] = guarded(module(), DataLoader(data, 8))
    assert_close(found, scores(module(), only_the_good(data)))
    assert incident.details["left_out"] == len(BAD)


@pytest.mark.filterwarnings("ignore:Trying to infer")
def test_a_batch_that_cannot_be_cut_is_collated_anew():
    class Packed(Scored):
        def validation_step(self, batch, batch_idx):
            return super().validation_step(batch[:2], batch_idx)

    def collate(samples):
        return *default_collate(samples), torch.arange(len(samples) + 1)

    data = rows(30, BAD)
    found, _ = guarded(Packed(), DataLoader(data, 8, collate_fn=collate))
    assert_close(found, scores(Scored(), only_the_good(data)))


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("unlabelled", [[], [2, 11, 20]])
def test_healthy_runs_and_missing_labels_are_left_alone(unlabelled, replay):
    class Noisy(Masked):
        def errors(self, prediction, target):
            steps.append(1)
            return super().errors(prediction + torch.rand_like(prediction), target)

    steps, val = [], DataLoader(rows(30, unlabelled=unlabelled), 8)
    expected = scores(Noisy(), val, max_epochs=2), torch.get_rng_state()
    found, incidents = guarded(Noisy(), val, max_epochs=2, guard={"replay": replay})
    assert_identical((found, torch.get_rng_state()), expected)
    assert not incidents and len(steps) == 2 * 2 * 4


class PerClass(Masked):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("rare_class", batch[1][batch[1] > 100].mean())


def test_a_mean_over_nothing_is_told_of_rarely_and_costs_no_samples():
    val = DataLoader(rows(30, unlabelled=[2, 11]), 8)
    found, incidents = guarded(PerClass(), val, max_epochs=7)
    assert_identical(found, scores(PerClass(), val, max_epochs=7))
    assert [(i.action, i.epoch, i.details["values"]) for i in incidents] == [
        ("alert", e, "rare_class") for e in range(4)
    ]


def test_a_mean_over_nothing_does_not_hide_a_bad_sample():
    data = rows(30, BAD)
    found, incidents = guarded(PerClass(), DataLoader(data, 8))
    assert_close(found, scores(PerClass(), only_the_good(data)))
    assert actions(incidents) == ["salvage", "alert"]


@pytest.mark.parametrize("logs", [True, False])
def test_what_the_model_makes_stays_visible(logs):
    class Roots(Scored):
        def errors(self, prediction, target):
            return super().errors(prediction, target) + (100 - target).sqrt()

        def validation_step(self, batch, batch_idx):
            if logs:
                return super().validation_step(batch, batch_idx)
            self.val_mse.update(self.errors(batch[1], batch[1]), batch[1])
            return self.val_ranks.update(batch[1], batch[1])

    val = DataLoader(rows(30, {11: "loss"}), 8)
    found, [incident] = guarded(Roots(), val)
    torch.testing.assert_close(found, scores(Roots(), val), rtol=0, atol=0, equal_nan=True)
    assert (incident.kind, incident.action) == ("nonfinite_validation", "alert") and found["val_mse"].isnan()
    assert "batch 1, row 3 (dataset index 11)" in incident.message and "sqrt of a negative" in incident.message


@pytest.mark.parametrize("raises", [False, True])
def test_without_replays_only_the_first_bad_batch_is_lost_whole(raises):
    class Counted(Scored):
        def validation_step(self, batch, batch_idx):
            steps.append(batch_idx)
            return super().validation_step(batch, batch_idx)

    steps = []
    found, incidents = guarded(Counted(raises), DataLoader(rows(30, BAD), 8), guard={"replay": False}, max_epochs=2)
    assert steps == [0, 1, 2, 3] * 2 and [incident.details["left_out"] for incident in incidents] == [11, 4]
    assert_close(found, scores(Scored(), only_the_good(rows(30, BAD)), max_epochs=2))


def test_salvage_off_edits_nothing():
    found, [incident] = guarded(Scored(), DataLoader(rows(30, {10: "nan"}), 8), guard={"salvage": False})
    assert found["val_loss"].isnan() and incident.action == "alert"
    assert "batch 1, row 2 (dataset index 10)" in incident.message and "batch[0] held" in incident.message
    with pytest.raises(OSError, match="truncated"):
        guarded(Scored(), DataLoader(rows(30, BAD), 8), guard={"salvage": False})


def test_a_bug_still_raises():
    class Buggy(Scored):
        def errors(self, prediction, target):
            raise KeyError("label")

    with pytest.raises(KeyError, match="label"):
        guarded(Buggy(), DataLoader(rows(8, {1: "nan"}), 8))


def test_other_evaluations_are_never_edited():
    trainer, module = make_trainer(NaNRollback()), Scored()
    trainer.fit(module, loader(batches(3)), val := DataLoader(rows(16, {1: "nan"}), 8))
    assert trainer.callback_metrics["val_loss"].isfinite()
    assert torch.tensor(trainer.validate(module, val, verbose=False)[0]["val_loss"]).isnan()


def test_a_hook_that_reads_a_loader_gets_its_error():
    class Reads(Scored):
        def on_validation_epoch_end(self):
            list(self.trainer.val_dataloaders)

    with pytest.raises(OSError, match="truncated"):
        guarded(Reads(), DataLoader(rows(30, BAD), 8))


def test_a_set_that_is_mostly_bad_gives_no_score():
    val = [DataLoader(rows(16, dict.fromkeys(range(3, 14), "nan")), 8), DataLoader(rows(64), 8)]
    found, [incident] = guarded(Scored(), val)
    assert (incident.kind, incident.action) == ("bad_validation_set", "alert")
    assert {name for name, value in found.items() if value.isfinite()} == {
        "val_loss/dataloader_idx_1",
        "val_worst/dataloader_idx_1",
    }


def test_loaders_with_no_indices():
    class Stream(IterableDataset):
        def __iter__(self):
            return (data[index] for index in range(len(data)))

    data = rows(30, {1: "nan", 20: "nan"})
    found, [incident] = guarded(Scored(), DataLoader(Stream(), 8))
    assert_close(found, scores(Scored(), only_the_good(data)))
    assert "batch 0, row 1; batch 2, row 4" in incident.message


@pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:Trying to infer")
@pytest.mark.parametrize("convert", [torch.Tensor.chalf, torch.Tensor.to_mkldnn, torch.Tensor.to_sparse])
def test_batch_with_a_tensor_that_few_operations_take(convert):
    class Module(Scored):
        def validation_step(self, batch, batch_idx):
            return super().validation_step(batch[:2], batch_idx)

    val = loader([(*batch, convert(torch.ones(3))) for batch in batches(2)])
    assert_identical(guarded(Module(), val), (scores(Module(), val), []))


class MaskedRoots(Net):
    def validation_step(self, batch, batch_idx):
        errors = (self.net(batch[0]).squeeze(1) - batch[1]).square() + (100 - batch[1]).sqrt()
        self.log("val_loss", errors[~batch[1].isnan()].mean(), batch_size=len(errors))


@pytest.mark.parametrize("guard", [{}, {"salvage": False}], ids=str)
@pytest.mark.parametrize(("bad", "unlabelled"), [({9: "nan"}, []), ({}, [9])])
def test_nan_in_the_input_is_not_blamed_for_what_the_model_makes_beside_it(bad, unlabelled, guard):
    found, [incident] = guarded(MaskedRoots(), DataLoader(rows(30, {11: "loss", **bad}, unlabelled), 8), guard=guard)
    assert found["val_loss"].isnan() and incident.action == "alert"
    assert "batch 1, row 3 (dataset index 11)" in incident.message and "sqrt of a negative" in incident.message


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("offsets", [False, True])
def test_nor_does_the_batch_go_whole_for_a_missing_label(offsets, replay):
    val = [(x, y, torch.arange(9))[: 2 + offsets] for x, y in DataLoader(rows(24, {11: "loss"}, [2, 9]), 8)]
    found, incidents = guarded(MaskedRoots(), loader(val), guard={"replay": replay}, max_epochs=3)
    assert found["val_loss"].isnan() and actions(incidents) == ["alert"] * 3
    cause = "sqrt of a negative" if replay else "may or may not be behind it"
    assert all("batch 1" in incident.message and cause in incident.message for incident in incidents)


class NeedsEight(Scored):
    def errors(self, prediction, target):
        return super().errors(prediction.view(8), target)


class Stacks(Scored):
    def on_validation_epoch_end(self):
        torch.stack(self.outputs)
        super().on_validation_epoch_end()


@pytest.mark.parametrize("module", [NeedsEight, Stacks])
def test_error_that_a_short_batch_causes_names_the_file(module):
    with pytest.raises(RuntimeError, match=r"(?s)size.*dataset index 9.*cat\.png"):
        guarded(module(), DataLoader(rows(16, {9: OSError("cat.png is truncated")}), 8), guard={"replay": False})


@pytest.mark.parametrize("sanity", [0, 2])
@pytest.mark.parametrize("module", [NeedsEight, Stacks])
def test_with_replays_such_a_module_gets_whole_batches(module, sanity):
    val = DataLoader(rows(24, {9: TRUNCATED, 18: "nan"}), 8)
    filled = DataLoader(rows(24), 8, sampler=[*range(9), *range(10, 16), 8, 16, 17, *range(19, 24), 16])
    found, incidents = guarded(module(), val, max_epochs=2, num_sanity_val_steps=sanity)
    assert_close(found, scores(module(), filled, max_epochs=2))
    assert [(i.details["left_out"], "were repeated" in i.message) for i in incidents] == [(2, True)] * 2


def test_but_a_wrong_shape_still_raises():
    with pytest.raises(RuntimeError, match="size"):
        guarded(NeedsEight(), DataLoader(rows(12, {1: TRUNCATED}), 6))


def test_loader_with_its_own_iter_is_given_only_real_batches():
    class Doubling(DataLoader):
        def __iter__(self):
            for x, y in super().__iter__():
                yield x * 2, y

    class Passing(DataLoader):
        def __iter__(self):
            return super().__iter__()

    data = rows(30, BAD)
    unreadable = rows(30, {9: BAD[9]})
    doubled = loader([(x * 2, y) for x, y in only_the_good(unreadable)])
    assert_close(guarded(Scored(), Doubling(unreadable, 8))[0], scores(Scored(), doubled))
    assert_close(guarded(Scored(), Passing(data, 8))[0], scores(Scored(), only_the_good(data)))


class Averaging(Net):
    """``MeanMetric`` drops a NaN, and with it the whole batch."""

    def __init__(self):
        super().__init__()
        self.mean = MeanMetric()

    def validation_step(self, batch, batch_idx):
        x = batch[0].to_dense().as_subclass(torch.Tensor).flatten(1)
        self.mean((self.net(x).squeeze(1) - batch[1]).square().mean())
        self.log("val_loss", self.mean)


def as_image(x):
    from torchvision.tv_tensors import Image

    return Image(x.view(-1, 1, 2, 4))


@pytest.mark.filterwarnings("ignore:Encountered `nan`")
@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.to_sparse, as_image])
def test_a_mean_metric_loses_only_the_bad_samples_whatever_their_class(convert):
    def collate(samples):
        x, y = default_collate(samples)
        return convert(x), y, torch.eye(len(y)).to_sparse()

    data = rows(30, {1: "nan", 20: "nan"})
    found, [incident] = guarded(Averaging(), DataLoader(data, 8, collate_fn=collate))
    assert_close(found, scores(Averaging(), only_the_good(data)))
    assert incident.details["left_out"] == 2


class ByGroup(Net):
    def validation_step(self, batch, batch_idx):
        errors = (self.net(batch[0]).squeeze(1) - batch[1]).square()
        for group, own in enumerate(errors.new_tensor([[-1], [1]]) * batch[1] > 0):
            if own.any():
                self.log(f"val_{group}", errors[own].mean(), batch_size=int(own.sum()))


def test_rows_of_one_batch_that_spoil_different_values_are_all_left_out():
    data = rows(8, {1: "nan", 2: "nan"})
    data.y[:4] = torch.tensor([-1.0, -1.0, 1.0, 1.0])
    found, _ = guarded(ByGroup(), DataLoader(data, 8))
    assert_close(found, scores(ByGroup(), only_the_good(data)))
