"""Neither a rollback nor the idling after it looks like a plateau to `EarlyStopping` or a scheduler."""

import importlib

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from torch.optim import lr_scheduler as schedules

from lightning_stability import NaNRollback, StabilityError
from tests.callbacks import namespaces
from tests.distributed.launch import on_ranks
from tests.distributed.support import fit_ddp
from tests.helpers import After, Net, actions, adamw, assert_identical, batches, fit, guard, outcome, poison_weight, sgd
from tests.rollback.support import Classifier, rate, stabilizer

VAL = batches(2, seed=7, size=64)
STEPPING = ["by lightning", "by hand", "by hand, unknown to lightning"]


class Plateau(Net):
    """`scores` stands in for the validation loss, as a function of `global_step`."""

    def __init__(self, optimizer=None, stepping="by lightning", scores=None, other=None, **options):
        super().__init__(optimizer or adamw(0.002), norm=False)
        self.stepping, self.scores, self.other, self.options = stepping, scores, other, {"patience": 2, **options}
        self.automatic_optimization = stepping != "by hand"

    def training_step(self, batch, batch_idx):
        outputs = super().training_step(batch, batch_idx)
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(outputs["loss"])
            self.optimizers().step()
        return outputs

    def validation_step(self, batch, batch_idx):
        if self.scores is None:
            super().validation_step(batch, batch_idx)
        else:
            self.log("val_loss", float(self.scores(self.global_step)))

    def on_train_epoch_end(self):
        if self.stepping != "by lightning":
            self.plateau.step(self.trainer.callback_metrics["val_loss"])

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        self.plateau = schedules.ReduceLROnPlateau(optimizer, **self.options)
        given = {"by lightning": [{"scheduler": self.plateau, "monitor": "val_loss"}], "by hand": [self.plateau]}
        return [optimizer], given.get(self.stepping, []) + ([self.other(optimizer)] if self.other else [])


def flat(step):
    return 1.0


def run(module, *callbacks, steps=10, epochs=16, **options):
    return fit(module, batches(steps), *callbacks, val=VAL, max_epochs=epochs, **options)


def counts(plateau):
    return plateau.best, plateau.num_bad_epochs, plateau.cooldown_counter


class Counts(Callback):
    """The scheduler's counts and learning rate as each batch ends, by `global_step`."""

    def __init__(self):
        self.at = {}

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.at[trainer.global_step] = (*counts(pl_module.plateau), float(rate(trainer)))


def test_healthy_run_stops_and_cuts_as_it_would():
    guarded, plain = (
        run(Plateau(scores=flat), EarlyStopping("val_loss", patience=8), *extra) for extra in ([NaNRollback()], [])
    )
    assert_identical(outcome(guarded), outcome(plain))
    assert guarded.global_step == plain.global_step == 90 and rate(guarded) < 1e-4


@pytest.mark.parametrize("stepping", STEPPING)
def test_learning_again_is_no_plateau(stepping):
    callback, incidents = guard()
    module = Plateau(stepping=stepping)
    watched = run(module, callback, After([98], poison_weight), EarlyStopping("val_loss"))
    alone = run(Plateau(patience=99), NaNRollback(), After([98], poison_weight))
    assert_identical(module.state_dict(), alone.lightning_module.state_dict())
    assert watched.current_epoch == 16 and rate(watched) == 0.002
    [incident] = incidents
    assert "What EarlyStopping and ReduceLROnPlateau saw since the snapshot is forgotten." in incident.message


@pytest.mark.parametrize("stepping", STEPPING)
@pytest.mark.parametrize(
    "options",
    [{}, {"cooldown": 1}, {"patience": 0, "factor": 0.5}, {"min_lr": 1e-4}, {"optimizer": adamw(torch.tensor(0.002))}],
    ids=["one cut", "cooldown", "several cuts", "floor", "tensor"],
)
def test_cuts_since_the_snapshot_are_undone(options, stepping):
    (callback, incidents), seen = guard(), Counts()
    module = Plateau(stepping=stepping, scores=flat, **options)
    run(module, callback, After([98], poison_weight), seen, epochs=10)
    assert seen.at[98][-1] < seen.at[50][-1] and seen.at[99] == seen.at[100] == seen.at[50]
    assert "and so is a cut of the learning rate" in incidents[0].message


def test_cut_is_undone_beneath_a_lowered_rate():
    (callback, incidents), seen = guard(replay=False), Counts()
    run(Plateau(scores=flat), callback, After([2, 4, 102], poison_weight), seen, epochs=11)
    restored = incidents[-1].details["restored_step"]
    assert seen.at[103][:3] == seen.at[restored][:3] and seen.at[103][3] > seen.at[102][3]


@pytest.mark.parametrize(
    ("other", "patience"),
    [(lambda o: schedules.MultiStepLR(o, [7]), 20), (lambda o: schedules.ExponentialLR(o, 0.9), 2)],
    ids=["like a cut", "with a cut"],
)
def test_another_schedule_goes_on_from_where_it_is(other, patience):
    seen = Counts()
    run(
        Plateau(scores=flat, other=other, patience=patience), NaNRollback(), After([98], poison_weight), seen, epochs=10
    )
    assert seen.at[99][-1] == seen.at[98][-1] < seen.at[50][-1] and seen.at[99][:3] == seen.at[50][:3]


