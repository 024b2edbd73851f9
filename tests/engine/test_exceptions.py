"""An exception is survived if non-finite values caused it, or its type is listed."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from tests.engine.support import OwnError, running
from tests.helpers import (
    After,
    Net,
    TwoPlayers,
    actions,
    assert_as_if_unseen,
    batches,
    finite,
    fit,
    guard,
    poison_weight,
    spoiled,
)


def own_check(values):
    if not torch.isfinite(values).all():
        raise OwnError("das Signal ist kaputt")


def bare_assert(values):
    assert values.abs().max() < 1e30


def numpy_check(values):
    np.linalg.lstsq(np.asarray_chkfinite(values.detach().numpy()[:, None]), np.ones(16))


def wrapped(values):
    try:
        own_check(values)
    except OwnError as error:
        raise RuntimeError("step failed") from error


CHECKS = {
    "own type": own_check,
    "bare assert": bare_assert,
    "numpy": numpy_check,
    "wrapped": wrapped,
    "distribution": lambda values: torch.distributions.Normal(values - values, 1.0, validate_args=True),
    "int": lambda values: int(values.sum().item()),
    "cross entropy": lambda values: nn.functional.binary_cross_entropy((values - values).sigmoid(), torch.ones(16)),
    "cholesky": lambda values: torch.linalg.cholesky(torch.diag(1 + values - values)),
    "multinomial": lambda values: torch.multinomial((values - values).exp(), 1, generator=torch.Generator()),
}

# A target of -1000 is finite itself, and each of these makes a non-finite value of it.
SOURCES = {
    "nan": lambda target: (target + 100).sqrt(),
    "inf": lambda target: (-target).exp(),
    "-inf": lambda target: (target + 100).relu().log(),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("check", CHECKS)
def test_raised_because_of_nonfinite_values(check, source):
    module = running(lambda prediction, target: CHECKS[check](SOURCES[source](target)))
    data = spoiled(batches(6), [0, 3], -1000.0, part=1)
    incidents = assert_as_if_unseen(module, data, [0, 3])
    assert [(incident.kind, incident.step) for incident in incidents] == [("numerical_exception", s) for s in (0, 3)]


def test_value_that_never_has_a_name():
    def check(prediction, target):
        if (target + 100).sqrt().sum().isnan():
            raise ValueError("no")

    assert_as_if_unseen(running(check), spoiled(batches(6), [3], -1000.0, part=1), [3])


@pytest.mark.filterwarnings("ignore:Error detected in")
def test_anomaly_mode_raising_in_backward():
    class Rooted(Net):
        def loss(self, prediction, target):
            return (prediction * target).square().sqrt().mean()

    data = spoiled(batches(6), [3], 0.0, part=1)
    assert_as_if_unseen(Rooted, data, [3], lambda: {"detect_anomaly": True})


@pytest.mark.parametrize("bad", [3, 4, 5])
def test_under_accumulation(bad):
    module = running(lambda prediction, target: own_check(prediction))
    assert_as_if_unseen(module, spoiled(batches(9), [bad]), [3, 4, 5], lambda: {"accumulate_grad_batches": 3})


@pytest.mark.parametrize("part", [0, 1])
def test_under_manual_optimization_with_a_toggled_optimizer(part):
    class Checking(TwoPlayers):
        def check(self, loss):
            own_check(loss)

    assert_as_if_unseen(Checking, spoiled(batches(8), [0, 4], part=part), [0, 4], lambda: {"profiler": "simple"})


def test_hooks_that_read_outputs_which_never_came():
    class GradientStats(running(lambda prediction, target: own_check(prediction))):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("late", outputs["prediction"].mean(), on_epoch=True)

    assert_as_if_unseen(GradientStats, spoiled(batches(6), [3]), [3])


def test_exception_caused_by_broken_weights_is_a_rollback():
    callback, incidents = guard()
    module = running(lambda prediction, target: own_check(prediction))()
    fit(module, batches(12), callback, After([6], poison_weight))
    assert actions(incidents) == ["rollback"] and finite(module.state_dict())


GIVING_UP = {
    "on the loss": lambda errors: not torch.isfinite(errors.sum()),
    "in Python": lambda errors: not math.isfinite(errors.detach().sum().item()),
    "on all errors": lambda errors: not errors.isfinite().all(),
}


def replacing_its_loss(gives_up=GIVING_UP["on the loss"], source=lambda target: target):
    class Replacing(Net):
        """As pytorch-forecasting's models do."""

        def loss(self, prediction, target):
            errors = (prediction - source(target)).square()
            return torch.tensor(1e9) if gives_up(errors) else errors.mean()

    return Replacing


