"""Samples that keep failing are passed over, and those that do well again come back."""

import random
from collections import Counter

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DistributedSampler, default_collate

from tests.distributed.launch import on_ranks
from tests.distributed.support import fit_ddp
from tests.helpers import fit
from tests.salvage.support import Rows, Touchy, in_batches, read_list, salvaging


class Seeing(Touchy):
    def __init__(self):
        super().__init__()
        self.bad_by_epoch = Counter()

    def on_train_batch_start(self, batch, batch_idx):
        self.bad_by_epoch[self.current_epoch] += int((batch[1] > 100).sum())


@pytest.mark.parametrize("workers", [0, 2])
def test_sample_that_has_failed_twice_is_not_given_again_but_once_after_a_resume(workers):
    def loader():
        return in_batches(Rows(80, dict.fromkeys([0, 33, 70], "gradient")), shuffle=True, num_workers=workers)

    module, saver = Seeing(), ModelCheckpoint(".", "saved")
    fit(module, loader(), salvaging()[0], saver, max_epochs=3, enable_checkpointing=True)
    assert module.bad_by_epoch == {0: 3, 1: 3, 2: 0}
    module, (callback, incidents) = Seeing(), salvaging()
    fit(module, loader(), callback, ckpt_path="saved.ckpt", max_epochs=5)
    assert module.bad_by_epoch == {3: 3, 4: 0} and {each.action for each in incidents} == {"salvage"}
    assert {each.kind for each in incidents if each.epoch == 4} == {"known_bad_sample"}


@pytest.mark.parametrize("how", ["loss", "gradient", "listed"])
def test_sample_that_is_alone_in_its_step_is_known_without_a_replay(how):
    callback, incidents = salvaging(replay=False)
    fit(Touchy(norm=False), in_batches(Rows(8, {3: how}), 1), callback, max_epochs=3)
    assert [incident.kind for incident in incidents if incident.epoch == 2] == ["known_bad_sample", "no_samples"]
    assert {index: count for index, (count, _) in read_list().items()} == {3: 2}


def test_sample_is_known_though_collate_fn_moves_it():
    module = Seeing()
    loader = in_batches(Rows(16, {3: "gradient"}), collate_fn=lambda samples: default_collate(samples[::-1]))
    fit(module, loader, salvaging()[0], max_epochs=4)
    assert module.bad_by_epoch == {0: 1, 1: 1, 2: 0, 3: 0} and list(read_list()) == [3]


class Counting(Seeing):
    def __init__(self):
        super().__init__()
        self.rows_by_epoch = Counter()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.rows_by_epoch[self.current_epoch] += len(batch[1])


class Flaky(Rows):
    """Each sample is bad in a fifth of the epochs."""

    def __init__(self, count, how, module):
        super().__init__(count)
        self.how, self.module = how, module

    def __getitem__(self, index):
        self.bad = {index: self.how} if random.Random(f"{self.module.current_epoch} {index}").random() < 0.2 else {}
        return super().__getitem__(index)


@pytest.mark.parametrize("how", ["nan", "gradient", OSError("timed out")], ids=str)
def test_faults_that_strike_by_chance_do_not_wear_the_data_set_away(how):
    module = Counting()
    fit(module, in_batches(Flaky(96, how, module), 32, shuffle=True), salvaging()[0], max_epochs=15)
    assert sum(module.rows_by_epoch[epoch] for epoch in range(10, 15)) > 0.76 * 5 * 96


def test_sample_that_keeps_failing_is_tried_ever_more_rarely():
    module = Seeing()
    fit(module, in_batches(Rows(16, {11: "gradient"})), salvaging()[0], max_epochs=20)
    assert list(+module.bad_by_epoch) == [0, 1, 5, 12]


@pytest.mark.parametrize("how", [OSError("truncated"), "gradient"], ids=str)
def test_sample_that_is_repaired_or_has_moved_is_not_passed_over_after_a_resume(how):
    saver, module = ModelCheckpoint(".", "saved"), Counting()
    fit(Counting(), in_batches(Rows(16, {11: how})), salvaging()[0], saver, max_epochs=13, enable_checkpointing=True)
    fit(module, in_batches(Rows(16)), salvaging()[0], ckpt_path="saved.ckpt", max_epochs=18)
    assert list(module.rows_by_epoch.values()) == [16] * 5


def repaired(rank):
    class Repairing(Counting):
        def on_train_epoch_start(self):
            rows.bad = {11: "gradient"} if self.current_epoch < 2 else {}

    module, rows = Repairing(), Rows(32)
    fit_ddp(module, in_batches(rows, sampler=DistributedSampler(rows, 2, rank)), salvaging()[0], max_epochs=8)
    return module.rows_by_epoch


def test_and_on_whichever_rank_it_falls():
    assert list(sum(on_ranks(repaired), Counter()).values()) == [31] * 5 + [32] * 3
