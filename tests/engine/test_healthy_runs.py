"""Do no harm: a healthy run, however odd, is bit-identical with and without the callback."""

import math
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import LearningRateFinder, StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch import nn

from lightning_stability import NaNRollback
from tests.helpers import (
    Net,
    TwoPlayers,
    actions,
    adamw,
    assert_identical,
    batches,
    fit,
    fp16,
    guard,
    loader,
    make_trainer,
    outcome,
    sgd,
    spoiled,
)
from tests.versions import EMAWeightAveraging


def assert_untouched(make_module, data, options=dict, others=list):
    results = []
    callback, incidents = guard()
    for extra in ([], [callback]):
        random.seed(0)
        np.random.seed(0)
        logger = CSVLogger("logs")
        module = make_module()
        trainer = fit(module, data, *others(), *extra, logger=logger, log_every_n_steps=1, **options())
        streams = (torch.get_rng_state(), random.random(), np.random.rand(), getattr(module, "calls", 0))
        logged = Path(logger.log_dir, "metrics.csv")
        results.append((outcome(trainer), streams, logged.read_text() if logged.exists() else ""))
    assert not incidents
    assert_identical(results[1][:2], results[0][:2])
    assert results[1][2] == results[0][2]
    assert not list(Path("logs").rglob("incidents*"))


class Noisy(Net):
    """Draws on every random stream, and counts its calls."""

    calls = 0

    def loss(self, prediction, target):
        self.calls += 1
        noise = random.random() + np.random.rand() - 1
        return super().loss(nn.functional.dropout(prediction, 0.1), target + 0.1 * noise)


@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"accumulate_grad_batches": 4, "val": batches(2), "val_check_interval": 7, "num_sanity_val_steps": 1},
        lambda: {"gradient_clip_val": 0.5},
        lambda: {"precision": "bf16-mixed"},
        lambda: {"plugins": fp16(init_scale=2.0**24, growth_interval=4)},
        lambda: {"profiler": "simple"},
    ],
    ids=["plain", "accumulation and validation", "clipping", "bf16", "fp16 with overflows", "profiler"],
)
@pytest.mark.parametrize("optimizer", [sgd(), adamw(fused=True)], ids=["sgd", "fused adamw"])
def test_bit_identical(optimizer, options):
    assert_untouched(lambda: Noisy(optimizer), batches(30), lambda: {"max_epochs": 2, **options()})


@pytest.mark.parametrize("module", [TwoPlayers, lambda: Noisy(lambda p: torch.optim.LBFGS(p, 0.05, max_iter=3))])
def test_manual_optimization_and_lbfgs(module):
    assert_untouched(module, batches(30))


@pytest.mark.parametrize("averaging", [EMAWeightAveraging, lambda: StochasticWeightAveraging(0.01, 2, 1)])
def test_beside_weight_averaging(averaging):
    assert_untouched(Net, batches(20), lambda: {"max_epochs": 4}, lambda: [averaging()])


ODD_LOSSES = {
    "negative": lambda loss, step, prediction: loss - 50,
    "crossing zero": lambda loss, step, prediction: loss.log(),
    "new term": lambda loss, step, prediction: loss + (step >= 60) * 1e4 * (prediction - 3).square().mean(),
    "early new term": lambda loss, step, prediction: loss + (step >= 5) * 1e3 * (prediction - 3).square().mean(),
    "new constant": lambda loss, step, prediction: loss + (step >= 60) * 1e6,
    "rising weight": lambda loss, step, prediction: loss * 1.08**step,
    "very noisy": lambda loss, step, prediction: loss * math.exp(3 * random.gauss(0, 1)),
    "outlier batches": lambda loss, step, prediction: loss * (1e6 if step % 40 > 35 else 1),
    "zero at first": lambda loss, step, prediction: loss * (step >= 10),
}


@pytest.mark.parametrize("lr", [0.003, 0.05])
@pytest.mark.parametrize("name", ODD_LOSSES)
def test_odd_losses_are_left_alone(name, lr):
    class Odd(Net):
        calls = 0

        def loss(self, prediction, target):
            self.calls += 1
            return ODD_LOSSES[name](super().loss(prediction, target), self.calls, prediction)

    assert_untouched(lambda: Odd(adamw(lr)), batches(160))


def test_weights_that_must_grow_a_lot_to_fit_their_targets():
    def linear():
        module = Net(sgd(0.05))
        module.net = nn.Linear(8, 1)
        return module

    data = [(x, 1e5 * y + 1e6) for x, y in batches(60)]
    assert_untouched(linear, data, lambda: {"val": data[:1], "val_check_interval": 1})


def test_finite_gradients_whose_norm_overflows():
    class Huge(Net):
        def loss(self, prediction, target):
            return 1e22 * super().loss(prediction, target)

    assert_untouched(lambda: Huge(sgd(1e-24)), batches(10))


