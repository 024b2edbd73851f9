"""Ranks with unequal data end their epochs together, and train as if all had the shortest's."""

from functools import partial

import pytest
import torch
from lightning.pytorch import callbacks as lightning_callbacks
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar

from lightning_stability import HangWatchdog, NaNRollback, StabilityError, Stabilizer
from lightning_stability.compat.pytorch import collectives_made
from tests.distributed.launch import on_ranks
from tests.distributed.sharding import Model, Rooted, fit_on, shards
from tests.distributed.support import fit_ddp
from tests.hangs.support import stream, watchdog
from tests.helpers import After, Net, TwoPlayers, actions, assert_identical, batches, loader, outcome, spoiled


class Scheduled(Model):
    def __init__(self, synced=False):
        super().__init__()
        self.synced, self.validated = synced, []

    def training_step(self, batch, batch_idx=None):
        loss = super().training_step(batch)
        self.log("loss", loss, sync_dist=self.training or self.synced, on_step=True, on_epoch=False)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.validated.append((dataloader_idx, batch_idx))
        self.log("val_loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def gathering():
    return Rooted(gathers=True)


def left_by(trainer):
    """All but the values of the last step alone."""
    found = outcome(trainer)
    metrics = {name: value for name, value in found["metrics"].items() if not name.endswith("_step")}
    buffers = dict(trainer.lightning_module.named_buffers())
    return shards(trainer), buffers, metrics, found["rates"], found["schedules"], trainer.global_step


def left(incidents):
    return [(each.details["rank"], each.details["batches_left"]) for each in incidents if each.kind == "uneven_data"]


def trains(rank):
    """`Net` has BatchNorm, epoch means, torchmetrics and a step scheduler, none of which may count a filler."""
    limited, midway = {"limit_train_batches": 50}, {"val_check_interval": 2}
    # Strategy, module, loader; each rank's batches, the accumulation, the batches that count and that are left.
    for name, module, make, lengths, accumulation, common, spare, options in [
        ("ddp", Net, stream, (8, 5), 1, 5, 1, {}),  # of a stream, only the batch that was fetched ahead is known
        ("fsdp2", Scheduled, stream, (5, 8), 1, 5, 1, {}),
        ("ddp", Scheduled, loader, (8, 5), 2, 5, 3, {}),
        ("ddp", Net, stream, (4, 9), 3, 3, 5, {}),
        ("fsdp2", Scheduled, stream, (5, 4), 3, 3, 3, {}),
        ("ddp", Net, stream, (5, 8), 1, 5, 1, limited),
        ("ddp", gathering, stream, (8, 5), 2, 4, 3, limited),
        ("ddp", Net, stream, (5, 9), 4, 4, 6, midway),
        ("ddp", Scheduled, stream, (5, 5), 3, 5, 0, {}),
    ]:
        options = {"max_epochs": 2, "accumulate_grad_batches": accumulation, "val": batches(2), **options}
        data, incidents = batches(9, rank), []
        alone = lengths[0] == 4
        callback = (HangWatchdog if alone else partial(Stabilizer, clipping=False))(on_incident=incidents.append)
        guarded = fit_on(name, make(data[: lengths[rank]]), callback, module=module(), **options)
        if "limit_train_batches" in options:
            options["limit_train_batches"] = common
        plain = fit_on(name, make(data[:common]), module=module(), **options)
        assert_identical(left_by(guarded), left_by(plain))
        assert module is not Scheduled or len(guarded.lightning_module.validated) == 4
        expected = [(lengths.index(min(lengths)), spare)] * 2 * bool(spare)
        assert rank or (left(incidents) == expected and len(incidents) == len(expected)), (lengths, incidents)

    # By hand, and with a last batch that is bad, which is skipped only once.
    data, incidents = batches(8, rank), []
    callback, unused = Stabilizer(clipping=False, on_incident=incidents.append), {"find_unused_parameters": True}
    short = stream(data if rank else spoiled(data[:5], [4], part=0))
    guarded = fit_ddp(TwoPlayers(), short, callback, ddp=unused, limit_train_batches=50)
    assert_identical(left_by(guarded)[:-1], left_by(fit_ddp(TwoPlayers(), data[:4], ddp=unused))[:-1])
    assert guarded.global_step == 2 * 5  # the skipped one counts
    assert rank or actions(incidents) == ["skip", "cutoff"], incidents

    saver = ModelCheckpoint(".", save_last=True)
    for epochs, path in ((1, None), (3, "last.ckpt")):
        options = {"max_epochs": epochs, "ckpt_path": path, "enable_checkpointing": True, "val": batches(1)}
        assert fit_on("ddp", batches(3 + rank), HangWatchdog(), saver, **options).global_step == 3 * epochs
    with pytest.raises(StabilityError, match="Rank 1 has too few batches"):
        fit_on("ddp", stream(batches(3 - 3 * rank)), HangWatchdog())
    with pytest.raises(StabilityError, match="Rank 0 has too few batches for one step"):
        fit_on("ddp", stream(batches(2 + 3 * rank)), HangWatchdog(), accumulate_grad_batches=3)
    source = iter(batches(20))  # which keeps its place
    fit_on("ddp", stream(source if rank else batches(3)), HangWatchdog())
    assert not rank or len(list(source)) == 16


def test_training():
    on_ranks(trains)


class Epochs(list):
    def __iter__(self):
        return iter(self.pop(0))


class Planned(Model):
    def configure_optimizers(self):
        self.planned = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


class ByHand(Scheduled):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx=None):
        self.optimizers().zero_grad()
        self.manual_backward(Model.training_step(self, batch))
        self.optimizers().step()
        if self.trainer.is_last_batch:
            self.lr_schedulers().step()

    def validation_step(self, batch, batch_idx):
        self.validated.append(batch_idx)


