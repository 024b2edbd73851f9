"""What is known of a batch that is kept to be run again."""

from types import SimpleNamespace

import pytest
import torch

from lightning_stability.replay.batch import StepBatches


@pytest.mark.parametrize("elements", [4, 2**22 + 1], ids=["kept as it is", "copied to the host"])
@pytest.mark.parametrize("written", [False, True])
def test_earlier_batch_that_the_step_wrote_to_is_not_intact(elements, written):
    batches, data = (
        StepBatches(torch.device("cpu"), SimpleNamespace(watches=False, attributes={})),
        torch.ones(elements),
    )
    batches.keep_large_ones()
    original = batches.begin({"batch": data}, 0, 0).parked()
    if written:
        data.mul_(2)
    assert batches.end(step_goes_on=True)
    [kept] = batches.known
    assert bool(kept.host_bytes) == (elements > 4)
    assert kept.intact != written and original.intact
