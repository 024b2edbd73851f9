"""A NaN is found in a jagged validation batch too."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.helpers import Net, actions, assert_identical, batches, fit, guard


class Pooling(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.net(torch.stack([row.mean(0) for row in batch.unbind()])).mean(), batch_size=1)


def score(samples, layout, *callbacks):
    val = DataLoader(samples, 8, collate_fn=lambda rows: torch.nested.nested_tensor(rows, layout=layout))
    return fit(Pooling(), batches(1), *callbacks, val=val).callback_metrics["val_loss"]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_its_sample_is_left_out(layout):
    samples, (callback, incidents) = [x[: 2 + index] for index, (x, _) in enumerate(batches(5))], guard()
    bad = [*samples[:2], samples[2] * torch.nan, *samples[2:]]
    assert_identical(score(bad, layout, callback), score(samples, layout))
    assert actions(incidents) == ["salvage"]
