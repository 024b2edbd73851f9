"""Configs with the options that came after `format-1` work in every later release. Fix the reader, not the files."""

import math
from pathlib import Path

import pytest
import yaml

from lightning_stability import StabilityError
from tests.helpers import After, fit, poison_weight, read_incidents
from tests.stored.support import assert_holds
from tests.stored.write import TOO_LARGE, Model, build_from_cli, data

STORED = Path(__file__).parent / "options-1"


def configured(name):
    cli = build_from_cli("--config", str(path := STORED / f"{name}.yaml"))
    [stored] = yaml.safe_load(path.read_text())["trainer"]["callbacks"]
    assert_holds(yaml.safe_load(cli.parser.dump(cli.config, skip_none=False))["trainer"]["callbacks"][0], stored)
    return cli.trainer.callbacks[0]


def troubled():
    """A NaN in one row, and then a batch that does not fit."""
    batches = data(3) + data(1, TOO_LARGE) + data(2)
    batches[2]["x"][5, 0] = math.nan
    return batches


def done():
    return [incident["action"] for incident in read_incidents()]


def test_config_that_salvages_splits_and_keeps_snapshots_in_a_folder():
    fit(Model(), troubled(), configured("on"))
    assert done() == ["salvage", "split"] and Path("scratch/snapshots").is_dir()


def test_config_that_only_skips_and_keeps_no_snapshots():
    with pytest.raises(StabilityError, match="no snapshot"):
        fit(Model(), troubled(), configured("off"), After([5], poison_weight))
    assert done()[:2] == ["skip", "skip"] and done()[-1] == "stop"


def test_config_with_the_defaults_spelled_out():
    fit(Model(), troubled(), configured("defaults"))
    assert done() == ["skip", "split"]
