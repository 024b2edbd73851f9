"""A script can ask what was done to a run: the callback, or later its checkpoint."""

import copy
import os
import zipfile
from pathlib import Path

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy

from lightning_stability import AdaptiveGradientClipping, NaNRollback, Stabilizer, Summary
from lightning_stability.incidents.report import checkpoint
from lightning_stability.incidents.report.run import read_run
from tests.distributed.launch import on_ranks
from tests.helpers import After, Net, adamw, batches, by_sample, fit, poison_weight, spoiled
from tests.incidents.report.support import report
from tests.memory.micro_batches.support import Cramped, clips
from tests.stored.support import read

STORED = Path(__file__).parents[1] / "stored"


def test_healthy_run(tmp_path):
    callback = Stabilizer(clipping=False)
    assert callback.summary is None
    trainer = fit(Net(), batches(4), callback, val=batches(1))
    shares = {"train_left_out": 0.0, "val_left_out": 0.0, "clipped": 0.0}
    assert callback.summary == Summary(steps_rolled_back=0, directory=f"{tmp_path}/stability", **shares)
    assert "stability/lr_scale" not in trainer.callback_metrics and callback.summary.suggested_lr is None


def test_troubled_run_through_a_resume_and_in_its_checkpoint(capsys):
    data, val, live = spoiled(batches(10), [2]), by_sample(spoiled(batches(2), [1])), []
    data[5] = data[5][0], 1000 * data[5][1]
    others = After([8], poison_weight), After([4], lambda *_: live.append(first.summary))
    fit(Net(), data, first := Stabilizer(), *others, val=val).save_checkpoint("one.ckpt")
    summary = first.summary
    assert live[0].counts == {"skip": 1} and live[0].train_left_out == 1 / 4 and live[0].val_left_out is None
    assert summary.counts == {"skip": 1, "clip": 1, "rollback": 1, "salvage": 1} and summary.steps_rolled_back == 8
    assert (summary.train_left_out, summary.clipped, summary.val_left_out) == (1 / 9, 1 / 8, 1 / 32)
    assert checkpoint.read_summary("one.ckpt") == summary
    lost = "11% of the training samples, counting 1 skipped step; 3.1% of the samples in the last"
    assert lost in report(capsys, "one.ckpt") and lost in report(capsys, ".")
    separate = NaNRollback(), AdaptiveGradientClipping(max_norm=1e6)
    fit(Net(), batches(10), *separate, val=batches(2), ckpt_path="one.ckpt", max_epochs=2)
    assert separate[0].summary == separate[1].summary
    assert (separate[0].summary.train_left_out, separate[0].summary.val_left_out) == (1 / 19, 0.0)


def launching(rank):
    for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK", "NODE_RANK"):
        del os.environ[name]
    callback = copy.deepcopy(original := Stabilizer())
    fit(Net(), spoiled(batches(8), [2]), callback, strategy=DDPStrategy(start_method="fork"), devices=2)
    return callback.summary, original.summary


def test_it_reaches_the_process_that_forked_the_ranks():
    [(summary, of_the_original)] = on_ranks(launching, size=1)
    assert summary.counts == {"skip": 1} and summary.train_left_out == 1 / 4 and of_the_original is None


def test_steps_that_two_rollbacks_go_back_over_count_once():
    fit(Net(), batches(9), callback := NaNRollback(lower_lr=False), After([3, 6], poison_weight))
    assert callback.summary.counts["rollback"] == 2 and callback.summary.steps_rolled_back == 6


def test_rows_that_are_left_out_count_for_their_share():
    fit(Net(), by_sample(spoiled(batches(4), [1, 2])), callback := NaNRollback(salvage="always"))
    assert callback.summary.train_left_out == pytest.approx(2 / 64)
    fit(Cramped(64), clips(32, long=[9]), callback := Stabilizer(), val=clips(16, long=[3]))
    assert (callback.summary.train_left_out, callback.summary.val_left_out) == pytest.approx((1 / 32, 1 / 16))


@pytest.mark.parametrize("val", [None, 1])
def test_a_rate_that_is_never_lowered_can_be_monitored(val):
    stopper = EarlyStopping("stability/lr_scale", divergence_threshold=0.5, mode="max")
    trainer = fit(Net(), batches(4), stopper, Stabilizer(), val=val and batches(val))
    assert trainer.global_step == 4 and stopper.best_score == 1


