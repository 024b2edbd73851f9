"""Lightning reads the signature of ``validation_step`` while it is overridden."""

from tests.helpers import Net, assert_identical, batches, fit, outcome
from tests.memory.support import monitor


class WithoutIndex(Net):
    def validation_step(self, batch):
        super().validation_step(batch, 0)


def test_validation_step_need_not_take_the_batch_index():
    guarded, plain = (fit(WithoutIndex(), batches(2), *callbacks, val=batches(2)) for callbacks in ([monitor()[0]], []))
    assert_identical(outcome(guarded), outcome(plain))
