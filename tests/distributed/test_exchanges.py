"""The one exchange that all talk among ranks goes through, apart from the all-reduce of a step."""

import math
from contextlib import suppress

import pytest
import torch.distributed as dist
from lightning.pytorch import Callback

from lightning_stability.compat.pytorch import collectives_made
from lightning_stability.distributed.ranks import OutOfStep, Ranks
from tests.distributed.launch import launch, on_ranks
from tests.distributed.sharding import Model
from tests.distributed.support import fit_ddp, stabilizer
from tests.helpers import batches


def asks_all(ranks):
    return ranks.all(True)


def asks_any(ranks):
    return ranks.any(True)


def sums(ranks):
    return ranks.sum([1.0, 2.0])


def gathers_much(ranks):
    return ranks.gather(bytes(10_000))


def mismatches(rank):
    dist.init_process_group("gloo")
    for other in (asks_any, sums, gathers_much):
        ranks, both = Ranks(rank, 3), rf"rank 0 is at \S+:\d+ \(asks_all\); rank 2 is at \S+:\d+ \({other.__name__}\)"
        with pytest.raises(OutOfStep, match=both):
            (other if rank == 2 else asks_all)(ranks)
        made = collectives_made()
        for later in (sums, lambda ranks: ranks.all_reduce([1.0])):  # as after an `except Exception`
            with pytest.raises(OutOfStep, match=both):
                later(ranks)
        assert collectives_made() == made


def test_ranks_in_different_exchanges_all_fail_and_name_both():
    on_ranks(mismatches, size=3)


def costs(rank):
    dist.init_process_group("gloo")
    ranks = Ranks(rank, 2)

    def counted(exchange, *args):
        before = collectives_made()
        return exchange(*args), collectives_made() - before

    assert (counted(asks_all, ranks) if rank else (asks_all(ranks), 1)) == (True, 1)  # by different ways
    assert counted(ranks.first, "mine" if rank else None) == ((1, "mine"), 1)
    for length in range(340, 380, 3):  # about as much as the first collective has room for
        assert ranks.gather(b"\0" * length * rank) == [b"", b"\0" * length]
    assert counted(ranks.gather, "x" * 10_000 * rank) == (["", "x" * 10_000], 2)
    for count in (0, 1, 31, 32, 1000):
        assert counted(ranks.sum, [math.inf] + [0.1 + rank] * count) == ([math.inf] + [0.1 + 1.1] * count, 1)


def test_values_of_any_length_arrive_and_short_ones_take_one_collective():
    on_ranks(costs)


class SavesAlone(Callback):
    """A mistake that is often made: Lightning's checkpoints need all ranks."""

    def on_train_epoch_end(self, trainer, module):
        if trainer.is_global_zero:
            with suppress(Exception):
                trainer.save_checkpoint("alone.ckpt")


def saves_alone(rank):
    fit_ddp(Model(), batches(3, rank), stabilizer()[0], SavesAlone())


def test_fit_whose_ranks_are_out_of_step_ends_with_both_places():
    for outcome, text in launch(saves_alone, timeout=40):
        assert outcome == "raised" and "The ranks are out of step: rank 0 is at" in text, text
        assert "(_dump_checkpoint); rank 1 is at lightning_stability." in text
