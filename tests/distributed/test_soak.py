"""The short form of `benchmarks.rank_soak`."""

from benchmarks.rank_soak import IN_BATCHES, IN_STATE, plan, soak
from tests.distributed.launch import on_ranks

STEPS = 44


def hybrid(rank):
    return soak("hybrid", STEPS, 0, rank, 4)


def test_every_kind_of_fault_under_fsdp2_with_a_gathered_loss_on_four_ranks():
    assert {kind for faults in plan(STEPS, 4, 0).values() for kind, _ in faults} == {*IN_BATCHES, *IN_STATE}
    found = on_ranks(hybrid, size=4, timeout=300)[0]
    assert found["consistent"], found
    assert found["actions"]["skip"] >= 6 and found["actions"]["rollback"] >= 2 and found["actions"]["split"], found
