"""Running batches again where a pass needs all ranks: sharded models, and a gathered loss."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import FSDPPrecision
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from lightning_stability import NaNRollback
from lightning_stability.compat.callbacks import Muted
from lightning_stability.distributed.lockstep import Lockstep
from lightning_stability.distributed.ranks import Ranks
from tests.amp.support import in_large_units
from tests.distributed.launch import on_ranks
from tests.distributed.sharding import Rooted, fit_on, in_each, own_batches, shards
from tests.distributed.support import NAN_GRADIENTS, stabilizer
from tests.helpers import actions, assert_identical, batches, by_sample, finite, fp16, spoiled, without
from tests.memory.micro_batches.support import exhaust


def diagnosis(rank, name, gathers):
    culprit = int(name != "tensor parallel")  # whose ranks share their batches
    clean, here = own_batches(name, 6, rank), rank >= culprit
    data = spoiled(spoiled(clean, [2] * here, NAN_GRADIENTS, part=1), [4] * here)
    callback, incidents = stabilizer()
    guarded = fit_on(name, data, callback, module=Rooted(gathers=gathers))
    assert_identical(shards(guarded), shards(fit_on(name, without(clean, [2, 4]), module=Rooted(gathers=gathers))))
    if rank == 0:
        root, nan = incidents
        assert root.details["rank"] == nan.details["rank"] == culprit
        assert "sqrt of 0 in the backward pass" in root.message and "sharding.py:" in root.message, root.message
        assert "row 3 " in root.message and "batch[0] held non-finite values, for row 0 " in nan.message


def test_cause_line_row_and_rank_are_named():
    on_ranks(
        in_each,
        diagnosis,
        [*((name, False) for name in ("fsdp2", "fsdp1", "fsdp1 flat", "tensor parallel")), ("ddp", True)],
    )


class Fickle(Rooted):
    """It keeps a teacher up to date. On one rank its replays fail half way, each kind of way in turn."""

    def __init__(self):
        super().__init__()
        self.teacher = torch.nn.Linear(16, 6).requires_grad_(False)
        self.down.register_forward_hook(self.fail)

    def configure_model(self):
        super().configure_model()
        if self.device_mesh is not None:
            fully_shard(self.teacher, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        for parameter in self.teacher.parameters():
            parameter.data.mul_(0.9)
        return super().training_step(batch)

    def fail(self, layer, inputs, output):
        if self.global_rank == 1 and type(self.trainer.callbacks) is Muted:  # in a replay
            ways = [lambda: 1 / 0, lambda: output.register_hook(exhaust), lambda: self.all_gather(output)]
            ways[self.global_step % 3]()


def failing_replays(rank, name, gathers):
    """Each of the first steps overflows the loss scale, and is replayed to see whether its batch was bad."""
    callback, incidents = stabilizer()
    guarded, plain = (
        fit_on(name, batches(9, rank), *callbacks, module=Fickle(), plugins=half_precision(name, 2.0**22))
        for callbacks in ([callback], [])
    )
    assert_identical(shards(guarded), shards(plain))
    assert not incidents and guarded.precision_plugin.scaler.get_scale() <= 2.0**19 and guarded.optimizers[0].state


def bound_for_different_groups(rank):
    """First each is alone in a group of its own, which is fine. Then each waits for the other, in another group."""
    dist.init_process_group("gloo")
    choices = [dist.new_group([0]), dist.new_group([1])], [None, dist.new_group()]
    reductions = [partial(dist.all_reduce, torch.ones(1), group=groups[rank]) for groups in choices]
    return [Lockstep(Ranks(rank, 2), None).run(reduction).complete for reduction in reductions]


def test_ranks_that_would_wait_in_different_groups_leave_together():
    assert on_ranks(bound_for_different_groups, timeout=30) == [[True, False]] * 2


def test_replay_that_fails_on_one_rank_leaves_no_trace():
    on_ranks(in_each, failing_replays, [("fsdp2", False), ("fsdp1", False)])


def trials(rank, name, gathers):
    callback, incidents = stabilizer()
    data, module = own_batches(name, 32, rank), Rooted(gathers=gathers, checks=True, lr=10.0)
    trainer = fit_on(name, data, callback, module=module)
    rates = module.all_gather(trainer.optimizers[0].param_groups[0]["lr"]).tolist()
    assert rates[0] == rates[1] < 0.3 and trainer.callback_metrics["synced_step"] < 2, (rates, incidents)
    assert rank or any(incident.details.get("trial_steps") for incident in incidents)


def test_learning_rate_is_measured():
    on_ranks(in_each, trials, [("fsdp2", False), ("fsdp1", False), ("ddp", True)])


def salvage(rank, name, gathers):
    """Both ranks have a bad row in the third batch, and one in the fifth."""
    data = own_batches(name, 6, rank, size=8)
    bad = {2: 1 + rank} | ({4: 7} if rank else {})
    clean = list(data)
    for index, row in (bad | ({4: 7} if gathers else {})).items():
        clean[index] = tuple(part[torch.arange(8) != row] for part in data[index])
    for index, row in bad.items():
        data[index][1][row] = math.nan if index == 4 else NAN_GRADIENTS
    callback, incidents = stabilizer(rollback=NaNRollback(salvage=True))
    guarded = fit_on(name, by_sample(data), callback, module=Rooted(gathers=gathers))
    assert rank or actions(incidents) == ["salvage"] * 2, incidents
    assert_identical(shards(guarded), shards(fit_on(name, clean, module=Rooted(gathers=gathers))))
    assert rank or ("whose batches must match" in incidents[1].message) == gathers


def test_only_bad_rows_are_left_out():
    on_ranks(in_each, salvage, [("fsdp2", False), ("fsdp1", False), ("ddp", True)])


def half_precision(name, scale=64.0):
    if not name.startswith("fsdp1"):
        return fp16(init_scale=scale)
    plugin = FSDPPrecision("16-mixed")
    plugin.scaler = ShardedGradScaler("cpu", init_scale=scale)
    return [plugin]


def overflow(rank, name, gathers):
    data = spoiled(own_batches(name, 9, rank), [2] * rank, NAN_GRADIENTS, part=1)
    callback, incidents = stabilizer()
    data = in_large_units(data, range(4, 9 * rank))
    trainer = fit_on(name, data, callback, module=Rooted(gathers=gathers), plugins=half_precision(name))
    assert finite(shards(trainer))
    if rank == 0:
        expected = [("nonfinite_gradient", "skip"), *[("forward_overflow", "skip")] * 3]
        assert [(i.kind, i.action) for i in incidents] == [*expected, ("forward_overflow", "fallback")], incidents
        assert all(i.details["rank"] == 1 for i in incidents[:4]) and "on rank 1; no loss" in incidents[1].message


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_overflows_are_told_from_bad_batches_and_the_precision_is_widened():
    sharded = ("fsdp2", "fsdp1", "fsdp1 flat", "fsdp1 no shard")
    on_ranks(in_each, overflow, [*((name, False) for name in sharded), ("ddp", True)])
