"""A small ConvS2S (Gehring et al., 2017): gated convolutions, with attention in every decoder layer."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from examples.sequence.data import EDGE, PAD

_KERNEL = 3
_POSITIONS = 64  # later positions share the last embedding
_HALF = 0.5**0.5  # keeps the variance of a sum of two terms


class ConvS2S(nn.Module):
    def __init__(self, source_symbols: int, target_symbols: int, channels: int, layers: int) -> None:
        super().__init__()
        self.embed_source = _Embedding(source_symbols, channels)
        self.embed_target = _Embedding(target_symbols, channels)
        self.encoder = nn.ModuleList(_GatedConvolution(channels, causal=False) for _ in range(layers))
        self.decoder = nn.ModuleList(_GatedConvolution(channels, causal=True) for _ in range(layers))
        self.queries = nn.ModuleList(nn.Linear(channels, channels) for _ in range(layers))
        self.output = nn.Linear(channels, target_symbols)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """The logits for each position of ``target``, given the positions before it."""
        return self._decode(functional.pad(target[:, :-1], (1, 0), value=EDGE), *self._encode(source))

    def greedy(self, source: Tensor) -> Tensor:
        """The likeliest symbol at each step, up to ``EDGE`` or a limit set by the source's length; then ``PAD``."""
        memory = self._encode(source)
        limits = 2 * (source != PAD).sum(dim=1) + 8
        decoded = torch.full_like(source[:, :1], EDGE)
        done = torch.zeros_like(limits, dtype=torch.bool)
        while not done.all():
            symbols = self._decode(decoded, *memory)[:, -1].argmax(dim=-1).masked_fill(done, PAD)
            done |= (symbols == EDGE) | (decoded.shape[1] >= limits)
            decoded = torch.cat([decoded, symbols[:, None]], dim=1)
        return decoded[:, 1:]

    def _encode(self, source: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        present = source != PAD
        state = embedded = self.embed_source(source)
        for convolution in self.encoder:
            state = (state + convolution(state * present[..., None])) * _HALF
        return state, (state + embedded) * _HALF, present[:, None]

    def _decode(self, previous: Tensor, keys: Tensor, values: Tensor, present: Tensor) -> Tensor:
        state = embedded = self.embed_target(previous)
        for convolution, query in zip(self.decoder, self.queries, strict=True):
            gated = convolution(state)
            scores = (query(gated) + embedded) @ keys.mT * keys.shape[-1] ** -0.5
            context = scores.masked_fill(~present, -torch.inf).softmax(dim=-1) @ values
            state = (state + gated + context) * _HALF
        logits: Tensor = self.output(state)
        return logits


class _Embedding(nn.Module):
    def __init__(self, symbols: int, channels: int) -> None:
        super().__init__()
        self.symbols = nn.Embedding(symbols, channels)
        self.positions = nn.Embedding(_POSITIONS, channels)

    def forward(self, symbols: Tensor) -> Tensor:
        positions = torch.arange(symbols.shape[1], device=symbols.device).clamp(max=_POSITIONS - 1)
        embedded: Tensor = (self.symbols(symbols) + self.positions(positions)) * _HALF
        return embedded


class _GatedConvolution(nn.Module):
    def __init__(self, channels: int, causal: bool) -> None:
        super().__init__()
        self.padding = (_KERNEL - 1, 0) if causal else (_KERNEL // 2, _KERNEL // 2)
        self.convolution = nn.Conv1d(channels, 2 * channels, _KERNEL)

    def forward(self, state: Tensor) -> Tensor:
        return functional.glu(self.convolution(functional.pad(state.mT, self.padding)), dim=1).mT
