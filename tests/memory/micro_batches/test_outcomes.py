"""What is said about micro-batches, what is learned from them, and what happens where they do not help."""

import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import default_collate

from lightning_stability import NaNRollback, StabilityError, Stabilizer
from tests.helpers import NAN, actions, assert_identical, by_sample, fit, logged, outcome, read_incidents, sgd, without
from tests.memory.micro_batches.support import (
    Cramped,
    assert_as_with_room,
    assert_near,
    clips,
    exhaust,
    mean_error,
    pad,
    result,
    sequences,
)
from tests.memory.support import monitor, only
from tests.salvage.support import read_list

both_passes = pytest.mark.parametrize("where", ["forward", "backward"])


def weights(trainer):
    return list(trainer.lightning_module.parameters())


def test_the_first_split_is_an_incident_and_later_ones_are_counted(caplog):
    (callback, incidents), logger = monitor(), CSVLogger(".")
    options = {"logger": logger, "log_every_n_steps": 1, "accumulate_grad_batches": 2}
    with caplog.at_level("INFO"):
        fit(Cramped(100), sequences(12, long=[2, 5, 9]), callback, **options)
    incident = only(incidents)
    assert (incident.step, incident.kind, incident.action) == (1, "out_of_memory", "split")
    for words in (
        "batch 2 of epoch 0",
        "(12, 24, 8)",
        "3 micro-batches of up to 4 rows",
        "batch_size=4 with accumulate_grad",
    ):
        assert words in incident.message
    assert (incident.details["suggested_batch_size"], incident.details["suggested_accumulate_grad_batches"]) == (4, 6)
    assert logged(logger, "splits")[-1] == 3 and len(read_incidents(logger.log_dir)) == 1
    assert "Batches that were run in micro-batches: 3" in caplog.text


@both_passes
def test_batches_are_whole_again_when_there_is_room(where):
    def room(module):
        return 20 if module.global_step < 5 else None

    module = Cramped(room, where)
    forward, rows = module.forward, {}
    module.forward = lambda x: rows.update({module.global_step: len(x)}) or forward(x)
    fit(module, sequences(20), monitor()[0])
    assert rows[5] < 12 and [rows[step] for step in range(14, 20)] == [12] * 6


def test_a_resumed_run_knows_what_fits():
    fit(Cramped(20), sequences(12), monitor()[0]).save_checkpoint("last.ckpt")
    (callback, incidents), module = monitor(), Cramped(20)
    fit(module, sequences(12), callback, ckpt_path="last.ckpt", max_epochs=2)
    assert not module.failures and "An earlier run has shown" in only(incidents).message


def test_turned_off_the_batch_is_skipped():
    (callback, incidents), data = monitor(split_batches=False), sequences(6, long=[2])
    assert_identical(result(fit(Cramped(60), data, callback)), result(fit(Cramped(), without(data, [2]))))
    assert actions(incidents) == ["skip"] and "micro-batches" not in incidents[0].message
    with pytest.raises(RuntimeError, match="allocate"):
        fit(Cramped(60), data[:2], monitor(split_batches=False)[0], val=data)


@both_passes
def test_a_row_that_cannot_fit_costs_that_row(where):
    (callback, incidents), loader = monitor(), clips(32, long=[11])
    cramped = fit(Cramped(100, where), loader, callback)
    kept = [pad(without(loader.dataset[at : at + 8], [11 - at])) for at in range(0, 32, 8)]
    assert_near(weights(cramped), weights(fit(Cramped(), kept)))
    assert actions(incidents) == ["split", "salvage"] and "row 3 of batch 1" in incidents[1].message
    assert read_list() == {11: (1, "it does not fit in memory, even alone")}


def test_a_batch_of_one_such_row_is_skipped_and_listed():
    callback, incidents = monitor()
    fit(Cramped(100), clips(6, long=[4], batch_size=1), callback)
    assert actions(incidents) == ["skip"] and list(read_list()) == [4]


def test_such_rows_count_against_the_budget():
    with pytest.raises(StabilityError, match=r"(?s)More than 2 of the last 100.*crop or drop"):
        fit(Cramped(100), clips(64, long=range(9, 64, 8)), monitor(max_oom_skips=2)[0])
    assert list(read_list()) == [9, 17, 25]


def test_a_batch_of_which_no_row_fits_is_skipped():
    (callback, incidents), data = monitor(), sequences(6, long=[2], times=20)
    cramped = fit(Cramped(60), by_sample(data), callback)
    assert_identical(result(cramped), result(fit(Cramped(), without(data, [2]))))
    assert "most of its rows do not fit even alone" in only(incidents).message


