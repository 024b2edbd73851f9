"""Fine-tunes a pretrained language model with LoRA, on NF4 weights, with an 8-bit optimizer, compiled, on two ranks.

The model is two layers of distilgpt2, and the text is the pronouncing dictionary. Each line has a weight in the loss.
Of the damaged lines, half cannot be read, and half have a weight of NaN. The score is the held-out gain in nats a token
over the pretrained model. It needs `pip install transformers peft`.
"""

import argparse
import contextlib
import math
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.ranks import Ranks
from benchmarks.small_tasks.data import Lines
from benchmarks.small_tasks.networks import AdaptedLanguageModel
from benchmarks.tables import table
from benchmarks.tasks import quieten
from lightning_stability import Incident, Stabilizer

_RATE, _STEPS, _DAMAGED_EVERY = 3e-3, 150, 25


class Run(NamedTuple):
    data: Path
    compiler: str
    seed: int
    guard: dict[str, Any] | None
    factor: int = 1
    damaged: bool = False


@dataclass
class Outcome:
    error: str = ""
    gain: float = math.nan
    adapters: list[Tensor] = field(default_factory=list)
    actions: Counter[str] = field(default_factory=Counter)


class QuantisedLinear(nn.Module):
    """In place of GPT-2's ``Conv1D``, whose weight is transposed."""

    def __init__(self, layer: Any) -> None:
        from torchao.quantization import to_nf4

        super().__init__()
        self.weight, self.bias = nn.Parameter(to_nf4(layer.weight.T.contiguous()), requires_grad=False), layer.bias

    def forward(self, x: Tensor) -> Any:
        from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4

        return linear_nf4(x, self.weight) + self.bias


class Weighted(Dataset[tuple[Tensor, Tensor, Tensor]]):
    def __init__(self, lines: Lines, *, damaged: bool) -> None:
        self._lines, self._damaged = lines.train, damaged

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        turn, rest = divmod(index, _DAMAGED_EVERY)
        bad = self._damaged and not rest
        if bad and turn % 2:
            raise OSError(f"line {index} is truncated")
        tokens, targets = self._lines[index]
        return tokens, targets, torch.tensor(math.nan if bad else 1.0)


class FineTuning(LightningModule):
    def __init__(self, lines: Lines, run: Run) -> None:
        super().__init__()
        self.net, self.rate = AdaptedLanguageModel(lines.vocabulary), _RATE * run.factor
        for adapted in [part for part in self.net.modules() if hasattr(part, "base_layer")]:
            adapted.base_layer = QuantisedLinear(adapted.base_layer)
        self.net.compile(backend=run.compiler)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        tokens, targets, weights = batch
        losses = nn.functional.cross_entropy(self.net(tokens).transpose(1, 2), targets, reduction="none")
        return (losses.mean(1) * weights).mean()

    def configure_optimizers(self) -> Any:
        from torchao.optim import AdamW8bit

        return AdamW8bit([each for each in self.parameters() if each.requires_grad], self.rate, weight_decay=0)

    def cpu(self) -> "FineTuning":
        """Lightning calls this as a fit ends, and torch cannot move a tensor subclass that it has compiled."""
        return self

    def held_out_loss(self, lines: Lines) -> float:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            loss = self.eval().training_step([*lines.test, torch.ones(())])
        self.train()
        return float(loss)


def fit(run: Run, rank: int) -> Outcome:
    lines, incidents = Lines(run.data), list[Incident]()
    seed_everything(run.seed, verbose=False)
    torch.compiler.reset()
    module = FineTuning(lines, run)
    before, data = module.held_out_loss(lines), DataLoader(Weighted(lines, damaged=run.damaged), 4, shuffle=True)
    options: Any = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    options["callbacks"] = [] if run.guard is None else [Stabilizer(**run.guard, on_incident=incidents.append)]
    options |= {"accelerator": "cpu", "devices": 2, "strategy": DDPStrategy(), "enable_model_summary": False}
    try:
        with tempfile.TemporaryDirectory() as folder:
            Trainer(max_steps=_STEPS, default_root_dir=folder, **options).fit(module, data)
    except Exception as error:
        return Outcome(f"{type(error).__name__} at step {module.global_step}: {str(error).splitlines()[-1]}")
    adapters = [each.detach() for each in module.parameters() if each.requires_grad]
    return Outcome("", before - module.held_out_loss(lines), adapters, Counter(each.action for each in incidents))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.qlora", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds cmudict/")
    parser.add_argument("--compiler", default="inductor", help="a backend of torch.compile")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(arguments)
    tuned = Run(args.data, args.compiler, args.seed, None)
    runs = {
        "Healthy, unguarded": tuned,
        "Healthy, `Stabilizer(clipping=False)`": tuned._replace(guard={"clipping": False}),
        "100x, unguarded": tuned._replace(factor=100),
        "100x and damaged, `Stabilizer()`": tuned._replace(guard={}, factor=100, damaged=True),
    }
    with contextlib.closing(Ranks(2, fit, Outcome, timeout=1800)) as on_two_ranks:
        outcomes = {name: max(on_two_ranks(run), key=lambda each: len(each.error)) for name, run in runs.items()}
    reference, guarded, *_ = outcomes.values()
    body = [
        [name, each.error or f"{each.gain:.3f} ({each.gain / reference.gain:.0%})", str(dict(each.actions))]
        for name, each in outcomes.items()
    ]
    identical = bool(guarded.adapters) and all(map(torch.equal, guarded.adapters, reference.adapters))
    print(table(["Run", "Gain", "Incidents"], body), f"The healthy runs are bit-identical: {identical}.", sep="\n")
    return int(not identical)


if __name__ == "__main__":
    quieten()
    sys.exit(main())
