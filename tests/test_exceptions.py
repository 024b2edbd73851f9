"""An exception is survived if non-finite values caused it, or its type is listed. Any other is the user's to see."""

import math
import traceback

import numpy as np
import pytest
import torch
from torch import nn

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


class OwnError(Exception):
    pass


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


def running(action):
    class Checked(Net):
        def loss(self, prediction, target):
            action(prediction, target)
            return super().loss(prediction, target)

    return Checked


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
    class Reading(running(lambda prediction, target: own_check(prediction))):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("late", outputs["prediction"].mean(), on_epoch=True)

    assert_as_if_unseen(Reading, spoiled(batches(6), [3]), [3])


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


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("first", [0, 3])
@pytest.mark.parametrize("missing_labels", [(), range(6)], ids=["finite", "missing labels"])
def test_detached_loss_is_a_real_bug(missing_labels, first, replay):
    class Detaching(Net):
        def training_step(self, batch, batch_idx):
            x, y = batch
            known = ~y.isnan()
            loss = self.loss(self.net(x).squeeze(1)[known], y[known])
            assert loss.isfinite()
            return loss.detach() if batch_idx >= first else loss

    callback, incidents = guard(replay=replay)
    with pytest.raises(RuntimeError, match="does not require grad") as caught:
        fit(Detaching(), spoiled(batches(6), missing_labels, part=1), callback)
    assert not incidents and caught.value.__notes__[0].startswith(f"Raised in batch {first} ")


@pytest.mark.parametrize(
    ("text", "shown"), [("Bad values:\ntensor([nan,\n        1.])\n", ": Bad values: tensor([nan, 1.])."), ("", ".")]
)
def test_text_of_an_exception_stays_on_the_first_line(text, shown):
    def check(prediction, target):
        if target.isnan().any():
            raise OwnError(text)

    [incident] = assert_as_if_unseen(running(check), spoiled(batches(4), [2], part=1), [2])
    assert f"The step raised OwnError{shown} At the time" in incident.message.splitlines()[0]


def masked_attention_then_bug(prediction):
    scores = torch.outer(prediction, prediction).masked_fill(torch.ones(16, 16).triu(1).bool(), -math.inf)
    best = math.inf
    raise ValueError(f"no layer for {scores.softmax(-1).shape}, {best}")


def say_nan(prediction):
    raise ValueError("NaN policy 'infinite' is unknown")


BUGS = {
    "key": (KeyError, lambda prediction: {}["label"]),
    "shape": (RuntimeError, lambda prediction: prediction @ torch.ones(3)),
    "index": (IndexError, lambda prediction: prediction[99]),
    "own": (OwnError, lambda prediction: (_ for _ in ()).throw(OwnError())),
    "beside a mask": (ValueError, masked_attention_then_bug),
    "worded like a NaN": (ValueError, say_nan),
}


@pytest.mark.parametrize("name", BUGS)
def test_real_bug_raises_and_names_the_batch(name):
    kind, bug = BUGS[name]
    module = running(lambda prediction, target: target[3] == 7 and bug(prediction))
    callback, incidents = guard()
    with pytest.raises(kind) as caught:
        fit(module(), spoiled(batches(6), [4], 7.0, part=1), callback)
    assert type(caught.value) is kind and not incidents
    assert caught.value.__notes__ == [
        "Raised in batch 4 of epoch 0: dataset item 4; batch[0]: (16, 8), batch[1]: (16,)"
    ]
    assert "loss" in [frame.name for frame in traceback.extract_tb(caught.value.__traceback__)]


@pytest.mark.parametrize(
    ("kind", "bug"), [BUGS["key"], (RuntimeError, lambda prediction: prediction + torch.ones(3))], ids=["key", "shape"]
)
def test_real_bug_on_a_batch_that_also_holds_nan(kind, bug):
    module = running(lambda prediction, target: target.isnan().any() and bug(prediction))
    with pytest.raises(kind):
        fit(module(), spoiled(batches(6), [4], part=1), guard()[0])


def test_real_bug_where_nan_marks_missing_labels():
    class Sparse(Net):
        def training_step(self, batch, batch_idx):
            x, y = batch
            loss = self.loss(self.net(x).squeeze(1), y.nan_to_num())
            if batch_idx == 4:
                raise ValueError("a bug")
            return loss

    with pytest.raises(ValueError, match="a bug"):
        fit(Sparse(), spoiled(batches(6), range(6), part=1), guard()[0])


@pytest.mark.parametrize("listed", [AssertionError, "AssertionError", "builtins.AssertionError", Exception])
def test_listed_type_is_skipped(listed):
    def box_check(prediction, target):
        torch._assert(target[3] != 0, "All bounding boxes should have positive height and width.")

    data = spoiled(batches(6), [2], 0.0, part=1)
    [incident] = assert_as_if_unseen(running(box_check), data, [2], skip_exceptions=[listed])
    assert incident.kind == "listed_exception" and "positive height" in incident.message


