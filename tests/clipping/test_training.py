"""AdaptiveGradientClipping on real Trainers."""

import math

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_stability import AdaptiveGradientClipping, NaNRollback
from lightning_stability.clipping import AGC
from tests.clipping.support import METHODS, Norms, total_norm, with_outliers
from tests.helpers import (
    After,
    Net,
    TwoPlayers,
    actions,
    adamw,
    assert_identical,
    batches,
    finite,
    fit,
    fp16,
    logged,
    outcome,
    poison_weight,
    sgd,
    spoiled,
    without,
)


def test_spike_is_cut_reported_and_logged():
    incidents, norms, logger = [], Norms(), CSVLogger("logs")
    clipping = AdaptiveGradientClipping(on_incident=incidents.append)
    fit(Net(adamw(0.001)), with_outliers(60, [40]), clipping, norms, logger=logger, log_every_n_steps=1)
    usual = sorted(norms.before)[30]
    assert norms.before[40] > 300 * usual and norms.after[40] < 4 * usual
    assert without(norms.after, [40]) == without(norms.before, [40])
    [incident] = incidents
    assert (incident.step, incident.kind, incident.action) == (40, "gradient_spike", "clip")
    assert incident.details["parameter"] in ("net.0.weight", "net.3.weight")
    assert incident.details["parameter"] in incident.message
    assert logged(logger, "grad_norm") == pytest.approx(norms.before, rel=1e-5)
    assert logged(logger, "grad_norm_clipped") == pytest.approx(norms.after, rel=1e-5)
    assert logged(logger, "grad_threshold")[35] == pytest.approx(norms.after[40], rel=1e-5)  # 5 steps have none
    assert logged(logger, "clipped_share")[-1] == pytest.approx(1 / 60)


def test_no_write_when_nothing_is_clipped():
    class Versions(Callback):
        def on_after_backward(self, trainer, pl_module):
            self.versions = [p.grad._version for p in pl_module.parameters()]

        def on_before_optimizer_step(self, trainer, pl_module, optimizer):
            written.append(self.versions != [p.grad._version for p in pl_module.parameters()])

    written = []
    fit(Net(adamw(0.001)), with_outliers(40, [30]), AdaptiveGradientClipping(), Versions())
    assert [index for index, wrote in enumerate(written) if wrote] == [30]
    clipped = fit(Net(adamw(0.001)), batches(40), AdaptiveGradientClipping())
    assert_identical(outcome(clipped), outcome(fit(Net(adamw(0.001)), batches(40))))


@pytest.mark.parametrize("scale", [2.0**-14, 2.0**14])
def test_same_run_when_the_loss_is_scaled(scale):
    class Scaled(Net):
        def loss(self, prediction, target):
            return scale * super().loss(prediction, target)

    data = with_outliers(50, [1, 2, 30])
    scaled = fit(Scaled(sgd(0.02 / scale)), data, AdaptiveGradientClipping())
    assert_identical(outcome(scaled)["model"], outcome(fit(Net(sgd(0.02)), data, AdaptiveGradientClipping()))["model"])


def assert_close_runs(first, second):
    torch.testing.assert_close(outcome(first)["model"], outcome(second)["model"], rtol=1e-4, atol=1e-5)


def plain_net(optimizer):
    return Net(optimizer, norm=False)


@pytest.mark.parametrize("ceiling", [None, 1.0])
def test_zclip_against_its_package(ceiling):
    zclip = pytest.importorskip("zclip")
    data = with_outliers(80, [35, 60], 20.0)
    theirs = fit(plain_net(sgd(0.005)), data, zclip.ZClipLightningCallback(max_grad_norm=ceiling))
    assert_close_runs(
        fit(plain_net(sgd(0.005)), data, AdaptiveGradientClipping(method="zclip", max_norm=ceiling)), theirs
    )


@pytest.mark.parametrize(("exclude", "clipped"), [(None, slice(-2)), ([], slice(None)), (["*.0"], slice(2, None))])
def test_agc_against_timm(exclude, clipped):
    timm = pytest.importorskip("timm.utils")

    class Timm(Callback):
        def on_before_optimizer_step(self, trainer, pl_module, optimizer):
            timm.adaptive_clip_grad(list(pl_module.parameters())[clipped])

    ours = fit(Net(sgd()), batches(40), AdaptiveGradientClipping(method=AGC(exclude=exclude)))
    assert_close_runs(ours, fit(Net(sgd()), batches(40), Timm()))


def test_adagc_against_pytorch_optimizer():
    reference = pytest.importorskip("pytorch_optimizer")
    data = with_outliers(130, [50, 115], 20.0)
    # That package counts its warm-up from 1 and stops short of the number given.
    theirs = fit(plain_net(lambda p: reference.AdaGC(p, lr=0.003, weight_decay=0.0, warmup_steps=101)), data)
    ours = fit(plain_net(adamw(0.003, weight_decay=0.0)), data, AdaptiveGradientClipping(method="adagc"))
    assert_close_runs(ours, theirs)


