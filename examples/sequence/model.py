"""The grapheme-to-phoneme model as a plain LightningModule."""

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import LambdaLR
from torchmetrics.text import WordErrorRate

from examples.sequence.data import FIRST_SYMBOL, PAD, Batch
from examples.sequence.network import ConvS2S


class Transcriber(LightningModule):
    """Trains with Adam at a rate of ``lr * model_size ** -0.5 * min(step ** -0.5, step * warmup ** -1.5)``.

    It logs ``train_loss``; the teacher-forced ``val_loss``, ``val_accuracy``, ``test_loss`` and ``test_accuracy``; and
    ``test_per``, the phoneme error rate of greedy decoding.

    Args:
        num_letters: The size of the alphabet.
        num_phonemes: The number of different phonemes.
        lr: The factor in front of the Noam schedule.
        model_size: The schedule's model size. It does not change the network.
        warmup: The step at which the rate peaks.
        channels: The width of the network.
        layers: Convolutions in the encoder, and in the decoder.
    """

    def __init__(
        self,
        num_letters: int,
        num_phonemes: int,
        lr: float = 0.6,
        model_size: int = 64,
        warmup: int = 100,
        channels: int = 64,
        layers: int = 2,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.lr, self.model_size, self.warmup = lr, model_size, warmup
        self.network = ConvS2S(FIRST_SYMBOL + num_letters, FIRST_SYMBOL + num_phonemes, channels, layers)
        self.error_rate = WordErrorRate()  # its "words" are phonemes here

    def forward(self, letters: Tensor) -> Tensor:
        return self.network.greedy(letters)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = cross_entropy(*self._teacher_force(batch))
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate(batch, "test")
        letters, phonemes = batch
        self.error_rate.update(_as_text(self(letters)), _as_text(phonemes))
        self.log("test_per", self.error_rate)

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        optimizer = torch.optim.Adam(self.parameters(), lr=self.lr, betas=(0.9, 0.98), eps=1e-9)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": LambdaLR(optimizer, self._noam), "interval": "step"},
        }

    def _noam(self, finished_steps: int) -> float:
        step = finished_steps + 1
        factor: float = self.model_size**-0.5 * min(step**-0.5, step * self.warmup**-1.5)
        return factor

    def _teacher_force(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The logits and the right answers at every position that is not padding."""
        letters, phonemes = batch
        present = phonemes != PAD
        return self.network(letters, phonemes)[present], phonemes[present]

    def _evaluate(self, batch: Batch, stage: str) -> None:
        logits, answers = self._teacher_force(batch)
        metrics = {
            f"{stage}_loss": cross_entropy(logits, answers),
            f"{stage}_accuracy": (logits.argmax(dim=-1) == answers).float().mean(),
        }
        self.log_dict(metrics, prog_bar=True, batch_size=len(answers), sync_dist=True)


def _as_text(rows: Tensor) -> list[str]:
    return [" ".join(str(symbol) for symbol in row if symbol >= FIRST_SYMBOL) for row in rows.tolist()]
