"""Salvage on a device."""

import pytest
import torch
from lightning.pytorch import Callback

from tests.device.running import on_devices
from tests.helpers import actions, sgd
from tests.salvage.support import Rows, Touchy, assert_close, in_batches, salvaging, without_the_bad


def as_if_never_there(device):
    bad = {3: "nan", 17: "gradient", 22: "raises", 26: "nan", 40: OSError()} if device.rank == 0 else {}
    rows, (callback, incidents) = Rows(48, bad, seed=device.rank), salvaging()
    salvaged = device.fit(Touchy(sgd()), in_batches(rows), callback, accumulate_grad_batches=2)
    expected = device.fit(Touchy(sgd()), without_the_bad(rows), accumulate_grad_batches=2)
    assert_close(salvaged.lightning_module.net.state_dict(), expected.lightning_module.net.state_dict())
    assert device.rank or set(actions(incidents)) == {"salvage"}


@on_devices
def test_as_if_the_bad_rows_had_never_been_there(device):
    as_if_never_there(device)


@on_devices(ranks=2)
def test_on_two_ranks(device):
    as_if_never_there(device)


@pytest.mark.parametrize("accumulate", [1, 2])
@on_devices
def test_salvaging_adds_no_wait_to_a_healthy_step(device, accumulate):
    class Tally(Callback):
        def on_train_batch_end(self, *_):
            totals.append(waits())

    counts = []
    for salvage in (False, True):
        totals, callback = [], salvaging(salvage=salvage)[0]
        with device.counting_waits() as waits:
            device.fit(Touchy(), in_batches(Rows(160)), callback, Tally(), accumulate_grad_batches=accumulate)
        counts.append(torch.tensor(totals).diff().tolist())
    assert counts[0] == counts[1]
