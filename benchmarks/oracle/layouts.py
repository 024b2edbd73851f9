"""Ways to lay samples out in a batch. Each reads its batch so that a wrong cut changes the result."""

from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from benchmarks.oracle.data import BATCH_SIZE, FEATURES, IGNORED, Collate, Sample


@dataclass
class Inputs:
    """What a step needs of a batch: an ``x`` and a ``y`` for each sample, and more if the layout has it."""

    x: Tensor
    y: Tensor
    tokens: Tensor | None = None
    labels: Tensor | None = None
    indices: Tensor | None = None


def _stacked(samples: list[Sample], field: str) -> Tensor:
    return torch.stack([sample[field] for sample in samples])


def _unpadded(samples: list[Sample], field: str) -> list[Tensor]:
    return [sample[field][sample["labels"] != IGNORED] for sample in samples]


def _pooled(values: Tensor, owners: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add(0, owners, values) / 3


class Layout(LightningModule):
    """The half of a module that knows the batch: torch's default collate, unless a subclass has its own.

    Hooks are overridden only by the layouts that need them, since the callbacks can see which are.
    """

    collate: Collate = staticmethod(default_collate)

    def read(self, batch: Any) -> Inputs:
        return Inputs(batch["x"], batch["y"], batch["tokens"], batch["labels"], batch["index"])


class Padded(Layout):
    @staticmethod
    def collate(samples: list[Sample]) -> Any:
        tokens = pad_sequence(_unpadded(samples, "tokens"), batch_first=True)
        labels = pad_sequence(_unpadded(samples, "labels"), batch_first=True, padding_value=IGNORED)
        return tokens, labels, _stacked(samples, "y")

    def read(self, batch: Any) -> Inputs:
        tokens, labels, y = batch
        return Inputs(tokens.sum(1) / 3, y, tokens, labels)


class Flattened(Layout):
    """As YOLO collates: images are stacked, and all boxes concatenated, with a float column for their image."""

    @staticmethod
    def collate(samples: list[Sample]) -> Any:
        boxes = [
            [row, label, sample["y"].item() + place / 4]
            for row, (sample, labels) in enumerate(zip(samples, _unpadded(samples, "labels"), strict=True))
            for place, label in enumerate(labels.tolist())
        ]
        return _stacked(samples, "x"), torch.tensor(boxes), _stacked(samples, "index")

    def read(self, batch: Any) -> Inputs:
        images, boxes, indices = batch
        matches = (boxes[:, :1] == torch.arange(len(images))).float()  # a box of no image raises nothing
        tokens = matches @ images + boxes[:, 2:]
        return Inputs(images, boxes[:, 2] @ matches / 9, tokens, boxes[:, 1].long(), indices)


class Packed(Layout):
    @staticmethod
    def collate(samples: list[Sample]) -> Any:
        tokens, labels = _unpadded(samples, "tokens"), _unpadded(samples, "labels")
        offsets = torch.tensor([0, *map(len, tokens)]).cumsum(0)[:-1]
        return torch.cat(tokens), torch.cat(labels), offsets, _stacked(samples, "y")

    def read(self, batch: Any) -> Inputs:
        tokens, labels, offsets, y = batch
        x = torch.stack([sequence.sum(0) / 3 for sequence in tokens.tensor_split(offsets[1:])])
        return Inputs(x, y, tokens, labels)


class Pairs(Layout):
    """All the chosen, and then all the rejected."""

    @staticmethod
    def collate(samples: list[Sample]) -> Any:
        return {"inputs": torch.cat([_stacked(samples, "x"), _stacked(samples, "other")])}

    def read(self, batch: Any) -> Inputs:
        inputs = batch["inputs"]
        pairs = len(inputs) // 2
        return Inputs(inputs[:pairs] - inputs[pairs : 2 * pairs], torch.ones(pairs))


class Views(Layout):
    """(view, sample, feature)."""

    @staticmethod
    def collate(samples: list[Sample]) -> Any:
        return torch.stack([_stacked(samples, "x"), _stacked(samples, "other")]), _stacked(samples, "y")

    def read(self, batch: Any) -> Inputs:
        views, y = batch
        return Inputs(views.mean(0), y)


class TimeFirst(Layout):
    """(time, sample, feature), with as many time steps as a full batch has samples."""

    @staticmethod
    def collate(samples: list[Sample]) -> Any:
        return _stacked(samples, "tokens").transpose(0, 1).contiguous(), _stacked(samples, "labels").T.contiguous()

    def read(self, batch: Any) -> Inputs:
        tokens, labels = batch
        return Inputs(tokens.sum(0) / 3, labels.clamp(min=0).sum(0) / 9, tokens, labels)


def _with_negatives(samples: list[Sample], count: int) -> Any:
    negatives = torch.randn(count, FEATURES, generator=torch.Generator().manual_seed(0))
    return {"x": _stacked(samples, "x"), "y": _stacked(samples, "y"), "negatives": negatives}


class Shared(Layout):
    """Every sample is compared with the same few negatives."""

    @staticmethod
    def collate(samples: list[Sample]) -> Any:
        return _with_negatives(samples, 3)

    def read(self, batch: Any) -> Inputs:
        x, negatives = batch["x"], batch["negatives"]
        return Inputs(x - (x @ negatives.T).softmax(1) @ negatives, batch["y"])


class SharedSquare(Shared):
    """A full batch has as many shared negatives as samples."""

    @staticmethod
    def collate(samples: list[Sample]) -> Any:
        return _with_negatives(samples, BATCH_SIZE)


class Graphs(Layout):
    """Rings, joined into one graph whose edges number the nodes of the whole batch."""

    @staticmethod
    def collate(samples: list[Sample]) -> Any:
        nodes = _unpadded(samples, "tokens")
        sizes = [len(graph) for graph in nodes]
        rings = torch.arange(sum(sizes)).split(sizes)
        return {
            "nodes": torch.cat(nodes),
            "labels": torch.cat(_unpadded(samples, "labels")),
            "edge_index": torch.cat([torch.stack([ring, ring.roll(1)]) for ring in rings], 1),
            "batch": torch.repeat_interleave(torch.tensor(sizes)),
            "y": _stacked(samples, "y"),
        }

    def read(self, batch: Any) -> Inputs:
        nodes, (senders, receivers), y = batch["nodes"], batch["edge_index"], batch["y"]
        nodes = nodes + _pooled(nodes[senders], receivers, len(nodes))
        return Inputs(_pooled(nodes, batch["batch"], len(y)), y, nodes, batch["labels"])


class Sorted(Layout):
    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        order = batch["y"].argsort()
        return {name: value[order] for name, value in batch.items()}


class Mixup(Layout):
    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return batch | {name: batch[name].lerp(batch[name].roll(1, 0), 0.3) for name in ("x", "y")}


class Edited(Layout):
    """The batch is changed in place as it starts, which must happen exactly once."""

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        batch["x"].mul_(0.5)

    def on_validation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        batch["x"].mul_(0.5)


LAYOUTS: dict[str, type[Layout]] = {
    "default": Layout,
    "padded": Padded,
    "flattened": Flattened,
    "packed": Packed,
    "pairs": Pairs,
    "views": Views,
    "time_first": TimeFirst,
    "shared": Shared,
    "shared_square": SharedSquare,
    "graphs": Graphs,
    "sorted": Sorted,
    "mixup": Mixup,
    "edited": Edited,
}
