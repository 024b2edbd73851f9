"""Each event reaches the file, the loggers, the handler and the console, and none of those can end a run."""

import csv
import dataclasses
import json
import os
import statistics
import sys
from pathlib import Path

import fsspec
import pytest
from lightning.pytorch import callbacks as bars
from lightning.pytorch.loggers import CSVLogger, Logger

from lightning_stability import AMPOverflowGuard, MemoryGrowthMonitor, NaNRollback, StabilityError, Stabilizer
from lightning_stability.diagnosis import reproduction
from lightning_stability.incidents.incident import Incident, to_json
from lightning_stability.incidents.sinks import IncidentFile
from tests.distributed.launch import on_ranks
from tests.helpers import After, Net, batches, finite, fit, guard, outcome, poison_weight, read_incidents, spoiled


def test_file_handler_and_metrics_agree():
    callback, incidents = guard()
    logger = CSVLogger("logs")
    fit(Net(), spoiled(batches(10), [2]), callback, After([14], poison_weight), logger=logger, max_epochs=2)
    lines = read_incidents(logger.log_dir)
    assert lines == [{"format": 1, **dataclasses.asdict(incident)} for incident in incidents]
    assert [(line["step"], line["epoch"], line["kind"], line["action"]) for line in lines] == [
        (2, 0, "nonfinite_loss", "skip"),
        (12, 1, "nonfinite_loss", "skip"),
        (14, 1, "nonfinite_state", "rollback"),
    ]
    assert lines[0]["message"].startswith("step 2: skipped batch 2 of epoch 0. The loss was nan.")
    with open(Path(logger.log_dir, "metrics.csv")) as file:
        rows = list(csv.DictReader(file))
    logged = [(row["step"], key, row[key]) for row in rows for key in row if key.startswith("stability/") and row[key]]
    assert logged == [
        ("2", "stability/skips", "1.0"),
        ("12", "stability/skips", "2.0"),
        ("14", "stability/lr_scale", "1.0"),
        ("14", "stability/rollbacks", "1.0"),
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        incidents[0].step = 0


LISTENERS = {
    "amp under fp32": AMPOverflowGuard,
    "memory": MemoryGrowthMonitor,
    "no parts": lambda **options: Stabilizer(rollback=False, clipping=False, amp=False, memory=False, **options),
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("listener", LISTENERS)
def test_every_handler_hears_of_every_incident(listener, order):
    heard = []
    callbacks = [NaNRollback(), LISTENERS[listener](on_incident=heard.append)][::order]
    fit(module := Net(), spoiled(batches(4), [2]), *callbacks)
    module.net[0].bias.data.fill_(float("nan"))
    with pytest.raises(StabilityError, match="before training begins"):
        fit(module, batches(4), *callbacks)
    assert [incident.action for incident in heard] == ["skip", "stop"]


def test_handler_given_twice_is_called_once():
    heard = []
    callback = Stabilizer(rollback=NaNRollback(on_incident=heard.append), on_incident=heard.append)
    fit(Net(), spoiled(batches(4), [2]), callback)
    assert len(heard) == 1


def test_full_fault_folder_is_mentioned_once(caplog):
    Path("stability/faults").mkdir(parents=True)
    with open("stability/faults/older.pt", "wb") as file:
        file.truncate(reproduction.MAX_BYTES)
    fit(Net(), spoiled(batches(6), [1, 2, 3]), NaNRollback())
    assert caplog.text.count("past its cap of 256 MiB") == 1 and len(read_incidents()) == 3
    assert os.listdir("stability/faults") == ["older.pt"]


def test_fault_that_cannot_be_written_is_mentioned_once(caplog):
    Path("stability").mkdir()
    Path("stability/faults").write_text("a file where the folder should be")
    fit(Net(), spoiled(batches(6), [1, 2]), NaNRollback())
    assert caplog.text.count("Could not save a bad batch") == 1
    assert all("cause" in line["details"] for line in read_incidents())


def test_cause_of_one_word_is_not_taken_for_a_keyword(caplog):
    class Unplaced(Net):
        training_step = staticmethod(statistics.mean)  # raises a TypeError, in no line of the user's

    fit(Unplaced(), batches(1), NaNRollback(skip_exceptions=[TypeError]))
    assert "\n  TypeError: 1 skip" in caplog.text


def test_console_is_not_flooded(caplog):
    fit(Net(), spoiled(batches(240), range(0, 240, 2)), NaNRollback(salvage=False))
    shown = [record.message for record in caplog.records if record.name == "lightning_stability"]
    assert len(shown) == 6 and "100 like this so far" in shown[-2] and "This fit had 120 incidents" in shown[-1]
    assert len(read_incidents()) == 120


def fit_in_a_terminal(rank, bar):
    """In a process without pytest's handlers of the log."""
    os.environ.update(FORCE_COLOR="1", TERM="xterm")
    with open("terminal", "w") as sys.stdout:
        sys.stderr = sys.stdout
        fit(Net(), spoiled(batches(9), [4]), NaNRollback(), getattr(bars, bar)(), enable_progress_bar=True)


@pytest.mark.parametrize("bar", ["TQDMProgressBar", "RichProgressBar"])
def test_message_gets_a_line_of_its_own_beside_the_progress_bar(bar):
    on_ranks(fit_in_a_terminal, bar, size=1)
    before, found, _ = Path("terminal").read_bytes().decode().partition("[stability] step 4: skipped")
    assert found and "Epoch 0" in before
    assert before.endswith(("\r", "\n", "\x1b[2K"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk(caplog):
    fill = After([1], lambda *_: Path("stability/incidents.jsonl").symlink_to("/dev/full"))
    callback, incidents = guard()
    trainer = fit(Net(), spoiled(batches(10), [2, 5]), callback, fill)
    assert trainer.global_step == 10 and len(incidents) == 2
    assert caplog.text.count("No space left on device") == 1


def test_handler_and_logger_that_fail(caplog):
    class Offline(CSVLogger):
        def log_metrics(self, metrics, step=None):
            if any(name.startswith("stability/") for name in metrics):
                raise ConnectionError("tracking server down")

    callback = NaNRollback(on_incident=lambda incident: 1 / 0)
    trainer = fit(Net(), spoiled(batches(10), [2, 5]), callback, logger=Offline("logs"))
    assert finite(outcome(trainer)) and len(read_incidents(trainer.log_dir)) == 2
    assert caplog.text.count("ZeroDivisionError") == caplog.text.count("tracking server down") == 1


def test_log_directory_on_another_filesystem():
    fit(Net(), spoiled(batches(5), [1, 3]), NaNRollback(), default_root_dir="memory://run")
    lines = fsspec.filesystem("memory").cat("/run/stability/incidents.jsonl").splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 3]


def test_nothing_is_put_among_the_experiments_of_mlflow():
    class MLFlowLogger(Logger):
        """As Lightning's with a local store, where MLflow takes each folder for an experiment."""

        name, version, save_dir = "1", "run", "mlruns"
        log_hyperparams = log_metrics = lambda *_, **__: None

    trainer = fit(Net(), spoiled(batches(3), [1]), NaNRollback(), logger=MLFlowLogger(), default_root_dir="root")
    assert trainer.log_dir == "mlruns" and not Path("mlruns").exists()
    assert len(read_incidents("root/1/run")) == 1


def incident(message="text", **details):
    return Incident(step=1, epoch=0, kind="kind", action="alert", message=message, time=0.0, details=details)


def test_json_is_strict():
    assert json.loads(to_json(incident(loss=float("nan"), norm=float("inf"))))["details"] == {
        "loss": "nan",
        "norm": "inf",
    }


def test_cut_line_does_not_spoil_the_next():
    Path("incidents.jsonl").write_text('{"format": 1, "st')
    IncidentFile(".").write(incident())
    assert json.loads(Path("incidents.jsonl").read_text().splitlines()[1])["message"] == "text"


def test_file_is_rotated_at_its_cap():
    file = IncidentFile(".")
    for _ in range(5):
        file.write(incident("x" * (IncidentFile.MAX_BYTES // 3)))
    sizes = {path.name: path.stat().st_size for path in Path().iterdir()}
    assert sizes.keys() == {"incidents.jsonl", "incidents.old.jsonl"} and max(sizes.values()) <= IncidentFile.MAX_BYTES
