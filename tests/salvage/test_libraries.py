"""A bad record costs that record in the loaders of other libraries. They are slow to import, so all are here."""

import io
import multiprocessing
import os
import signal
import tarfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from examples.speech.data import SpeechData
from examples.speech.model import SpeechEnhancer
from lightning_stability import NaNRollback, StabilityError, Stabilizer
from tests.distributed.launch import on_ranks
from tests.distributed.support import fit_ddp
from tests.helpers import fit, guard, make_trainer
from tests.salvage.records import Noting, all_but, key_of, listed, notes, record

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", LITDATA_DISABLE_VERSION_CHECK="1")

COUNT, BAD = 48, (3, 20, 47)
GOOD, KEYS = all_but(COUNT, BAD), list(map(key_of, BAD))
WORKERS = pytest.mark.parametrize("workers", [0, 2])


def png(number, bad=BAD):
    Image.new("L", (4, 4), number).save(file := io.BytesIO(), "PNG")
    return file.getvalue()[: 20 if number in bad else None]


def decode(content):
    return int(np.asarray(Image.open(io.BytesIO(content)))[0, 0])


def assert_only_the_bad_are_lost(module, loader, field="name", named=KEYS):
    callback, incidents = guard()
    fit(module, loader, callback)
    assert module.seen == GOOD and listed(field) == list(named)
    assert {incident.kind for incident in incidents} == {"unreadable_sample"}


def assert_resumes(make_loader, numbers=lambda batch: batch["number"]):
    first, second = Noting(numbers), Noting(numbers)
    saver = ModelCheckpoint("saved", every_n_train_steps=7)
    fit(first, make_loader(), NaNRollback(), saver, enable_checkpointing=True)
    fit(second, make_loader(), NaNRollback(), ckpt_path=saver.best_model_path)
    assert first.seen == GOOD and len(first.batches) == 12 and second.batches == first.batches[7:]


# webdataset


