"""The default rule, as a function of numbers."""

import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_stability.clipping import PrecedentClip
from tests.clipping.support import noisy, run

seeds = st.integers(0, 100)


def clipped_steps(norms, rule=None):
    kept = run(rule or PrecedentClip(), norms)
    return [step for step, norm in enumerate(norms) if kept[step] < norm]


def with_norm(norms, steps, value):
    steps = set(steps)
    return [value if step in steps else norm for step, norm in enumerate(norms)]


@given(st.lists(st.floats(0.03, 1e10), min_size=1, max_size=150), st.sampled_from([2.0**7, 2.0**14]))
def test_acts_the_same_at_any_loss_scale_at_which_no_step_is_idle(norms, scale):
    kept = run(PrecedentClip(), norms)
    assert run(PrecedentClip(), [norm * scale for norm in norms]) == [norm * scale for norm in kept]
    assert min(kept) > 0


@pytest.mark.parametrize("sigma", [0.01, 0.3, 0.7, 1.5, 3.0])
def test_ordinary_steps_are_left_alone(sigma):
    assert len(clipped_steps(noisy(3000, sigma))) < 0.03 * 3000


@given(st.integers(1, 200), st.sampled_from([30.0, 1e3, 1e30]), seeds)
def test_spike_is_cut_from_the_sixth_step_on_and_a_large_one_from_the_second(position, size, seed):
    norms = noisy(position + 4 * (size < 1e3), seed=seed)
    assert run(PrecedentClip(), [*norms, size])[-1] <= 2.5 * max(norms)


def test_steep_rise_in_the_first_steps_is_left_alone():
    assert not clipped_steps([0.69, 23, 33, 20, 19, 8.3, 4.4, 3.6])


@given(st.integers(0, 20), st.integers(5, 200), st.sampled_from([30.0, 1e3, 1e30]))
def test_one_spike_does_not_excuse_the_next(first, gap, size):
    assert run(PrecedentClip(), with_norm([1.0] * (first + gap + 1), [first, first + gap], size))[-1] <= 2.5


@pytest.mark.parametrize(("size", "every"), [(6, 100), (30, 500), (1000, 500)])
def test_occasional_spikes_are_cut_for_good(size, every):
    spikes = range(every, 20_000, every)
    kept = run(PrecedentClip(), with_norm(noisy(20_000, 0.1), spikes, size))
    assert max(kept) < 3


@pytest.mark.parametrize("size", [5e3, 1e6])
def test_huge_norms_that_recur_with_ordinary_inputs_soon_pass(size):
    assert len(clipped_steps(with_norm(noisy(2000, 0.1), range(7, 2000, 25), size))) <= 6


def test_corrupt_norms_set_no_precedent_and_are_cut_to_an_ordinary_step():
    norms = with_norm(noisy(5000), range(7, 5000, 25), 26_000)
    rule, kept = PrecedentClip(), []
    for norm in norms:
        kept.append(min(norm, rule.threshold(norm)))
        rule.learn(norm, corrupt=norm > rule.huge)
    assert max(kept[7::25]) < 2 * statistics.median(norms)


@pytest.mark.parametrize("idle", [1e-12, 1e-6, 1e-4])
@pytest.mark.parametrize("reward", [1e-2, 1.0, 50.0, 1e4])
def test_rewards_outweigh_steps_that_have_next_to_no_gradient(idle, reward):
    kept = run(PrecedentClip(), with_norm([idle * norm for norm in noisy(1000)], range(40, 1000, 50), reward))
    assert min(kept[490::50]) >= min(reward, 0.03)
    assert kept[40::50] == [reward] * 20 or not 3000 * 3 * idle < reward < 90


@pytest.mark.parametrize("first", [2, 300])
@pytest.mark.parametrize("fitted", [1e-2, 1e-6])
def test_rare_class_is_never_cut_however_well_the_rest_is_fitted(first, fitted):
    negatives = [max(0.85**step, fitted) * norm for step, norm in enumerate(noisy(1000, 0.1))]
    assert not clipped_steps(with_norm(negatives, range(first, 1000, 100), 1.0))


@pytest.mark.parametrize("first", [0, 2, 300])
@pytest.mark.parametrize("every", [10, 100])
@pytest.mark.parametrize("weight", [30, 1000])
def test_weighted_rare_class_soon_passes_whole(first, every, weight):
    positives = range(first, 5000, every)
    cut = clipped_steps(with_norm(noisy(5000, 0.1), positives, weight))
    assert set(cut) <= set(positives[:5])


def test_rare_class_passes_throughout_a_long_run_whose_other_norms_fade():
    negatives = [norm * 0.9998**step for step, norm in enumerate(noisy(100_000, 0.1))]
    assert not clipped_steps(with_norm(negatives, range(50, 100_000, 200), 1.0))


def test_hard_batches_after_a_long_quiet_spell_are_not_taken_to_be_corrupt():
    norms = [1.0] * 20 + with_norm([1e-5] * 32_000, range(30_000, 32_000, 100), 1.0)
    assert len(clipped_steps(norms)) <= 5


def test_limit_follows_a_long_run_down():
    norms = [norm * 0.9999**step for step, norm in enumerate(noisy(50_000))]
    assert run(PrecedentClip(), [*norms, 1.0])[-1] < 10 * 0.9999**50_000


@pytest.mark.parametrize("rise", [10, 1e3, 1e9])
@pytest.mark.parametrize("before", [1, 2, 10, 1000])
def test_lasting_rise_is_accepted_within_eight_steps(before, rise):
    norms = noisy(before, 0.1) + [rise * norm for norm in noisy(100, 0.1)]
    assert max(clipped_steps(norms), default=0) < before + 8


def test_frequent_rewards_pass_however_small_the_rest():
    assert not clipped_steps(with_norm([1e-9] * 500, range(3, 500, 4), 1.0))
    assert max(clipped_steps(with_norm([1e-9] * 500, range(3, 500, 4), 1e3))) < 32


@pytest.mark.parametrize(("size", "every"), [(4, 5), (6, 25), (10, 50), (10, 100), (20, 100), (20, 200), (100, 100)])
def test_no_more_than_about_a_tenth_of_the_gradient_is_removed(size, every):
    norms = with_norm(noisy(10_000, 0.1), range(every, 10_000, every), size)
    assert sum(run(PrecedentClip(), norms)) > 0.89 * sum(norms)


def test_unfreezing_keeps_the_precedent_for_a_rare_class():
    run(rule := PrecedentClip(), [1.0] * 20 + [1e-5] * 200)
    rule.on_unfreezing()
    assert not clipped_steps([1e-4] * 50 + [1.0], rule)
