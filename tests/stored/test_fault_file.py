"""A stored fault file without data serves in every later release. If this fails, fix the reader, not the file."""

import math
from pathlib import Path

import pytest
import torch

from tests.diagnosis.support import RECIPE, only_incident
from tests.helpers import loader
from tests.stored.support import assert_holds, read
from tests.stored.write import Model, data

STORED = Path(__file__).parent / "fault-2/step2-batch2.yaml"


def troubled():
    batches = data(3)
    batches[2]["x"][5, 0] = math.nan
    return batches


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected in")
def test_recipe_reproduces_the_fault():
    saved = read(STORED)
    torch.save({**saved, "rng_state": saved["rng_state"].to(torch.uint8)}, "fault.pt")
    with pytest.raises(RuntimeError, match="returned nan"):
        exec(RECIPE, {"module": Model(), "path": "fault.pt", "dataset": troubled(), "loader": loader(troubled())})


def test_same_fault_is_saved_alike():
    stored = {key: value for key, value in read(STORED).items() if key != "rng_state"}
    assert_holds(torch.load(only_incident(Model(), troubled()).details["saved"], weights_only=True), stored)
