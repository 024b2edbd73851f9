"""The list of an earlier run, which says where to expect trouble.

It proves nothing about this run: the data may have been reordered or repaired since, and no look at a dataset can tell.
So a listed sample is left out only once it has failed here too, and the list makes that failure cost less.
"""

import multiprocessing
from contextlib import suppress
from typing import Any

import fsspec
import torch

from lightning_stability.compat.loaders import fetcher
from lightning_stability.compat.workers import ending
from lightning_stability.incidents import lines, sample_file
from lightning_stability.replay.samples import whole_dataset
from lightning_stability.salvage.fetching import as_it_is
from lightning_stability.util.text import one_line

KILLS = "each time that it reads this"  # how stored lists end the cause of a sample that kills workers
_READING_SECONDS = 60.0


class EarlierList:
    """Its certain training samples. It is false if there are none."""

    def __init__(self, path: str) -> None:
        filesystem, local = fsspec.url_to_fs(path)
        if not filesystem.isfile(local):
            raise FileNotFoundError(f"`bad_samples` must be an earlier run's list, but {one_line(path)} is no file.")
        listed = sample_file.read(path, unread := lines.Unread())
        if unread.damaged or unread.newer:
            what = f"line {unread.first_damaged} is not a sample" if unread.damaged else "it is in a newer format"
            raise ValueError(f"`bad_samples` must be a bad_samples.jsonl, but in {one_line(path)} {what}.")
        self._listed = [each for each in listed if each.sample.certain and each.sample.split.startswith("train")]

    def __bool__(self) -> bool:
        return bool(self._listed)

    def failures(self) -> dict[int | str, int]:
        """By index, how often the samples of the one training loader have failed."""
        own = (each for each in self._listed if each.sample.split == "train")
        return {each.sample.index: each.count for each in own if each.sample.index is not None}

    def still_lethal(self, loader: Any, split: str) -> dict[int | str, str]:
        """By index and with words for that, the samples that have killed workers, and now kill another process.

        They are tried ahead of the loader, which may have no workers this time, or none that can be replaced.
        """
        samples = (each.sample for each in self._listed if each.sample.split == split)
        indices = (each.index for each in samples if each.cause.endswith(KILLS) and isinstance(each.index, int))
        deaths = ((index, _death_from(loader, index)) for index in indices)
        return {index: f"A process {how} {KILLS}" for index, how in deaths if how}


def _death_from(loader: Any, index: int) -> str | None:
    """How a signal has ended a process that read this sample, if one has. Any other end shows nothing.

    Without workers, the user's script and dataset need not be fit for spawning.
    """
    with suppress(Exception):  # no such process can be started
        context = loader.multiprocessing_context or multiprocessing.get_context(None if loader.num_workers else "fork")
        process: Any = context.Process(target=_read, args=(whole_dataset(loader.dataset), index), daemon=True)
        process.start()
        process.join(_READING_SECONDS)
        code = process.exitcode or 0
        process.kill()
        process.join()
        return ending(code) if code < 0 else None
    return None


def _read(dataset: Any, index: int) -> None:
    torch.set_num_threads(1)  # as in a worker; a fork has lost the others
    with suppress(Exception):
        fetcher(dataset, True, as_it_is)([index])