def test_validation_that_is_mostly_bad_counts_as_left_out():
    val = batches(4)
    fit(Net(), batches(2), callback := NaNRollback(), val=by_sample([(x / 0, y) for x, y in val[:3]] + val[3:]))
    assert callback.summary.counts == {"alert": 1} and callback.summary.val_left_out == 3 / 4


def test_a_lowered_rate_can_be_monitored(capsys):
    saver, callback = ModelCheckpoint("saved", monitor="stability/lr_scale"), Stabilizer()
    trainer = fit(Net(adamw(30.0), norm=False), batches(60), callback, saver, enable_checkpointing=True)
    summary = callback.summary
    assert trainer.callback_metrics["stability/lr_scale"] == saver.best_model_score == summary.lr_scale < 1
    assert summary.suggested_lr == pytest.approx(30 * summary.lr_scale)
    assert f"configure a learning rate of {summary.suggested_lr:.3g}" in report(capsys, saver.best_model_path)


@pytest.mark.parametrize("folded", [False, True])
def test_checkpoint_of_an_earlier_release(folded, capsys):
    stored = read(STORED / "format-1/troubled.yaml")
    if folded:  # as the release after it left the optimizer
        stored["optimizer_states"][0]["param_groups"][0]["initial_lr"] = 0.05
        stored["callbacks"]["Stabilizer"]["NaNRollback"]["rates"]["lowered"]["0.0.initial_lr"] = [50.0, 0.05]
    torch.save(stored, "old.ckpt")
    summary = checkpoint.read_summary("old.ckpt")
    assert (summary.lr_scale, summary.suggested_lr) == pytest.approx((0.001, 0.05)) and summary.train_left_out is None
    assert "2 skipped steps; 1 rollback\nChanged:    the learning rate is 0.001x" in report(capsys, "old.ckpt")


class Hostile(dict):
    class Config:
        pass

    def __reduce__(self):
        return os.mkdir, ("made",), {"state": 1}, iter([1]), iter([("key", 1)])


def test_no_code_of_a_checkpoint_is_run(capsys):
    fit(Net(), spoiled(batches(3), [1]), NaNRollback()).save_checkpoint("a.ckpt")
    torch.save(
        {**torch.load("a.ckpt"), "hyper_parameters": [Hostile(), Hostile.Config(), Path("x"), torch.nn.ReLU(), {1}]},
        "model.pt",
    )
    assert "1 skipped step" in report(capsys, "model.pt") and not Path("made").exists()


def test_files_that_tell_nothing_say_why(capsys, monkeypatch):
    fit(Net(), batches(1)).save_checkpoint("plain.ckpt")
    Path("cut.ckpt").write_bytes(Path("plain.ckpt").read_bytes()[:900])
    Path("empty.CKPT").touch()
    torch.save(torch.ones(2), "tensor.pt")
    zipfile.ZipFile("logs.zip", "w").writestr("a", "b")
    reasons = {"plain.ckpt": "none of the callbacks", "cut.ckpt": "cut short", "empty.CKPT": "cut short"}
    for name, reason in (reasons | {"tensor.pt": "not a checkpoint", "logs.zip": "not written by torch"}).items():
        assert reason in report(capsys, name, status=2)
    monkeypatch.setattr(checkpoint, "_MOST_BYTES", 100)
    assert "too much to read" in report(capsys, "plain.ckpt", status=2)


@pytest.mark.parametrize("kind", [Stabilizer, NaNRollback])
def test_fabric_is_refused(kind):
    with pytest.raises(TypeError, match=f"{kind.__name__} needs Lightning's Trainer"):
        Fabric(accelerator="cpu", callbacks=[kind()]).setup(torch.nn.Linear(1, 1))


def test_what_a_later_fit_went_back_behind_is_listed_and_is_not_the_models(capsys):
    def crash(*_):
        raise KeyError

    fit(Net(), data := spoiled(batches(4), [1]), NaNRollback()).save_checkpoint("early.ckpt")
    with pytest.raises(KeyError):
        fit(
            Net(),
            data,
            NaNRollback(),
            After([6], poison_weight),
            After([24], crash),
            max_epochs=7,
            ckpt_path="early.ckpt",
        )
    assert "Stopped:" in (text := report(capsys, ".")) and "to 1 rollback" in text
    for epochs, start in ((3, "early.ckpt"), (4, "last.ckpt")):
        fit(Net(), data, callback := NaNRollback(), ckpt_path=start, max_epochs=epochs).save_checkpoint("last.ckpt")
        assert read_run(".").summary == callback.summary and callback.summary.counts == {"skip": epochs}
        assert "Stopped:" not in (text := report(capsys, ".")) and "1 stop, 1 rollback" in text
