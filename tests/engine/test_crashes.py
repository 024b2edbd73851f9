"""An error that ends the run carries its sample, and costs none of the run's work."""

import os
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Subset

from lightning_stability import AdaptiveGradientClipping, NaNRollback, StabilityError, Stabilizer
from tests.distributed.launch import on_ranks
from tests.distributed.support import BUG, Fragile, fit_ddp
from tests.helpers import (
    After,
    Net,
    assert_identical,
    batches,
    finite,
    fit,
    guard,
    loader,
    make_trainer,
    poison_weight,
    read_incidents,
    spoiled,
)
from tests.salvage.records import Noting, Stream, listed, notes, record
from tests.salvage.support import Rows, in_batches

SAVED = "stability/last_good.ckpt"


def weights(path=SAVED):
    return torch.load(path)["state_dict"]


@pytest.mark.parametrize("workers", [0, 2])
def test_transform_that_raises_on_one_sample(workers):
    rows, module = Rows(200, {171: RuntimeError("no such axis")}), Net()
    with pytest.raises(RuntimeError, match="no such axis") as caught:
        fit(module, in_batches(rows, num_workers=workers), NaNRollback())
    assert "dataset index 171. " in notes(caught) and "add RuntimeError to NaNRollback's skip_exc" in notes(caught)
    assert_identical(weights(), fit(Net(), in_batches(Subset(rows, range(168)))).lightning_module.state_dict())
    resumed = fit(Net(), in_batches(rows), NaNRollback(skip_exceptions=[RuntimeError]), ckpt_path=SAVED)
    assert resumed.global_step == 25 and [each["kind"] for each in read_incidents()] == ["exception"]


def test_typo_for_all_samples_blames_none_and_an_early_one_leaves_nothing():
    with pytest.raises(NameError) as caught:
        fit(Net(), in_batches(Rows(64, dict.fromkeys(range(64), NameError("typo")))), NaNRollback())
    assert not notes(caught) and not Path(SAVED).exists()


class Clips(Noting):
    def __init__(self):
        super().__init__(len)
        self.convolution = nn.Conv1d(1, 1, 5)

    def on_train_batch_end(self, *_):
        pass

    def validation_step(self, batch, batch_idx):
        self.training_step(batch, batch_idx)

    def training_step(self, batch, batch_idx):
        return sum(self.convolution(each["clip"]).square().mean() for each in batch) / len(batch)


@pytest.mark.parametrize("validating", [False, True])
def test_clip_that_is_shorter_than_the_kernel_is_singled_out(validating):
    clips = [{"clip": torch.ones(1, 3 if index == 13 else 9), "file": f"{index}.wav"} for index in range(16)]
    sound, flawed = (DataLoader(each, 8, collate_fn=list) for each in (clips[:8], clips))
    with pytest.raises(RuntimeError, match="Kernel size") as caught:
        fit(Clips(), sound if validating else flawed, NaNRollback(), val=flawed)
    assert "comes with dataset index 13, '13.wav', and with no other" in notes(caught)
    assert "skip_exceptions" in notes(caught)