def test_pieces_that_keep_shrinking_are_a_sign():
    callback, incidents = monitor()
    fit(Cramped(lambda module: 4 * (20 - module.global_step // 2)), sequences(36, rows=32), callback)
    assert [incident.kind for incident in incidents] == ["out_of_memory", "shrinking_pieces"]


class Writing(Cramped):
    def training_step(self, batch, batch_idx):
        batch[0].mul_(0.5)
        return super().training_step(batch, batch_idx)


@both_passes
def test_a_batch_that_the_step_has_written_to_is_collated_anew(where):
    make = partial(Writing, where=where)
    _, incidents = assert_as_with_room(make, 12, clips(48, collate=default_collate))
    assert actions(incidents) == ["split"]


def test_or_else_the_first_is_skipped_and_later_ones_are_copied():
    callback, incidents = monitor()
    cramped = fit(Writing(20), sequences(6), callback)
    assert_near(result(cramped), result(fit(Writing(), sequences(6)[1:])))
    assert actions(incidents) == ["skip", "split"] and "the step has written to it" in incidents[0].message


class Unpacking(Cramped):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch[:2], batch_idx)


def test_a_batch_that_cannot_be_cut_is_skipped():
    (callback, incidents), data = monitor(), sequences(4, long=[2])
    fit(Unpacking(60), [(*batch, SimpleNamespace(edges=torch.arange(3))) for batch in data], callback)
    assert only(incidents).action == "skip" and "not certain what belongs to each row" in incidents[0].message


def test_a_module_that_needs_whole_batches_has_them_skipped():
    def fixed(module, output, target):
        return mean_error(module, output, target.view(12, output.shape[1]))

    (callback, incidents), data = monitor(), sequences(6, long=[2])
    cramped = fit(Cramped(60, loss=fixed), data, callback)
    assert_identical(result(cramped), result(fit(Cramped(loss=fixed), without(data, [2]))))
    assert only(incidents).action == "skip" and "(at test_outcomes.py:" in incidents[0].message


@pytest.mark.parametrize("step", [0, 4], ids=["after a failure", "as foreseen"])
def test_a_bug_that_only_the_pieces_get_as_far_as_raises(step):
    def buggy(module, output, target):
        return {}["label"] if module.global_step == step else mean_error(module, output, target)

    with pytest.raises(KeyError, match="label"):
        fit(Cramped(20, loss=buggy), sequences(6), Stabilizer())


def test_without_replays_no_step_runs_twice():
    calls, (callback, incidents) = [], monitor()
    module = Cramped(60)
    module.body.register_forward_hook(lambda *_: calls.append(module.global_step))
    fit(module, sequences(4, long=[2]), NaNRollback(replay=False), callback)
    assert actions(incidents) == ["skip"] and len(calls) == 4


class ByHand(Cramped):
    def __init__(self, room):
        super().__init__(room)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx)["loss"])
        self.optimizers().step()


def test_under_manual_optimization_the_batch_is_skipped():
    (callback, incidents), data = monitor(), sequences(6, long=[2])
    assert_identical(result(fit(ByHand(60), data, callback)), result(fit(ByHand(None), without(data, [2]))))
    assert actions(incidents) == ["skip"]


@both_passes
@pytest.mark.parametrize("bad", [0, 3])
def test_a_bad_batch_in_pieces_is_skipped_and_explained(where, bad):
    def rooted(module, output, target):
        return mean_error(module, output, target) + (0 * output[..., 0] + 6 - target).sqrt().mean()

    data, incidents = sequences(6), []
    data[bad][1][7, 1] = 7
    callback = Stabilizer(clipping=False, on_incident=incidents.append)
    cramped = fit(Cramped(20, where, rooted), data, callback)
    assert_near(result(cramped), result(fit(Cramped(None, where, rooted), without(data, [bad]))))
    [skip] = [incident for incident in incidents if incident.action != "split"]
    assert skip.action == "skip" and "sqrt" in skip.message and "for row" not in skip.message  # of a micro-batch


@both_passes
def test_it_is_salvaged_in_pieces_too(where):
    data, (callback, incidents) = sequences(6), monitor()
    data[2][0][7, 1, 1] = NAN
    cramped = fit(Cramped(20, where), by_sample(data), callback, NaNRollback(salvage=True))
    data[2] = tuple(torch.cat([part[:7], part[8:]]) for part in data[2])
    assert_near(result(cramped), result(fit(Cramped(), data)))
    assert actions(incidents) == ["split", "salvage"]


def test_a_divergence_is_mended_as_with_room():
    def run(room):
        incidents, module = [], Cramped(room, optimizer=sgd(30.0))
        trainer = fit(module, sequences(60), Stabilizer(clipping=False, on_incident=incidents.append))
        return outcome(trainer)["rates"], [action for action in actions(incidents) if action != "split"]

    rates, done = run(24)
    assert "rollback" in done and (rates, done) == run(None)


def test_a_hook_that_runs_out_of_memory_is_not_a_reason_to_split():
    class Hungry(Cramped):
        def on_before_backward(self, loss):
            if self.global_step == 2:
                exhaust()

    callback, incidents = monitor()
    fit(Hungry(), sequences(5), callback)
    assert actions(incidents) == ["skip"]


def test_no_piece_holds_on_to_an_earlier_ones_graph():
    class Showing(Cramped):
        def training_step(self, batch, batch_idx):
            alive.append(sum(reference() is not None for reference in saved))
            saved.append(weakref.ref(factor := torch.ones(1)))
            shown = (self.head.bias * factor).sum()
            self.log("shown", shown)
            return super().training_step(batch, batch_idx) | {"shown": [shown]}

    alive, saved = [], []
    fit(Showing(8), sequences(6), monitor()[0])
    assert alive[-6:] == [0] * 6
