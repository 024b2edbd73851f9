"""Guards other projects' LightningModules, unmodified: ``python -m benchmarks.third_party [LIBRARY ...]``.

Each library trains its own model its own way, on random data. Install the libraries first; docs/compatibility.md has
the command.
"""

import argparse
import contextlib
import logging
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer, seed_everything
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_stability import Incident, Stabilizer
from lightning_stability.callbacks.namespaces import EitherCallback, release_of

FAULT_STEP = 5
QUIET: dict[str, Any] = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def waves(series: int, length: int) -> Any:
    import pandas as pd

    time = np.tile(np.arange(length), series)
    values = 2 + np.sin(time / 3) + 0.1 * np.random.randn(len(time))
    return pd.DataFrame({"unique_id": np.repeat(np.arange(series), length).astype(str), "ds": time, "y": values})


def fit_pytorch_forecasting(callbacks: list[Any]) -> None:
    from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

    columns = {"time_idx": "ds", "target": "y", "group_ids": ["unique_id"], "time_varying_unknown_reals": ["y"]}
    data = TimeSeriesDataSet(waves(4, 60), **columns, max_encoder_length=12, max_prediction_length=4)
    module = TemporalFusionTransformer.from_dataset(data, hidden_size=8, learning_rate=0.01)
    loaders = (data.to_dataloader(train=train, batch_size=16) for train in (True, False))
    Trainer(**QUIET, max_epochs=2, limit_val_batches=2, callbacks=callbacks).fit(module, *loaders)


def fit_darts(callbacks: list[Any]) -> None:
    from darts import TimeSeries
    from darts.models import NBEATSModel

    series = TimeSeries.from_values(waves(1, 200)["y"].to_numpy(np.float32))
    options = {"pl_trainer_kwargs": {**QUIET, "callbacks": callbacks}, "random_state": 0, "batch_size": 16}
    model = NBEATSModel(12, 4, num_stacks=2, layer_widths=16, n_epochs=2, **options)
    model.fit(series, val_series=series[:60])
    model.predict(4)


def fit_neuralforecast(callbacks: list[Any]) -> None:
    from neuralforecast import NeuralForecast
    from neuralforecast.models import NHITS

    options = {"max_steps": 24, "val_check_steps": 12, "batch_size": 2, "windows_batch_size": None}
    model = NHITS(4, 12, mlp_units=3 * [[16, 16]], callbacks=callbacks, **options, **QUIET)
    forecaster = NeuralForecast([model], freq=1)
    forecaster.fit(waves(8, 60), val_size=4)
    forecaster.predict()


def fit_torchgeo(callbacks: list[Any]) -> None:
    from torchgeo.trainers import SemanticSegmentationTask

    images = torch.randn(48, 3, 32, 32)
    samples: Any = [{"image": image, "mask": (image[0] > 0).long()} for image in images]
    module = SemanticSegmentationTask(model="unet", backbone="resnet18", num_classes=2)
    loaders = DataLoader(samples, 4, shuffle=True), DataLoader(samples[:8], 4)
    Trainer(**QUIET, max_epochs=2, callbacks=callbacks).fit(module, *loaders)


def fit_chemprop(callbacks: list[Any]) -> None:
    from chemprop import data, models
    from chemprop import nn as layers

    molecules = ["C" * length + end for length in range(2, 14) for end in ("O", "N", "Cl", "C(=O)O")]
    points = [data.MoleculeDatapoint.from_smi(smiles, np.array([len(smiles) / 10])) for smiles in molecules]
    parts = layers.BondMessagePassing(d_h=32), layers.MeanAggregation(), layers.RegressionFFN(input_dim=32)
    loaders = (data.build_dataloader(data.MoleculeDataset(points), 4, seed=0, shuffle=train) for train in (True, False))
    Trainer(**QUIET, max_epochs=3, callbacks=callbacks).fit(models.MPNN(*parts, batch_norm=True), *loaders)


def fit_scvi(callbacks: list[Any]) -> None:
    import anndata
    import scvi

    cells = anndata.AnnData(np.random.poisson(3, (200, 50)).astype(np.float32))
    scvi.settings.seed = 0
    scvi.model.SCVI.setup_anndata(cells)
    options = {"accelerator": "cpu", "enable_progress_bar": False, "check_val_every_n_epoch": 1}
    scvi.model.SCVI(cells).train(max_epochs=2, batch_size=16, callbacks=callbacks, **options)


