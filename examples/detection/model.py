"""Faster R-CNN as a plain LightningModule."""

from typing import Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection import FasterRCNN, fasterrcnn_resnet50_fpn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.models.resnet import BasicBlock, conv1x1
from torchvision.ops import MultiScaleRoIAlign

from examples.detection.data import Batch, Target


class Detector(LightningModule):
    """Trains from scratch with SGD, and logs ``train_loss``, ``val_map_50`` and ``test_map_50``.

    Args:
        num_classes: The number of object classes, without the background.
        lr: The learning rate.
        momentum: SGD's momentum.
        backbone: ``resnet18``, cut down to suit a CPU, or torchvision's standard ``resnet50_fpn``.
        width: Channels in the first stage of ``resnet18``; the standard network has 64.
    """

    def __init__(
        self,
        num_classes: int,
        lr: float = 0.02,
        momentum: float = 0.9,
        backbone: Literal["resnet18", "resnet50_fpn"] = "resnet18",
        width: int = 24,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.lr, self.momentum = lr, momentum
        if backbone == "resnet18":
            self.network = _small_faster_rcnn(num_classes + 1, width)
        elif backbone == "resnet50_fpn":
            self.network = fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None, num_classes=num_classes + 1)
        else:
            raise ValueError(f"`backbone` must be 'resnet18' or 'resnet50_fpn', not {backbone!r}.")
        standard = self.network.transform
        self.network.transform = _KeepSize(1, 1, standard.image_mean, standard.image_std)
        self.network.backbone.to(memory_format=torch.channels_last)
        self.mean_ap = MeanAveragePrecision(iou_thresholds=[0.5])

    def forward(self, images: list[Tensor]) -> list[dict[str, Tensor]]:
        detections: list[dict[str, Tensor]] = self.network(images)
        return detections

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, targets = batch
        loss = torch.stack(list(self.network(images, targets).values())).sum()
        self.log("train_loss", loss, prog_bar=True, batch_size=len(images))
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        images, targets = batch
        self.mean_ap.update(self(images), targets)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self._log_mean_ap("val_map_50")

    def on_test_epoch_end(self) -> None:
        self._log_mean_ap("test_map_50")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=self.momentum)

    def _log_mean_ap(self, name: str) -> None:
        self.log(name, self.mean_ap.compute()["map_50"], prog_bar=True)
        self.mean_ap.reset()


class _KeepSize(GeneralizedRCNNTransform):  # type: ignore[misc]
    """Normalises and pads, but does not resize: the data module has done that once and for all."""

    def resize(self, image: Tensor, target: Target | None = None) -> tuple[Tensor, Target | None]:
        return image, target


def _resnet18_to_layer3(width: int) -> nn.Module:
    """``4 * width`` channels at a stride of 16. torchvision's own ResNet-18 cannot be made narrower."""
    layers = [nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    layers += [BasicBlock(width, width), BasicBlock(width, width)]
    for wide in (2 * width, 4 * width):
        shortcut = nn.Sequential(conv1x1(wide // 2, wide, stride=2), nn.BatchNorm2d(wide))
        layers += [BasicBlock(wide // 2, wide, stride=2, downsample=shortcut), BasicBlock(wide, wide)]
    backbone = nn.Sequential(*layers)
    for module in backbone.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    backbone.out_channels = 4 * width  # type: ignore[assignment]
    return backbone


def _small_faster_rcnn(num_labels: int, width: int) -> FasterRCNN:
    return FasterRCNN(
        _resnet18_to_layer3(width),
        rpn_anchor_generator=AnchorGenerator(sizes=((16, 40, 80),), aspect_ratios=((1.0,),)),
        rpn_pre_nms_top_n_train=300,
        rpn_pre_nms_top_n_test=300,
        rpn_post_nms_top_n_train=100,
        rpn_post_nms_top_n_test=100,
        box_roi_pool=MultiScaleRoIAlign(["0"], output_size=3, sampling_ratio=1),
        box_head=TwoMLPHead(4 * width * 3 * 3, 256),
        box_predictor=FastRCNNPredictor(256, num_labels),
        box_batch_size_per_image=64,
    )
