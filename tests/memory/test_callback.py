"""Options, healthy runs, logging and checkpoints."""

import copy
import csv
import pickle
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from lightning_stability import MemoryGrowthMonitor
from tests.helpers import Net, TwoPlayers, assert_identical, batches, fit, outcome
from tests.memory.support import Tiny, monitor, rows


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"host_limit": "lots"}, ValueError),
        ({"host_limit": 8}, ValueError),
        ({"host_limit": "-1GiB"}, ValueError),
        ({"host_limit": float("nan")}, ValueError),
        ({"device_limit": True}, TypeError),
        ({"near_limit": "exit"}, ValueError),
        ({"max_oom_skips": -1}, ValueError),
        ({"on_incident": 3}, TypeError),
    ],
)
def test_bad_options_are_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        MemoryGrowthMonitor(**options)


@pytest.mark.parametrize(("make", "options"), [(Net, {"accumulate_grad_batches": 3}), (TwoPlayers, {})])
def test_a_healthy_run_is_bit_identical(make, options):
    options = {**options, "max_epochs": 2, "val": batches(4) if make is Net else None}
    callback, incidents = monitor()
    assert_identical(
        outcome(fit(make(), batches(20), callback, **options)), outcome(fit(make(), batches(20), **options))
    )
    assert not incidents
    assert not Path("stability/incidents.jsonl").exists()


def test_metrics():
    logger = CSVLogger("logs")
    fit(Tiny(), rows(20), monitor()[0], logger=logger, log_every_n_steps=10)
    with open(Path(logger.log_dir) / "metrics.csv") as file:
        logged = list(csv.DictReader(file))
    assert [row["step"] for row in logged] == ["9", "19"]
    assert all(float(logged[0][f"stability/memory/{name}_mib"]) > 0 for name in ("host", "host_peak", "host_room"))


def test_state_is_small_and_plain():
    callback = MemoryGrowthMonitor()
    fit(Tiny(), rows(20), callback).save_checkpoint("saved.ckpt")
    state = torch.load("saved.ckpt", weights_only=True)["callbacks"]["MemoryGrowthMonitor"]
    assert len(pickle.dumps(state)) < 1000
    assert copy.deepcopy(callback).state_dict() == state
