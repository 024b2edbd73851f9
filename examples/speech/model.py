"""A masking network for speech enhancement, written with no thought for stability."""

from typing import Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics.functional.audio import scale_invariant_signal_distortion_ratio as si_sdr

MASK_FLOOR = 0.01  # attenuate by 40 dB at most
PCM_FULL_SCALE = 2**15


class Stft(nn.Module):
    """A short-time Fourier transform with half-overlapping Hann windows, and its inverse."""

    window: Tensor

    def __init__(self, n_fft: int) -> None:
        super().__init__()
        self.n_fft = n_fft
        self.register_buffer("window", torch.hann_window(n_fft), persistent=False)

    def forward(self, waveform: Tensor) -> Tensor:
        return torch.stft(waveform, self.n_fft, self.n_fft // 2, window=self.window, return_complex=True)

    def inverse(self, spectrum: Tensor, length: int) -> Tensor:
        return torch.istft(spectrum, self.n_fft, self.n_fft // 2, window=self.window, length=length)


class EnhancementLoss(nn.Module):
    """L1 between waveforms plus squared error between power-compressed band magnitudes.

    It has a common flaw, kept on purpose: ``magnitude ** 0.3`` is finite at zero, but its gradient is not.
    """

    def __init__(self, n_fft: int, check_nan: bool = True) -> None:
        super().__init__()
        self.stft = Stft(n_fft)
        self.check_nan = check_nan

    def forward(self, estimate: Tensor, clean: Tensor) -> Tensor:
        if self.check_nan and (estimate.isnan().any() or clean.isnan().any()):
            raise ValueError("The waveforms contain NaN.")
        return F.l1_loss(estimate, clean) + 0.1 * F.mse_loss(self._compress(estimate), self._compress(clean))

    def _compress(self, waveform: Tensor) -> Tensor:
        # A single faint bin can round to exactly zero. A band of four is zero only in silence.
        magnitude = F.avg_pool1d(self.stft(waveform).abs().mT, 4)
        return magnitude**0.3


class SpeechEnhancer(LightningModule):
    """Masks the noisy spectrum with a stack of dilated convolutions over time.

    Logs ``train/loss`` and, in dB, ``val/si_sdr`` and ``val/si_sdr_improvement`` (over the noisy input), and the same
    two under ``test/``.

    Args:
        lr: Adam's learning rate.
        channels: The width of the hidden layers.
        layers: The number of residual blocks; each doubles the dilation.
        n_fft: The STFT's window, in samples.
        features: ``"log"`` for centred log magnitudes. ``"pcm"`` for plain magnitudes of the audio in the range of
            16-bit integers, with a normalisation after the first layer: sound in fp32, but too large for fp16.
        check_nan: Whether the loss raises on NaN waveforms. Otherwise it returns NaN.
    """

    def __init__(
        self,
        lr: float = 2e-3,
        channels: int = 96,
        layers: int = 3,
        n_fft: int = 256,
        features: Literal["log", "pcm"] = "log",
        check_nan: bool = True,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.lr = lr
        self.features = features
        bins = n_fft // 2 + 1
        self.stft = Stft(n_fft)
        self.encode = nn.Conv1d(bins, channels, 1)
        self.norm = nn.GroupNorm(1, channels) if features == "pcm" else nn.Identity()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.GroupNorm(1, channels), nn.Conv1d(channels, channels, 3, padding=2**i, dilation=2**i), nn.ReLU()
            )
            for i in range(layers)
        )
        self.decode = nn.Conv1d(channels, bins, 1)
        self.loss = EnhancementLoss(n_fft, check_nan)

    def forward(self, noisy: Tensor) -> Tensor:
        """Enhance waveforms of shape ``(batch, samples)``."""
        spectrum = self.stft(noisy)
        hidden = self.norm(self.encode(self._features(spectrum.abs())))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        mask = MASK_FLOOR + (1 - MASK_FLOOR) * self.decode(hidden).sigmoid()
        return self.stft.inverse(spectrum * mask, noisy.shape[-1])

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        loss: Tensor = self.loss(self(batch["noisy"]), batch["clean"])
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        self._score("val", batch["noisy"], batch["clean"])

    def test_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        self._score("test", batch["noisy"], batch["clean"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.lr)

    def _features(self, magnitude: Tensor) -> Tensor:
        if self.features == "pcm":
            return magnitude * PCM_FULL_SCALE
        level = (magnitude + 1e-4).log()
        return level - level.mean(dim=(1, 2), keepdim=True)

    def _score(self, split: str, noisy: Tensor, clean: Tensor) -> None:
        before, after = si_sdr(noisy, clean).mean(), si_sdr(self(noisy), clean).mean()
        scores = {f"{split}/si_sdr": after, f"{split}/si_sdr_improvement": after - before}
        self.log_dict(scores, prog_bar=True, batch_size=len(clean), sync_dist=True)
