"""The default rule's history opens in every later release, and so does that of the median, which was the default
before it. If this fails, fix the reader, not the files."""

from pathlib import Path

import pytest
import torch
from jsonargparse import ArgumentParser
from lightning.pytorch import Callback

from lightning_stability import AdaptiveGradientClipping, Incident
from tests.helpers import fit, read_incidents
from tests.incidents.report.support import report
from tests.stored.support import assert_holds, read
from tests.stored.write import AppliedNorms, Model, data, spike

STORED = Path(__file__).parent / "precedent-1"
MEDIAN = read(STORED.parent / "format-1" / "clipping-median.yaml")["callbacks"]


def resume(states, batches, *callbacks):
    fit(Model(lr=1e-5), data(1)).save_checkpoint("last.ckpt")
    torch.save(torch.load("last.ckpt", weights_only=True) | {"callbacks": states}, "last.ckpt")
    fit(Model(), batches, *callbacks, applied := AppliedNorms(), ckpt_path="last.ckpt", max_epochs=2)
    return applied.norms


def test_every_stored_value_is_taken_up():
    class Look(Callback):
        def on_train_start(self, trainer, pl_module):
            seen[callback.state_key] = callback.state_dict()

    callback, seen, stored = AdaptiveGradientClipping(), {}, read(STORED / "callbacks.yaml")
    resume(stored, data(1), callback, Look())
    assert_holds(seen, stored)


def test_stored_precedent_lets_its_like_pass_and_the_alert_is_not_repeated():
    stored, incidents = read(STORED / "callbacks.yaml"), []
    assert resume(stored, spike(), AdaptiveGradientClipping()) == resume({}, spike())
    resume(stored, data(40), AdaptiveGradientClipping(max_norm=0.1, on_incident=incidents.append))
    assert not incidents


def test_history_of_the_median_limits_the_first_step():
    callback = AdaptiveGradientClipping()
    [applied], [unclipped] = resume(MEDIAN, spike(), callback), resume({}, spike())
    old, new = MEDIAN["AdaptiveGradientClipping"]["guard"], callback.state_dict()["guard"]
    assert applied == pytest.approx(2.5 * old["watches"][0]["highest_usual"], rel=0.03) and applied < unclipped / 10
    assert new["method"] == "PrecedentClip" and new["history"][0]["recent"][:-1] == old["history"][0]["unclipped"][-31:]


def test_configs_build():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--callbacks", type=list[Callback])
    config = parser.parse_object({"callbacks": read(STORED / "entries.yaml")})
    for callback in parser.instantiate_classes(config).callbacks:
        fit(Model(), data(2), callback)
        assert callback.state_dict()["guard"]["method"] == "PrecedentClip"


def test_report_shows_the_alert(capsys):
    [alert], text = read_incidents(STORED), report(capsys, STORED)
    assert all(line in text for line in alert["message"].splitlines()) and f"``{alert['kind']}``" in Incident.__doc__