def test_agc_names_a_layer_that_is_not_there():
    with pytest.raises(ValueError, match=r"names 'head', which matches no layer.*net\.3"):
        fit(Net(), batches(2), AdaptiveGradientClipping(method=AGC(exclude=["head"])))


@pytest.mark.parametrize("method", METHODS)
def test_ceiling_combines_with_any_method(method):
    norms = Norms()
    fit(Net(), with_outliers(20, [0, 12]), AdaptiveGradientClipping(method=method, max_norm=0.05), norms)
    assert norms.after == pytest.approx([0.05] * 20, rel=1e-4)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_true_norms_under_fp16(method, fused):
    runs = {}
    for name, options in {"fp32": {}, "fp16": {"plugins": fp16(init_scale=64.0)}}.items():
        logger, clipping = CSVLogger(name), AdaptiveGradientClipping(method=METHODS[method]())
        module = Net(sgd(0.002, fused=fused))
        fit(module, with_outliers(20, [12], 20.0), clipping, logger=logger, log_every_n_steps=1, **options)
        runs[name] = [torch.tensor(logged(logger, key)) for key in ("grad_norm", "grad_norm_clipped")]
        runs[name].append(module.net[3].weight.detach())
    torch.testing.assert_close(runs["fp16"], runs["fp32"], rtol=0.05, atol=1e-3)
    assert runs["fp16"][1][12] < runs["fp16"][0][12]


def test_overflowed_steps_teach_nothing():
    clipping, incidents = AdaptiveGradientClipping(on_incident=lambda incident: incidents.append(incident)), []
    trainer = fit(Net(), batches(20), clipping, plugins=fp16(init_scale=2.0**22))
    overflows = 22 - int(math.log2(trainer.precision_plugin.scaler.get_scale()))
    assert overflows > 3 and not incidents
    assert len(clipping.state_dict()["guard"]["history"][0]["recent"]) == 20 - overflows


@pytest.mark.parametrize(("method", "kept"), [("precedent", "before"), ("median", "after")])
def test_once_for_each_accumulated_step(method, kept):
    norms, clipping = Norms(), AdaptiveGradientClipping(method=method)
    fit(Net(adamw(0.001)), with_outliers(40, [29]), clipping, norms, accumulate_grad_batches=4)
    assert clipping.state_dict()["guard"]["history"][0]["recent"] == pytest.approx(getattr(norms, kept), rel=1e-5)
    assert len(norms.after) == 10 and norms.after[7] < norms.before[7] / 10


def test_each_optimizer_has_its_own_statistics():
    logger, norms = CSVLogger("logs"), Norms()
    fit(
        TwoPlayers(0.001),
        with_outliers(30, [20]),
        AdaptiveGradientClipping(),
        norms,
        logger=logger,
        log_every_n_steps=1,
    )
    assert logged(logger, "clipped_share/optimizer_0")[-1] == 0
    assert logged(logger, "clipped_share/optimizer_1")[-1] == pytest.approx(1 / 30)
    assert logged(logger, "grad_norm_clipped/optimizer_1") == pytest.approx(norms.after[1::2], rel=1e-5)
    assert max(norms.after) < logged(logger, "grad_norm/optimizer_1")[20] / 100


