"""A healthy checkpoint resumes with its state, however the module is built and the callbacks are listed."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightning_stability import AdaptiveGradientClipping, AMPOverflowGuard, NaNRollback, StabilityError, Stabilizer
from tests.amp.support import in_large_units
from tests.callbacks.support import PARTS
from tests.helpers import Net, actions, assert_identical, batches, fit, fp16, guard, loader, make_trainer, outcome, sgd

pytestmark = pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")


class Capped(Net):
    """Makes a buffer with an infinity in the given hook."""

    def __init__(self, hook="configure_model", persistent=True):
        super().__init__()
        self.hook, self.persistent = hook, persistent

    def make(self, hook):
        if hook == self.hook:
            self.register_buffer("cap", torch.tensor([1.0, math.inf]), self.persistent)

    def setup(self, stage):
        self.make("setup")

    def configure_model(self):
        self.make("configure_model")

    def on_fit_start(self):
        self.make("on_fit_start")


class RestoringLate(SingleDeviceStrategy):
    """Loads a checkpoint after its own setup, as the sharded strategies do."""

    restore_checkpoint_after_setup = True


def resume(module, *callbacks, sanity_steps=0, **options):
    options = {"max_epochs": 2, "val": batches(1), "num_sanity_val_steps": sanity_steps, **options}
    return fit(module, batches(3), *callbacks, ckpt_path="saved.ckpt", **options)


@pytest.mark.parametrize("sanity_steps", [0, 1])
@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("hook", ["setup", "configure_model"])
def test_buffer_made_in_a_hook(hook, persistent, guarded, sanity_steps):
    fit(Capped(hook, persistent), batches(3), *[Stabilizer()] * guarded).save_checkpoint("saved.ckpt")
    incidents = []
    trainer = resume(Capped(hook, persistent), Stabilizer(on_incident=incidents.append), sanity_steps=sanity_steps)
    assert trainer.global_step == 6 and not incidents
    assert not vars(trainer.strategy).keys() & {"setup", "load_checkpoint"}


def test_buffer_made_after_the_checkpoint_is_loaded():
    fit(Capped("on_fit_start", False), batches(3)).save_checkpoint("saved.ckpt")
    assert resume(Capped("on_fit_start", False), NaNRollback()).global_step == 6


@pytest.mark.parametrize("strategy", [SingleDeviceStrategy, RestoringLate])
@pytest.mark.parametrize("guarded", [False, True])
def test_buffer_made_in_a_hook_can_still_be_poisoned(guarded, strategy):
    fit(Capped(), batches(3), *[NaNRollback()] * guarded).save_checkpoint("saved.ckpt")
    assert resume(Capped(), NaNRollback(), strategy=strategy()).global_step == 6
    checkpoint = torch.load("saved.ckpt")
    checkpoint["state_dict"]["cap"][0] = math.nan
    torch.save(checkpoint, "saved.ckpt")
    with pytest.raises(StabilityError, match="is broken before training begins: the buffer cap holds NaN"):
        resume(Capped(), NaNRollback(), strategy=strategy())


def test_poisoned_buffer_that_only_the_checkpoint_brings():
    class Growing(Net):
        def on_load_checkpoint(self, checkpoint):
            self.register_buffer("cap", torch.zeros(2))

    fit(Capped(), batches(3)).save_checkpoint("saved.ckpt")
    with pytest.raises(StabilityError, match="the buffer cap holds inf"):
        resume(Growing(), NaNRollback())


def test_failed_setup_leaves_the_strategy_as_it_was():
    class Failing(Net):
        def configure_model(self):
            raise OSError("no weights")

    trainer = make_trainer(NaNRollback())
    with pytest.raises(OSError, match="no weights"):
        trainer.fit(Failing(), loader(batches(1)))
    assert not vars(trainer.strategy).keys() & {"setup", "load_checkpoint"}


@pytest.mark.filterwarnings("ignore")
def test_learning_rate_finder_restores_a_checkpoint_of_its_own():
    module = Capped()
    module.lr = 0.01
    callback, incidents = guard()
    fit(module, batches(20), callback, LearningRateFinder(num_training_steps=15))
    assert not incidents


class Accuracies(Net):
    """One class never occurs, so its accuracy is 0/0."""

    def __init__(self):
        super().__init__()
        self.register_buffer("accuracies", torch.zeros(2))

    def on_train_epoch_end(self):
        self.accuracies.copy_(torch.tensor([1.0, 0.0]) / torch.tensor([2.0, 0.0]))


@pytest.mark.parametrize("sanity_steps", [0, 1])
def test_buffer_that_was_taken_as_intended(sanity_steps):
    callback, incidents = guard()
    fit(Accuracies(), batches(3), callback, max_epochs=4).save_checkpoint("saved.ckpt")
    assert actions(incidents)[-1] == "alert"
    for epochs in (5, 6):  # the knowledge is handed on
        callback, incidents = guard()
        resume(Accuracies(), callback, sanity_steps=sanity_steps, max_epochs=epochs).save_checkpoint("saved.ckpt")
        assert not incidents
    checkpoint = torch.load("saved.ckpt")
    checkpoint["state_dict"]["net.1.running_var"][0] = math.nan
    torch.save(checkpoint, "saved.ckpt")
    with pytest.raises(StabilityError, match=r"running_var holds NaN\."):
        resume(Accuracies(), NaNRollback(), sanity_steps=sanity_steps, max_epochs=7)


LAYOUTS = {
    "together": lambda: [Stabilizer()],
    "apart": lambda: [part() for part in PARTS.values()],
    "mixed": lambda: [NaNRollback(), Stabilizer(rollback=False)],
}


@pytest.mark.parametrize("writer", LAYOUTS)
def test_state_is_found_however_the_callbacks_are_listed(writer):
    data, outcomes = batches(30), []
    fit(Net(sgd(50.0)), data, *LAYOUTS[writer]()).save_checkpoint("saved.ckpt")
    for layout in LAYOUTS.values():
        trainer = fit(Net(sgd(50.0)), data, *layout(), ckpt_path="saved.ckpt", max_epochs=2)
        assert trainer.optimizers[0].param_groups[0]["lr"] < 10
        outcomes.append(outcome(trainer))
    assert_identical(outcomes[1:], outcomes[:-1])


def test_wider_precision_is_found_for_evaluation_however_the_callbacks_are_listed():
    data = in_large_units(batches(8))
    trainer = fit(Net(), data, Stabilizer(), val=data[:2], plugins=fp16())
    trainer.save_checkpoint("saved.ckpt")
    [found] = make_trainer(AMPOverflowGuard(), plugins=fp16()).validate(Net(), loader(data[:2]), "saved.ckpt", False)
    assert found["val_loss"] == trainer.callback_metrics["val_loss"]


def test_inactive_guard_does_not_hand_an_old_state_on():
    fit(Net(), batches(3), Stabilizer(), plugins=fp16()).save_checkpoint("saved.ckpt")
    resume(Net(), callback := Stabilizer())
    assert "AMPOverflowGuard" not in callback.state_dict()


class Evaluated(Net):
    def test_step(self, batch, batch_idx):
        pass

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0])


def save_from_a_later_release():
    fit(Net(), batches(3), Stabilizer(), plugins=fp16()).save_checkpoint("saved.ckpt")
    checkpoint = torch.load("saved.ckpt")
    checkpoint["callbacks"]["Stabilizer"] = {name: {"format": 99} for name in checkpoint["callbacks"]["Stabilizer"]}
    torch.save(checkpoint, "saved.ckpt")


@pytest.mark.parametrize("sanity_steps", [0, 1])
@pytest.mark.parametrize("callback", [Stabilizer, NaNRollback, AdaptiveGradientClipping])
def test_later_format_is_not_resumed(callback, sanity_steps):
    save_from_a_later_release()
    with pytest.raises(StabilityError, match="format 99"):
        resume(Net(), callback(), sanity_steps=sanity_steps)


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_later_format_is_evaluated_unless_it_may_name_a_precision(stage):
    def evaluate(callback, **options):
        getattr(make_trainer(callback, **options), stage)(Evaluated(), loader(batches(1)), ckpt_path="saved.ckpt")

    save_from_a_later_release()
    evaluate(Stabilizer())
    evaluate(Stabilizer(amp=AMPOverflowGuard(fallback="none")), plugins=fp16())
    with pytest.raises(StabilityError, match="AMPOverflowGuard state in format 99"):
        evaluate(Stabilizer(), plugins=fp16())