def test_error_of_a_whole_batch_singles_out_nothing():
    class Late(Net):
        def loss(self, prediction, target):
            return super().loss(prediction, target) / (1 // (self.global_step < 1 or len(target) < 8))

    with pytest.raises(ZeroDivisionError) as caught:
        fit(Late(), in_batches(Rows(16)), NaNRollback())
    assert "comes with" not in notes(caught)


class Typo(Callback):
    def __init__(self, hook):
        setattr(self, hook, self.fail)

    def fail(self, trainer, *_):
        if trainer.global_step >= 24:
            raise AttributeError("typo")


@pytest.fixture(scope="module")
def unguarded():
    """After 24 and 48 steps."""
    return [fit(Net(), batches(24), max_epochs=epochs).model.state_dict() for epochs in (1, 2)]


@pytest.mark.parametrize("hook", ["on_after_backward", "on_train_batch_end", "on_validation_end", "on_train_epoch_end"])
def test_work_is_saved_and_the_run_resumes_to_the_same_end(hook, unguarded):
    data = batches(24)
    with pytest.raises(AttributeError, match="typo") as caught:
        fit(Net(), data, NaNRollback(), Typo(hook), val=data[:1], max_epochs=2)
    assert SAVED in notes(caught) and read_incidents()[0]["details"]["checkpoint"].endswith(SAVED)
    assert_identical(weights(), unguarded[0])
    callback, incidents = guard()
    resumed = fit(Net(), data, callback, val=data[:1], max_epochs=2, ckpt_path=SAVED)
    assert_identical(resumed.model.state_dict(), unguarded[1])
    assert not incidents


@pytest.mark.parametrize("place", ["step", "loader", "epoch_end"])
@pytest.mark.parametrize("options", [{}, {"val_check_interval": 20, "max_epochs": 2}], ids=["last", "mid-epoch"])
def test_validation_that_raised_is_repeated_whole(place, options):
    class Validating(Noting):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            assert not (typo and place == "step" and batch_idx == 2), "typo"

        def on_validation_epoch_end(self):
            assert not (typo and place == "epoch_end"), "typo"
            scores.append((self.global_step, float(self.trainer.callback_metrics["mean"])))

    def run(**more):
        val = Stream(range(16), {9: AssertionError("typo")} if typo and place == "loader" else {})
        train, val = DataLoader(list(map(record, range(21)))), DataLoader(Subset(val, range(16)), 4)
        return fit(Validating(), train, NaNRollback(), val=val, **options, **more)

    typo, scores = True, []
    with pytest.raises(AssertionError, match="typo") as caught:
        run()
    typo = False
    trainer = run(ckpt_path=SAVED)
    assert "comes with" not in notes(caught)
    assert scores == ([(20, 7.5), (41, 7.5)] if options else [(21, 7.5)])
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.001 / 2**trainer.max_epochs


@pytest.mark.parametrize("snapshots", [0, 3])
def test_broken_state_is_never_saved_as_good(snapshots):
    callbacks = NaNRollback(max_snapshots=snapshots), After([24], poison_weight), Typo("on_train_batch_end")
    with pytest.raises(AttributeError, match="typo"):
        fit(Net(), batches(24), *callbacks)
    assert finite(weights()) if snapshots else not Path(SAVED).exists()


def test_update_that_is_half_made_is_not_saved():
    class Breaking(torch.optim.SGD):
        def step(self, closure=None):
            super().step(closure)
            made.append(1 // (len(made) < 22))

    made = []
    with pytest.raises(ZeroDivisionError):
        fit(Net(lambda parameters: Breaking(parameters, 0.01)), batches(24), NaNRollback())
    assert not Path(SAVED).exists() and read_incidents()[-1]["details"]["checkpoint"] is None


def crashing(rank, failing):
    data, module = spoiled(batches(24, rank), [22] * (rank in failing), BUG, part=1), Fragile()
    try:
        fit_ddp(module, data, NaNRollback())
    except (KeyError, StabilityError) as error:
        return type(error), dict(module.named_parameters()), getattr(error, "checkpoint_path", None)


@pytest.mark.parametrize("failing", [(1,), (0, 1)])
def test_work_is_saved_on_two_ranks(failing):
    (kind, parameters, path), (other, _, _) = on_ranks(crashing, failing)
    assert (kind, other) == (KeyError if 0 in failing else StabilityError, KeyError)
    assert read_incidents()[-1]["details"]["checkpoint"].endswith(SAVED) and (0 in failing or path.endswith(SAVED))
    assert_identical({name: weights()[name] for name in parameters}, parameters)
    assert fit(Fragile(), batches(24), NaNRollback(), ckpt_path=SAVED).global_step == 24


@pytest.mark.parametrize("share", [0, 0.5, 0.999])
def test_checkpoint_that_is_cut_short_is_named_with_the_newest_whole_one(share):
    trainer = fit(Net(), batches(2))
    for age, name in enumerate(["last.ckpt", "also-cut.ckpt", "newer.ckpt", "older.ckpt"]):
        trainer.save_checkpoint(name)
        if age < 2:
            os.truncate(name, int(share * os.path.getsize(name)))
        os.utime(name, (1000 - age, 1000 - age))
    with pytest.raises(StabilityError, match=r"(?s)last\.ckpt is cut short.*newer\.ckpt") as caught:
        fit(Net(), batches(2), Stabilizer(), ckpt_path="last.ckpt")
    assert Path(caught.value.checkpoint_path).samefile("newer.ckpt")
    with pytest.raises(StabilityError, match="cut short"):
        make_trainer(NaNRollback()).validate(Net(), loader(batches(1)), "last.ckpt")


def test_checkpoint_that_is_missing_keeps_its_own_error():
    with pytest.raises(FileNotFoundError):
        fit(Net(), batches(2), NaNRollback(), ckpt_path="none.ckpt")


def spike(rows, *callbacks):
    fit(Net(norm=False), in_batches(rows), *callbacks)
    [message] = [each["message"] for each in read_incidents() if each["kind"] == "gradient_spike"]
    return message


@pytest.mark.parametrize("make", [Stabilizer, AdaptiveGradientClipping])
def test_sample_behind_a_severe_spike_is_named_and_listed(make):
    rows = Rows(160)
    rows.x[101] *= 1e8
    message = spike(rows, make())
    assert "row 5 of batch 12 (dataset index 101)" in message and "e+1" in message.partition("epoch 0")[2]
    assert listed("index") == [101] and listed("certain") == [make is Stabilizer]


def test_sample_that_spikes_with_ordinary_values_is_named_but_not_listed_and_the_search_leaves_no_trace():
    rows = Rows(160)
    rows.y[101] = 1000.0
    assert "row 5 of batch 12 (dataset index 101)" in spike(rows, Stabilizer())
    assert not Path("stability/bad_samples.jsonl").exists()
    runs = [fit(Net(), in_batches(rows), Stabilizer(rollback=NaNRollback(replay=replay))) for replay in (True, False)]
    assert_identical(*(run.model.state_dict() for run in runs))


class Placed(DataLoader):
    place = 0

    def __iter__(self):
        for index in range(self.place % 12, 12):
            self.place = index + 1
            yield self.dataset[index]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Unsized(Placed):
    """Lightning reads one batch ahead of it."""

    def __len__(self):
        raise TypeError

    def __iter__(self):
        while self.place < 12:
            self.place += 1
            yield self.dataset[self.place - 1]
        self.place = 0


class Scheduled(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01)
        plateau = {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "val_loss"}
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), plateau]