class Assorted(LightningModule):
    """Sparse, complex, half-precision, scalar and missing gradients, and a layer that is unfrozen at step 8."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(40, 3, sparse=True)
        self.phase = nn.Parameter(torch.randn(2, 8, dtype=torch.complex64))
        self.half_ = nn.Parameter(torch.randn(8, dtype=torch.float16))
        self.brain = nn.Parameter(torch.randn(2, 8, dtype=torch.bfloat16))
        self.scalar = nn.Parameter(torch.tensor(1.0))
        self.unused = nn.Parameter(torch.ones(3))
        self.late = nn.Linear(8, 1).requires_grad_(False)

    def on_train_batch_start(self, batch, batch_idx):
        self.late.requires_grad_(batch_idx >= 8)

    def training_step(self, batch):
        x, y = batch
        parts = self.table(torch.arange(16) % 5).sum(1) + (x.cfloat() @ self.phase.T).abs().sum(1) + self.scalar
        parts = parts + x @ self.half_.float() + (x @ self.brain.float().T).sum(1) + self.late(x).squeeze(1)
        return (parts * y).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_every_kind_of_gradient(method):
    method = AGC(exclude=[]) if method == "agc" else METHODS[method]()
    norms, logger, module = Norms(), CSVLogger("logs"), Assorted()
    clipping = AdaptiveGradientClipping(method=method)
    fit(module, with_outliers(20, [15], 3e4), clipping, norms, logger=logger, log_every_n_steps=1)
    assert logged(logger, "grad_norm") == pytest.approx(norms.before, rel=1e-4)
    assert logged(logger, "grad_norm_clipped") == pytest.approx(norms.after, rel=1e-2)
    assert norms.before[15] > 65504 and norms.after[15] < 5 * max(norms.after[:15])
    assert not torch.equal(module.late.weight, Assorted().late.weight)


def test_finite_gradients_whose_norm_overflows():
    class Huge(Net):
        def loss(self, prediction, target):
            return super().loss(prediction, target) * (1e25 if self.global_step == 7 else 1)

    norms = Norms()
    fit(Huge(), batches(10), AdaptiveGradientClipping(), norms)
    assert norms.before[7] > 1e24 and 1 < norms.after[7] < 50


def test_lbfgs_learns_once_a_step():
    clipping = AdaptiveGradientClipping()
    fit(Net(lambda p: torch.optim.LBFGS(p, 0.1, max_iter=3)), batches(6), clipping)
    assert len(clipping.state_dict()["guard"]["history"][0]["recent"]) == 6


@pytest.mark.parametrize("method", METHODS)
def test_one_nan_is_neither_learned_nor_spread(method):
    class OneNaN(Callback):
        def on_after_backward(self, trainer, pl_module):
            if trainer.global_step == 9:
                self.state = clipping.state_dict()["guard"]
                pl_module.net[0].weight.grad[0, 0] = math.nan

    incidents, spoiler, module = [], OneNaN(), Net()
    clipping = AdaptiveGradientClipping(method=METHODS[method](), on_incident=incidents.append)
    fit(module, batches(10), clipping, spoiler)
    assert sum(int(p.grad.isnan().sum()) for p in module.parameters()) == 1
    assert clipping.state_dict()["guard"] == spoiler.state and actions(incidents) == ["alert"]


@pytest.mark.parametrize("first", [True, False], ids=["clipping first", "clipping last"])
@pytest.mark.parametrize("module", [Net, TwoPlayers])
@pytest.mark.parametrize("method", METHODS)
def test_skipped_batch_is_unseen_by_the_statistics_too(method, module, first):
    data = spoiled(with_outliers(16, [12], 10.0), [3, 9], part=1)
    beside, alone = (AdaptiveGradientClipping(method=METHODS[method]()) for _ in range(2))
    guarded = fit(module(), data, *[beside, NaNRollback()][:: 1 if first else -1])
    assert_identical(outcome(guarded), outcome(fit(module(), without(data, [3, 9]), alone)))
    assert beside.state_dict()["guard"] == alone.state_dict()["guard"]


@pytest.mark.parametrize("first", [True, False], ids=["clipping first", "clipping last"])
@pytest.mark.parametrize(("broken_after", "restored"), [(13, 10), (6, 0)])
def test_rollback_takes_the_statistics_back(broken_after, restored, first):
    class Keep(Callback):
        def on_train_batch_start(self, trainer, *_):
            states[trainer.global_step] = clipping.state_dict()["guard"]

    states, clipping = {}, AdaptiveGradientClipping()
    guards = [clipping, NaNRollback(snapshot_every=10)][:: 1 if first else -1]
    fit(Net(), batches(20), *guards, Keep(), After([broken_after], poison_weight))
    assert states[broken_after + 1] == states[restored] != states[broken_after]


@pytest.mark.parametrize("method", METHODS)
def test_resumed_run_is_bit_identical(method):
    def run(*others, **options):
        clipping = AdaptiveGradientClipping(method=METHODS[method]())
        return outcome(fit(Net(), with_outliers(12, [1, 8]), clipping, NaNRollback(), *others, max_epochs=3, **options))

    whole = run(ModelCheckpoint("saved", "{epoch}", save_top_k=-1), enable_checkpointing=True)
    assert finite(torch.load("saved/epoch=0.ckpt", weights_only=True)["state_dict"])
    assert_identical(run(ckpt_path="saved/epoch=0.ckpt"), whole)


def test_resume_with_another_method_starts_its_history_afresh():
    fit(Net(), batches(8), AdaptiveGradientClipping(method="zclip")).save_checkpoint("zclip.ckpt")
    clipping = AdaptiveGradientClipping()
    fit(Net(), batches(8), clipping, ckpt_path="zclip.ckpt", max_epochs=2)
    assert len(clipping.state_dict()["guard"]["history"][0]["recent"]) == 8


def test_beside_gradient_clip_val():
    norms, module = Norms(), Net()
    with pytest.warns(UserWarning, match="adaptive clip comes first") as caught:
        fit(module, with_outliers(20, [19]), AdaptiveGradientClipping(), norms, gradient_clip_val=0.1, max_epochs=2)
    assert sum("adaptive clip" in str(warning.message) for warning in caught) == 1
    assert 0.1 < norms.after[-1] < norms.before[-1] and total_norm(module.parameters()) == pytest.approx(0.1, rel=1e-4)