def test_scheduler_stepped_by_hand_after_each_batch():
    class EachBatch(Plateau):
        def on_train_batch_end(self, *_):
            self.plateau.step(-self.global_step)

        def on_train_epoch_end(self):
            pass

    seen = Counts()
    run(EachBatch(stepping="by hand"), NaNRollback(), After([73], poison_weight), seen, epochs=8)
    assert seen.at[75] == seen.at[50]


def test_rate_that_trials_measured_after_a_cut_is_the_one_used():
    class Cut(Classifier):
        def configure_optimizers(self):
            optimizer = self.make_optimizer(self.parameters())
            self.plateau = schedules.ReduceLROnPlateau(optimizer, "max", 0.9, patience=0, threshold=1e9)
            return [optimizer], [{"scheduler": self.plateau, "monitor": "one", "interval": "step", "frequency": 2}]

        def on_train_batch_end(self, *_):
            self.log("one", 1.0)

    def suggestion(**options):
        (callback, incidents), seen = stabilizer(**options), Counts()
        fit(Cut(0.5), batches(40, size=32), callback, seen)
        [incident] = incidents
        return incident, seen.at[incident.step][-1], seen.at[incident.step + 1][-1]

    alert, cut_rate, _ = suggestion(lower_lr=False)
    rollback, _, scheduled = suggestion()
    used = scheduled * rollback.details["lr_scale"]
    assert cut_rate < 0.4 and used == pytest.approx(cut_rate * alert.details["suggested_lr"] / 0.5)
    assert rollback.details["suggested_lr"] == pytest.approx(used)


@pytest.mark.parametrize("step", [44, 45])
def test_training_mean_that_includes_the_abandoned_weights_does_not_count(step):
    module = Net(scheduler=lambda o: schedules.ReduceLROnPlateau(o, patience=1), interval="epoch", monitor="loss")
    callbacks = NaNRollback(), After([step], poison_weight), EarlyStopping("loss", check_on_train_epoch_end=True)
    trainer = fit(module, batches(5), *callbacks, max_epochs=15)
    assert trainer.current_epoch == 15 and rate(trainer) == 0.01


