"""The trace is true to the run, keeps its spikes within a cap, and never gets in the run's way."""

from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from lightning.pytorch import Callback

from lightning_stability import AdaptiveGradientClipping, NaNRollback, Stabilizer
from lightning_stability.incidents.report.run import read_run
from lightning_stability.incidents.trace import SERIES, TraceFile
from tests.helpers import After, Net, TwoPlayers, adamw, batches, fit, fp16, guard, poison_weight, spoiled
from tests.incidents.report.support import read_trace, write_trace


class Witness(Callback):
    def __init__(self):
        self.seen = []

    def on_train_start(self, trainer, pl_module):
        def note_rate(optimizer, *_):
            """A cut exists only inside the update."""
            self.seen[-1] = (*self.seen[-1], optimizer.param_groups[0]["lr"])

        trainer.optimizers[0].register_step_post_hook(note_rate)

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in pl_module.parameters()])
        loss = trainer.callback_metrics["loss"]
        self.seen.append((trainer.global_step, float(loss), float(norm)))


def test_trace_has_what_each_update_was_made_with():
    witness, (callback, incidents) = Witness(), guard(replay=False)
    fit(Net(), spoiled(batches(40), [5]), callback, witness, After([20, 22, 24], poison_weight))
    assert incidents[-1].details["lr_scale"] < 1
    traced = [(row["step"], row["loss"][1], row["grad_norm"][1], row["lr"][1]) for row in read_trace()]
    np.testing.assert_allclose(traced, witness.seen, rtol=1e-4)


def test_all_series_with_all_guards():
    fit(Net(), batches(60), Stabilizer(), plugins=fp16(init_scale=2.0**20))
    rows = read_trace()
    assert "grad_norm" not in rows[0] and rows[0]["loss_scale"] == [2.0**20] * 3  # an overflow
    assert rows[-1].keys() >= set(SERIES) - {"workers_bytes", "device_allocated_bytes"}


def test_step_that_led_to_a_rollback_is_in_the_trace():
    callback, incidents = guard()
    fit(Net(norm=False), batches(130), callback, After([110], lambda _, module: module.net[0].weight.mul_(1e4)))
    [rollback] = incidents
    assert max(row["loss"][2] for row in read_trace() if row["step"] == rollback.step) > 1e3


@pytest.mark.parametrize(
    ("module", "options", "steps"),
    [
        (TwoPlayers, {}, [0, 2, 4, 6]),
        (Net, {"accumulate_grad_batches": 2}, [0, 1]),
        (lambda: Net(adamw(torch.tensor(0.01))), {}, [0, 1, 2, 3]),
    ],
)
def test_other_ways_to_step(module, options, steps):
    fit(module(), batches(4), AdaptiveGradientClipping(), **options)
    rows = read_trace()
    assert [row["step"] for row in rows] == steps and rows[0]["lr"] == [0.01] * 3


def test_live_run_is_traced_up_to_its_last_incident():
    seen = []
    fit(Net(), spoiled(batches(20), [10]), NaNRollback(), After([5, 12], lambda *_: seen.append(len(read_trace()))))
    assert seen == [1, 10] and len(read_trace()) == 19


def test_crash_loses_no_step():
    with pytest.raises(ZeroDivisionError):
        fit(Net(), batches(20), NaNRollback(), After([7], lambda *_: 1 / 0))
    assert len(read_trace()) == 7


def test_fast_dev_run_writes_nothing():
    fit(Net(), batches(3), NaNRollback(), fast_dev_run=True)
    assert not list(Path().iterdir())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk(caplog):
    trace = Path("stability/trace.jsonl")
    fill = After([1], lambda *_: trace.unlink() or trace.symlink_to("/dev/full"))
    assert fit(Net(), spoiled(batches(10), [2, 5]), NaNRollback(), fill).global_step == 10
    assert caplog.text.count("No space left on device") == 1


def test_resume_continues_the_trace_and_another_supersedes_it():
    fit(Net(), batches(10), NaNRollback()).save_checkpoint("ten.ckpt")
    fit(Net(), batches(10), NaNRollback(), ckpt_path="ten.ckpt", max_epochs=2)
    run = read_run(".")
    assert run.blocks["step"].tolist() == list(range(20)) and not len(run.superseded) and not run.notes
    fit(Net(), batches(4), NaNRollback(), ckpt_path="ten.ckpt", max_epochs=2)
    run = read_run(".")
    assert (len(run.blocks), len(run.superseded)) == (14, 10) and "some steps again" in run.notes[0]


def test_million_steps_fit_the_cap_and_keep_a_spike():
    values = np.random.default_rng(0).uniform(1, 2, 10**6)
    values[1234], values[500_000], values[77] = 1e9, 1e-9, np.inf
    write_trace(np.arange(10**6), **dict.fromkeys(SERIES, values))
    assert [path.stat().st_size <= TraceFile.MAX_BYTES for path in Path("stability").iterdir()] == [True]
    blocks = read_run(".").blocks
    assert blocks["count"].sum() == 10**6 and blocks[-1]["last_step"] == 10**6 - 1
    low, mean, high = blocks["series"][:, SERIES.index("loss")].T
    [spike], [dip] = blocks[high > 2], blocks[low < 1]
    assert spike["step"] <= 1234 <= spike["last_step"] and dip["step"] <= 500_000 <= dip["last_step"]
    assert mean[-2] == pytest.approx(1.5, abs=0.1)


def test_many_fits_in_one_folder_fit_the_cap():
    folder = "memory://many-fits/stability"
    for number in range(12):
        write_trace(np.arange(1000), folder, **dict.fromkeys(SERIES, number + 0.123456))
        assert fsspec.filesystem("memory").size("/many-fits/stability/trace.jsonl") <= TraceFile.MAX_BYTES
    assert read_run(folder).blocks["series"][:, SERIES.index("loss"), 1].tolist() == [11.12346] * 1000
