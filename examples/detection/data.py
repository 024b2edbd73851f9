"""A Pascal VOC folder as batches for torchvision's detectors."""

import random
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.functional import pil_to_tensor

from examples.detection import voc
from examples.detection.standin import write_standin

Target = dict[str, Any]
Sample = tuple[Tensor, Target]
Batch = tuple[list[Tensor], list[Target]]


class VOCDataset(Dataset[Sample]):
    """Resized images with their targets: ``boxes``, ``labels``, ``iscrowd`` and the image's ``file`` name."""

    def __init__(
        self, files: list[tuple[Path, voc.Annotation]], classes: list[str], longest_side: int, cache: bool
    ) -> None:
        self._files = files
        self._labels = {name: label for label, name in enumerate(classes, start=1)}  # 0 is the background
        self._longest_side = longest_side
        self._cache = [self._load(*pair) for pair in files] if cache else None

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> Sample:
        pixels, target = self._cache[index] if self._cache else self._load(*self._files[index])
        return pixels / 255, dict(target)

    def _load(self, path: Path, annotation: voc.Annotation) -> Sample:
        image = voc.read_image(path, annotation)
        width, height = (max(1, round(side * self._longest_side / max(image.size))) for side in image.size)
        scale = torch.tensor([width / image.width, height / image.height] * 2)
        target = {
            "boxes": torch.tensor([box.corners for box in annotation.boxes]).reshape(-1, 4) * scale,
            "labels": torch.tensor([self._labels[box.name] for box in annotation.boxes], dtype=torch.long),
            # The metric counts neither hits nor misses on crowds, which is what VOC asks for difficult objects.
            "iscrowd": torch.tensor([box.difficult for box in annotation.boxes], dtype=torch.long),
            "file": path.name,
        }
        return pil_to_tensor(image.resize((width, height), Image.Resampling.BILINEAR)), target


class VOCDataModule(LightningDataModule):
    """Reads the annotations at once, so that ``num_classes`` is known before the model is built.

    Args:
        root: A folder with ``Annotations/``, ``JPEGImages/`` and optionally ``ImageSets/Main/``. Without one, stand-in
            pictures are drawn.
        batch_size: Images in a batch.
        longest_side: Images are resized to this many pixels on their longer side.
        keep_empty_boxes: Keep boxes without area, on which torchvision raises, instead of dropping them.
        cache: Decode each image once and keep it in memory.
        num_workers: DataLoader workers; useful without the cache.
        seed: Decides the order of the batches and the stand-in pictures, but not the split.
    """

    def __init__(
        self,
        root: str | Path | None = None,
        batch_size: int = 2,
        longest_side: int = 256,
        keep_empty_boxes: bool = False,
        cache: bool = True,
        num_workers: int = 0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if root is None:
            rank_zero_info("No --data.root was given: using generated stand-in pictures of discs and squares.")
            self._scratch = tempfile.TemporaryDirectory()
            root = self._scratch.name
            write_standin(Path(root), count=100, seed=seed)
        self.root = Path(root).expanduser()
        self.batch_size, self.longest_side = batch_size, longest_side
        self.cache, self.num_workers, self.seed = cache, num_workers, seed

        paths = voc.list_files(self.root / "Annotations", (".xml",))
        self._images = voc.list_files(self.root / "JPEGImages", voc.IMAGE_SUFFIXES)
        self._annotations = {name: voc.read_annotation(path) for name, path in paths.items()}
        if not keep_empty_boxes:
            self._annotations = {name: _drop_empty_boxes(found) for name, found in self._annotations.items()}
        self.classes = sorted({box.name for found in self._annotations.values() for box in found.boxes})
        if not self.classes:
            raise ValueError(f"No file in {self.root / 'Annotations'} holds an <object> with a usable box.")
        self.num_classes = len(self.classes)
        self.splits = self._split()
        self._datasets: dict[str, VOCDataset] = {}
        rank_zero_info(f"Classes: {', '.join(self.classes)}")

    def train_dataloader(self) -> DataLoader[Sample]:
        return self._loader("train")

    def val_dataloader(self) -> DataLoader[Sample]:
        return self._loader("val")

    def test_dataloader(self) -> DataLoader[Sample]:
        return self._loader("test")

    def _loader(self, split: str) -> DataLoader[Sample]:
        if split not in self._datasets:
            files = [(self._images[name], self._annotations[name]) for name in self.splits[split]]
            self._datasets[split] = VOCDataset(files, self.classes, self.longest_side, self.cache)
        return DataLoader(
            self._datasets[split],
            batch_size=self.batch_size,
            shuffle=split == "train",
            collate_fn=_collate,
            num_workers=self.num_workers,
            generator=torch.Generator().manual_seed(self.seed),
        )

    def _split(self) -> dict[str, list[str]]:
        """The folder's own lists; each held-out split that it lacks takes 15% of the training images."""
        splits = {}
        for split in ("train", "val", "test"):
            path = self.root / "ImageSets" / "Main" / f"{split}.txt"
            if path.exists() and (names := voc.read_image_set(path)):
                splits[split] = names
        for split, names in splits.items():
            for name in names:
                if name not in self._annotations:
                    raise FileNotFoundError(f"{split}.txt lists {name!r}, but {self.root / 'Annotations'} lacks it.")
        held_out = {*splits.get("val", ()), *splits.get("test", ())}
        train = splits.get("train") or [name for name in self._annotations if name not in held_out]
        share = max(1, round(0.15 * len(train)))
        for split in ("val", "test"):
            if split not in splits:
                random.Random(0).shuffle(train)
                splits[split], train = train[:share], train[share:]
        if not train:
            raise ValueError(f"{self.root} has too few images for training, validation and test sets.")
        splits["train"] = train
        for names in splits.values():
            for name in names:
                if name not in self._images:
                    raise FileNotFoundError(f"{self._annotations[name].path} has no image of that name in JPEGImages/.")
        return splits


def _drop_empty_boxes(annotation: voc.Annotation) -> voc.Annotation:
    for box in annotation.boxes:
        if box.is_empty:
            warnings.warn(f"{annotation.path}: dropped a box with no area: {box.name} at {box.corners}.", stacklevel=1)
    return replace(annotation, boxes=tuple(box for box in annotation.boxes if not box.is_empty))


def _collate(samples: list[Sample]) -> Batch:
    return [image for image, _ in samples], [target for _, target in samples]
