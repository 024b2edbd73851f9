"""Properties of the pure decisions: whether the loss diverges, and which snapshot to go back to."""

import math
from dataclasses import fields, replace

from hypothesis import given
from hypothesis import strategies as st

from lightning_stability.rollback.divergence import Growth, LossTrend, at_least_ordinary
from lightning_stability.rollback.escalation import Probation, Trouble, choose_eviction, choose_target
from lightning_stability.rollback.rules import Action, Evidence, judge
from tests.util.support import times


@given(times, st.integers(0, 500))
def test_target_is_the_newest_good_snapshot_and_is_never_evicted(steps, good_until):
    target = choose_target(steps, good_until)
    assert steps[target] == max((step for step in steps if step <= good_until), default=steps[0])
    assert choose_target(steps, good_until, further_back=True) == max(0, target - 1)
    assert choose_eviction(steps, good_until) != target


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=30), st.sampled_from(Trouble))
def test_a_long_calm_ends_probation(gaps, trouble):
    probation, now = Probation(), 0
    probation.record(now, trouble, steps_lost=10)
    for gap in gaps:
        now, before = now + gap, probation.returns
        probation.record(now, trouble, steps_lost=10)
        assert probation.returns == (before + 1 if gap <= (300 if trouble is Trouble.DIVERGENCE else 60) else 0)


def concerns(losses):
    trend, found = LossTrend(), []
    for step, loss in enumerate(losses, 1):
        found.append(trend.observe(loss, 1.0))
        if step % 25 == 0:
            trend.close_block()
    return found


@given(st.lists(st.floats(-1e6, 1e6).filter(lambda x: abs(x) > 1e-6), min_size=1, max_size=120), st.integers(-40, 40))
def test_concern_does_not_depend_on_the_unit_of_the_loss(losses, power):
    assert concerns(losses) == concerns([loss * 2.0**power for loss in losses])


@given(st.lists(st.floats(1, 5), min_size=1, max_size=200), st.sampled_from([1, -1]))
def test_bounded_noise_raises_no_concern(losses, sign):
    assert not any(concerns([sign * loss for loss in losses]))


@given(st.floats(1.01, 10), st.integers(0, 100))
def test_any_lasting_climb_is_noticed_before_it_reaches_100x(ratio, calm_steps):
    climb = [ratio**step for step in range(math.ceil(math.log(100, ratio)) + 3)]
    assert sum(concerns([1.0] * calm_steps + climb)) >= 3


@given(st.floats(20, 1e9), st.integers(1, 100))
def test_a_new_level_becomes_the_norm(level, before):
    found = concerns([1.0] * before + [level] * 200)
    assert sum(map(bool, found)) <= 6 and not any(found[before + 50 :])


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=9), st.floats(0, 0.01))
def test_a_tensor_leaving_zero_is_not_growth(sizes, small):
    before = {str(index): size for index, size in enumerate(sizes)}
    assert Growth({**before, "bias": 0.0}, {**before, "bias": small}).factor <= 1


sizes = st.sampled_from([0.0, 0.005, 0.1, 1.0, 20.0])


@given(st.lists(st.tuples(sizes, sizes, st.lists(st.integers(0, 500), max_size=4)), max_size=8))
def test_counting_from_an_ordinary_size_never_adds_to_the_growth(tensors):
    before, now, shapes = ({str(index): tensor[part] for index, tensor in enumerate(tensors)} for part in range(3))
    ordinary = at_least_ordinary(before, {name: [shape] for name, shape in shapes.items()})
    assert Growth(ordinary, now).factor <= Growth(before, now).factor


LOUD = {"broken", "runaway", "interrupted", "bad_batch", "long_run", "worse"}
flags = {field.name: st.booleans() for field in fields(Evidence) if field.type is bool}
counts = {name: st.integers(0, 2) for name in ("blocks_up", "dead_for", "precedents")}
numbers = {"growth": st.floats(1, 100), "faded_by": st.floats(0, 2), "age": st.integers(0, 100), **counts}
quiet = st.builds(Evidence, **numbers, **{name: flag for name, flag in flags.items() if name not in LOUD})
untried = quiet.map(lambda evidence: replace(evidence, untried=True))
anything = st.builds(Evidence, high_for=st.integers(0, 2), **numbers, **flags)


@given(untried)
def test_without_lower_lr_quiet_signs_lead_to_an_alert_at_most(evidence):
    assert judge(replace(evidence, may_cut=False))[0] in (Action.LEAVE, Action.ALERT, Action.GIVE_UP)


@given(untried, st.sampled_from(["new_data", "moving_target"]))
def test_no_learning_rate_is_blamed_for_what_the_data_does(evidence, cause):
    assert judge(replace(evidence, **{cause: True}))[0] is Action.LEAVE


@given(untried)
def test_proven_learning_rate_is_cut_blindly_only_for_a_collapse(evidence):
    assert judge(replace(evidence, lr_proven=True)) != (Action.CUT, "divergence")


@given(quiet)
def test_quiet_signs_that_trials_can_test_lead_to_nothing_else(evidence):
    assert judge(replace(evidence, untried=False))[0] in (Action.LEAVE, Action.TRIAL)


@given(anything)
def test_broken_state_always_goes_back(evidence):
    assert judge(replace(evidence, broken=True))[1] == "nonfinite_state"


@given(anything)
def test_batch_is_replayed_only_once(evidence):
    assert judge(replace(evidence, replayed=True))[0] is not Action.REPLAY


@given(st.integers(1, 100), st.floats(1, 2.9))
def test_high_loss_alone_is_left(steps, growth):
    assert judge(Evidence("", high_for=steps, growth=growth, may_cut=True))[0] is Action.LEAVE
