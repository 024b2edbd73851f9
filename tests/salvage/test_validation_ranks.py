"""Bad samples in validation on two ranks. Those with odd indices go to rank 1."""

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from tests.distributed.launch import on_ranks
from tests.distributed.sharding import Model
from tests.helpers import actions, finite
from tests.salvage.scoring import TRUNCATED, Scored, guarded, rows
from tests.salvage.storing import Storing, tasks
from tests.salvage.support import assert_close

BAD = {1: "nan", 3: TRUNCATED, 12: "nan"}


def synced(kind=Scored, **options):
    return kind(sync_dist=True, on_step=True, on_epoch=True, **options)


def on_two(module, data, size, strategy=DDPStrategy, **options):
    return guarded(module, DataLoader(data, size), strategy=strategy(), devices=2, **options)


def exact_scores(rank):
    all_of_one_rank = dict.fromkeys(range(1, 8, 2), "nan")
    cases = [
        (rows(24, BAD), 4, {}, {}),
        (rows(24, BAD), 1, {"raises": True}, {}),
        (rows(8, all_of_one_rank), 2, {"raises": True}, {}),
        (rows(24, {5: "nan"}), 1, {"raises": True}, {"replay": False}),
    ]
    for data, size, options, guard in cases:
        module = synced(**options)
        found, incidents = on_two(module, data, size, guard=guard, num_sanity_val_steps=1)
        good = [index for index in range(len(data)) if index not in data.bad]
        errors = module.errors(module.eval().net(data.x[good]).squeeze(1), data.y[good]).detach()
        assert_close(
            [found[name] for name in ("val_loss", "val_mse", "val_worst")], [errors.mean()] * 2 + [errors.max()]
        )
        assert [incident.details["left_out"] for incident in incidents] == [len(data.bad)] * (rank == 0)
    return incidents


def test_scores_are_exact_with_synced_logs():
    [incident], _ = on_ranks(exact_scores)
    assert "batch 2 on rank 1, row 0 (dataset index 5)" in incident.message


class GathersInTheStep(Scored):
    def errors(self, prediction, target):
        self.all_gather(prediction)
        return super().errors(prediction, target)

    def on_validation_epoch_end(self):
        self.outputs.clear()


class GathersAtTheEnd(Scored):
    def on_validation_epoch_end(self):
        self.log("val_kept", self.all_gather(torch.cat(self.outputs)).mean())
        self.outputs.clear()


class Sharded(Model):
    def configure_model(self):
        for layer in (self.up, self.down, self.head, self):
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return (self.head(self.down(self.up(batch[0]))).squeeze(1) - batch[1]).square().mean()


def in_step(rank):
    def sharding():
        return ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)

    cases = [(synced(GathersInTheStep), DDPStrategy), (synced(GathersAtTheEnd), DDPStrategy), (Sharded(), sharding)]
    return [on_two(module, rows(48, BAD), 4, strategy, max_epochs=2) for module, strategy in cases]


def test_ranks_stay_in_step_where_they_exchange_tensors():
    first, second = on_ranks(in_step)
    assert all(found and finite(found) for found, _ in first + second)
    for _, incidents in first:
        assert actions(incidents) == ["salvage"] * 2 and "dataset index 12" in incidents[0].message


def from_all_ranks(values):
    parts = [torch.empty_like(values) for _ in range(2)]
    torch.distributed.all_gather(parts, values)
    return torch.cat(parts)


class HelpedAtTheEnd(Scored):
    def on_validation_epoch_end(self):
        if not (self.trainer.sanity_checking and self.spares_the_check):
            self.log("val_kept", from_all_ranks(torch.cat(self.outputs)).mean())
        self.outputs.clear()


class HelpedAfterEachBatch(Scored):
    def on_validation_batch_end(self, outputs, batch, batch_idx):
        from_all_ranks(outputs["prediction"])


class HelpedLast(Scored):
    def on_validation_epoch_end(self):
        pass

    def on_validation_end(self):
        from_all_ranks(torch.cat(self.outputs))
        self.outputs.clear()


def helped(rank, kind):
    results = []
    for size, sanity, spares_the_check, replay in [(4, 0, 0, True), (4, 2, 1, True), (1, 2, 0, True), (4, 2, 0, False)]:
        module = synced(kind)
        module.spares_the_check = spares_the_check
        options = {"num_sanity_val_steps": sanity, "guard": {"replay": replay}, "max_epochs": 2}
        results.append(on_two(module, rows(48, BAD), size, **options))
    return results


@pytest.mark.parametrize("kind", [HelpedAtTheEnd, HelpedAfterEachBatch, HelpedLast])
def test_and_where_a_helper_function_makes_the_exchange(kind):
    first, second = on_ranks(helped, kind)
    assert all(found and finite(found) for found, _ in first + second)
    assert all(actions(incidents) == ["salvage"] * 2 for _, incidents in first)


def storing(rank):
    options = {"strategy": DDPStrategy(), "devices": 2, "max_epochs": 2}
    return guarded(Storing(), tasks(bad=[5]), **options)


def test_input_that_spoils_the_epochs_end_on_one_rank():
    (found, incidents), (others, _) = on_ranks(storing)
    assert finite([found, others]) and [incident.details["left_out"] for incident in incidents] == [1, 1]
