"""The losses. Each logs its ``gain`` on held-out data over the best model that ignores its input."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from benchmarks.small_tasks.data import IGNORED

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Recipe:
    """With ``warm_up`` steps, a cosine decay follows; without, the learning rate is constant."""

    optimizer: Callable[[Iterable[Tensor], float], torch.optim.Optimizer]
    warm_up: int = 0

    def factor(self, steps: float, step: int) -> float:
        return min((step + 1) / self.warm_up, 0.5 + 0.5 * math.cos(math.pi * step / steps)) if self.warm_up else 1.0


class Learner(LightningModule):
    def __init__(self, net: nn.Module, recipe: Recipe, lr: float) -> None:
        super().__init__()
        self.net, self.recipe, self.lr = net, recipe, lr

    def gain(self, inputs: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def test_step(self, batch: Batch) -> None:
        torch.manual_seed(0)
        self.log("gain", self.gain(*batch))

    def configure_optimizers(self) -> Any:
        optimizer = self.recipe.optimizer([p for p in self.parameters() if p.requires_grad], self.lr)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(self.recipe.factor, self.trainer.max_steps))
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Classifier(Learner):
    """Gains accuracy over the commonest class."""

    def training_step(self, batch: Batch) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def gain(self, inputs: Tensor, targets: Tensor) -> Tensor:
        right: Tensor = self.net(inputs).argmax(1) == targets
        return (right.sum() - targets.bincount().max()) / len(targets)


class LanguageModel(Learner):
    """Gains nats a token over the tokens' frequencies."""

    def training_step(self, batch: Batch) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]).flatten(0, 1), batch[1].flatten())

    def gain(self, inputs: Tensor, targets: Tensor) -> Tensor:
        counts = targets[targets != IGNORED].bincount()
        entropy: Tensor = torch.special.entr(counts / counts.sum()).sum()
        return entropy - self.training_step((inputs, targets))


class Autoencoder(Learner):
    """A variational one, whose ``net`` is the encoder and the decoder. Gains nats over the mean picture."""

    net: nn.Sequential

    def training_step(self, batch: Batch) -> Tensor:
        mean, log_variance = self.net[0](batch[0]).chunk(2, 1)
        error = self.net[1](mean + torch.randn_like(mean) * (log_variance / 2).exp()) - batch[1].flatten(1)
        loss: Tensor = error.square().sum() + (mean.square() + log_variance.exp() - 1 - log_variance).sum()
        return loss / (2 * len(mean))

    def gain(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return targets.var(0).sum() / 2 - self.training_step((inputs, targets))


class Diffusion(Learner):
    """Gains squared error over telling no noise at all."""

    def training_step(self, batch: Batch) -> Tensor:
        clean = batch[0]
        noise, level = torch.randn_like(clean), torch.rand(len(clean), 1, 1, 1)
        noisy = (1 - level).sqrt() * clean + level.sqrt() * noise
        return nn.functional.mse_loss(self.net(torch.cat([noisy, level.expand_as(clean[:, :1])], 1)), noise)

    def gain(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return 1 - self.training_step((inputs, targets))
