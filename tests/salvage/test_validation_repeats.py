"""A validation that runs again, with hooks that swap in an average or act on the score."""

from copy import deepcopy

import pytest
import torch
from torch.utils.data import DataLoader

from tests.helpers import Net, sgd
from tests.salvage.scoring import guarded, only_the_good, rows, scores
from tests.salvage.support import assert_close


class Storing(Net):
    def __init__(self):
        super().__init__(sgd(), norm=False)
        self.errors = []

    def validation_step(self, batch, batch_idx):
        self.errors.append((self.net(batch[0]).squeeze(1) - batch[1]).square())

    def on_validation_epoch_end(self):
        self.act_on(score := torch.cat(self.errors).mean())
        self.log("val_loss", score)
        self.errors.clear()

    def act_on(self, score):
        pass


class SwapsValues(Storing):
    def setup(self, stage):
        self.shadow = [weight.detach().clone() for weight in self.parameters()]

    def swap(self):
        for weight, shadow in zip(self.parameters(), self.shadow, strict=True):
            values = weight.data.clone()
            weight.data.copy_(shadow)
            shadow.copy_(values)

    on_validation_start = on_validation_end = swap


class SwapsLayers(Storing):
    def setup(self, stage):
        self.average = deepcopy(self.net).requires_grad_(False)

    def swap(self):
        self.net, self.average = self.average, self.net

    on_validation_start = on_validation_end = swap


class Stops(Storing):
    def act_on(self, score):
        self.trainer.should_stop |= not score < 100


class Decays(Storing):
    def act_on(self, score):
        for optimizer in self.trainer.optimizers:
            optimizer.param_groups[0]["lr"] /= 2


@pytest.mark.parametrize("kind", [SwapsValues, SwapsLayers, Stops, Decays])
def test_pass_that_does_not_count_leaves_no_trace(kind):
    data, module, reference = rows(16, {3: "nan"}), kind(), kind()
    found, _ = guarded(module, DataLoader(data, 8), max_epochs=2)
    assert_close(found, scores(reference, only_the_good(data), max_epochs=2))
    assert_close(module.state_dict(), reference.state_dict())


class RaisesWhileSwapped(SwapsValues):
    def act_on(self, score):
        if score.isnan():
            raise ValueError("Input contains NaN")
        self.swap()

    def on_validation_end(self):
        pass


def test_error_is_raised_if_it_leaves_the_weights_swapped():
    with pytest.raises(ValueError, match="left the weights changed"):
        guarded(RaisesWhileSwapped(), DataLoader(rows(16, {3: "nan"}), 8))
