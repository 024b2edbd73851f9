"""A sweep sees what each learning rate gives."""

import pickle
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
from lightning.pytorch import Callback

from lightning_stability import NaNRollback, StabilityError
from lightning_stability.compat.sweeps import sweep_of
from tests.distributed.launch import CONTEXT
from tests.helpers import After, Net, actions, assert_identical, fit, guard, make_trainer, outcome, poison_weight, sgd
from tests.rollback.support import DATA, Classifier, accuracy

MODULES = {
    "Optuna": "optuna_integration.pytorch_lightning.pytorch_lightning",
    "Ray Tune": "ray.tune.integration.pytorch_lightning",
}


def callback_of(library):
    """A user's subclass of that library's callback."""
    return type("Mine", (type("Theirs", (Callback,), {"__module__": MODULES[library]}),), {})()


@cache
def unguarded(lr):
    return outcome(fit(Classifier(lr), DATA))


@pytest.mark.parametrize("lr", [0.5, 5.0], ids=["quiet", "loud"])
@pytest.mark.parametrize("library", [*MODULES, "W&B"])
def test_ruinous_rate_gives_what_it_gives_unguarded(library, lr, monkeypatch):
    if library not in MODULES:
        monkeypatch.setenv("WANDB_SWEEP_ID", "k3x9a1bc")
    callback, incidents = guard()
    swept = fit(Classifier(lr), DATA, callback, *[callback_of(library)] if library in MODULES else [])
    assert_identical(outcome(swept), unguarded(lr))
    assert actions(incidents) == ["alert"] and f"left so for the {library} sweep" in incidents[0].message


def test_user_may_allow_a_cut_all_the_same():
    callback, incidents = guard(lower_lr=True)
    assert accuracy(fit(Classifier(2.0), DATA, callback, callback_of("Optuna"))) > 0.75
    assert incidents[-1].details["lr_scale"] < 0.1


def test_accident_is_still_rolled_back():
    callback, incidents = guard()
    assert accuracy(fit(Classifier(0.01), DATA, callback, callback_of("Ray Tune"), After([60], poison_weight))) > 0.75
    assert actions(incidents) == ["rollback"]


def test_hopeless_trial_does_not_end_optunas_study(monkeypatch):
    class TrialPruned(Exception):
        pass

    monkeypatch.setitem(sys.modules, "optuna", SimpleNamespace(TrialPruned=TrialPruned))
    for others, pruned in (([callback_of("Optuna")], True), ([callback_of("Ray Tune")], False)):
        with pytest.raises(StabilityError) as caught:
            fit(Net(sgd(50.0), norm=False), DATA * 3, guard(max_rollbacks=1)[0], *others)
        assert isinstance(caught.value, TrialPruned) == pruned
        assert pickle.loads(pickle.dumps(caught.value)).checkpoint_path == caught.value.checkpoint_path


def called_from(module, function):
    return eval("lambda: function()", {"__name__": module, "function": function})()


@pytest.mark.parametrize(
    ("caller", "sweep"),
    [
        ("optuna.study._optimize", "Optuna"),
        ("ray.tune.trainable.function_trainable", "Ray Tune"),
        ("ray.train.v2._internal.util", None),
        ("hydra.core.utils", None),
        ("lightning.pytorch.tuner.tuning", None),
        ("lightning.pytorch.cli", None),
        ("optuna_study", None),
    ],
)
def test_caller(caller, sweep):
    assert called_from(caller, lambda: sweep_of(make_trainer())) == sweep


@pytest.mark.parametrize(
    ("variable", "value", "sweep"),
    [("NNI_TRIAL_JOB_ID", "rnfL2", "NNI"), ("CLOUD_ML_TRIAL_ID", "3", "Vertex AI"), ("CLOUD_ML_TRIAL_ID", "0", None)],
)
def test_environment(variable, value, sweep, monkeypatch):
    monkeypatch.setenv(variable, value)
    assert sweep_of(make_trainer()) == sweep


def note_sweep(callback):
    Path("sweep").write_text(str(sweep_of(make_trainer(callback))))


def test_spawned_rank_hears_of_it_and_a_saved_callback_does_not():
    rank = CONTEXT.Process(target=note_sweep, args=(callback := NaNRollback(),))
    called_from("optuna.study._optimize", rank.start)
    rank.join()
    assert Path("sweep").read_text() == "Optuna"
    saved = called_from("optuna.study._optimize", lambda: pickle.dumps(callback))
    assert sweep_of(make_trainer(pickle.loads(saved))) is None


def test_study_of_the_real_optuna():
    optuna = pytest.importorskip("optuna")

    def objective(trial):
        trainer = fit(Classifier(trial.suggest_float("lr", 5.0, 5.0)), DATA, guard()[0])
        assert_identical(outcome(trainer), unguarded(5.0))
        fit(Net(sgd(50.0), norm=False), DATA * 3, guard(max_rollbacks=1)[0])

    (study := optuna.create_study()).optimize(objective, n_trials=1)
    assert [trial.state.name for trial in study.trials] == ["PRUNED"]


@pytest.mark.parametrize(
    ("words", "sweeps"),
    [
        ("+lr=1", [None]),
        ("-m +lr=1 +sizes=[1,2]", [None]),
        ("-m +lr=1,2 hydra.job.chdir=True", ["Hydra"] * 2),
    ],
)
def test_real_hydra(words, sweeps, monkeypatch):
    hydra, found = pytest.importorskip("hydra"), []
    monkeypatch.setattr(sys, "argv", ["train.py", *words.split(), "hydra/job_logging=none", "hydra/hydra_logging=none"])
    hydra.main(None, version_base=None)(lambda _: found.append(sweep_of(make_trainer())))()
    assert found == sweeps and sweep_of(make_trainer()) is None


@pytest.mark.parametrize("tuned", [True, False])
def test_worker_of_the_real_ray_train(tuned, monkeypatch):
    """With no cluster, so the worker's context is set by hand."""
    context = pytest.importorskip("ray.train.v2._internal.execution.context")
    reporting = pytest.importorskip("ray.tune.integration.ray_train").TuneReportCallback
    config = context.RunConfig(callbacks=[reporting.__new__(reporting)] if tuned else None)
    run = pickle.loads(pickle.dumps(context.TrainRunContext(config, None, None, None, None)))
    monkeypatch.setattr(context, "_train_context", SimpleNamespace(train_run_context=run))
    assert sweep_of(make_trainer()) == ("Ray Tune" if tuned else None)
