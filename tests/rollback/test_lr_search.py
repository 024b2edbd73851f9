"""Properties of the search for a learning rate, and of the plan for a lowered one."""

import math

from hypothesis import given
from hypothesis import strategies as st

from lightning_stability.rollback.escalation import LRPlan, Trouble, coming_lr
from lightning_stability.rollback.lr_search import TRIAL_STEPS, Baseline, Trial, search

UNTRAINED = [2.0 + 0.02 * (step % 2) for step in range(TRIAL_STEPS)]
losses = st.lists(st.floats(-10, 10), min_size=TRIAL_STEPS, max_size=TRIAL_STEPS)


def searched(outcome, top=1.0, untrained=UNTRAINED, **options):
    """The choice among trials whose losses and growth `outcome` gives for a scale, and the steps that it took."""
    steps = []

    def run(scale, until):
        all_losses, growth = outcome(scale)
        for count in range(1, TRIAL_STEPS + 1):
            steps.append(scale)
            trial = Trial(all_losses[:count], growth)
            if math.isnan(trial.losses[-1]) or until(trial):
                break
        return trial

    return search(run, Baseline(Trial(untrained)), top, **{"may_keep_top": False, **options}), steps


def descent(best, unit=1.0, growth=1.0):
    """Gradient descent on a parabola, which reaches the bottom in eight steps at `best` and explodes far above it."""
    return lambda scale: (
        [unit * loss * (1 - 0.3 * scale / best) ** (2 * step) for step, loss in enumerate(UNTRAINED)],
        growth * scale / best,
    )


@given(st.floats(-6, -1), st.integers(-20, 20))
def test_choice_is_a_little_below_the_edge_in_any_unit(exponent, power):
    best, unit = 10**exponent, 2.0**power
    choice, _ = searched(descent(best, unit), untrained=[unit * loss for loss in UNTRAINED])
    assert best / 10 < choice.scale < best
    assert choice.scale == searched(descent(best))[0].scale


@given(st.floats(-3, -1), st.floats(2, 6))
def test_weights_that_must_grow_are_let_to(exponent, growth):
    choice, _ = searched(descent(10**exponent, growth=10**growth))
    assert 10**exponent / 10 < choice.scale < 3 * 10**exponent


@given(st.floats(-4, -2))
def test_plateau_of_ruined_models_is_passed_over(exponent):
    best = 10**exponent
    choice, _ = searched(lambda scale: ([1.7] * TRIAL_STEPS, 9.0) if scale > 3 * best else descent(best)(scale))
    assert best / 10 < choice.scale < best


@given(st.data(), losses, st.booleans())
def test_search_is_bounded_and_never_goes_up(data, untrained, may_keep_top):
    def anything(scale):
        return data.draw(losses | st.just([math.nan] * TRIAL_STEPS)), data.draw(st.sampled_from([1, 2.5, 100]))

    choice, steps = searched(anything, 0.5, untrained, may_keep_top=may_keep_top)
    assert len(steps) <= 128 and max(steps) == 0.5
    assert choice is None or (choice.best.complete and (choice.scale < 0.5 or may_keep_top))


@given(losses, losses, losses, st.integers(4, 7))
def test_run_that_wins_on_one_batch_is_not_wasted(untrained, best, reached, batch):
    reached[batch] = best[batch]
    assert not Baseline(Trial(untrained)).is_wasted(Trial(reached), Trial(best))


@given(st.booleans(), st.integers(1000, 10**7))
def test_looks_at_a_lowered_rate_take_a_vanishing_share_of_a_run(proven, steps):
    plan, looks = LRPlan(), 0
    plan.begin(returned=False, proven=proven)
    plan.suspect(1.0, Trouble.DIVERGENCE)
    plan.settle(0.1, 0)
    assert plan.owed == (1.0 if proven else None)
    while plan.due < steps:
        looks += 1
        plan.wait(plan.due)
    assert 1 <= looks <= math.log2(steps)


def test_only_a_warm_up_is_taken_to_head_for_the_configured_rate():
    assert coming_lr(0.01, 0.2, 1.0) == 1.0
    assert coming_lr(1.0, 0.2, 1.0) == 0.2  # decay
    assert coming_lr(1e-5, 1e-4, 1.0) == 1e-4  # Noam
