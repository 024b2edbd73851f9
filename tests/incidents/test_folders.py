"""Each run has a folder of its own, whatever its logger."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import rank_zero_only

from lightning_stability import HangWatchdog, NaNRollback
from lightning_stability.incidents import folders
from lightning_stability.incidents.bad_samples import BadSample
from tests.distributed.launch import on_ranks
from tests.distributed.support import fit_ddp
from tests.hangs.support import stall, watchdog
from tests.helpers import After, Net, batches, by_sample, fit, loader, make_trainer, read_incidents, spoiled
from tests.incidents.report.support import report, write_incident, write_samples


class Tracker(Logger):
    """As W&B's, Comet's and Neptune's: one `save_dir` for all runs, and a version that only the first rank knows."""

    name, save_dir = "project", None
    log_hyperparams = log_metrics = lambda *_, **__: None

    def __init__(self, run, save_dir="."):
        super().__init__()
        self.run, self.save_dir = run, save_dir

    @property
    @rank_zero_only
    def version(self):
        return self.run


def troubled(*callbacks, **options):
    return fit(Net(), spoiled(batches(3), [1]), NaNRollback(), *callbacks, **options)


def runs():
    return sorted(path.parents[1].as_posix() for path in Path().rglob("trace.jsonl"))


@pytest.mark.parametrize(
    "make",
    [Tracker, lambda run: Tracker(run, None), lambda run: [Tracker(run), CSVLogger("csv")]],
    ids=["local", "remote", "several"],
)
def test_healthy_run_does_not_show_another_run_s_trouble(capsys, make):
    troubled(logger=make("first"))
    fit(Net(), batches(3), NaNRollback(), logger=make("second"))
    assert runs() == ["project/first", "project/second"]
    assert "1 skip" in report(capsys, "project/first") and "No incidents" in report(capsys, "project/second")
    assert "holds 2 runs" in report(capsys, ".", status=2)


def test_resumed_run_keeps_its_folder_beside_its_checkpoints(capsys, caplog):
    troubled(saver := ModelCheckpoint(), logger=Tracker(3, "logs"), enable_checkpointing=True)
    troubled(logger=Tracker(3, "logs"), ckpt_path=saver.best_model_path, max_epochs=2)
    assert runs() == ["logs/project/version_3"] and Path(saver.dirpath).samefile("logs/project/version_3/checkpoints")
    assert "2 skips" in report(capsys, "logs") and "lightning-stability report logs/project/version_3" in caplog.text


def test_logger_without_a_version_gives_each_fit_a_folder():
    for _ in range(2):
        troubled(logger=Tracker(None))
    assert [len(read_incidents(run)) for run in runs()] == [1, 1]


@pytest.mark.parametrize(
    ("make", "folder"),
    [
        (lambda: False, "."),
        (lambda: CSVLogger("csv"), "csv/lightning_logs/version_0"),
        (lambda: CSVLogger("csv", name="", version=""), "csv"),
        (lambda: [CSVLogger("csv"), Tracker("run")], "csv/lightning_logs/version_0"),
        (lambda: [Tracker(None), Tracker("run")], "project/run"),
        (lambda: Tracker("run", "own/run"), "own/run"),
    ],
)
def test_folder(make, folder):
    troubled(logger=make())
    assert runs() == [folder]


def test_logger_that_cannot_tell_its_run_ends_nothing():
    class Offline(Tracker):
        @property
        def name(self):
            raise ConnectionError

    troubled(logger=Offline("run"))
    assert len(read_incidents()) == 1


def test_tuner_leaves_no_run():
    module, trainer = Net(), make_trainer(NaNRollback(), logger=Tracker("run"), limit_val_batches=0)
    module.lr = 0.01
    Tuner(trainer).lr_find(module, loader(batches(20)), num_training=20)
    trainer.fit(module, loader(spoiled(batches(3), [1])))
    assert runs() == ["project/run"] and len(read_incidents("project/run")) == 1


def test_remote_filesystem(capsys):
    troubled(logger=Tracker("run", "memory://tracked"))
    assert fsspec.filesystem("memory").exists("/tracked/project/run/stability/incidents.jsonl")
    assert "1 skip" in report(capsys, "memory://tracked")


def fit_on_rank(rank, run):
    fit_ddp(Net(), spoiled(batches(3), [1] * rank), NaNRollback(), logger=Tracker(run))


@pytest.mark.parametrize("run", ["run", None])
def test_ranks_share_the_folder(run):
    on_ranks(fit_on_rank, run)
    [folder] = runs()
    assert [path.name for path in Path(folder, "stability/faults").iterdir()] == ["step1-batch1-rank1.pt"]