def test_infinities_by_design():
    class Masked(Net):
        def __init__(self):
            super().__init__(sgd())
            self.register_buffer("mask", torch.full((4, 4), -math.inf).triu(1))
            self.register_buffer("best", torch.tensor(math.inf))
            self.register_buffer("unknown", torch.tensor(math.nan))
            self.register_buffer("filled_later", torch.zeros(4))
            self.register_buffer("built_later", None)
            self.transitions = nn.Parameter(torch.tensor([0.0, -math.inf]))

        def loss(self, prediction, target):
            if self.global_step == 6:
                self.filled_later.fill_(-math.inf)
                self.built_later = self.mask.clone()
            return super().loss(prediction, target) + self.transitions.exp().sum()

    callback, incidents = guard()
    fit(Masked(), batches(30), callback, max_epochs=2)
    assert not incidents


def test_a_step_that_returns_none():
    class Picky(Net):
        def training_step(self, batch, batch_idx):
            return None if batch_idx % 3 == 0 else super().training_step(batch, batch_idx)

    with pytest.warns(UserWarning, match="returned `None`"):
        assert_untouched(Picky, batches(12))


@pytest.mark.parametrize("seed", range(3))
def test_gan(seed):
    class GAN(LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(seed)
            self.automatic_optimization = False
            self.generator = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 8))
            self.critic = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))

        def training_step(self, batch):
            fake = self.generator(torch.randn(16, 4))
            softplus = nn.functional.softplus
            losses = (
                lambda: softplus(-self.critic(batch[0] + 4)).mean() + softplus(self.critic(fake.detach())).mean(),
                lambda: softplus(-self.critic(fake)).mean(),
            )
            for optimizer, loss in zip(self.optimizers(), losses, strict=True):
                optimizer.zero_grad()
                self.manual_backward(loss())
                optimizer.step()

        def configure_optimizers(self):
            return adamw(0.01)(self.critic.parameters()), adamw(0.003)(self.generator.parameters())

    assert_untouched(GAN, batches(300))


def test_module_and_callback_pickle_during_and_after_training():
    class Pickler(Callback):
        copies = 0

        def pickle(self, trainer, pl_module, *_):
            assert pickle.loads(pickle.dumps(pl_module)).state_dict().keys() == pl_module.state_dict().keys()
            assert pickle.loads(pickle.dumps(callback)).state_dict() == callback.state_dict()
            self.copies += 1

        on_train_batch_end = on_before_optimizer_step = pickle

    callback, pickler, module = NaNRollback(), Pickler(), Net()
    attributes = set(vars(fit(Net(), batches(2)).lightning_module))
    trainer = fit(module, spoiled(batches(4), [2]), pickler, callback)
    pickler.pickle(trainer, module)
    assert pickler.copies == 4 + 3 + 1
    assert set(vars(module)) == attributes


class Tunable(Net):
    def __init__(self):
        super().__init__()
        self.lr, self.batch_size = 0.01, 4

    def train_dataloader(self):
        x, y = batches(1, size=256)[0]
        return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), self.batch_size)

    def val_dataloader(self):
        return self.train_dataloader()

    def configure_optimizers(self):
        return sgd(self.lr)(self.parameters())


def test_tuner_sees_its_own_divergence_and_fit_is_guarded_after():
    results = []
    callback, incidents = guard()
    for callbacks in ([], [callback]):
        module, trainer = Tunable(), make_trainer(*callbacks, limit_val_batches=0, max_epochs=5)
        size = Tuner(trainer).scale_batch_size(module, max_trials=3)
        finder = Tuner(trainer).lr_find(module, min_lr=1e-4, max_lr=100, num_training=40)
        results.append((size, finder.results["loss"], module.lr))
    assert results[0] == results[1] and not incidents
    trainer.fit(module, loader(spoiled(batches(6), [1])))
    assert actions(incidents) == ["skip"] * 5


def test_rate_finder_in_the_middle_of_a_fit():
    class Midway(LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, pl_module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, pl_module)

    def finder():
        return [Midway(min_lr=1e-4, max_lr=1e3, num_training_steps=15, early_stop_threshold=None, update_attr=False)]

    assert_untouched(Tunable, batches(20), lambda: {"max_epochs": 2}, finder)


def test_second_fit_and_another_trainer():
    callback, incidents = guard()
    data = spoiled(batches(6), [2])
    trainer = fit(Net(), data, callback)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(trainer.lightning_module, loader(data))
    fit(TwoPlayers(), data, callback)
    assert [(incident.action, incident.step) for incident in incidents] == [("skip", 2), ("skip", 8), ("skip", 4)]


def test_teacher_updated_in_the_step_while_a_new_loss_term_is_looked_into():
    class Taught(Net):
        def __init__(self):
            super().__init__(adamw(0.05))
            self.teacher = nn.Linear(8, 16).requires_grad_(False)

        def loss(self, prediction, target):
            runs.append(self.global_step)
            self.teacher.weight.data.lerp_(self.net[0].weight.data, 0.1)
            return ODD_LOSSES["new term"](super().loss(prediction, target), self.global_step + 1, prediction)

    runs = []
    assert_untouched(Taught, batches(100))
    assert len(runs) > 2 * 100
