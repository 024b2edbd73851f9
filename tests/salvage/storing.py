"""A module whose validation step only stores what it gets, and data with missing labels."""

import torch
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import Metric

from tests.helpers import NAN, Net
from tests.salvage.support import Rows


def tasks(unlabelled=True, bad=(), without=()):
    """Two labels for each row, of which most rows lack one."""
    rows = Rows(32, seed=5)
    x, y = rows.x, torch.stack([rows.y, -rows.y], 1)
    if unlabelled:
        y[::3, 0] = y[1::3, 1] = NAN
    x[list(bad), 2] = NAN
    kept = [row for row in range(32) if row not in without]
    return DataLoader(TensorDataset(x[kept], y[kept]), 8)


class Pairs(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("labels", [], "cat")

    def update(self, labels):
        self.labels.append(labels)

    def compute(self):
        return torch.cat(self.labels)


STORES = {
    "column": lambda module, y: module.labels.append(y[:, 0]),
    "numbers": lambda module, y: module.labels.extend(y[:, 0].tolist()),
    "joined": lambda module, y: module.labels.append(torch.cat([y, y], 1)[:, 2]),
    "computed": lambda module, y: module.labels.append(y[:, 0] * 2),
    "metric": lambda module, y: module.pairs.update(y[:, 0]),
}


class Storing(Net):
    def __init__(self, store="column"):
        super().__init__()
        self.store, self.pairs, self.predictions, self.labels, self.passes = store, Pairs(), [], [], Passes()

    def on_validation_start(self):
        self.passes.count()

    def validation_step(self, batch, batch_idx):
        self.predictions.append(self.net(batch[0]).squeeze(1))
        STORES[self.store](self, batch[1])

    def score(self, predictions, labels):
        return (predictions - labels)[~labels.isnan()].square().mean()

    def on_validation_epoch_end(self):
        labels = self.pairs.compute() if self.store == "metric" else torch.hstack([*map(torch.as_tensor, self.labels)])
        self.log("val_loss", self.score(torch.cat(self.predictions), labels))
        for record in (self.pairs.reset, self.predictions.clear, self.labels.clear):
            record()


class Passes:
    """Out of the reach of what undoes a pass."""

    def __init__(self):
        made = []
        self.count, self.made = lambda: made.append(1), lambda: len(made)