@pytest.mark.parametrize("options", [{"patience": 1}, {"divergence_threshold": 5.0}], ids=["patience", "threshold"])
def test_first_check_after_a_rollback_cannot_stop_the_run(options):
    module = Plateau(scores=lambda step: 9.0 if step in (100, 120) else 1 / step)
    stopper = EarlyStopping("val_loss", **options)
    assert run(module, NaNRollback(), After([98], poison_weight), stopper).global_step == 120


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
@pytest.mark.parametrize("saved_at", [45, 55], ids=["before the check", "after it"])
def test_first_check_after_a_rollback_is_the_same_after_a_resume(saved_at):
    scores = {5: 0.0, 7: 9.0}  # by epochs done: Lightning 2.4 makes one step more in the epoch that it resumes

    def parts():
        # By hand, because Lightning does not step a plateau scheduler in the epoch that it resumes.
        module = Plateau(stepping=STEPPING[2], scores=lambda step: scores.get(step // 10, 1 / step), patience=0)
        return module, NaNRollback(), EarlyStopping("val_loss", patience=1)

    saver = After([saved_at], lambda trainer, module: trainer.save_checkpoint("saved.ckpt"))
    whole = run(*parts(), After([42], poison_weight), saver)
    resumed = run(*parts(), ckpt_path="saved.ckpt")
    assert resumed.current_epoch == whole.current_epoch == 7 and rate(resumed) == rate(whole)


def test_best_checkpoint_stays():
    best = ModelCheckpoint("best", monitor="val_loss")
    run(Plateau(), NaNRollback(), After([98], poison_weight), best, epochs=11, enable_checkpointing=True)
    assert torch.load(best.best_model_path)["global_step"] == 90


def test_fault_after_every_validation_does_not_prevent_an_early_stop():
    callback, incidents = guard(max_rollbacks=2, budget_window=100, max_skips=10, snapshot_every=35)
    faults = After(range(71, 2000, 70), poison_weight)
    trainer = run(Plateau(scores=flat), callback, faults, EarlyStopping("val_loss", patience=1), steps=70, epochs=12)
    assert 2 < trainer.current_epoch < 7 and set(actions(incidents)) == {"rollback"}


@pytest.mark.parametrize("stepping", STEPPING)
def test_pause_uses_no_patience(stepping):
    callback, incidents = guard()
    module = Plateau(sgd(5.0), stepping, patience=1)
    watched = run(module, callback, EarlyStopping("val_loss", patience=2), steps=2, epochs=7)
    alone = run(Plateau(sgd(5.0), patience=99), NaNRollback(), steps=2, epochs=7)
    assert_identical(module.state_dict(), alone.lightning_module.state_dict())
    assert actions(incidents) == ["rollback", "rescale"] and rate(watched) == incidents[-1].details["suggested_lr"]


def test_patience_runs_out_as_usual_after_a_pause():
    callback, incidents = guard()
    monitor = LearningRateMonitor("step")
    options = {"steps": 2, "logger": True, "log_every_n_steps": 1}
    trainer = run(Plateau(sgd(5.0), scores=flat, patience=1), callback, EarlyStopping("val_loss"), monitor, **options)
    measured = incidents[-1]
    assert trainer.current_epoch == measured.epoch + 4
    assert rate(trainer) == pytest.approx(0.1 * measured.details["suggested_lr"])
    assert set(monitor.lrs["lr-SGD"][: measured.step]) == {5.0}


@pytest.mark.parametrize("stepping", STEPPING[:2])
def test_resume_while_paused(stepping):
    def parts():
        return Plateau(sgd(5.0), stepping, scores=flat, patience=0), EarlyStopping("val_loss", patience=1)

    module, stopper = parts()
    saver = ModelCheckpoint(".", "idle", enable_version_counter=False)
    run(module, NaNRollback(), stopper, saver, steps=2, epochs=4, enable_checkpointing=True)
    saved = torch.load("idle.ckpt", weights_only=True)
    assert saved["callbacks"][stopper.state_key]["wait_count"] == 0
    assert saved["callbacks"][stopper.state_key]["patience"] == 1 and saved["lr_schedulers"][0]["patience"] == 0
    assert saved["optimizer_states"][0]["param_groups"][0]["lr"] == 5.0
    (module, stopper), (callback, incidents) = parts(), guard()
    trainer = run(module, callback, stopper, steps=2, ckpt_path="idle.ckpt")
    assert actions(incidents) == ["rescale"] and trainer.current_epoch == incidents[0].epoch + 2


def test_resume_while_paused_with_the_rate_fixed():
    fit(Net(sgd(5.0)), batches(6), NaNRollback()).save_checkpoint("idle.ckpt")
    callback, incidents = guard(lower_lr=False)
    with pytest.raises(StabilityError, match="broke again"):
        fit(Net(sgd(5.0)), batches(6), callback, ckpt_path="idle.ckpt", max_epochs=5)
    assert set(actions(incidents)) == {"rollback", "stop"}


def test_nothing_stays_held_after_a_fit_that_ends_before_the_next_check():
    stopper = EarlyStopping("val_loss")
    run(Plateau(), NaNRollback(), After([92], poison_weight), stopper, max_steps=95)
    assert "_run_early_stopping_check" not in vars(stopper)


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_stays_held_after_a_fit_that_ends_paused(fails):
    stopper = EarlyStopping("val_loss")
    attributes = {*vars(stopper), "log", "log_dict"}  # Lightning adds these two to every callback
    trainers = []

    def look(trainer, module):
        trainers.append(trainer)
        if fails:
            raise StabilityError("enough")

    try:
        run(Plateau(sgd(5.0)), NaNRollback(), stopper, After([6], look), steps=2, epochs=4)
    except StabilityError:
        assert fails
    assert set(vars(stopper)) == attributes and trainers[0].lr_scheduler_configs[0].frequency == 1


def test_fit_that_ends_paused_says_so():
    callback, incidents = guard()
    fit(Net(sgd(5.0)), batches(6), callback)
    assert [(incident.kind, incident.action) for incident in incidents][1:] == [("learning_rate", "alert")]
    assert "ended before a learning rate could be measured" in incidents[1].message and "try:" in incidents[1].message


@pytest.mark.parametrize("package", namespaces.PACKAGES)
def test_early_stopping_of_either_package(package):
    pl = importlib.import_module(package)
    rewound, idling = namespaces.regression(pl, poisoned_at=45), namespaces.regression(pl)
    idling.configure_optimizers = lambda: sgd(5.0)(idling.parameters())
    for module, steps, epochs in ((rewound, 5, 15), (idling, 2, 8)):
        callback, incidents = guard()
        stopper = pl.callbacks.EarlyStopping("loss", check_on_train_epoch_end=True)
        trainer = namespaces.fit(pl, batches(steps), [callback, stopper], module=module, max_epochs=epochs)
        assert trainer.current_epoch == epochs and actions(incidents)[0] == "rollback"


def troubled(rank):
    results = []
    for module, steps, epochs in ((Plateau(), 10, 14), (Plateau(sgd(5.0)), 2, 8)):
        callbacks = NaNRollback(), EarlyStopping("val_loss"), After([98] * rank, poison_weight)
        trainer = fit_ddp(module, batches(steps, rank), *callbacks, val=VAL, max_epochs=epochs)
        assert trainer.current_epoch == epochs and rate(trainer) >= 0.002
        results.append((module.state_dict(), counts(module.plateau), rate(trainer)))
    return results


def test_ranks_forget_and_wait_together():
    assert_identical(*on_ranks(troubled))
