"""All ranks measure the same learning rate."""

import pytest

from tests.distributed.launch import on_ranks
from tests.distributed.support import SET_UPS, fit_ddp
from tests.helpers import assert_identical, batches
from tests.rollback.support import Classifier, accuracy, rate, stabilizer


def too_fast(rank, lr, name):
    callback, incidents = stabilizer()
    trainer = fit_ddp(Classifier(lr), batches(100, rank, size=32), callback, **SET_UPS[name]())
    assert accuracy(trainer) > 0.75 and rate(trainer) < 0.1
    assert rank or incidents[-1].details["trial_steps"]
    return trainer.lightning_module.state_dict(), rate(trainer)


@pytest.mark.parametrize(("lr", "name"), [(0.5, "bucket views"), (2.0, "accumulation"), (2.0, "fp16")])
def test_replicas_recover_together(lr, name):
    assert_identical(*on_ranks(too_fast, lr, name))