def test_report_of_a_shared_folder_tells_of_the_runs_below(capsys):
    write_incident(5)
    troubled(logger=Tracker("run"))
    assert "Note: . also holds 1 other run. The latest: lightning-stability report ./project/run" in report(capsys, ".")
    assert "Note" not in report(capsys, "stability")


@pytest.mark.parametrize(
    ("options", "log_dir"),
    [
        (dict, "."),
        (lambda: {"logger": CSVLogger("csv", name="", version="fixed")}, "csv/fixed"),
        (lambda: {"default_root_dir": "memory://several"}, "memory://several"),
    ],
)
def test_runs_in_one_log_directory(capsys, options, log_dir):
    troubled(**options())
    before = report(capsys, f"{log_dir}/stability")
    fit(Net(), batches(5), callback := NaNRollback(), **options())
    assert callback.summary.directory.endswith("stability/run-2")
    latest = report(capsys, log_dir)
    assert "No incidents in steps 0 to 4" in latest and f"report {log_dir}/stability\n" in latest
    assert report(capsys, f"{log_dir}/stability").startswith(before)


def test_each_resume_finds_its_own_folder(capsys):
    for name in "ab":
        troubled().save_checkpoint(f"{name}.ckpt")
    troubled(ckpt_path="b.ckpt", max_epochs=3)
    troubled(ckpt_path="a.ckpt", max_epochs=2)
    assert "2 skips" in report(capsys, ".") and "3 skips" in report(capsys, "stability/run-2")


def test_list_of_bad_samples_is_shared(capsys):
    for bad in (0, 1):
        fit(Net(), by_sample(spoiled(batches(2), [bad])), NaNRollback())
    assert [path.read_text().count("\n") for path in Path().rglob("bad_samples.jsonl")] == [2]
    assert "The list is ./stability/bad_samples.jsonl" in (text := report(capsys, ".")) and "of them all" in text


def test_resume_from_elsewhere_is_new_here_unless_it_has_moved(capsys):
    troubled(default_root_dir="here")
    troubled(default_root_dir="there").save_checkpoint("there.ckpt")
    troubled(default_root_dir="here", ckpt_path="there.ckpt", max_epochs=2)
    assert len(read_incidents("here")) == 1 and "steps 3 to 5" in report(capsys, "here")
    Path("there").rename("moved")
    troubled(default_root_dir="moved", ckpt_path="there.ckpt", max_epochs=2)
    assert len(read_incidents("moved")) == 2


def test_run_that_begins_while_another_is_under_way(capsys):
    fit(Net(), batches(6), NaNRollback(), After([2], lambda *_: torch.enable_grad()(troubled)()))
    assert "No incidents in steps 0 to 5" in report(capsys, "stability")
    assert "1 skip" in report(capsys, "stability/run-2")


def test_runs_that_begin_and_list_samples_at_the_same_moment():
    def run(number):
        together.wait()
        folder = next(filter(folders.take, folders.free("stability")))
        for index in range(10):
            write_samples(BadSample("train", 10 * number + index, None, "bad"))
        return folder

    together = Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(run, range(4)))) == 4
    assert Path("stability/bad_samples.jsonl").read_text().count("\n") == 40


@pytest.mark.parametrize("epochs", [1, 2])
def test_second_fit_of_a_trainer_goes_on_with_its_run(epochs):
    trainer = troubled()
    [callback], trainer.fit_loop.max_epochs = trainer.callbacks, epochs
    trainer.fit(trainer.lightning_module, loader(spoiled(batches(3), [1])))
    assert callback.summary.counts == {"skip": epochs} and len(read_incidents()) == epochs
    fit(trainer.lightning_module, batches(3), callback)
    assert not callback.summary.counts and callback.summary.directory.endswith("run-2")


@pytest.mark.parametrize("resumed", [False, True])
def test_stall_ahead_of_training_is_not_held_against_an_earlier_run(resumed):
    class Stuck(Net):
        def on_validation_start(self):
            if self.trainer.sanity_checking:
                stall()

    troubled()
    if resumed:
        fit(Net(), batches(3), HangWatchdog()).save_checkpoint("second.ckpt")
    callback, _ = watchdog(stall_after=0.05)
    options = {"val": batches(1), "num_sanity_val_steps": 1, "max_epochs": 2}
    fit(Stuck(), batches(3), callback, ckpt_path="second.ckpt" if resumed else None, **options)
    assert [each["action"] for each in read_incidents()] == ["skip"]
    assert (
        callback.summary.directory.endswith("run-2") and "stall" in Path("stability/run-2/incidents.jsonl").read_text()
    )
