"""Forecasts, and what is done when the limit is near."""

from pathlib import Path

import psutil
import pytest
import torch

from lightning_stability import StabilityError
from tests.helpers import actions, fit
from tests.memory.support import MIB, Tiny, above_present_use, isolated, mebibytes, monitor, rows, watch


def leaking(size=2):
    return Tiny(lambda module, _: module.kept.append(mebibytes(size)))


def cap_data(count):
    """A real cap: past this many more MiB, allocations in this process fail."""
    process = psutil.Process()
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + count * MIB, psutil.RLIM_INFINITY))


@isolated
def test_the_forecast_under_a_real_cap_and_the_evidence_at_the_end():
    cap_data(800)
    callback, incidents = monitor()
    with pytest.raises(StabilityError, match=r"(?s)ran out of memory.*had been growing: module\.kept"):
        fit(leaking(), rows(1000), callback)
    first, death = incidents[0], next(incident for incident in incidents if incident.kind == "out_of_memory")
    assert "ulimit -d" in first.message
    assert first.details["steps_left"] == pytest.approx(death.step - first.step, rel=0.2)
    assert [incident.kind for incident in incidents].count("memory_near_limit") == 1
    assert actions(incidents).count("alert") <= 5


@pytest.mark.parametrize("options", [{}, {"min_epochs": 1, "min_steps": 900}, {"accumulate_grad_batches": 3}])
@isolated
def test_save_and_stop_before_a_real_cap(options):
    cap_data(500)
    callback, incidents = monitor(near_limit="stop")
    module = leaking()
    trainer = fit(module, rows(1000), callback, **options)
    assert set(actions(incidents[:-1])) == {"alert"}
    assert (incidents[-1].kind, incidents[-1].action) == ("memory_near_limit", "stop")
    assert len(module.kept) > 150
    assert trainer.min_steps == options.get("min_steps")
    saved = torch.load(incidents[-1].details["checkpoint"], weights_only=True)
    assert torch.equal(saved["state_dict"]["net.0.weight"], module.net[0].weight)
    module.kept.clear()
    path, steps = incidents[-1].details["checkpoint"], trainer.global_step + 5
    assert fit(Tiny(), rows(1000), monitor()[0], ckpt_path=path, max_steps=steps, max_epochs=2).global_step == steps


@isolated
def test_a_checkpoint_is_saved_once_and_training_goes_on():
    module = leaking()
    incidents = watch(module, 200, options={"near_limit": "checkpoint", "host_limit": above_present_use(300)})
    assert actions(incidents).count("checkpoint") == 1
    assert Path(incidents[-1].details["checkpoint"]).exists()
    assert len(module.kept) == 200


@isolated
def test_a_checkpoint_that_fails_does_not_end_the_run():
    Path("stability/near_limit.ckpt").parent.mkdir()
    module = leaking()
    module.on_save_checkpoint = lambda checkpoint: 1 / 0
    incidents = watch(module, 200, options={"near_limit": "stop", "host_limit": above_present_use(300)})
    assert set(actions(incidents)) == {"alert"}
    assert "ZeroDivisionError" in incidents[-1].message
    assert len(module.kept) == 200


@isolated
def test_a_leak_once_an_epoch_stops_before_the_epoch_that_would_not_fit():
    cap_data(450)
    module = Tiny(in_validation=lambda module: module.kept.append(mebibytes(25)))
    incidents = watch(module, 40, val=rows(2), max_epochs=20, options={"near_limit": "stop"})
    assert actions(incidents)[-1] == "stop"
    assert incidents[-1].details["path"] == "module.kept"


@isolated
def test_a_validation_that_cannot_finish():
    cap_data(400)
    module = Tiny(in_validation=lambda module: module.kept.append(mebibytes(2)))
    with pytest.raises(StabilityError, match=r"(?s)Validation cannot finish.*module\.kept") as raised:
        watch(module, 5, val=rows(400), options={"near_limit": "stop"})
    assert Path(raised.value.checkpoint_path).exists()


@isolated
def test_a_steady_run_close_to_its_limit_is_left_alone():
    module = Tiny(lambda module, _: module.kept or module.kept.append(mebibytes(100)), lambda _: mebibytes(1))
    options = {"near_limit": "stop", "host_limit": above_present_use(150)}
    assert not watch(module, 100, val=rows(5), max_epochs=5, options=options)
