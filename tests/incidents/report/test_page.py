"""The page has the run's curves and causes, needs nothing from outside, and shows the user's text as text."""

from pathlib import Path

import numpy as np
import pytest

from lightning_stability import Stabilizer
from tests.helpers import After, Net, batches, fit, fp16, poison_weight, spoiled
from tests.incidents.report.support import Page, report, write_incident, write_trace


def test_page_of_a_real_run(capsys, tmp_path):
    fit(Net(), spoiled(batches(60), [20]), Stabilizer(), After([40], poison_weight), plugins=fp16())
    page = Page(capsys, tmp_path)
    titles = {"Loss", "Gradient norm", "clipping threshold", "Learning rate", "Loss scale", "Memory, MiB"}
    assert titles <= set(page.texts) and any(text.startswith("step 40: rolled back") for text in page.texts)
    assert {"#cause-1", "#cause-2"} <= page.links <= {f"#{name}" for name in page.ids}
    assert (
        not page.tags & {"script", "link", "img"}
        and f"Stability report: {tmp_path.parent.name}/{tmp_path.name}" in page.texts
    )


def test_users_text_stays_text(capsys):
    text = '<script>alert("&amp;")</script> $\\frac$ {x} 音声'
    write_incident(1, text, text, f"{text}\n  batch: {text}", folder="<i>/stability", cause=text)
    write_incident(2, message="clip_\udce9.wav", folder="<i>/stability")
    page = Page(capsys, "<i>")
    assert page.texts.count(text) == 3 and not page.tags & {"script", "i"}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("values", [[1.0], [0.0, 0.0], [-1.0, 1e308, -2.0, -3.0], [1e-320, 1e308], [np.nan, np.inf]])
def test_odd_curves(capsys, values):
    write_trace(range(len(values)), loss=values, grad_norm=values, lr=values)
    assert f"No incidents in steps 0 to {len(values) - 1}." in Page(capsys).texts


def test_page_stays_small_with_many_incidents_and_fits(capsys):
    write_trace(np.arange(3000), loss=2.0)
    write_trace(np.arange(2000, 100_000), loss=np.random.default_rng(0).uniform(1, 2, 98_000))
    for step in range(1500):
        write_incident(step * 60, cause=f"cause {step % 11}")
    assert {"others", "cause 10"} <= set(Page(capsys).texts) and Path("out/page.html").stat().st_size < 2**20


def test_page_that_cannot_be_written(capsys):
    write_incident(1)
    assert "cannot write the page to stability" in report(capsys, ".", "--html", "stability", status=2)
