"""A short form of `python -m benchmarks.combinations`, which reruns a case that fails here."""

import itertools

import pytest

from benchmarks.combinations import CHOICES, Run, Setup, covering, judge_all


@pytest.mark.parametrize("seed", range(3))
def test_each_two_choices_meet(seed):
    setups = covering(seed)
    for one, other in itertools.combinations(CHOICES, 2):
        met = {(getattr(setup, one), getattr(setup, other)) for setup in setups}
        assert set(itertools.product(CHOICES[one], CHOICES[other])) == met


def test_replays_of_compiled_models_on_two_ranks():
    runs = [Run(Setup("ddp", "32-true", "inductor", "fused", 2), "nan_row")]
    runs += [Run(Setup("ddp", "16-mixed", "aot_eager", "plain", 1), fault) for fault in ("high_rate", "no_room")]
    runs += [Run(Setup("fsdp2", "bf16-mixed", "aot_eager", "fused", 1), "nan_row")]
    assert [(run, words) for run, passed, words in judge_all(runs) if not passed] == []
