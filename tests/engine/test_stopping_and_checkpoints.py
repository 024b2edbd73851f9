"""A hopeless run stops with a way back in, and no checkpoint is poisoned."""

import math
import pickle
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_stability import NaNRollback, StabilityError
from tests.helpers import (
    After,
    History,
    Net,
    TwoPlayers,
    actions,
    assert_identical,
    batches,
    error_on,
    finite,
    fit,
    fp16,
    guard,
    outcome,
    poison_weight,
    sgd,
    spoiled,
)
from tests.models import Rooted
from tests.rollback.support import inflate, poison_buffer, poison_moment
from tests.versions import EMAWeightAveraging, saving_on_exception

pytestmark = pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")


def load_state(path):
    """A checkpoint less its callbacks, where ModelCheckpoint keeps an infinity of its own."""
    return {key: value for key, value in torch.load(path).items() if key != "callbacks"}


@pytest.mark.parametrize(("module", "value", "part"), [(Net, math.nan, 0), (Rooted, 0.0, 1)])
def test_every_batch_is_bad_from_some_step_on(module, value, part):
    callback, incidents = guard(salvage=False)
    history = History()
    with pytest.raises(StabilityError, match=r"(?s)More than 250 of the last 400 steps were skipped.*try:") as caught:
        fit(module(), spoiled(batches(600), range(70, 600), value, part), callback, history)
    assert actions(incidents) == ["skip"] * 251 + ["stop"]
    path = caught.value.checkpoint_path
    assert path in str(caught.value) and pickle.loads(pickle.dumps(caught.value)).checkpoint_path == path
    assert_identical(torch.load(path, weights_only=True)["state_dict"], history.states[70]["model"])

    callback, incidents = guard(salvage=False)
    resumed = fit(module(seed=5), spoiled(batches(600), [2]), callback, ckpt_path=path, max_steps=340)
    assert resumed.global_step == 340 and actions(incidents) == ["skip"] and finite(outcome(resumed))


def test_state_that_breaks_again_and_again():
    callback, incidents = guard()
    module = Net()
    with pytest.raises(StabilityError, match="after 8 rollbacks") as caught:
        fit(module, batches(200), callback, After(range(60, 200), poison_weight))
    assert actions(incidents) == ["rollback"] * 8 + ["stop"]
    assert_identical(torch.load(caught.value.checkpoint_path)["state_dict"], module.state_dict())
    resumed = fit(Net(), batches(200), NaNRollback(), ckpt_path=caught.value.checkpoint_path)
    assert error_on(resumed.lightning_module) < 0.3


def test_endless_nan_gradients_under_fp16_stop_before_the_scale_is_zero():
    module = Rooted()
    with pytest.raises(StabilityError):
        fit(module, spoiled(batches(400), range(400), 0.0, part=1), NaNRollback(salvage=False), plugins=fp16())
    assert finite(module.state_dict()) and module.trainer.precision_plugin.scaler.get_scale() > 1e-5


def test_short_run_that_never_made_an_update():
    with pytest.raises(StabilityError, match="All 12 steps were skipped"):
        fit(Net(), spoiled(batches(12), range(12)), NaNRollback(salvage=False))


def test_rare_faults_never_use_the_budgets_up():
    callback, incidents = guard(max_skips=6, max_rollbacks=1, budget_window=70)
    trainer = fit(
        Net(), spoiled(batches(40), [7, 21]), callback, After(range(75, 800, 80), poison_weight), max_epochs=20
    )
    assert actions(incidents).count("rollback") == 10 and actions(incidents).count("skip") == 40
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.01 * 0.9995**750)


def test_stop_when_the_checkpoint_cannot_be_written():
    Path("stability").write_text("a file where the folder should be")
    with pytest.raises(StabilityError, match="saved: nothing") as caught:
        fit(Net(), spoiled(batches(10), range(3, 10)), NaNRollback(max_skips=2))
    assert caught.value.checkpoint_path is None


@pytest.mark.parametrize("ema", [False, True])
@pytest.mark.parametrize("damage", [poison_weight, poison_buffer, poison_moment, inflate])
def test_checkpoint_right_after_a_bad_update(damage, ema):
    saver = ModelCheckpoint("saved", every_n_train_steps=1, save_top_k=-1)
    others = [After([20], damage), *([EMAWeightAveraging(decay=0.5)] if ema else [])]
    fit(Net(), spoiled(batches(24), [5]), NaNRollback(), *others, saver, enable_checkpointing=True)
    checkpoints = [load_state(path) for path in Path("saved").iterdir()]
    assert sorted(checkpoint["global_step"] for checkpoint in checkpoints) == list(range(1, 25))
    assert all(map(finite, checkpoints))
    assert all(checkpoint["state_dict"]["net.3.weight"].abs().max() < 10 for checkpoint in checkpoints)


