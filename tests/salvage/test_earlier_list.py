"""`NaNRollback(bad_samples=...)` leaves out the samples of an earlier run's list, if they are still bad."""

import json
from pathlib import Path

import pytest
from torch.utils.data import DataLoader, IterableDataset, Subset

from lightning_stability import NaNRollback
from tests.distributed.launch import on_ranks
from tests.distributed.support import fit_ddp
from tests.helpers import assert_identical, fit, guard, outcome, sgd
from tests.salvage.records import Killing, Noting, all_but
from tests.salvage.support import Rows, Touchy, assert_close, in_batches, read_list, without_the_bad

LIST = "stability/bad_samples.jsonl"
BAD = {2: OSError("gone"), 21: "nan", 30: "gradient"}
LETHAL = {"index": 13, "cause": "A DataLoader worker is killed by signal SIGKILL each time that it reads this"}


def write(*records, path="list.jsonl", end="\n", encoding="utf-8"):
    usual = {"format": 1, "split": "train", "index": None, "name": None, "cause": "", "certain": True, "count": 2}
    Path(path).write_bytes("".join(json.dumps(usual | each) + end for each in records).encode(encoding))
    return path


@pytest.mark.parametrize("workers", [0, 1])
def test_listed_samples_cost_no_step_and_are_passed_over_after_one_failure(workers):
    fit(Touchy(), in_batches(Rows(40, BAD)), NaNRollback(), max_epochs=2)
    (callback, incidents), rows = guard(bad_samples=Path(LIST)), Rows(40, BAD)
    trainer = fit(Touchy(sgd()), in_batches(Subset(rows, range(1, 33)), num_workers=workers), callback, max_epochs=2)
    plain = fit(Touchy(sgd()), without_the_bad(rows, indices=range(1, 33)), max_epochs=2)
    assert_close(outcome(trainer), outcome(plain))
    assert [each.kind for each in incidents if each.epoch == 1].count("known_bad_sample") >= 2
    assert read_list()[21][0] == read_list()[30][0] == 3


@pytest.mark.parametrize("count", [40, 24], ids=["repaired", "cleaned"])
def test_list_changes_nothing_for_good_data(count):
    callback, incidents = guard(bad_samples=write(*({"index": index} for index in BAD), LETHAL))
    runs = [fit(Touchy(), in_batches(Rows(count)), *each, max_epochs=2) for each in ([callback], [])]
    assert_identical(*map(outcome, runs))
    assert not incidents


def test_reordered_data_loses_only_its_bad_samples():
    callback, rows = NaNRollback(bad_samples=write({"index": 21}, {"index": 30})), Rows(40, {5: "nan", 17: "gradient"})
    trainer = fit(Touchy(sgd()), in_batches(rows), callback, max_epochs=3)
    assert_close(outcome(trainer), outcome(fit(Touchy(sgd()), without_the_bad(rows), max_epochs=3)))


def test_one_failure_in_each_run_may_be_the_same_chance():
    class Reshuffling(Touchy):
        def on_train_epoch_start(self):
            rows.bad = {3 + self.current_epoch: "gradient"}

    (callback, incidents), rows = guard(bad_samples=write({"index": 3, "count": 1})), Rows(16)
    fit(Reshuffling(), in_batches(rows), callback, max_epochs=3)
    assert [each.kind for each in incidents] == ["nonfinite_gradient"] * 3


def test_record_of_a_stream_costs_no_step():
    class Streamed(IterableDataset):
        def __iter__(self):
            return map(rows.__getitem__, range(24))

    rows = Rows(24, {6: "nan"})
    trainer = fit(Touchy(sgd()), in_batches(Streamed()), NaNRollback(bad_samples=write({"name": "utt_0006"})))
    assert_close(outcome(trainer), outcome(fit(Touchy(sgd()), without_the_bad(rows))))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("saved", [{"end": "\r\n\r\n", "encoding": "utf-8-sig"}, {"encoding": "utf-16"}], ids=str)
def test_sample_that_still_kills_never_reaches_the_loader(workers, saved):
    callback, incidents = guard(bad_samples=write(LETHAL, LETHAL | {"index": 14}, **saved))
    fit(module := Noting(), DataLoader(Subset(Killing([13]), range(8, 32)), 4, num_workers=workers), callback)
    assert module.seen == all_but(32, [*range(8), 13])
    assert [each.kind for each in incidents] == ["unreadable_sample"]


def on_a_rank(rank):
    path = write(LETHAL, path=f"{rank}.jsonl")
    fit_ddp(module := Noting(), DataLoader(Killing([13] * rank), 4), NaNRollback(bad_samples=path))
    return module.seen


def test_each_rank_tries_its_own_data():
    assert on_ranks(on_a_rank) == [all_but(32, []), all_but(32, [13])]


def test_only_certain_training_samples_count():
    callback, incidents = guard(bad_samples=write({"index": 4, "certain": False}, {"index": 4, "split": "val"}))
    fit(Touchy(), in_batches(Rows(16, {4: "gradient"})), callback)
    assert [each.action for each in incidents] == ["skip"]


def test_what_is_no_list_is_refused():
    with pytest.raises(FileNotFoundError, match=r"list\.jsonl is no file"):
        fit(Touchy(), in_batches(Rows(8)), NaNRollback(bad_samples="list.jsonl"))
    Path("list.jsonl").write_text("index,name\n3,a.wav\n")
    with pytest.raises(ValueError, match="line 1 is not a sample"):
        fit(Touchy(), in_batches(Rows(8)), NaNRollback(bad_samples="list.jsonl"))
    with pytest.raises(TypeError, match="bad_samples"):
        NaNRollback(bad_samples=[3])
    with pytest.raises(ValueError, match="salvage"):
        NaNRollback(bad_samples="list.jsonl", salvage="never")