def shards(bad=BAD):
    for shard in range(4):
        with tarfile.open(f"shard-{shard}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for number in range(12 * shard, 12 * shard + 12):
                for suffix, content in (("cls", str(number).encode()), ("png", png(number, bad))):
                    member = tarfile.TarInfo(f"{key_of(number)}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    return pytest.importorskip("webdataset").WebDataset("shard-{0..3}.tar", shardshuffle=False)


def labels(batch):
    return batch[1]


def pairs(bad=BAD):
    return shards(bad).decode("torchl").to_tuple("png", "cls")


@WORKERS
def test_webdataset(workers):
    assert_only_the_bad_are_lost(module := Noting(labels), DataLoader(pairs(), 4, num_workers=workers))
    assert len(module.batches) >= 12 - bool(workers)


def test_webdataset_that_shuffles_drops_its_keys_and_makes_its_own_batches():
    dataset = shards().shuffle(20).to_tuple("png", "cls").map_tuple(decode, int).batched(4)
    loader = pytest.importorskip("webdataset").WebLoader(dataset, batch_size=None, num_workers=1)
    assert_only_the_bad_are_lost(Noting(labels), loader.unbatched().shuffle(8).batched(5))


def test_summary_counts_what_a_validation_loses_ahead_of_new_batches():
    dataset = shards().to_tuple("png", "cls").map_tuple(decode, int).batched(4)
    val = pytest.importorskip("webdataset").WebLoader(dataset, batch_size=None).unbatched().batched(5)
    fit(Noting(labels), [(None, [1])], callback := NaNRollback(), val=val, max_epochs=2)
    assert callback.summary.val_left_out == len(BAD) / COUNT


def test_what_is_lost_ahead_of_a_cache_counts_in_each_epoch():
    def run(*stages):
        train, val = (DataLoader(pairs().compose(*(stage() for stage in stages)), 4) for _ in range(2))
        fit(module := Noting(labels), train, callback := NaNRollback(), val=val, max_epochs=3)
        return module.batches, callback.summary.val_left_out, callback.summary.train_left_out

    assert run(pytest.importorskip("webdataset").Cached) == run()


@pytest.mark.parametrize(
    "cut",
    [11 * 1024 + 530, 10 * 1024 + 700, 11 * 1024 + 100, 11 * 1024],
    ids=["in a file", "between two files", "in a header", "ahead of a header"],
)
def test_webdataset_goes_on_after_a_truncated_shard_and_still_ends_the_epoch_in_full(cut):
    dataset, module = pairs(()).with_length(COUNT, silent=True), Noting(labels)
    Path("shard-1.tar").write_bytes(Path("shard-1.tar").read_bytes()[:cut])
    trainer = fit(module, DataLoader(dataset, 4), NaNRollback(), val=[(None, [1])])
    assert module.seen == all_but(COUNT, range(17, 24)) and listed("name") == ["shard-1.tar", key_of(17)]
    assert module.validated == [1] and trainer.optimizers[0].param_groups[0]["lr"] == 0.0005


def test_webdataset_keeps_a_last_record_that_lacks_an_optional_file_and_an_end_marker():
    headers = (tarfile.TarInfo(name).tobuf() for name in ("0.cls", "1.cls", "1.txt", "2.cls"))
    Path("shard.tar").write_bytes(b"".join(headers))
    dataset = pytest.importorskip("webdataset").WebDataset("shard.tar", shardshuffle=False)
    fit(module := Noting(list), DataLoader(dataset.map(lambda sample: int(sample["__key__"])), 4), NaNRollback())
    assert module.batches == [[0, 1, 2]]


@pytest.mark.parametrize("validating", [False, True])
def test_webdataset_that_may_be_paired_with_another_raises_before_a_row_has_slipped(validating):
    streams = [shards((9,)).map(lambda sample: decode(sample["png"])), shards((9,)).map(lambda each: int(each["cls"]))]
    both, module = CombinedLoader([DataLoader(each, 4) for each in streams]), Noting(lambda pair: pair[0] - pair[1])
    with pytest.raises(OSError, match=r"(?i)truncated") as caught:
        fit(module, DataLoader([(0, 0)]) if validating else both, NaNRollback(), val=both if validating else None)
    assert (module.validated if validating else module.seen) == [0] * 4  # Lightning reads one batch ahead
    assert "paired" in notes(caught) and key_of(9) in notes(caught)


def test_webdataset_with_a_worker_whose_only_shard_is_missing():
    dataset, module = pairs(()), Noting(labels)
    Path("shard-2.tar").unlink()
    fit(module, DataLoader(dataset, 4, num_workers=4), NaNRollback())
    assert module.seen == all_but(COUNT, range(24, 36)) and listed("name") == ["shard-2.tar"]


def test_webdataset_that_is_mostly_unreadable_raises_its_own_error():
    with pytest.raises(OSError, match=r"(?i)truncated|identify"):
        fit(Noting(labels), DataLoader(pairs(range(40)), 4), NaNRollback())
    with pytest.raises(Exception, match="Too many records") as caught:
        fit(Noting(labels), DataLoader(pairs(range(40)).repeat(), 4), NaNRollback())
    assert type(caught.value).__name__ == "DecodingError"
    dataset = pairs(())
    for shard in range(3):
        Path(f"shard-{shard}.tar").unlink()
    with pytest.raises(FileNotFoundError):
        fit(Noting(labels), DataLoader(dataset, 4), NaNRollback())


def test_webdataset_raises_a_bug_with_its_record_and_is_its_own_again():
    dataset = shards().decode("torchl").map(lambda sample: (0, 1 // (sample["cls"] - 9)))
    with pytest.raises(ZeroDivisionError) as caught:
        fit(Noting(labels), DataLoader(dataset, 4), NaNRollback())
    assert "'utt_0009'" in notes(caught) and "skip_exceptions" in notes(caught)
    with pytest.raises(Exception, match=r"^$") as caught:
        list(dataset)
    assert type(caught.value).__name__ == "DecodingError"


def test_speech_example_reads_shards_and_lists_just_the_corrupt_records():
    data = SpeechData(seed=0, batches_per_epoch=5, shards="shards")
    corrupt = data.write_shards(Path("shards"), 0.05)
    trainer = make_trainer(Stabilizer(), limit_val_batches=0)
    trainer.fit(SpeechEnhancer(channels=8, layers=1), data)
    assert len(corrupt) == 4 and listed("name") == corrupt and trainer.global_step == 5


# Hugging Face


def hugging_face(*, images):
    datasets = pytest.importorskip("datasets")
    columns = {"id": list(map(key_of, range(COUNT))), "number": list(range(COUNT)), "png": list(map(png, range(COUNT)))}
    dataset = datasets.Dataset.from_dict(columns)
    return (dataset.cast_column("png", datasets.Image()) if images else dataset).to_iterable_dataset(4)


def to_number(example):
    return {"png": decode(example["png"])}


def to_size(example):
    return {"png": example["png"].size[0]}


HUGGING_FACE = {
    "map": lambda: hugging_face(images=False).map(to_number).shuffle(0, buffer_size=16),
    "feature": lambda: hugging_face(images=True).map(to_size).filter(bool),
    "format": lambda: hugging_face(images=True).with_format("torch"),
}


@WORKERS
@pytest.mark.parametrize("place", HUGGING_FACE)
def test_hugging_face(place, workers):
    assert_only_the_bad_are_lost(Noting(), DataLoader(HUGGING_FACE[place](), 4, num_workers=workers))


def test_hugging_face_resumes_from_its_own_state():
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    fit(first := Noting(), loader := stateful(hugging_face(images=False).map(to_number), 4), NaNRollback(), max_steps=7)
    state, rest = loader.state_dict(), stateful(hugging_face(images=False).map(to_number), 4)
    rest.load_state_dict(state)
    fit(second := Noting(), rest, NaNRollback())
    assert len(set(GOOD) - set(first.seen + second.seen)) <= 4  # Lightning has fetched one batch ahead
    assert not set(first.seen) & set(second.seen) and second.seen[-1] == 46


def test_hugging_face_map_of_many_records_at_once_raises_and_says_where_to_catch():
    dataset = hugging_face(images=False).map(lambda many: {"png": list(map(decode, many["png"]))}, batched=True)
    with pytest.raises(OSError, match=r"(?i)truncated|identify") as caught:
        fit(Noting(), DataLoader(dataset, 4), NaNRollback())
    assert "not batched" in notes(caught)


# litdata


def lit_record(item):
    return {"number": decode(item["png"])}


def lit_loader(workers=0):
    litdata = pytest.importorskip("litdata")
    if not Path("chunks").exists():
        cache = litdata.streaming.Cache(str(Path("chunks").resolve()), chunk_size=12)
        for number in range(COUNT):
            cache[number] = {"png": png(number)}
        cache.done()
        cache.merge()
    dataset = litdata.StreamingDataset(str(Path("chunks").resolve()), transform=lit_record)
    return litdata.StreamingDataLoader(dataset, batch_size=4, num_workers=workers)


@WORKERS
def test_litdata_and_its_saved_state(workers):
    assert_resumes(lambda: lit_loader(workers))
    assert listed("index") == list(BAD) and all(listed("certain"))


def lit_streams(bad):
    def checked(item):
        return {"number": decode(png(item["number"], bad))}

    litdata = pytest.importorskip("litdata")
    for first in (0, 24):
        if not (folder := Path(f"from-{first}").resolve()).exists():
            cache = litdata.streaming.Cache(str(folder), chunk_size=6)
            for number in range(24):
                cache[number] = {"number": first + number}
            cache.done()
            cache.merge()
        yield litdata.StreamingDataset(str(folder), transform=checked)


@pytest.mark.parametrize("mixed", [False, True])
def test_litdata_resumes_at_the_right_record_after_whole_batches_are_lost(mixed):
    def run(*callbacks, **options):
        litdata, streams = pytest.importorskip("litdata"), list(lit_streams((0, 1, 3, 26)))
        dataset = litdata.CombinedStreamingDataset(streams, seed=1) if mixed else streams[0]
        loader = litdata.StreamingDataLoader(dataset, batch_size=2)
        return fit(Noting(), loader, NaNRollback(), *callbacks, **options).lightning_module.batches

    whole = run(ModelCheckpoint(".", "{step}", every_n_train_steps=7, save_top_k=-1), enable_checkpointing=True)
    assert run(ckpt_path="step=7.ckpt") == whole[7:]


def test_litdata_that_pairs_its_streams_raises_before_a_row_has_slipped():
    litdata, module = pytest.importorskip("litdata"), Noting(lambda pair: pair[1]["number"] - pair[0]["number"])
    loader = litdata.StreamingDataLoader(litdata.ParallelStreamingDataset(list(lit_streams((9,)))), batch_size=4)
    with pytest.raises(OSError, match=r"(?i)truncated") as caught:
        fit(module, loader, NaNRollback())
    assert module.seen == [24] * 8 and "side by side" in notes(caught)


# lhotse


def lhotse_parts(prefix="", bad=BAD):
    lhotse = pytest.importorskip("lhotse")
    cuts = []
    for number in range(COUNT):
        soundfile.write(path := f"{prefix}{key_of(number)}.wav", np.full(800, 0.1), 8000)
        cuts.append(cut := lhotse.Recording.from_file(path).to_cut())
        cut.supervisions = [lhotse.SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text=str(number))]
        if number in bad:
            Path(path).write_bytes(b"RIFF")
    dataset = lhotse.dataset.K2SpeechRecognitionDataset(input_strategy=lhotse.dataset.AudioSamples())
    return lhotse, dataset, lhotse.dataset.SimpleCutSampler(lhotse.CutSet.from_cuts(cuts), max_cuts=4)


def texts(batch):
    return batch["supervisions"]["text"]


@WORKERS
def test_lhotse(workers):
    _, dataset, sampler = lhotse_parts()
    assert_only_the_bad_are_lost(Noting(texts), DataLoader(dataset, None, sampler=sampler, num_workers=workers))


def test_lhotse_goes_on_after_a_first_batch_that_is_mostly_bad_but_not_if_all_are():
    _, dataset, sampler = lhotse_parts(bad=(0, 1, 2))
    fit(module := Noting(texts), DataLoader(dataset, None, sampler=sampler), NaNRollback())
    assert module.seen == list(range(3, COUNT))
    lhotse, dataset, sampler = lhotse_parts(bad=all_but(COUNT, range(3, COUNT, 4)))
    with pytest.raises((lhotse.audio.AudioLoadingError, StabilityError)):
        fit(Noting(texts), DataLoader(dataset, None, sampler=sampler), NaNRollback(), max_epochs=2)


def test_lhotse_as_a_stream_and_in_validation():
    lhotse, dataset, sampler = lhotse_parts()
    stream, module = lhotse.dataset.IterableDatasetWrapper(dataset, sampler), Noting(texts)
    val = DataLoader(dataset, None, sampler=lhotse_parts()[2])
    trainer = fit(module, DataLoader(stream, None), NaNRollback(), val=val)
    assert module.seen == sorted(module.validated) == GOOD and listed("name") == sorted(KEYS * 2)
    assert trainer.callback_metrics["mean"] == pytest.approx(np.mean(GOOD))


def on_a_rank(rank):
    """Both libraries share out the records by rank as their loaders are made, which needs the process group."""

    def seen(name, make_loader, *numbers):
        module = Noting(*numbers)
        module.train_dataloader = make_loader
        fit_ddp(module, None, NaNRollback(), default_root_dir=name)
        return module.seen

    def cuts():
        _, dataset, sampler = lhotse_parts(f"{rank}/")
        return DataLoader(dataset, None, sampler=sampler)

    Path(str(rank)).mkdir()
    return seen("lit", lit_loader), seen("cuts", cuts, texts)


def test_litdata_and_lhotse_on_two_ranks():
    lit_loader(), pytest.importorskip("lhotse")  # ahead of the fork, which spares the ranks these imports
    for first, second in zip(*on_ranks(on_a_rank, context=multiprocessing.get_context("fork")), strict=True):
        assert sorted(first + second) == GOOD
    assert listed("index", "lit") == list(BAD) and listed("name", "cuts") == KEYS


# torchdata


class Files(Dataset):
    def __init__(self, lethal=False):
        self.lethal = lethal

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        if self.lethal and index == BAD[1]:
            os.kill(os.getpid(), signal.SIGKILL)
        return record(decode(png(index)))


@WORKERS
def test_stateful_loader_and_its_saved_state(workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    seeded = torch.Generator().manual_seed
    assert_resumes(lambda: stateful(Files(bool(workers)), 4, True, num_workers=workers, generator=seeded(0)))
    assert listed("index") == list(BAD)
