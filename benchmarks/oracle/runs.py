"""One fit on one rank, and all that it leaves behind."""

import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy

from benchmarks.oracle.cases import Case
from benchmarks.oracle.data import ROOM, Batches, Samples, batches_of, loader
from benchmarks.oracle.layouts import LAYOUTS
from benchmarks.oracle.steps import STEPS, Step
from lightning_stability import Incident, NaNRollback, Stabilizer


class Run(NamedTuple):
    """A fit to make.

    Attributes:
        batches: For each rank, those of the case's phase.
        absent: The training batches that the last rank does without, so that the update is the other ranks' mean.
    """

    case: Case
    batches: tuple[Batches, ...]
    guarded: bool
    absent: tuple[int, ...] = ()


@dataclass
class Outcome:
    """What one rank was left with.

    Attributes:
        weights: The module's ``state_dict``.
        scores: The logged values, and what the steps wrote to plain attributes.
        incidents: The kind and action of each.
        blamed: The split and index of each sample that is listed as certainly bad.
        error: The type and text of the exception that ended the fit.
    """

    weights: dict[str, Any] = field(default_factory=dict)
    scores: dict[str, Any] = field(default_factory=dict)
    incidents: set[tuple[str, str]] = field(default_factory=set)
    blamed: set[tuple[str, int]] = field(default_factory=set)
    error: str = ""


def _module(case: Case, rank: int, ranks: int) -> Step:
    # In training only the last rank is short of room, so that ranks differ in how often they run the step.
    has_room = case.fault == "no_room" and case.phase == "train" and rank < ranks - 1
    bases = (STEPS[case.step],) if case.layout == "default" else (STEPS[case.step], LAYOUTS[case.layout])
    module: Step = type("Module", bases, {})("none" if has_room else case.fault)
    return module


def _blamed(folder: str) -> set[tuple[str, int]]:
    path = Path(folder, "stability", "bad_samples.jsonl")
    listed = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return {(sample["split"], sample["index"]) for sample in listed if sample.get("certain")}


def fit(run: Run, rank: int = 0) -> Outcome:
    """Fit for one epoch. A case about validation first trains on one good batch that fits."""
    case, ranks = run.case, len(run.batches)
    module, collate = _module(case, rank, ranks), LAYOUTS[case.layout].collate
    module.absent = run.absent
    loaders = [loader(case.source, Samples(case.fault, ranks), run.batches[rank], collate)]
    if case.phase == "val":
        loaders.insert(0, loader("map", Samples("none", ranks), (batches_of(rank, ranks)[0][:ROOM],), collate))
    incidents: list[Incident] = []
    callbacks: list[Callback] = []
    if run.guarded:
        rollback = NaNRollback(salvage="always")
        callbacks.append(Stabilizer(rollback=rollback, clipping=False, on_incident=incidents.append))
    outcome = Outcome()
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            accelerator="cpu",
            devices=ranks,
            strategy=DDPStrategy() if ranks > 1 else "auto",
            use_distributed_sampler=False,
            callbacks=callbacks,
            max_epochs=1,
            limit_val_batches=None if case.phase == "val" else 0,
            num_sanity_val_steps=0,
            default_root_dir=folder,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        try:
            trainer.fit(module, loaders[0], loaders[1] if case.phase == "val" else None)
        except Exception as error:
            outcome.error = f"{type(error).__name__}: {error}"
        else:
            outcome.weights = dict(module.state_dict())
            scores = trainer.callback_metrics | module.kept()
            outcome.scores = {name: torch.as_tensor(value) for name, value in scores.items()}
        outcome.blamed = _blamed(folder)
    outcome.incidents = {(incident.kind, incident.action) for incident in incidents}
    return outcome
