"""Writes one of each thing that users store: `python -m tests.stored.write tests/stored/format-2`.

A released folder is frozen: later releases must open it as it is. A new format gets a new folder. The frozen files
depend on `Model` and `data`, which is why those are not the ones of `tests.helpers`.

Checkpoints are not kept. What they hold besides the weights and the loop's counters is frozen as YAML, and `thaw` lays
that over the checkpoint of the same run, made anew.
"""

import contextlib
import io
import json
import math
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import torch
import yaml
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_stability import AdaptiveGradientClipping, MemoryGrowthMonitor, Stabilizer, clipping
from tests.helpers import fit, fp16

STEPS = 40
TOO_LARGE = 24
NO_FILES = {"default_root_dir": "memory://unused"}
CLIPPING = {
    "median": clipping.MedianClip,
    "autoclip": clipping.AutoClip,
    "zclip": clipping.ZClip,
    "agc": clipping.AGC,
    "adagc": lambda: clipping.AdaGC(warmup_steps=5),
}

# No option is at its default.
HANDLER = {"on_incident": "tests.stored.write.handle"}
OPTIONS = {
    "NaNRollback": {
        "skip_exceptions": ["AssertionError", "json.JSONDecodeError"],
        "max_skips": 100,
        "max_rollbacks": 4,
        "budget_window": 200,
        "lower_lr": False,
        "snapshot_every": 60,
        "max_snapshots": 4,
        "snapshot_storage": "disk",
        "replay": False,
        "save_batches": False,
    },
    "AMPOverflowGuard": {"min_scale": 0.5, "fallback": "fp32", "replay": False},
    "MemoryGrowthMonitor": {"host_limit": "8TiB", "device_limit": 2**33, "near_limit": "stop", "max_oom_skips": 2},
}
METHOD_OPTIONS = {
    "MedianClip": {"window": 64},
    "AutoClip": {"percentile": 50.0},
    "ZClip": {"z_threshold": 3.0, "alpha": 0.9, "warmup_steps": 10},
    "AGC": {"ratio": 0.1, "eps": 0.01, "exclude": ["net.2"]},
    "AdaGC": {"headroom": 1.1, "beta": 0.9, "warmup_steps": 10, "warmup_norm": 2.0},
}


def handle(incident):
    pass


class Model(LightningModule):
    """Runs out of memory on a batch of `TOO_LARGE` rows."""

    def __init__(self, lr: float = 0.02):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 1))
        self.register_buffer("bounds", torch.tensor([0.0, math.inf]))
        self.lr = lr

    def training_step(self, batch, batch_idx):
        if len(batch["y"]) == TOO_LARGE:
            raise torch.OutOfMemoryError("out of memory")
        return (self.net(batch["x"]).squeeze(1) - batch["y"]).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx), batch_size=1)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.lr)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def data(count, rows=8, inputs=1.0, targets=1.0):
    """With no random numbers, whose streams may change between releases of torch."""
    xs = torch.arange(count * rows * 4, dtype=torch.float64).square().sin().float().view(count, rows, 4)
    return [{"x": inputs * x, "y": targets * (x @ torch.linspace(-1, 1, 4))} for x in xs]


def spike():
    return data(1, targets=100.0)


class AppliedNorms(Callback):
    """Keeps the gradient norm of each update, after clipping."""

    def __init__(self):
        self.norms = []

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.norms.append(float(torch.cat([parameter.grad.flatten() for parameter in pl_module.parameters()]).norm()))


def troubled_run(**options):
    """A learning rate that is far too high, then a NaN input, then a batch that does not fit."""
    batches = data(STEPS)
    batches[30]["x"][5, 0] = math.nan
    batches[35] = data(1, TOO_LARGE)[0]
    return fit(Model(lr=50.0), batches, Stabilizer(memory=MemoryGrowthMonitor(split_batches=False)), **options)


def fallback_run(**options):
    return fit(Model(), data(8, inputs=1e6), Stabilizer(), plugins=fp16(), **options)


def clipping_run(name, more=(), *callbacks, **options):
    callback = AdaptiveGradientClipping(method=CLIPPING[name]())
    return fit(Model(), [*data(STEPS), *more], callback, *callbacks, **options)


RUNS = {
    "troubled": troubled_run,
    "fallback": fallback_run,
    **{f"clipping-{name}": partial(clipping_run, name) for name in CLIPPING},
}


def clipped_norm(name):
    """The norm that a spike just after the checkpoint is clipped to, in a run that was never interrupted."""
    clipping_run(name, spike(), applied := AppliedNorms(), **NO_FILES)
    return applied.norms[-1]


def checkpoint_of(trainer):
    with tempfile.TemporaryDirectory() as folder:
        trainer.save_checkpoint(path := Path(folder, "saved.ckpt"))
        return torch.load(path, weights_only=True)


def freeze(checkpoint, path):
    state = {key: value for key, value in checkpoint.items() if key not in ("state_dict", "loops")}
    path.write_text(yaml.dump(state, sort_keys=False, default_flow_style=None, width=120))


@cache
def thaw(path):
    return {**checkpoint_of(RUNS[path.stem](**NO_FILES)), **yaml.full_load(path.read_text())}


def entry(name, **options):
    return {"class_path": f"lightning_stability.{name}", "init_args": options}


def build_from_cli(*arguments):
    kept, sys.argv = sys.argv, ["train.py", "--trainer.accelerator=cpu", "--trainer.logger=false", *arguments]
    try:
        return LightningCLI(Model, run=False, seed_everything_default=False)
    finally:
        sys.argv = kept


def write_config():
    """One config as `--print_config` gives it, and the entries that cannot share a Trainer with that one."""
    rollback, amp, memory = (entry(name, **options, **HANDLER) for name, options in OPTIONS.items())
    methods = [*(entry(f"clipping.{name}", **options) for name, options in METHOD_OPTIONS.items()), *CLIPPING]
    first, *others = (entry("AdaptiveGradientClipping", method=method, max_norm=2.5, **HANDLER) for method in methods)
    together = entry("Stabilizer", rollback=rollback, clipping=first, amp=amp, memory=memory, **HANDLER)
    callbacks = [together, entry("Stabilizer", clipping=False), *others]
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        build_from_cli(f"--trainer.callbacks={json.dumps(callbacks)}", "--print_config")
    config, *entries = yaml.safe_load(printed.getvalue())["trainer"]["callbacks"]
    Path("config.yaml").write_text(yaml.safe_dump({"trainer": {"callbacks": [config]}}, sort_keys=False))
    Path("entries.yaml").write_text(yaml.safe_dump(entries, sort_keys=False))


def main(folder):
    folder.mkdir()  # never over a frozen one
    with contextlib.chdir(folder):
        trainers = {
            name: run(**({"default_root_dir": "."} if name == "troubled" else NO_FILES)) for name, run in RUNS.items()
        }
        for name, trainer in trainers.items():
            freeze(checkpoint_of(trainer), Path(f"{name}.yaml"))
        lr = trainers["troubled"].optimizers[0].param_groups[0]["lr"]
        expected = {"lr": lr, "clipped_norm": {name: clipped_norm(name) for name in CLIPPING}}
        Path("expected.json").write_text(json.dumps(expected, indent=2) + "\n")
        write_config()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
