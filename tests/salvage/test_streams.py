"""A bad record of a stream costs that record, or else ends the run with its work saved."""

import io
import itertools
import tarfile
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from lightning_stability import NaNRollback, Stabilizer
from lightning_stability.compat.streams import Switches
from tests.distributed.launch import on_ranks
from tests.distributed.support import fit_ddp
from tests.helpers import actions, assert_identical, fit, guard, read_incidents
from tests.salvage.records import Noting, Stream, all_but, key_of, listed, notes, record

TRUNCATED = OSError("image file is truncated")
BAD = dict.fromkeys([0, 9, 10, 31], TRUNCATED)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("size", [1, 8])
def test_iterator_that_can_go_on_does(size, workers):
    module, loader = Noting(), DataLoader(Stream(range(32), BAD), size, num_workers=workers)
    trainer = fit(module, loader, NaNRollback(), val=loader)
    assert module.seen == sorted(module.validated) == all_but(32, BAD) and listed("index") == sorted([*BAD] * 2)
    assert len(module.batches) == (4 if size == 8 else 28)
    assert trainer.callback_metrics["mean"] == pytest.approx(sum(module.seen) / 28)


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"num_workers": 2}], ids=str)
def test_healthy_stream_gives_the_same_batches(options):
    runs = [fit(Noting(), DataLoader(Stream(range(30)), 4, **options), *each) for each in ([], [Stabilizer()])]
    plain, guarded = (run.lightning_module for run in runs)
    assert guarded.batches == plain.batches
    assert_identical(guarded.state_dict(), plain.state_dict())


def test_incident_is_of_the_batch_that_lost_the_record_though_lightning_reads_ahead():
    callback, incidents = guard()
    fit(Noting(), DataLoader(Stream(range(32), {17: TRUNCATED}), 8), callback)
    assert len(incidents) == 1 and "dataset index 17 out of batch 2 " in incidents[0].message


def test_module_that_needs_full_batches_gets_them_after_one_skip():
    class Fixed(Noting):
        def training_step(self, batch, batch_idx):
            return self.layer(batch["x"].view(8, 4, 1)).square().mean()

    (callback, incidents), module = guard(), Fixed()
    fit(module, DataLoader(Stream(range(32), dict.fromkeys([9, 26], TRUNCATED)), 8), callback)
    assert actions(incidents) == ["salvage", "skip", "salvage"] and list(map(len, module.batches)) == [8, 7, 8, 8]


def test_record_that_fails_in_the_collate_function():
    def collate(samples):
        if any(sample["number"] == 5 for sample in samples):
            raise EOFError
        return default_collate(samples)

    fit(module := Noting(), DataLoader(Stream(range(16)), 8, collate_fn=collate), NaNRollback())
    assert module.seen == all_but(16, [5]) and listed("name") == [key_of(5)]


@pytest.mark.parametrize("count", [40, 10**9], ids=["short", "endless"])
def test_mostly_unreadable_stream_raises_its_own_error(count):
    class Missing(Stream):
        def __getitem__(self, number):
            return Path("gone.wav").read_bytes() if number % 4 else record(number)

    with pytest.raises(FileNotFoundError, match=r"gone\.wav"):
        fit(Noting(), DataLoader(Missing(range(count)), 64), NaNRollback())


@pytest.mark.parametrize("workers", [0, 1])
def test_bug_raises_with_its_record(workers):
    module, loader = Noting(), DataLoader(Stream(range(32), {9: KeyError("label")}), 8, num_workers=workers)
    with pytest.raises(KeyError, match="label") as caught:
        fit(module, loader, NaNRollback())
    assert "dataset index 9." in notes(caught) and "skip_exceptions" in notes(caught)


class Wrapped(Stream):
    def __init__(self, wrap):
        super().__init__(range(32), {9: TRUNCATED})
        self.wrap = wrap

    def __iter__(self):
        return self.wrap(super().__iter__())


class Pairing:
    def __init__(self, records):
        self.records, self.labels = records, iter(range(32))

    def __next__(self):
        return next(self.records), next(self.labels)

    def __iter__(self):
        return self


class PairingMany(Pairing):
    def __init__(self, records):
        self.inputs = [records, iter(range(32))]

    def __next__(self):
        return [next(each) for each in self.inputs]


WRAPS = {
    "map of a generator": lambda records: map(dict, (each for each in records)),
    "islice": lambda records: itertools.islice(records, 30),
    "zip": lambda records: zip(records, range(32), strict=True),
    "map of a zip": lambda records: map(tuple, zip(records, range(32), strict=True)),
    "chain of shards": lambda records: itertools.chain.from_iterable(map(lambda each: [each], records)),  # noqa: C417
    "own pairing": lambda records: Pairing(records),
    "own pairing of a list": lambda records: PairingMany(records),
}


