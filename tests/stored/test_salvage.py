"""What a run knows of its bad samples, and of its 16-bit weights, opens in every later release. Fix the reader."""

from pathlib import Path

import torch
import yaml
from lightning.pytorch import Callback

from lightning_stability import AMPOverflowGuard, NaNRollback
from tests.helpers import Net, adamw, batches, fit
from tests.salvage.support import Rows, Touchy, in_batches
from tests.stored.support import assert_holds

STORED = Path(__file__).parent


def lay_over(trainer, folder):
    stored = yaml.safe_load((STORED / folder / "callbacks.yaml").read_text())
    trainer.save_checkpoint("last.ckpt")
    torch.save(torch.load("last.ckpt", weights_only=True) | {"callbacks": stored}, "last.ckpt")
    return stored


def test_resumed_run_goes_on_salvaging_and_passes_over_known_samples():
    class Look(Callback):
        def on_train_start(self, *_):
            seen.update(callback.state_dict()["samples"])

    samples = lay_over(fit(Touchy(), in_batches(Rows(80))), "salvage-1")["NaNRollback"]["samples"]
    seen, incidents = {}, []
    callback, rows = NaNRollback(on_incident=incidents.append), Rows(80, dict.fromkeys([33, 70], "gradient"))
    fit(Touchy(), in_batches(rows), callback, Look(), ckpt_path="last.ckpt", max_epochs=3)
    assert all(samples.values()) and 33 in samples["failures"] and 70 not in samples["failures"]
    assert_holds(seen, {name: samples[name] for name in samples.keys() - {"passed_over", "unreadable", "dataset_size"}})
    assert {(each.kind, each.action) for each in incidents} == {
        ("known_bad_sample", "salvage"),
        ("nonfinite_gradient", "salvage"),
    }


def test_alert_for_updates_that_round_away_is_not_repeated():
    lay_over(fit(Net(adamw(2e-5)), batches(1), precision="bf16-true"), "rounding-1")
    options = {"precision": "bf16-true", "max_epochs": 2}
    resumed, fresh = [], []
    fit(Net(adamw(2e-5)), batches(40), AMPOverflowGuard(on_incident=resumed.append), ckpt_path="last.ckpt", **options)
    fit(Net(adamw(2e-5)), batches(40), AMPOverflowGuard(on_incident=fresh.append), precision="bf16-true")
    assert not resumed and [each.kind for each in fresh] == ["update_underflow"]
