"""Pieces make the update that the whole batch would have made."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lightning_stability import NaNRollback, Stabilizer
from tests.helpers import actions, adamw, assert_identical, by_sample, fit, fp16, outcome, without
from tests.memory.micro_batches.support import (
    Cramped,
    Hooks,
    assert_as_with_room,
    assert_near,
    contrastive,
    exhaust,
    masked_error,
    mean_error,
    result,
    sequences,
    summed_error,
    token_entropy,
)
from tests.memory.support import monitor, only

both_passes = pytest.mark.parametrize("where", ["forward", "backward"])


class Uncounted(Cramped):
    """What it counts is not kept, since single rows cannot show how a count adds up."""

    def training_step(self, batch, batch_idx):
        try:
            return super().training_step(batch, batch_idx)
        finally:
            self.rows_seen.zero_()
            self.seen.clear()


@pytest.mark.parametrize(
    ("where", "accumulate", "count", "failures"),
    [("forward", 1, 150, 5), ("forward", 3, 36, 3), ("backward", 1, 36, 3), ("backward", 3, 36, 3)],
)
def test_no_batch_fits_whole(where, accumulate, count, failures):
    make, options = partial(Cramped, where=where), lambda: {"accumulate_grad_batches": accumulate}
    module, incidents = assert_as_with_room(make, 20, sequences(count, rows=13), options=options)
    assert actions(incidents) == ["split"]
    assert len(module.failures) <= failures
    assert sum(module.seen) == count * 13


@both_passes
@pytest.mark.parametrize("loss", [mean_error, summed_error, token_entropy, masked_error])
def test_each_way_to_reduce_a_loss(loss, where):
    make = partial(Cramped, where=where, loss=loss)
    _, incidents = assert_as_with_room(make, 60, sequences(15, long=[*range(1, 15, 2), 2, 8, 14]))
    assert actions(incidents) == ["split"]


@pytest.mark.parametrize("loss", [token_entropy, masked_error])
def test_pieces_with_nothing_to_average(loss):
    data = sequences(12)
    for _, target in data:
        target[3:9] = 0
    assert actions(assert_as_with_room(partial(Cramped, loss=loss), 12, data)[1]) == ["split"]


@pytest.mark.parametrize(
    "loss",
    [token_entropy, mean_error, lambda module, output, target: (0.01 * (output[..., 0] - target).square()).sum()],
    ids=["tokens", "mean", "sum"],
)
def test_only_single_rows_fit_so_that_nothing_can_be_measured(loss):
    callback, data = monitor()[0], by_sample(sequences(8, rows=5))
    cramped, roomy = result(fit(Uncounted(4, loss=loss), data, callback)), result(fit(Uncounted(loss=loss), data))
    del cramped["metrics"]["largest"], roomy["metrics"]["largest"]  # nothing says that it is a maximum
    assert_near(cramped, roomy)


def divided_in_place(module, output, target):
    loss = ((output[..., 0] - target).square() * (target > 2)).sum()
    loss /= (target > 2).sum()
    return loss


def clamped(module, output, target):
    return ((output[..., 0] - target).square() * (target > 2)).sum() / (target > 2).sum().clamp(min=1)


@pytest.mark.parametrize("room", [4, 8], ids=["single rows", "pairs"])
@pytest.mark.parametrize("loss", [divided_in_place, clamped])
def test_other_ways_to_divide(loss, room):
    (callback, incidents), data = monitor(), by_sample(sequences(8))
    cramped = fit(Uncounted(room, loss=loss), data, callback)
    assert_near(result(cramped)["model"], result(fit(Uncounted(loss=loss), data))["model"])
    assert actions(incidents) == ["split"]


def test_a_guess_that_may_be_wrong_is_an_alert():
    callback, incidents = monitor()
    fit(Uncounted(4, loss=summed_error), by_sample(sequences(3)), callback)
    assert actions(incidents) == ["split", "alert"] and "could not be measured" in incidents[1].message


def test_a_compiled_mean_over_tokens():
    compiled = torch.compile(lambda output, target: token_entropy(None, output, target), backend="eager")
    assert_as_with_room(partial(Cramped, loss=lambda _, *args: compiled(*args)), 20, sequences(8))


def test_a_module_that_is_compiled_whole():
    class Plain(Cramped):
        def training_step(self, batch, batch_idx):
            output = self.head(self.body(batch[0]))
            if self.room is not None and len(output) > self.room:
                output = output + torch.rand(2**46)[:1]  # the compiler drops an allocation that nothing uses
            return token_entropy(self, output, batch[1])

    _, incidents = assert_as_with_room(lambda room: torch.compile(Plain(room), backend="aot_eager"), 4, sequences(5))
    assert actions(incidents) == ["split"]


def test_a_count_that_is_zero_while_it_is_measured():
    class Counting(Cramped):
        def training_step(self, batch, batch_idx):
            self.log("rare", float(len(batch[0]) * (batch_idx == 4)), on_step=False, on_epoch=True, reduce_fx="sum")
            return super().training_step(batch, batch_idx)

    assert_as_with_room(Counting, 20, sequences(5))


def test_class_weights():
    def weighted(module, output, target):
        return functional.cross_entropy(output.flatten(0, 1), target.flatten(), weight=torch.arange(1.0, 6))

    assert actions(assert_as_with_room(partial(Cramped, loss=weighted), 20, sequences(12))[1]) == ["split"]


@both_passes
@pytest.mark.parametrize("first_long", [4, 5, 7])
def test_in_each_place_of_an_accumulation_window(where, first_long):
    make, options = partial(Cramped, where=where), lambda: {"accumulate_grad_batches": 4}
    assert_as_with_room(make, 100, sequences(16, long=[first_long, 9, 10]), options=options)


@both_passes
@pytest.mark.parametrize("accumulate", [1, 2])
def test_under_a_grad_scaler(where, accumulate):
    """Autocast is left off, so that rounding does not hide a wrong scale."""

    def options():
        [plugin] = fp16(init_scale=1024.0, growth_interval=5)
        plugin.forward_context = partial(torch.autocast, "cpu", enabled=False)
        return {"plugins": [plugin], "accumulate_grad_batches": accumulate}

    assert_as_with_room(partial(Cramped, where=where), 20, sequences(40), options=options)


@both_passes
@pytest.mark.parametrize("options", [lambda: {"plugins": fp16(init_scale=256.0)}, lambda: {"precision": "bf16-mixed"}])
@pytest.mark.parametrize("others", [list, lambda: [NaNRollback(salvage=True)]], ids=["alone", "while salvaging"])
def test_under_autocast(where, options, others):
    make = partial(Cramped, where=where, loss=token_entropy)
    _, incidents = assert_as_with_room(make, 20, sequences(20), *others(), options=options, tolerance=1e-2)
    assert actions(incidents) == ["split"]


@both_passes
def test_hooks_see_one_batch_as_it_would_have_been(where):
    cramped, roomy, data = Hooks(), Hooks(), sequences(8, long=[2, 5])
    fit(Cramped(100, where), data, monitor()[0], cramped)
    fit(Cramped(), data, roomy)
    assert cramped.calls == pytest.approx(roomy.calls, rel=1e-5)
    assert_near(cramped.ends, roomy.ends)


@both_passes
def test_hooks_on_parameters_run_once(where):
    def make(room):
        module = Cramped(room, where)
        module.body[0].weight.register_hook(lambda gradient: 0.5 * gradient)
        module.head.weight.register_hook(lambda gradient: 2 * gradient)
        return module

    assert_as_with_room(make, 20, sequences(12), options=lambda: {"accumulate_grad_batches": 2})


def test_what_a_hook_has_logged_stays():
    class Early(Cramped):
        def on_train_batch_start(self, batch, batch_idx):
            self.log("index", float(batch_idx), on_epoch=True)

    assert_as_with_room(Early, 20, sequences(12))


class Checkpointed(Cramped):
    def forward(self, x):
        hidden = checkpoint(self.body, x.clone().requires_grad_(), use_reentrant=True)
        if hidden.requires_grad and not self.fits(x):
            hidden.register_hook(exhaust)
        return self.head(hidden)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_checkpointing():
    make = partial(Checkpointed, where="backward")
    assert_as_with_room(make, 100, sequences(8, long=[1, 2]), options=lambda: {"accumulate_grad_batches": 2})


def test_a_window_is_skipped_aloud_if_a_gradient_may_be_half_written():
    class Shared(Cramped):
        def forward(self, x):
            first = checkpoint(self.body, x.clone().requires_grad_(), use_reentrant=True)
            if first.requires_grad and not self.fits(x):
                first.register_hook(exhaust)
            return self.head(checkpoint(self.body, first[..., :8], use_reentrant=True))

    (callback, incidents), data = monitor(), sequences(6, long=[3])
    cramped = fit(Shared(100, "backward"), data, callback, accumulate_grad_batches=2)
    assert_identical(result(cramped), result(fit(Shared(), without(data, [2, 3]), accumulate_grad_batches=2)))
    assert only(incidents).action == "skip" and "not certain which gradients" in incidents[0].message


def test_sparse_gradients_and_an_unused_layer():
    class Embedded(Cramped):
        def __init__(self, room):
            super().__init__(room, optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.05))
            self.table, self.spare = nn.Embedding(8, 8, sparse=True), nn.Linear(2, 2)

        def forward(self, x):
            return super().forward(self.table(x.argmax(-1)))

    module, _ = assert_as_with_room(Embedded, 20, sequences(12), options=lambda: {"accumulate_grad_batches": 2})
    assert module.spare.weight.grad is None


def test_a_loss_with_a_backward_pass_of_its_own():
    def penalised(module, output, target):
        [slope] = torch.autograd.grad(output[..., 0].sum(), output, create_graph=True)
        return summed_error(module, output, target) + 0.01 * (slope * output).square().sum()

    assert_as_with_room(partial(Cramped, loss=penalised), 20, sequences(12))


def test_a_compiled_submodule():
    def make(room):
        module = Cramped(room, loss=token_entropy)
        module.body.compile(backend="aot_eager")
        return module

    assert_as_with_room(make, 20, sequences(6))


def test_lbfgs():
    make = partial(Cramped, optimizer=lambda parameters: torch.optim.LBFGS(parameters, lr=0.1, max_iter=3))
    cramped = fit(make(20), sequences(6), monitor()[0])
    weights = [list(trainer.lightning_module.parameters()) for trainer in (cramped, fit(make(), sequences(6)))]
    assert_near(*weights, 1e-3)


def test_a_run_with_room_is_untouched():
    make, data = partial(Cramped, norm=True, optimizer=adamw()), sequences(12, long=[3])
    guarded = fit(make(), data, Stabilizer(clipping=False), val=data[:3], accumulate_grad_batches=2)
    assert_identical(outcome(guarded), outcome(fit(make(), data, val=data[:3], accumulate_grad_batches=2)))


def dice(module, output, target):
    predicted, wanted = output[..., 0].sigmoid(), target > 0
    return 1 - 2 * (predicted * wanted).sum() / (predicted.sum() + wanted.sum())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"loss": contrastive}, "neither the mean nor the sum"),
        ({"loss": dice}, "neither"),
        ({"norm": True}, "BatchNorm"),
    ],
)
def test_it_says_once_that_pieces_change_the_result(options, words):
    callback, incidents = monitor()
    trainer = fit(Cramped(24, **options), by_sample(sequences(20)), callback)
    assert [(each.kind, each.action) for each in incidents] == [("out_of_memory", "split"), ("inexact_pieces", "alert")]
    assert words in incidents[1].message
    assert trainer.callback_metrics["rows"] == 20 * 12


@pytest.mark.parametrize(("reduce", "rows"), [(torch.mean, 1), (torch.sum, 12 * 4)], ids=["mean", "sum"])
@pytest.mark.parametrize("seed", range(3))
def test_a_random_loss_is_neither_misjudged_nor_complained_of(reduce, rows, seed):
    def noisy(module, output, target):
        return 1e-3 * reduce((1 + torch.randn_like(output[..., 0])).square() + 0 * output[..., 0])

    (callback, incidents), hooks, module = monitor(), Hooks(), Cramped(24, loss=noisy)
    torch.manual_seed(seed)
    fit(module, by_sample(sequences(30)), callback, hooks)
    assert actions(incidents) == ["split"]
    losses = torch.stack([outputs["loss"] for outputs, _, _ in hooks.ends])
    assert float(losses.mean()) == pytest.approx(2e-3 * rows, rel=0.15)


def test_batch_norm_on_pieces_of_one_row():
    callback, incidents = monitor()
    trainer = fit(Uncounted(1, norm=True), by_sample(sequences(4, rows=4, length=1)), callback)
    assert actions(incidents) == ["split", "alert"]
    assert trainer.callback_metrics["rows"] == 16 and trainer.lightning_module.norm.training


@pytest.mark.parametrize("rare", [None, 8])
def test_a_term_that_was_zero_when_it_was_measured(rare):
    """A mean over rare labels goes by another count than the rest of the loss, in the one batch that has some."""

    def with_rare_labels(module, output, target):
        mask = target == 7
        return output.square().mean() + (output[..., 0].exp() * mask).sum() / mask.sum().clamp(min=1)

    (callback, incidents), data = monitor(), sequences(10)
    if rare:
        data[rare][1][:2] = 7
    fit(Cramped(20, loss=with_rare_labels), data, callback)
    assert [each.step for each in incidents if each.kind == "inexact_pieces"] == ([rare] if rare else [])
