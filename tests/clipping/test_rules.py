"""The clipping rules, as functions of numbers."""

import math
import pickle
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_stability.clipping import AdaGC, AutoClip, MedianClip, PrecedentClip, ZClip
from lightning_stability.clipping.spikes import SpikeWatch
from tests.clipping.support import noisy, run

norm_lists = st.lists(st.floats(1e-6, 1e6), min_size=1, max_size=150)


@given(norm_lists, st.sampled_from([1e-4, 1e4]))
def test_median_acts_the_same_at_any_loss_scale(norms, scale):
    scaled = run(MedianClip(), [norm * scale for norm in norms])
    assert scaled == pytest.approx([norm * scale for norm in run(MedianClip(), norms)], rel=1e-9, abs=0)


@given(st.integers(1, 200), st.integers(0, 100))
def test_median_cuts_a_spike_from_the_second_step_on(position, seed):
    norms = noisy(position, seed=seed)
    assert run(MedianClip(), [*norms, 1000.0])[-1] <= 4 * statistics.median(norms[-64:])


def test_spike_on_the_very_first_step_does_not_excuse_the_next():
    assert run(MedianClip(), [1000.0, 1.0, 1000.0])[-1] <= 4


@pytest.mark.parametrize("sigma", [0.01, 0.1, 0.3, 0.5, 0.7])
def test_median_leaves_ordinary_steps_alone(sigma):
    norms = noisy(3000, sigma)
    assert sum(kept < norm for kept, norm in zip(run(MedianClip(), norms), norms, strict=True)) < 0.04 * len(norms)


@pytest.mark.parametrize("sigma", [0.0, 0.3, 0.7])
@pytest.mark.parametrize("change", [100, 0.01])
def test_median_follows_a_lasting_change_within_300_steps(change, sigma):
    rule = MedianClip()
    run(rule, noisy(500, sigma) + [norm * change for norm in noisy(300, sigma, seed=1)])
    assert 1.5 * change < rule.threshold(change) < 6 * change


def test_median_cuts_a_spike_down_to_a_usual_step():
    assert run(MedianClip(), [1.0] * 50 + [1.9, 2.1, 1000.0])[-3:] == [1.9, 1.0, 1.0]


def test_median_is_not_dragged_along_by_a_run_that_blows_up():
    climb = [norm * 1.05**step for step, norm in enumerate(noisy(150, seed=1))]
    assert max(run(MedianClip(), noisy(300) + climb)) < 4


def test_median_does_not_lock_onto_unluckily_small_first_norms():
    for seed in range(60):
        norms = noisy(200, 0.7, seed)
        assert sum(kept < norm for kept, norm in zip(run(MedianClip(), norms), norms, strict=True)) < 0.1 * len(norms)


def test_median_soon_accepts_a_rise_after_tiny_first_gradients():
    assert run(MedianClip(), [1e-6] * 2 + [1.0] * 10)[-1] == 1.0


def test_median_is_not_swayed_by_frequent_outliers():
    norms = [norm * (1000 if index % 5 == 4 else 1) for index, norm in enumerate(noisy(1000))]
    assert max(run(MedianClip(), norms)) < 6


@pytest.mark.parametrize("rule", [PrecedentClip, MedianClip, AutoClip, ZClip])
def test_zero_gradients_do_not_freeze_a_run(rule):
    assert run(rule(), [0.0] * 200 + [1.0] * 3)[-3:] == [1.0] * 3


@given(norm_lists, st.floats(1, 100))
def test_autoclip_is_numpys_percentile(norms, percentile):
    rule = AutoClip(percentile=percentile)
    run(rule, norms[:-1])
    assert rule.threshold(norms[-1]) == pytest.approx(np.percentile(norms, percentile), rel=1e-9)


def test_autoclip_stays_within_a_percent_on_a_long_drifting_run():
    norms = [norm * 0.9998**step for step, norm in enumerate(noisy(20_000, 0.7))]
    rule = AutoClip()
    for step, norm in enumerate(norms):
        if step % 500 == 0:
            assert rule.threshold(norm) == pytest.approx(np.percentile(norms[: step + 1], 10), rel=0.01)
        rule.learn(norm)


def test_zclip_follows_its_published_rule():
    norms = [norm * (50 if index % 17 == 16 else 1) for index, norm in enumerate(noisy(300))]
    mean, variance, expected = np.mean(norms[:25]), np.var(norms[:25]), norms[:25]
    for norm in norms[25:]:
        z = (norm - mean) / (math.sqrt(variance) + 1e-6)
        expected.append(mean + 2.5**2 / z * math.sqrt(variance) if z > 2.5 else norm)
        mean = 0.97 * mean + 0.03 * expected[-1]
        variance = 0.97 * variance + 0.03 * (expected[-1] - mean) ** 2
    assert run(ZClip(), norms) == pytest.approx(expected, rel=1e-9)


def test_adagc_follows_its_published_rule():
    rule = AdaGC()
    for _ in range(100):
        assert rule.thresholds({"a": 3.0, "b": 4.0}) == pytest.approx({"a": 0.6, "b": 0.8})
        rule.learn({"a": 3.0, "b": 4.0})
    assert rule.thresholds({"a": 3.0, "b": 0.1}) == pytest.approx({"a": 0.63, "b": 0.84})
    rule.learn({"a": 3.0, "b": 0.1})
    expected = {"a": 1.05 * (0.98 * 0.6 + 0.02 * 0.63), "b": 1.05 * (0.98 * 0.8 + 0.02 * 0.1)}
    assert rule.thresholds({"a": 3.0, "b": 0.1}) == pytest.approx(expected)


@pytest.mark.parametrize("rule", [PrecedentClip, MedianClip, AutoClip, ZClip])
def test_history_is_bounded_and_survives_a_round_trip(rule):
    first, second = rule(), rule()
    for norm in noisy(30_000, sigma=5):
        first.learn(norm)
    assert len(pickle.dumps(first.state_dict())) < 16_000
    second.load_state_dict(first.state_dict())
    assert run(first, noisy(200)) == run(second, noisy(200))


@given(norm_lists, st.sampled_from([PrecedentClip, MedianClip, AutoClip, ZClip]))
def test_asking_for_a_threshold_changes_nothing(norms, make):
    rule = make()
    run(rule, norms)
    before = rule.state_dict()
    assert rule.threshold(1e9) > 0 and rule.state_dict() == before


def test_hard_batches_are_no_severe_spikes_once_the_loss_is_near_zero():
    watch = SpikeWatch()
    norms = [1.0] * 30 + [2.0 if step % 20 == 19 else 1e-3 for step in range(500)] + [1e-3, 50.0]
    assert [step for step, norm in enumerate(norms) if watch.observe(norm, False)] == [531]