@dataclass(frozen=True)
class Library:
    fit: Callable[[list[Any]], None]
    model_input: Callable[[Any], Tensor]  # the part of a batch to spoil


LIBRARIES = {
    "pytorch-forecasting": Library(fit_pytorch_forecasting, lambda batch: batch[0]["encoder_cont"]),
    "darts": Library(fit_darts, lambda batch: batch.past_target),
    "neuralforecast": Library(fit_neuralforecast, lambda batch: batch["temporal"][:, 0]),
    "torchgeo": Library(fit_torchgeo, lambda batch: batch["image"]),
    "chemprop": Library(fit_chemprop, lambda batch: batch.bmg.V),
    "scvi-tools": Library(fit_scvi, lambda batch: batch["X"]),
}


@dataclass
class Run:
    module: str = ""
    release: str = ""
    state: dict[str, Tensor] | None = None  # of a fit that reached its end
    error: Exception | None = None

    def verdict(self) -> str:
        if self.error is not None or self.state is None:
            return f"raises `{type(self.error).__name__}`"
        return "finite" if all(tensor.isfinite().all() for tensor in self.state.values()) else "NaN weights"


def train(library: Library, fault: str | None, guard: dict[str, Any] | None) -> tuple[Run, list[str]]:
    """One fit, unguarded or with a Stabilizer of these options; also returns the actions that it took."""
    run, actions = Run(), []

    # Some libraries copy their callbacks, so these report through their closures.
    def note(incident: Incident) -> None:
        actions.append(incident.action)

    class Probe(EitherCallback):
        def on_train_batch_start(self, trainer: Any, module: nn.Module, batch: Any, batch_idx: int) -> None:
            run.module, run.release = type(module).__name__, release_of(trainer)
            if trainer.global_step == FAULT_STEP and fault == "batch":
                library.model_input(batch)[0] = torch.nan
            if trainer.global_step == FAULT_STEP and fault == "weight":
                used = next(p for p in trainer.optimizers[0].state if p.ndim > 1)
                used.data.fill_(torch.nan)

        def on_train_end(self, trainer: Any, module: nn.Module) -> None:
            state = {**module.state_dict(), **trainer.callback_metrics}
            run.state = {name: value.clone() for name, value in state.items() if isinstance(value, Tensor)}

    seed_everything(0, verbose=False)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(sys.stderr):
        try:
            library.fit([Probe(), *([] if guard is None else [Stabilizer(**guard, on_incident=note)])])
        except Exception as error:
            if guard is not None or fault is None:
                raise
            run.error = error
    return run, actions


def check(name: str) -> bool:
    """Print one row of the table, and return whether all is as it should be."""
    library = LIBRARIES[name]
    plain, _ = train(library, None, None)
    guarded, alarms = train(library, None, {"clipping": False})
    assert plain.state and guarded.state
    same = plain.state.keys() == guarded.state.keys()
    same = same and all(torch.equal(tensor, guarded.state[key]) for key, tensor in plain.state.items())
    cells = [f"{name} {version(name)}", f"`{plain.module}`", plain.release.split()[0]]
    cells.append(", ".join(["bit-identical" if same else "**differs**", *alarms]))
    passed = same and not alarms
    for fault, expected in (("batch", ["skip"]), ("weight", ["rollback"])):
        (unguarded, _), (rescued, actions) = train(library, fault, None), train(library, fault, {})
        cells += [unguarded.verdict(), ", ".join([*actions, rescued.verdict()])]
        passed = passed and actions == expected and rescued.verdict() == "finite"
    print(f"| {' | '.join(cells)} |", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", help=f"any of {', '.join(LIBRARIES)}; all by default")
    names = parser.parse_args().libraries or list(LIBRARIES)
    if unknown := set(names) - set(LIBRARIES):
        parser.error(f"no check for {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    print("| Library | Module | Package | Healthy | NaN input | ...guarded | NaN weight | ...guarded |")
    print("| --- " * 8 + "|")
    failed = [name for name in names if not check(name)]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