def schedule(trainer):
    return [config.scheduler.last_epoch for config in trainer.lr_scheduler_configs]


@pytest.mark.parametrize(
    ("kind", "hook", "step"),
    [
        (Placed, "on_train_epoch_start", 24),
        (Placed, "on_before_batch_transfer", 27),
        (Placed, "on_before_batch_transfer", 35),
        (Placed, "on_after_backward", 27),
        (Placed, "on_after_backward", 35),
        (Placed, "on_train_batch_end", 27),
        (Placed, "on_train_batch_end", 36),
        (Unsized, "on_before_batch_transfer", 35),
        (Unsized, "on_after_backward", 34),
        (Unsized, "on_train_batch_end", 35),
        (DataLoader, "on_train_batch_end", 36),
    ],
)
def test_the_resumed_run_has_all_its_epochs_validations_and_schedule(kind, hook, step):
    def strike(module, *arguments):
        if module.training and module.global_step >= step:
            raise NameError
        return next(iter(arguments), None)

    def run(module, **options):
        return fit(module, kind(batches(12), None), NaNRollback(), val=batches(1), max_epochs=3, **options)

    with pytest.raises(NameError):
        run(type("Typo", (Scheduled,), {hook: strike})())
    trainer = run(Scheduled(), ckpt_path=SAVED)
    fetched_ahead = kind is Unsized and hook != "on_before_batch_transfer"
    assert trainer.global_step == 36 - (hook in ("on_after_backward", "on_before_batch_transfer")) - fetched_ahead
    assert "val_loss" in trainer.callback_metrics and trainer.optimizers[0].param_groups[0]["lr"] == 0.01 / 8
    assert schedule(trainer) == [3, 3]


def test_any_other_checkpoint_resumes_as_it_would_unguarded():
    def run(*callbacks, **options):
        return fit(Scheduled(), Unsized(batches(12), None), *callbacks, val=batches(1), max_epochs=2, **options)

    run(NaNRollback(), saver := ModelCheckpoint(".", every_n_train_steps=23), enable_checkpointing=True)
    guarded, plain = (run(*each, ckpt_path=saver.best_model_path) for each in ([NaNRollback()], []))
    assert schedule(guarded) == schedule(plain)


def test_resumed_epoch_steps_its_plateau_scheduler_without_salvage_too():
    def strike(*_):
        raise NameError

    def run(*callbacks, **options):
        return fit(Scheduled(), batches(30), NaNRollback(salvage=False), *callbacks, val=batches(1), **options)

    with pytest.raises(NameError):
        run(After([27], strike))
    assert schedule(run(ckpt_path=SAVED)) == [1, 1]
