"""What is said of clipping that goes on for long, and of large norms that are a run's signal."""

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_stability import AdaptiveGradientClipping, NaNRollback
from lightning_stability.clipping.removal import RemovalWatch
from tests.clipping.support import Norms, with_outliers
from tests.helpers import After, Net, batches, fit, poison_weight, sgd


def alerts(incidents):
    return [incident for incident in incidents if incident.kind == "heavy_clipping"]


def still():
    """Its norms hardly change, whatever is clipped."""
    return Net(sgd(1e-7), norm=False)


@pytest.mark.parametrize(
    ("options", "factor"),
    [({"method": "median"}, 100.0), ({"method": "agc", "max_norm": 10.0}, 100.0), ({"max_norm": 0.1}, 1.0), ({}, 1e6)],
    ids=["median", "agc", "ceiling", "corrupt"],
)
def test_removing_most_of_the_gradient_is_said_once(options, factor):
    incidents, norms = [], Norms()
    clipping = AdaptiveGradientClipping(on_incident=incidents.append, **options)
    data = with_outliers(310, range(10, 310, 20), factor)
    if not options:  # the default cuts them for good only if their inputs are out of range too
        data[10::20] = [(factor * x, y) for x, y in data[10::20]]
    fit(still(), data, clipping, norms)
    [alert] = alerts(incidents)
    assert (alert.step, alert.action, alert.details["steps"]) == (249, "alert", 250)
    assert alert.details["share"] == pytest.approx(1 - sum(norms.after[:250]) / sum(norms.before[:250]), rel=1e-4)
    assert f"{alert.details['share']:.0%}" in alert.message and ("max_norm" in alert.message) == ("max_norm" in options)


def test_not_said_again_after_a_rollback_to_before_it():
    incidents = []
    guards = AdaptiveGradientClipping(max_norm=0.1, on_incident=incidents.append), NaNRollback(snapshot_every=240)
    fit(still(), batches(320), *guards, After([255], poison_weight))
    assert [incident.kind for incident in incidents] == ["heavy_clipping", "nonfinite_state"]
    assert incidents[1].details["restored_step"] < incidents[0].step


def test_said_at_the_same_step_after_a_resume_and_not_again():
    def run(*others, **options):
        incidents = []
        clipping = AdaptiveGradientClipping(max_norm=0.1, on_incident=incidents.append)
        fit(still(), batches(130), clipping, *others, max_epochs=3, **options)
        return [alert.step for alert in alerts(incidents)]

    assert run(ModelCheckpoint("saved", "{epoch}", save_top_k=-1), enable_checkpointing=True) == [249]
    assert run(ckpt_path="saved/epoch=0.ckpt") == [249]
    assert run(ckpt_path="saved/epoch=1.ckpt") == []


def test_one_method_is_not_blamed_for_what_another_removed():
    data, incidents = with_outliers(240, range(10, 240, 20), 100.0), []
    fit(still(), data, AdaptiveGradientClipping(method="median")).save_checkpoint("median.ckpt")
    fit(still(), data, AdaptiveGradientClipping(on_incident=incidents.append), ckpt_path="median.ckpt", max_epochs=2)
    assert not incidents


def test_a_few_huge_spikes_are_not_a_lasting_loss():
    watch = RemovalWatch()
    assert not any(watch.observe(1e6 if step % 200 == 0 else 1.0, 1.0) for step in range(5000))


def test_losing_one_batch_in_a_hundred_is_a_lasting_loss():
    watch = RemovalWatch()
    assert any(watch.observe(1e3 if step % 100 == 0 else 1.0, 1.0) for step in range(500))


def test_zero_gradients_are_no_loss():
    watch = RemovalWatch()
    assert not any(watch.observe(0.0, 0.0) for _ in range(1000))


def test_ceiling_does_not_make_a_spike_of_each_rare_batch():
    incidents = []
    clipping = AdaptiveGradientClipping(max_norm=20.0, on_incident=incidents.append)
    fit(still(), with_outliers(200, range(10, 200, 20), 300.0), clipping)
    assert [incident.step for incident in incidents] == [10, 30, 50]


def test_rare_signal_is_reported_only_until_it_has_a_precedent():
    incidents, norms = [], Norms()
    clipping = AdaptiveGradientClipping(on_incident=incidents.append)
    fit(still(), with_outliers(400, range(10, 400, 20), 300.0), clipping, norms)
    assert [(incident.step, incident.action) for incident in incidents] == [(10, "clip"), (30, "clip"), (50, "clip")]
    assert 'method="median"' in incidents[0].message and norms.after[51:] == norms.before[51:]
