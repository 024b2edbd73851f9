"""A CRNN audio classifier, written with no thought for memory."""

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

from examples.classification.data import SAMPLE_RATE, Clips

N_FFT = 256
HOP = 80
MELS = 32


class LogMel(nn.Module):
    """Waveforms to log mel spectrograms of shape ``(batch, MELS, frames)``."""

    window: Tensor
    filters: Tensor

    def __init__(self) -> None:
        super().__init__()
        mels = torch.log1p(torch.linspace(0, SAMPLE_RATE / 2, N_FFT // 2 + 1) / 700)
        spacing = mels[-1] / (MELS + 1)
        centres = spacing * torch.arange(1, MELS + 1)[:, None]
        self.register_buffer("filters", (1 - (mels - centres).abs() / spacing).clamp(min=0), persistent=False)
        self.register_buffer("window", torch.hann_window(N_FFT), persistent=False)

    def forward(self, waveforms: Tensor) -> Tensor:
        spectrum = torch.stft(waveforms, N_FFT, HOP, window=self.window, pad_mode="constant", return_complex=True)
        return (self.filters @ spectrum.abs().square() + 1e-6).log()


class AudioClassifier(LightningModule):
    """A mel spectrogram, two convolutions, and a GRU over the packed frames.

    Logs ``train/loss``, ``val/accuracy`` and ``test/accuracy``.

    Args:
        lr: Adam's learning rate.
        classes: The number of labels.
        channels: The width of the convolutions.
        hidden: The width of the GRU.
        leak: Keep each training batch's feature maps, as if to plot them later, and never let go of them.
    """

    def __init__(
        self, lr: float = 3e-3, classes: int = 10, channels: int = 32, hidden: int = 64, leak: bool = False
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.lr, self.classes, self.leak = lr, classes, leak
        self.spectrogram = LogMel()
        self.convolutions = nn.Sequential(
            nn.BatchNorm2d(1),
            nn.Conv2d(1, channels, 3, stride=2, padding=1),
            nn.BatchNorm2d(channels),
            nn.ReLU(),
            nn.Conv2d(channels, channels, 3, stride=(2, 1), padding=1),
            nn.BatchNorm2d(channels),
            nn.ReLU(),
        )
        self.gru = nn.GRU(channels * MELS // 4, hidden, batch_first=True)
        self.head = nn.Linear(hidden, classes)
        self.feature_maps: list[Tensor] = []

    def setup(self, stage: str) -> None:
        found = len(getattr(self.trainer.datamodule, "classes", ()))  # type: ignore[attr-defined]
        if found > self.classes:
            raise ValueError(f"The data has {found} labels, and the model {self.classes}. Set --model.classes={found}.")

    def forward(self, waveforms: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The logits and the feature maps for padded waveforms of shape ``(batch, samples)``."""
        maps = self.convolutions(self.spectrogram(waveforms).unsqueeze(1))
        frames = lengths.cpu() // HOP // 2 + 1
        packed = pack_padded_sequence(maps.flatten(1, 2).mT, frames, batch_first=True, enforce_sorted=False)
        return self.head(self.gru(packed)[1][-1]), maps

    def training_step(self, batch: Clips, batch_idx: int) -> Tensor:
        logits, maps = self(batch.waveforms, batch.lengths)
        if self.leak:
            self.feature_maps.append(maps)
        loss = F.cross_entropy(logits, batch.labels)
        self.log("train/loss", loss, prog_bar=True, batch_size=len(logits))
        return loss

    def validation_step(self, batch: Clips, batch_idx: int) -> None:
        self._score("val", batch)

    def test_step(self, batch: Clips, batch_idx: int) -> None:
        self._score("test", batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.lr)

    def _score(self, split: str, batch: Clips) -> None:
        logits, _ = self(batch.waveforms, batch.lengths)
        accuracy = (logits.argmax(1) == batch.labels).float().mean()
        self.log(f"{split}/accuracy", accuracy, prog_bar=True, batch_size=len(logits))
