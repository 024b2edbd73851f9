"""Options, healthy runs, logging and checkpoints."""

import copy
import csv
import pickle
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger, Logger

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


class Listener(Logger):
    name = version = "listener"

    def __init__(self):
        self.names = set()

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.names.update(metrics)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, readings need no files")
def test_memory_that_cannot_be_read_from_the_start():
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)

    class NoMoreFiles(Callback):
        """Leaves /proc as unreadable as a sandbox does."""

        def on_train_start(self, trainer, pl_module):
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))

        def on_train_end(self, trainer, pl_module):
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    callback, incidents = monitor()
    logger = Listener()
    try:
        trainer = fit(Tiny(), rows(12), NoMoreFiles(), callback, logger=logger, log_every_n_steps=1)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert trainer.global_step == 12 and [incident.kind for incident in incidents] == ["memory_unreadable"]
    assert logger.names == {"stability/alerts"}