def test_checkpoint_saved_on_an_exception():
    def break_and_raise(trainer, module):
        poison_weight(trainer, module)
        raise OSError("the data server went away")

    saver = saving_on_exception("saved")
    with pytest.raises(OSError, match="data server"):
        fit(Net(), batches(10), NaNRollback(), After([5], break_and_raise), saver, enable_checkpointing=True)
    [path] = Path("saved").iterdir()
    assert finite(load_state(path))


@pytest.mark.parametrize(
    ("module", "steps", "rollbacks"),
    [(lambda: Net(sgd(5.0)), [], 1), (TwoPlayers, [8, 16], 2)],
    ids=["measured", "cut and given back"],
)
def test_resume_is_the_same_as_never_having_stopped(module, steps, rollbacks):
    data = spoiled(batches(15), [12])
    whole_callback, callback = NaNRollback(), NaNRollback()
    saver = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    whole = fit(
        module(), data, whole_callback, After(steps, poison_weight), saver, enable_checkpointing=True, max_epochs=3
    )
    resumed = fit(module(), data, callback, ckpt_path="saved/epoch=0.ckpt", max_epochs=3)
    assert torch.load("saved/epoch=0.ckpt")["callbacks"]["NaNRollback"]["rates"]["scale"] <= 0.1
    assert_identical(outcome(resumed), outcome(whole))
    assert callback.state_dict() == whole_callback.state_dict()
    assert callback.state_dict()["counts"] == {"skip": 3, "rollback": rollbacks, "rescale": 1}


def test_checkpoint_is_small_and_opens_without_the_package():
    trainer = fit(Net(), spoiled(batches(60), [3]), NaNRollback(), After([8, 9], poison_weight))
    trainer.save_checkpoint("after.ckpt")
    assert len(pickle.dumps(torch.load("after.ckpt")["callbacks"])) < 2000
    script = (
        "import sys, torch; sys.modules['lightning_stability'] = None;"
        "print(torch.load('after.ckpt', weights_only=True)['callbacks']['NaNRollback']['format'])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "1\n"


@pytest.mark.parametrize("sanity_steps", [0, 1])
@pytest.mark.parametrize("damage", [poison_weight, poison_buffer, poison_moment])
def test_resuming_from_a_nan_checkpoint(damage, sanity_steps):
    fit(Net(), batches(5), After([5], damage)).save_checkpoint("nan.ckpt")
    with pytest.raises(StabilityError, match=r"nan.ckpt is broken before training begins: .*net\.\d.* holds"):
        fit(
            Net(),
            batches(5),
            NaNRollback(),
            ckpt_path="nan.ckpt",
            max_epochs=2,
            val=batches(1),
            num_sanity_val_steps=sanity_steps,
        )


def test_starting_from_nan_weights():
    module = Net()
    module.net[0].bias.data.fill_(math.nan)
    with pytest.raises(StabilityError, match=r"the parameter net\.0\.bias holds NaN"):
        fit(module, batches(5), NaNRollback())


@pytest.mark.parametrize(("window", "allowed"), [(1, 0), (16, 10), (200, 125)])
def test_default_skip_budget_follows_the_window(window, allowed):
    with pytest.raises(StabilityError, match=f"More than {allowed} of the last {window} steps"):
        fit(Net(), spoiled(batches(140), range(2, 140)), NaNRollback(budget_window=window, salvage=False))


@pytest.mark.parametrize("root", [".", "memory://shared"])
def test_runs_that_share_a_folder_keep_their_own_files(root):
    paths = []
    for seed in range(3):
        callback, incidents = guard(max_skips=0, save_batches=True)
        with pytest.raises(StabilityError) as caught:
            fit(Net(seed=seed), spoiled(batches(3), [0]), callback, default_root_dir=root)
        paths.append((caught.value.checkpoint_path, incidents[0].details["saved"]))
    assert [[path.rpartition("stability/")[2] for path in pair] for pair in paths] == [
        [f"{run}last_good.ckpt", f"{run}faults/step0-batch0.pt"] for run in ("", "run-2/", "run-3/")
    ]
    with pytest.raises(StabilityError, match=r"stability/last_good-v1\.ckpt"):
        fit(Net(), spoiled(batches(3), range(3)), guard(max_skips=0)[0], default_root_dir=root, ckpt_path=paths[0][0])
    for seed, pair in enumerate(paths):
        for path in pair:
            with fsspec.open(path) as file:
                assert_identical(torch.load(file)["state_dict"]["net.0.weight"], Net(seed=seed).net[0].weight)