class Popping(Model):
    def training_step(self, batch, batch_idx=None):
        return super().training_step(batch.pop("pair"))


def keeps_schedules(rank):
    data, options = batches(8, rank), {"max_epochs": 2}
    assert fit_on("ddp", data[: 5 + rank], HangWatchdog(), module=Planned(), **options).lightning_module.planned == 10
    reloading = fit_on("ddp", data[: 2 + rank], NaNRollback(), module=Planned(), reload_dataloaders_every_n_epochs=1)
    assert reloading.lightning_module.planned == reloading.global_step == 2

    guarded = fit_on("ddp", stream(data[: 5 + 3 * rank]), HangWatchdog(), module=ByHand(), **options)
    assert_identical(left_by(guarded), left_by(fit_on("ddp", stream(data[:5]), module=ByHand(), **options)))

    # A filler uses up none of `max_steps`, and moves neither the loggers' axis nor an average of the weights.
    def averaged(module, batches, *callbacks, **limit):
        averaging = [lightning_callbacks.WeightAveraging()] if hasattr(lightning_callbacks, "WeightAveraging") else []
        trainer = fit_on("ddp", stream(batches), *callbacks, *averaging, module=module(), max_epochs=4, **limit)
        return left_by(trainer), trainer.fit_loop.epoch_loop._batches_that_stepped

    for module in (Scheduled, ByHand):
        guarded = averaged(module, data[: 3 + 3 * rank], HangWatchdog(), max_steps=8, limit_train_batches=50)
        assert_identical(guarded, averaged(module, data[:3], max_steps=8))

    # The weights that were validated ahead of a filler are not validated again, which would use up patience.
    for module in (Scheduled(), ByHand()):
        often = {"val": batches(1), "val_check_interval": 2, "limit_train_batches": 8}
        fit_on("ddp", stream(data[: 4 + 4 * rank]), HangWatchdog(), module=module, **often)
        assert len(module.validated) == 2

    pairs = [{"pair": each} for each in data[: 5 + 3 * rank]]
    guarded = fit_on("ddp", stream(pairs), HangWatchdog(), module=Popping(), limit_train_batches=50)
    assert_identical(shards(guarded), shards(fit_on("ddp", data[:5])))

    # A skip straight after a filler's step must not go back to before that step.
    source = stream(Epochs([data[: 5 + rank], spoiled(data[:6], [0], part=0)]))
    callback = Stabilizer(clipping=False, rollback=NaNRollback(salvage="always"))
    guarded = fit_on("ddp", source, callback, module=Scheduled(), limit_train_batches=6, **options)
    assert guarded.lr_scheduler_configs[0].scheduler.last_epoch == 2


def test_schedules_follow_the_epochs_as_they_are_cut():
    on_ranks(keeps_schedules)


def validates(rank):
    for name, synced, make in [("ddp", False, stream), ("ddp", True, stream), ("fsdp2", False, loader)]:
        incidents, module, sets = [], Scheduled(synced=synced), (batches(3 + 2 * rank), batches(4 - rank))
        val = tuple(map(make, sets))
        fit_on(name, batches(2), Stabilizer(on_incident=incidents.append), module=module, val=val)
        whole = name == "ddp" and not synced
        lengths = map(len, sets) if whole else (3, 3)
        assert module.validated == [(index, batch) for index, count in enumerate(lengths) for batch in range(count)]
        assert rank or left(incidents) == ([] if whole else [(0, 2), (1, 1)])


def test_validation_is_cut_only_if_it_would_hang():
    on_ranks(validates)


def counts(rank):
    def made(**parts):
        found, quiet = [], {"rollback": False, "clipping": True, "memory": False, "checks": False}
        count = After([3, 110], lambda *_: found.append(collectives_made()))
        fit_on("ddp", stream(batches(111, rank, size=4)), Stabilizer(**quiet, **parts), count)
        return found[1] - found[0]

    callback, incidents = watchdog()
    assert made(hangs=callback) == made(hangs=False)

    class Synced(Model):
        def on_train_batch_end(self, *_):
            self.log("one", 1.0, sync_dist=True, on_step=False, on_epoch=True, prog_bar=True)

    # The bar syncs that on the first rank, ahead of the callback's hook; the others do so after it.
    fit_on("ddp", batches(3), TQDMProgressBar(), callback, module=Synced(), enable_progress_bar=True, max_epochs=2)
    assert not incidents


def test_healthy_run_gains_no_collective_in_a_step_or_a_hook():
    on_ranks(counts)
