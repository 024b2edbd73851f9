"""The speech example with features that outgrow fp16, on stand-in data."""

import json
import math
from pathlib import Path

import pytest
import torch

from examples.speech.__main__ import main
from examples.speech.model import SpeechEnhancer
from tests.helpers import assert_identical

EXAMPLE = Path(__file__).parents[2] / "examples/speech"
STOCK = "--trainer.callbacks=[]"
SCORE = "test/si_sdr_improvement"

pytestmark = [
    pytest.mark.usefixtures("forget_the_seed"),
    pytest.mark.filterwarnings("ignore:.*args parameter is intended to run from within Python.*"),
]


def fit(steps, *options):
    configs = [f"--config={EXAMPLE / name}" for name in ("config.yaml", "fp16.yaml")]
    small = ["--model.channels=32", "--data.batch_size=8", "--data.eval_size=32", f"--trainer.max_steps={steps}"]
    return main(["fit", *configs, *small, "--trainer.enable_progress_bar=false", *options]).trainer


def test_stock_fp16_makes_no_update():
    trainer = fit(8, STOCK)
    torch.manual_seed(0)
    assert_identical(trainer.lightning_module.state_dict(), SpeechEnhancer(channels=32, features="pcm").state_dict())
    assert trainer.precision_plugin.scaler.get_scale() == 2.0 ** (16 - 8)
    assert math.isnan(trainer.callback_metrics[SCORE])


def test_stock_fp16_dies_if_the_loss_checks_for_nan():
    with pytest.raises(ValueError, match="The waveforms contain NaN"):
        fit(1, STOCK, "--model.check_nan=true")


def test_guarded_fp16_ends_within_5_percent_of_fp32():
    reference, guarded = fit(90, STOCK, "--trainer.plugins=null"), fit(90)
    assert (reference.precision, guarded.precision) == ("32-true", "16-mixed")
    expected = float(reference.callback_metrics[SCORE])
    assert expected > 5
    assert float(guarded.callback_metrics[SCORE]) == pytest.approx(expected, rel=0.05)
    lines = Path(guarded.log_dir, "stability/incidents.jsonl").read_text().splitlines()
    incidents = [json.loads(line) for line in lines]
    assert [incident["action"] for incident in incidents] == ["skip"] * 3 + ["fallback"]
    assert all("outgrew fp16 in encode (Conv1d)" in incident["message"] for incident in incidents)
