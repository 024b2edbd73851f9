"""Loaders, batches and optimizers of an unusual make, which our bookkeeping must not trip over."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_stability import Stabilizer
from tests.helpers import (
    NAN,
    Net,
    actions,
    assert_as_if_unseen,
    assert_identical,
    batches,
    fit,
    guard,
    outcome,
    spoiled,
)


def samples(count, bad=()):
    x, y = batches(1, size=count)[0]
    x[list(bad), 0] = NAN
    return TensorDataset(x, y)


def test_sampler_that_mixes_kinds_of_integer():
    draws = [[np.int64(first), first + 1, torch.tensor(first + 2)] for first in range(0, 30, 3)]
    callback, incidents = guard()
    fit(Net(), DataLoader(samples(30, bad=[13]), batch_sampler=draws), callback)
    assert actions(incidents) == ["skip"] and "dataset index 13" in incidents[0].message


class ReadOnly(dict):
    def __setitem__(self, key, value):
        raise TypeError("read-only")


def test_read_only_batch():
    class Module(Net):
        def transfer_batch_to_device(self, batch, *_):
            return ReadOnly(x=batch[0], y=[batch[1]])

        def training_step(self, batch, batch_idx):
            return super().training_step((batch["x"], *batch["y"]), batch_idx)

    assert_as_if_unseen(Module, spoiled(batches(6), [3]), [3])


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("convert", [torch.Tensor.chalf, torch.Tensor.to_mkldnn], ids=["complex32", "mkldnn"])
def test_batch_with_a_tensor_that_few_operations_take(convert):
    class Module(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch[:2], batch_idx)

    data = [(*batch, convert(torch.ones(3))) for batch in spoiled(batches(4), [2])]
    assert_as_if_unseen(Module, data, [2])


class Wrapper(torch.optim.Optimizer):
    """Like most versions of Lookahead, it leaves out `Optimizer.__init__`."""

    def __init__(self, parameters):
        self.inner = torch.optim.AdamW(parameters)
        self.param_groups, self.state, self.defaults = self.inner.param_groups, self.inner.state, self.inner.defaults

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def step(self, closure=None):
        return self.inner.step(closure)

    def state_dict(self):
        return self.inner.state_dict()


def with_an_unset_limit(parameters):
    return torch.optim.SGD([{"params": parameters, "max_lr": None}], 0.01)


@pytest.mark.parametrize("optimizer", [Wrapper, with_an_unset_limit])
def test_unusual_optimizer(optimizer):
    plain, guarded = (fit(Net(optimizer), batches(8), *ours) for ours in ([], [Stabilizer(clipping=False)]))
    assert_identical(outcome(guarded), outcome(plain))
    data = spoiled(spoiled(batches(8), [3]), [3], part=1)  # two suspects, so that it is replayed
    assert_as_if_unseen(lambda: Net(optimizer), data, [3])
