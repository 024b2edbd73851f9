"""Small networks of the usual families."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.small_tasks.data import PRETRAINED


def perceptron(*widths: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def convolutional(*, norm: bool) -> nn.Sequential:
    """For a spectrogram, taken as a picture."""
    layers: list[nn.Module] = [nn.Unflatten(1, (1, -1))]
    for pair in pairwise((1, 12, 24, 48)):
        layers += [nn.Conv2d(*pair, 3, stride=2, padding=1), *[nn.BatchNorm2d(pair[1])] * norm, nn.ReLU()]
    return nn.Sequential(*layers, *perceptron(48 * 9, 64, 10))


class Transformer(nn.Module):
    """Gives an answer for each position if it is ``causal``, and else one from their mean."""

    def __init__(
        self,
        embed: nn.Module,
        classes: int,
        *,
        pre_norm: bool,
        causal: bool = False,
        depth: int = 3,
        dropout: float = 0,
    ) -> None:
        super().__init__()
        self.embed, self.causal = embed, causal
        self.positions = nn.Parameter(torch.randn(24, 48) * (1.0 if isinstance(embed, nn.Embedding) else 0.02))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(48, 4, 96, dropout, batch_first=True, norm_first=pre_norm) for _ in range(depth)
        )
        self.norm = nn.LayerNorm(48) if pre_norm else nn.Identity()
        self.head = nn.Linear(48, classes)

    def forward(self, inputs: Tensor) -> Any:
        states = self.embed(inputs) + self.positions[: inputs.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(inputs.shape[1]) if self.causal else None
        for layer in self.layers:
            states = layer(states, mask, is_causal=self.causal)
        return self.head(self.norm(states) if self.causal else self.norm(states).mean(1))


class Recurrent(nn.Module):
    """Gives an answer for each position if it is ``causal``, and else one from the last."""

    def __init__(self, embed: nn.Module, layers: nn.RNNBase, classes: int, *, causal: bool = False) -> None:
        super().__init__()
        self.embed, self.layers, self.head, self.causal = embed, layers, nn.Linear(layers.hidden_size, classes), causal

    def forward(self, inputs: Tensor) -> Any:
        states, _ = self.layers(self.embed(inputs))
        return self.head(states if self.causal else states[:, -1])


class Denoiser(nn.Module):
    """Tells the noise in a picture, whose fourth channel gives its level."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(4, 16, 3, padding=1), nn.SiLU())
        self.middle = nn.Sequential(
            nn.Conv2d(16, 32, 4, 2, 1), nn.GroupNorm(4, 32), nn.SiLU(), nn.ConvTranspose2d(32, 16, 2, 2), nn.SiLU()
        )
        self.last = nn.Conv2d(16, 3, 3, padding=1)

    def forward(self, noisy: Tensor) -> Any:
        features = self.first(noisy)
        return self.last(features + self.middle(features))


class AdaptedLanguageModel(nn.Module):
    """Two layers of a pretrained model, and only these tokens of its vocabulary, with LoRA."""

    def __init__(self, vocabulary: list[int]) -> None:
        from peft import LoraConfig, inject_adapter_in_model
        from transformers import AutoModel

        super().__init__()
        body: Any = AutoModel.from_pretrained(PRETRAINED, n_layer=2, use_cache=False)
        body.wte = nn.Embedding.from_pretrained(body.wte.weight[vocabulary])
        config = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn", "c_fc", "c_proj"], fan_in_fan_out=True)
        self.body: Any = inject_adapter_in_model(config, body).train()

    def forward(self, tokens: Tensor) -> Any:
        return self.body(tokens).last_hidden_state @ self.body.wte.weight.T