@pytest.mark.parametrize("source", ["nan", "-inf"])
@pytest.mark.parametrize("check", GIVING_UP)
def test_constant_in_place_of_a_nonfinite_loss(check, source):
    module = replacing_its_loss(GIVING_UP[check], SOURCES[source])
    incidents = assert_as_if_unseen(module, spoiled(batches(6), [0, 3], -1000.0, part=1), [0, 3])
    assert [(incident.kind, incident.step) for incident in incidents] == [("numerical_exception", s) for s in (0, 3)]
    assert "the loss was a constant" in incidents[0].message


@pytest.mark.parametrize("replay", [True, False])
def test_constant_loss_on_a_nonfinite_input(replay):
    [incident] = assert_as_if_unseen(replacing_its_loss(), spoiled(batches(6), [3]), [3], replay=replay)
    assert "cause: batch[0] held non-finite values, for row 0" in incident.message


def test_constant_loss_from_broken_weights_is_a_rollback():
    callback, incidents = guard()
    fit(module := replacing_its_loss()(), batches(12), callback, After([6], poison_weight))
    assert actions(incidents) == ["rollback"] and finite(module.state_dict())


@pytest.mark.parametrize(
    ("text", "shown"), [("Bad values:\ntensor([nan,\n        1.])\n", ": Bad values: <hidden>."), ("", ".")]
)
def test_text_of_an_exception_stays_on_the_first_line(text, shown):
    def check(prediction, target):
        if target.isnan().any():
            raise OwnError(text)

    [incident] = assert_as_if_unseen(running(check), spoiled(batches(4), [2], part=1), [2])
    assert f"The step raised OwnError{shown} At the time" in incident.message.splitlines()[0]


@pytest.mark.parametrize("listed", [AssertionError, "AssertionError", "builtins.AssertionError", Exception])
def test_listed_type_is_skipped(listed):
    def box_check(prediction, target):
        torch._assert(target[3] != 0, "All bounding boxes should have positive height and width.")

    data = spoiled(batches(6), [2], 0.0, part=1)
    [incident] = assert_as_if_unseen(running(box_check), data, [2], skip_exceptions=[listed])
    assert incident.kind == "listed_exception" and "positive height" in incident.message


def by_flag(values):
    finite = values.isfinite().all()
    broken = not finite
    if broken:
        raise OwnError


def by_list(values):
    broken = []
    for name, part in {"values": values, "ones": torch.ones(1)}.items():
        if part.isnan().any() or values.isinf().any():
            broken.append(name)
    assert not broken


def by_early_return(values):
    if values.isfinite().all():
        return
    raise OwnError


def fail(message):
    raise OwnError(message)


def require(ok):
    if not ok:
        raise OwnError


def by_failing_helper(values):
    if not values.isfinite().all():
        fail("no")


def by_requiring_helper(values):
    ok = values.isfinite().all()
    require(ok)


def by_number(values):
    total = values.sum().item()
    if not math.isfinite(total):
        raise OwnError


def in_a_handler(values):
    try:
        int(values.sum().item())
    except (ValueError, OverflowError):
        raise OwnError from None


def without_source():
    exec("def check(values):\n    if not values.isfinite().all():\n        raise ValueError", names := {})
    return names["check"]


INDIRECT_CHECKS = [
    *(by_flag, by_list, by_early_return, by_failing_helper, by_requiring_helper, by_number, in_a_handler),
    pytest.param(without_source(), id="without source"),
]


@pytest.mark.parametrize("check", [*INDIRECT_CHECKS, *(pytest.param(CHECKS[name], id=name) for name in CHECKS)])
def test_nan_that_the_failing_code_used_needs_no_replay(check):
    module = running(lambda prediction, target: check(SOURCES["nan"](target)))
    [incident] = assert_as_if_unseen(module, spoiled(batches(3), [1], -1000.0, part=1), [1], replay=False)
    assert "() held non-finite values" in incident.message


@pytest.mark.parametrize("check", INDIRECT_CHECKS)
def test_infinity_behind_an_indirect_check(check):
    module = running(lambda prediction, target: check(SOURCES["inf"](target)))
    assert_as_if_unseen(module, spoiled(batches(3), [1], -1000.0, part=1), [1])