@pytest.mark.parametrize("wrap", WRAPS)
def test_iterator_that_would_end_early_or_get_out_of_step_raises(wrap):
    with pytest.raises(OSError, match="truncated") as caught:
        fit(Noting(lambda batch: [0]), DataLoader(Wrapped(WRAPS[wrap]), 8), NaNRollback())
    assert "cannot go on" in notes(caught)


class Shards(Stream):
    def __iter__(self):
        yield from map(record, range(100))
        with tarfile.open(path := "shard-0007.tar") as archive:
            yield from (record(0) for _ in archive if path)


@pytest.mark.parametrize("workers", [0, 1])
def test_generator_that_meets_a_truncated_shard_leaves_a_checkpoint_and_the_cause(workers):
    Path("shard-0007.tar").write_bytes(b"cut")
    with pytest.raises(tarfile.ReadError) as caught:
        fit(module := Noting(), DataLoader(Shards(()), 4, num_workers=workers), NaNRollback())
    [incident] = read_incidents()
    for text in (notes(caught), incident["message"]):
        assert "shard-0007.tar" in text and "generator at test_streams.py:" in text and "`try`" in text
    assert_identical(torch.load(incident["details"]["checkpoint"])["state_dict"], module.state_dict())


class Archives(Stream):
    def __iter__(self):
        for path in self.numbers:
            with tarfile.open(path) as archive:
                yield from (record(int(member.name)) for member in archive)


DAMAGE = {
    "whole": lambda content: content,
    "cut in a header": lambda content: content[: 5 * 512 + 100],
    "cut ahead of a header": lambda content: content[: 5 * 512],
    "garbled": lambda content: content[: 5 * 512] + b"x" + content[5 * 512 + 1 :],
}


def write_shard(shard, change):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for number in range(8 * shard, 8 * shard + 8):
            archive.addfile(tarfile.TarInfo(str(number)))
    Path(f"{shard}.tar").write_bytes(change(file.getvalue()))
    return f"{shard}.tar"


@pytest.mark.parametrize("workers", [0, 2])
def test_whole_shards_without_an_end_marker_give_the_same_batches(workers):
    shards = [write_shard(shard, lambda content: content[: 8 * 512]) for shard in range(3)]
    loader, (callback, incidents) = DataLoader(Archives(shards), 6, num_workers=workers), guard()
    plain, guarded = (fit(Noting(), loader, *each, val=loader).lightning_module for each in ([], [callback]))
    assert (guarded.batches, guarded.validated) == (plain.batches, plain.validated)
    assert set(actions(incidents)) == {"alert"} and listed("name") == sorted(shards * 2)


def test_streams_on_two_threads_leave_tarfile_as_it_was():
    own = tarfile.open
    with Switches(None, None):
        later = Switches(None, None)
        later.__enter__()
    later.__exit__()
    assert tarfile.open == own


@pytest.mark.parametrize("damage", DAMAGE)
def test_shard_that_tarfile_takes_for_whole_is_listed(damage):
    write_shard(0, DAMAGE[damage])
    write_shard(1, DAMAGE["whole"])
    (callback, incidents), module, own = guard(), Noting(), tarfile.open
    fit(module, DataLoader(Archives(["0.tar", "1.tar"]), 4), callback)
    assert module.seen == all_but(16, () if damage == "whole" else range(5, 8)) and tarfile.open == own
    assert [("'0.tar'" in each.message, "cut short" in each.message) for each in incidents] == [(True, True)] * (
        damage != "whole"
    )


def on_two_ranks(rank, make):
    """With batches of one, the first rank's stream ends early, in training and in a validation that syncs."""

    class Syncing(Noting):
        def validation_step(self, batch, batch_idx):
            self.log("step", 1.0, on_step=True, sync_dist=True, batch_size=1)

    module, stream = Syncing(), Stream(range(32 * rank, 32 * rank + 32), BAD)
    fit_ddp(module, DataLoader(stream, 8, num_workers=1, multiprocessing_context="fork"), make())
    seen, shrinking = module.seen, DataLoader(stream, 1)
    trainer = fit_ddp(Syncing(), shrinking, make(), val=shrinking, default_root_dir="shrinking")
    return seen, trainer.global_step, [module.state_dict(), trainer.lightning_module.state_dict()]


@pytest.mark.parametrize("make", [partial(Stabilizer, clipping=False), NaNRollback], ids=["Stabilizer", "NaNRollback"])
def test_ranks_stay_in_step_when_one_loses_records(make):
    (first, steps, weights), (second, other_steps, others) = on_ranks(on_two_ranks, make)
    assert sorted({*first, *second}) == all_but(64, BAD) and listed("index") == list(BAD) and steps == other_steps == 28
    assert_identical(weights, others)
