"""Callbacks that are shared, subclassed or mistyped, and what they ask of loggers and batches."""

import copy
import threading
from collections import Counter, UserDict
from collections.abc import Mapping

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from lightning_stability import (
    AdaptiveGradientClipping,
    AMPOverflowGuard,
    MemoryGrowthMonitor,
    NaNRollback,
    Stabilizer,
)
from tests.helpers import (
    After,
    Net,
    actions,
    assert_identical,
    batches,
    finite,
    fit,
    fp16,
    guard,
    loader,
    make_trainer,
    outcome,
    poison_weight,
    spoiled,
)

KINDS = [Stabilizer, NaNRollback, AdaptiveGradientClipping, AMPOverflowGuard, MemoryGrowthMonitor]


@pytest.mark.parametrize("kind", KINDS)
def test_class_without_parentheses(kind):
    subclass = type("Mine", (kind,), {})  # Lightning writes to whatever it is given
    with pytest.raises(TypeError, match=r"without parentheses. Write callbacks=\[Mine\(\)\]"):
        fit(Net(), batches(1), subclass)


@pytest.mark.parametrize("threaded", [False, True], ids=["nested", "in a thread"])
def test_second_fit_at_the_same_time_is_refused_and_the_first_stays_guarded(threaded):
    def inner():
        try:
            with torch.enable_grad():
                fit(Net(), batches(2), shared)
        except RuntimeError as error:
            refusals.append(str(error))

    def start(*_):
        if threaded:
            (thread := threading.Thread(target=inner)).start()
            thread.join()
        else:
            inner()
        make_trainer(shared).validate(Net(), loader(batches(1)), verbose=False)

    refusals, incidents = [], []
    shared = Stabilizer(on_incident=incidents.append)
    trainer = fit(Net(), spoiled(batches(8), [5]), shared, After([2], start))
    assert len(refusals) == 1 and "is guarding another fit" in refusals[0]
    assert actions(incidents) == ["skip"] and finite(outcome(trainer))
    fit(Net(), spoiled(batches(3), [1]), shared)
    assert actions(incidents) == ["skip"] * 2


