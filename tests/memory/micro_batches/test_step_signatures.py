"""Lightning reads the signature of ``validation_step`` while it is overridden."""

import torch

from tests.helpers import Net, assert_identical, batches, fit, outcome
from tests.memory.support import monitor


class WithoutIndex(Net):
    def validation_step(self, batch):
        super().validation_step(batch, 0)


def test_validation_step_need_not_take_the_batch_index():
    guarded, plain = (fit(WithoutIndex(), batches(2), *callbacks, val=batches(2)) for callbacks in ([monitor()[0]], []))
    assert_identical(outcome(guarded), outcome(plain))


class NamedOtherwise(Net):
    def __init__(self):
        super().__init__()
        self.validation_step = torch.no_grad()(self.validation_step)  # as `torch.compile(module)` wraps it

    def validation_step(self, batch, _):
        super().validation_step(batch, 0)


def test_a_wrapped_step_gets_its_index_under_any_name():
    assert "val_loss" in fit(NamedOtherwise(), batches(2), monitor()[0], val=batches(2)).callback_metrics
