"""Causes reach the user's line through what the dispatcher does not see into."""

import inspect

import numpy as np
import pytest
import torch

from tests.diagnosis.support import only_incident, with_term
from tests.helpers import batches, spoiled


class Log(torch.autograd.Function):
    """It fills fresh memory past the dispatcher, as a Triton kernel does."""

    @staticmethod
    def forward(ctx, x):
        out = torch.empty_like(x)
        with np.errstate(all="ignore"):
            np.log(x.detach().numpy(), out=out.numpy())
        return out

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def line_of(function, offset):
    return f"test_kernels.py:{inspect.getsourcelines(function)[1] + offset}"


def cause_of(function):
    return only_incident(with_term(function), spoiled(batches(5), [2], 0.0, part=1)).details["cause"]


def test_a_kernel_that_writes_into_fresh_memory():
    cause = cause_of(lambda p, gate: Log.apply(gate * (1 + p.abs())))
    assert cause == f"a custom kernel that fills the tensor made at {line_of(Log.forward, 2)}, in term (Term)"


def test_is_not_blamed_for_what_it_was_given():
    assert cause_of(lambda p, gate: Log.apply(1 + p.abs() / gate)).startswith("division by zero at test_kernels.py")


@pytest.mark.parametrize("inside", [True, False])
def test_a_higher_order_operator(inside):
    def branching(p, gate):
        chosen = torch.cond(p.sum() < 1e9, lambda x: x.log() if inside else -x, lambda x: x * 2, (gate * p * p,))
        return chosen if inside else 1 / chosen

    torch.compiler.reset()
    assert f" at {line_of(branching, 1 if inside else 2)}, in term" in cause_of(branching)


def test_under_vmap():
    def each(value, gate):
        return (torch.nn.functional.dropout(value, 0.01).abs() + 1).mul(gate).log()

    assert cause_of(torch.func.vmap(each, randomness="different")).startswith("log of 0 at test_kernels.py")
