"""Huge gradients that keep coming are cut for good only if their batches' inputs are out of range too."""

import pytest

from lightning_stability import AdaptiveGradientClipping
from tests.clipping.support import Norms
from tests.distributed.launch import on_ranks
from tests.distributed.support import fit_ddp
from tests.helpers import Net, adamw, batches, fit

HUGE = range(20, 300, 20)


def let_through(part, run=fit, factor=1e5, **options):
    """How many of the steps with a huge input, or target, were left as they were."""
    data = [list(batch) for batch in batches(300)]
    for index in HUGE:
        data[index][part] = factor * data[index][part]
    run(Net(adamw(1e-4), norm=False), data, AdaptiveGradientClipping(), norms := Norms(), **options)
    return sum(after > 1e3 for after in norms.after)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_huge_targets_are_learned_from_and_huge_inputs_never(accumulate):
    assert let_through(1, accumulate_grad_batches=accumulate) >= len(HUGE) - 4
    assert let_through(0, accumulate_grad_batches=accumulate) == 0


def on_one_rank(rank):
    return [let_through(part, fit_ddp, 1e5 if rank else 1) for part in (0, 1)]


def test_ranks_agree_on_an_input_that_only_one_has():
    first, second = on_ranks(on_one_rank)
    assert first == second and first[0] == 0 and first[1] >= len(HUGE) - 4
