"""A data set of single rows, some of them bad, and a module that each kind of bad row upsets."""

import json
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

from lightning_stability import NaNRollback
from tests.helpers import NAN, Net, batches

MARKS = {"nan": NAN, "loss": 101.0, "gradient": 102.0, "raises": 103.0, "listed": 104.0}


class Listed(Exception):
    pass


class Touchy(Net):
    """A row's target says how it is to fail."""

    def loss(self, prediction, target):
        if (target == MARKS["listed"]).any():
            raise Listed
        errors = (prediction - target).square() / (target != MARKS["loss"])
        errors = errors + (prediction * 0 + (target != MARKS["gradient"])).sqrt() - 1
        checked = torch.where(target == MARKS["raises"], NAN, errors)
        if checked.isnan().any() and not errors.isnan().any():
            raise ValueError("NaN in the loss")
        return errors.mean()


class Rows(Dataset):
    """`bad` maps an index to how that sample is bad: a key of `MARKS`, or an exception that reading it raises."""

    def __init__(self, count, bad=None, seed=1):
        [(self.x, self.y)] = batches(1, seed, count)
        self.bad, self.asked = bad or {}, []

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.asked.append(index)
        x, y, how = self.x[index].clone(), self.y[index], self.bad.get(index)
        if isinstance(how, Exception):
            raise how
        if how == "nan":
            x[2] = NAN
        elif how is not None:
            y = torch.tensor(MARKS[how])
        return x, y


class Drive(Rows):
    """Fails some of its reads, which are counted from 1."""

    def __init__(self, count, fails):
        super().__init__(count)
        self.fails = fails

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if self.fails(len(self.asked)):
            raise TimeoutError("no answer")
        return sample


def in_batches(rows, size=8, **options):
    return DataLoader(rows, size, **options)


def without_the_bad(rows, size=8, indices=None):
    """The same batches, as if their bad rows had never been there."""
    indices = list(range(len(rows)) if indices is None else indices)
    drawn = [[i for i in indices[start : start + size] if i not in rows.bad] for start in range(0, len(indices), size)]
    return [(rows.x[batch], rows.y[batch]) for batch in drawn if batch]


def salvaging(**options):
    incidents = []
    options = {"salvage": True, "skip_exceptions": [Listed], **options}
    return NaNRollback(on_incident=incidents.append, **options), incidents


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def read_list():
    """By index, or else by name: the count and the cause."""
    records = map(json.loads, Path("stability/bad_samples.jsonl").read_text().splitlines())
    return {
        each["name"] if each["index"] is None else each["index"]: (each["count"], each["cause"]) for each in records
    }