def unpacks(prediction, stats):
    _first, _second = prediction


def refuses(prediction, stats):
    if len(prediction) == 16:
        raise ValueError(f"cannot plot {stats}")


def refuses_a_shape(prediction, stats):
    count = len(stats["per_class"])
    assert stats["per_class"].shape == (3,) or count == 3


def refuses_a_mean(prediction, stats):
    if stats["per_class"].nanmean() < 0.9:
        raise ValueError("too inaccurate")


def reads_then_refuses(prediction, stats):
    shown = [stats["per_class"][1].item(), stats["per_class"].detach()]
    if len(prediction) == 16:
        raise ValueError(shown)


def checks_then_refuses(prediction, stats):
    if not stats["per_class"].isnan().all():
        refuses(prediction, stats)


def checks_then_unpacks(prediction, stats):
    if not stats["per_class"].isnan().all():
        _first, _second = prediction


def fails_on_another_item(prediction, stats):
    return stats["per_class"].sum(), int(stats["name"])


BUGS_BESIDE_A_NAN = {
    unpacks: ValueError,
    refuses: ValueError,
    refuses_a_shape: AssertionError,
    refuses_a_mean: ValueError,
    reads_then_refuses: ValueError,
    checks_then_refuses: ValueError,
    checks_then_unpacks: ValueError,
    fails_on_another_item: ValueError,
}


def class_statistics():
    return {"per_class": torch.tensor([1.0, 0.0]) / torch.tensor([2.0, 0.0]), "name": "accuracy"}


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("bug", BUGS_BESIDE_A_NAN)
def test_real_bug_beside_a_nan_that_it_does_not_use(bug, replay):
    class Scoring(Net):
        def loss(self, prediction, target):
            stats = class_statistics()
            self.log("accuracy", stats["per_class"].nanmean())
            if target[3] == 7:
                bug(prediction, stats)
            return super().loss(prediction, target)

    callback, incidents = guard(replay=replay)
    with pytest.raises(BUGS_BESIDE_A_NAN[bug]):
        fit(Scoring(), spoiled(batches(4), [2], 7.0, part=1), callback)
    assert not incidents


@pytest.mark.parametrize("hook", ["on_before_backward", "on_after_backward", "on a tensor"])
def test_real_bug_in_backward_after_the_forward_pass_read_a_nan(hook):
    class Scoring(Net):
        def training_step(self, batch, batch_idx):
            self.rare_class_accuracy = class_statistics()["per_class"][1].item()
            outputs = super().training_step(batch, batch_idx)
            if hook == "on a tensor":
                outputs["loss"].register_hook(self.bug)
            return outputs

        def bug(self, *_):
            if self.global_step == 2:
                int("accuracy")

    setattr(Scoring, hook, Scoring.bug)
    with pytest.raises(ValueError, match="invalid literal"):
        fit(Scoring(), batches(4), guard()[0])


def test_real_bug_in_a_manual_backward_after_the_loss_read_a_nan():
    class Scoring(TwoPlayers):
        def score(self, batch):
            self.rare_class_accuracy = class_statistics()["per_class"][1].item()
            return self.second(batch[0]).square().mean()

        def training_step(self, batch, batch_idx):
            loss = self.score(batch)
            self.manual_backward(loss)
            self.optimizers()[1].step()

        def on_after_backward(self):
            if self.global_step == 2:
                int("accuracy")

    with pytest.raises(ValueError, match="invalid literal"):
        fit(Scoring(), batches(4), guard()[0])


def test_logging_a_vector_is_a_real_bug_even_if_it_holds_nan():
    class Logging(Net):
        def loss(self, prediction, target):
            per_class = class_statistics()["per_class"]
            self.log("accuracy", per_class if target[3] == 7 else per_class.nanmean())
            return super().loss(prediction, target)

    with pytest.raises(ValueError, match="single element"):
        fit(Logging(), spoiled(batches(4), [2], 7.0, part=1), guard()[0])


def test_hook_of_a_bad_batch_is_excused_only_for_values_that_it_uses():
    class Hooked(Net):
        bug = False

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if self.bug and batch_idx == 2:
                unpacks(batch[1], outputs)
            int(outputs["loss"].item())

    assert_as_if_unseen(Hooked, data := spoiled(batches(4), [2]), [2])
    Hooked.bug = True
    with pytest.raises(ValueError, match="too many values"):
        fit(Hooked(), data, guard()[0])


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


def test_batch_that_cannot_be_described_leaves_the_error_alone():
    class Name(str):
        def __getitem__(self, key):
            raise LookupError("no slicing")

    class Failing(Net):
        def training_step(self, batch, batch_idx):
            raise ZeroDivisionError("a bug")

    with pytest.raises(ZeroDivisionError, match="a bug") as caught:
        fit(Failing(), [{"file": Name("a.wav")}], guard()[0])
    assert caught.value.__notes__ == ["Raised in batch 0 of epoch 0: dataset item 0"]