def test_hooks_of_a_subclass_are_called_inside_a_stabilizer():
    class Mine(NaNRollback):
        def on_before_optimizer_step(self, trainer, pl_module, optimizer):
            self.log("mine", 1.0)

        def on_save_checkpoint(self, trainer, pl_module, checkpoint):
            checkpoint["mine"] = True

        def teardown(self, trainer, pl_module, stage):
            stages.append(stage)

    stages = []
    trainer = fit(Net(), batches(2), Stabilizer(rollback=Mine()))
    trainer.save_checkpoint("end.ckpt")
    assert trainer.callback_metrics["mine"] == 1 and torch.load("end.ckpt")["mine"] and stages == ["fit"]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_logger_is_called_at_most_once_a_step(accumulate):
    class Counting(CSVLogger):
        def log_metrics(self, metrics, step=None):
            if any(name.startswith("stability/") for name in metrics):
                calls[step] += 1
                names.update(metrics)

    calls, names = Counter(), set()
    data, options = spoiled(batches(24), [3, 23]), {"accumulate_grad_batches": accumulate, "log_every_n_steps": 1}
    options |= {"logger": Counting("."), "plugins": fp16(init_scale=64.0), "val": batches(1), "val_check_interval": 5}
    fit(Net(), data, Stabilizer(), After([7], poison_weight), **options)
    assert calls == dict.fromkeys(range(24 // accumulate), 1)
    assert {name.split("/")[1] for name in names} >= {"skips", "rollbacks", "grad_norm", "loss_scale", "memory"}


@pytest.mark.parametrize("plugins", [list, lambda: fp16(init_scale=64.0)], ids=["fp32", "fp16"])
def test_swa_after_a_bad_last_batch(plugins):
    callback, incidents = guard()
    options = {"max_epochs": 2, "gradient_clip_val": 1.0, "gradient_clip_algorithm": "value", "plugins": plugins()}
    trainer = fit(Net(), spoiled(batches(5), [4], part=1), callback, StochasticWeightAveraging(0.01, 1), **options)
    assert trainer.current_epoch == 3 and set(actions(incidents)) == {"skip"}
    assert finite(trainer.lightning_module.state_dict())


def test_hook_that_reads_the_gradients_of_a_skipped_batch():
    class Reads(Callback):
        def on_train_batch_end(self, trainer, pl_module, *_):
            norms.append(float(pl_module.net[0].weight.grad.norm()))

    norms = []
    fit(Net(), spoiled(batches(5), [2]), NaNRollback(), Reads())
    assert len(norms) == 4


def lazy(base):
    """A batch that loads a key when it is asked for, and counts all that is asked of it."""

    class Lazy(base):
        def __init__(self, x, y):
            self.data = {"x": x, "y": y, "unused": None}
            if base is dict:
                dict.update(self, self.data)

        def __getitem__(self, key):
            calls[key] += 1
            return self.data[key] if key != "unused" else torch.rand(1)

        def __iter__(self):
            calls["iter"] += 1
            return iter(self.data)

        def items(self):
            return [(key, self[key]) for key in self]

        def values(self):
            return [self[key] for key in self]

        def __len__(self):
            return 3

        def __copy__(self):
            raise AssertionError

        def to(self, device, **options):
            return self

    calls = Counter()
    return Lazy, calls


class ByKey(Net):
    def training_step(self, batch, batch_idx):
        x = torch.nn.functional.dropout(batch["x"], 0.1)
        return self.loss(self.net(x).squeeze(1), batch["y"])

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("base", [Mapping, UserDict, dict])
def test_healthy_run_runs_none_of_a_lazy_batch(base, accumulate):
    runs = []
    for callbacks in ([], [Stabilizer(clipping=False)]):
        kind, calls = lazy(base)
        data = DataLoader(batches(30), None, collate_fn=lambda pair, kind=kind: kind(*pair))
        runs.append((outcome(fit(ByKey(), data, *callbacks, accumulate_grad_batches=accumulate)), calls))
    assert_identical(runs[1][0], runs[0][0])
    assert runs[1][1] == runs[0][1] == {"x": 30, "y": 30}


def test_batch_of_dicts_that_refer_to_each_other():
    def graph(pair):
        nodes = [{"x": pair[0], "y": pair[1]} for _ in range(40)]
        for node in nodes:
            node.update(enumerate(nodes))
        return nodes[0]

    runs = []
    for callbacks in ([], [Stabilizer(clipping=False)]):
        runs.append(
            outcome(fit(ByKey(), DataLoader(batches(6), None, collate_fn=graph), *callbacks, accumulate_grad_batches=2))
        )
    assert_identical(runs[1], runs[0])


def test_healthy_run_does_not_go_through_the_sampler_again():
    class Sized(list):
        def __len__(self):
            asked[-1] += 1
            return super().__len__()

    asked = []
    for callbacks in ([], [Stabilizer(clipping=False)]):
        asked.append(0)
        fit(Net(), DataLoader(Sized(batches(4)), None, num_workers=1), *callbacks)
    assert asked[0] == asked[1]


@pytest.mark.parametrize("wrap", [lambda part: part, lambda part: Stabilizer(rollback=part)], ids=["alone", "inside"])
def test_only_the_hooks_that_nobody_has_are_passed_by(wrap):
    class Mine(NaNRollback):
        def on_after_backward(self, trainer, pl_module):
            calls.append(trainer.global_step)

    calls, callback = [], wrap(Mine())
    timed = fit(Net(), batches(3), callback, profiler="simple").profiler.recorded_durations
    assert calls == [0, 1, 2]
    assert {name.rpartition(".")[2] for name in timed if name.startswith("[Callback]") and "_backward" in name} == {
        "on_after_backward"
    }
    assert callable(callback.on_before_backward)


def test_copy_made_during_a_fit_has_all_its_hooks():
    copies, callback = [], Stabilizer()
    fit(Net(), batches(2), callback, After([1], lambda *_: copies.append(copy.copy(callback))))
    assert callable(copies[0].on_before_backward)


def test_each_guard_starts_in_its_own_place_in_the_list():
    class Filling(Callback):
        def on_train_start(self, trainer, pl_module):
            torch.nn.init.zeros_(pl_module.net[3].bias)

    torch.nn.init.constant_((module := Net()).net[3].bias, float("nan"))
    assert fit(module, batches(2), AdaptiveGradientClipping(), Filling(), NaNRollback()).global_step == 2


def test_module_that_turns_to_manual_optimization_as_training_starts():
    class Turning(Net):
        def on_train_start(self):
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx)["loss"])
            self.optimizers().step()

    callback, incidents = guard()
    fit(Turning(), spoiled(batches(6), [4]), callback)
    assert [(incident.step, incident.action) for incident in incidents] == [(4, "skip")]
