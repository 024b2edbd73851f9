"""Modules that run out of memory past a number of input elements, and comparing them with runs that have room."""

import torch
from lightning.pytorch import Callback, LightningModule
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError

from tests.helpers import fit, outcome, sgd
from tests.memory.support import MIB, monitor

WIDTH, CLASSES = 8, 5


def exhaust(*_):
    torch.empty(2**46)


def mean_error(module, output, target):
    return functional.mse_loss(output[..., 0], target.float())


def summed_error(module, output, target):
    return 0.05 * (output[..., 0] - target).square().sum() / output.shape[1]


def token_entropy(module, output, target):
    return functional.cross_entropy(output.transpose(1, 2), target.masked_fill(target == 0, -100))


def masked_error(module, output, target):
    mask = target > 2
    return 0.5 * ((output[..., 0] - target).square() * mask).sum() / mask.sum()


def contrastive(module, output, target):
    rows = functional.normalize(output.flatten(1))
    return functional.cross_entropy(rows @ rows.T, torch.arange(len(rows)))


class Cramped(LightningModule):
    """Batches are `(rows, length, WIDTH)`. `room` is in rows times length, or a function of the module that gives it.

    It fails in the forward pass after its metric is updated, or in the backward pass between its two layers.
    """

    def __init__(self, room=None, where="forward", loss=mean_error, norm=False, optimizer=None):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(WIDTH, 16), nn.Tanh())
        self.norm = nn.BatchNorm1d(16) if norm else None
        self.head = nn.Linear(16, CLASSES)
        self.mse, self.val_mse = MeanSquaredError(), MeanSquaredError()
        self.room, self.where, self.loss, self.make_optimizer = room, where, loss, optimizer or sgd(0.01)
        self.seen = []
        self.register_buffer("rows_seen", torch.zeros(()))
        self.failures = _Tally()

    def fits(self, x):
        room = self.room(self) if callable(self.room) else self.room
        if fits := room is None or x.shape[0] * x.shape[1] <= room:
            return fits
        self.failures.add(self.trainer.fit_loop.epoch_loop.total_batch_idx)
        return False

    def forward(self, x):
        hidden = self.body(x)
        if self.norm is not None:
            hidden = self.norm(hidden.flatten(0, 1)).view_as(hidden)
        if self.where == "backward" and hidden.requires_grad and not self.fits(x):
            hidden.register_hook(exhaust)
        return self.head(hidden)

    def training_step(self, batch, batch_idx):
        x, target = batch
        output = self(x)
        self.mse(output[..., 0].detach().float().flatten(), target.float().flatten())
        self.log("mse", self.mse, on_step=True, on_epoch=True)
        self.log("spread", output.detach().abs().mean(), on_step=True, on_epoch=True, sync_dist=True)
        self.rows_seen += len(x)
        self.seen.append(len(x))
        if self.where == "forward" and not self.fits(x):
            exhaust()
        loss = self.loss(self, output, target)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=len(x))
        self.log("rows", float(len(x)), on_step=False, on_epoch=True, reduce_fx="sum")
        self.log("largest", output.detach().max(), on_step=True, on_epoch=False)
        return {"loss": loss, "prediction": output.detach().argmax(-1), "count": len(x), "at": batch_idx}

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        x, target = batch
        output = self(x)
        self.val_mse.update(output[..., 0].float().flatten(), target.float().flatten())
        self.log("val_mse", self.val_mse)
        self.log("val_spread", output.abs().mean(), sync_dist=True)
        if not self.fits(x):
            exhaust()
        self.log("val_loss", self.loss(self, output, target), sync_dist=True)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class _Tally(set):
    """No container that a replay puts back."""

    def clear(self):
        pass


def sequences(count, rows=12, length=4, seed=1, long=(), times=6):
    """Batches whose rows differ in how many targets are 0. Those that are `long` are so many `times` longer."""
    generator = torch.Generator().manual_seed(seed)
    made = []
    for index in range(count):
        x = torch.randn(rows, length * (times if index in long else 1), WIDTH, generator=generator)
        kept = torch.rand(x.shape[:2], generator=generator) < torch.rand(rows, 1, generator=generator)
        kept[0, 0], x[0, 0, 3] = True, 9.0
        made.append((x, x[..., :CLASSES].argmax(-1) * kept))
    return made


def pad(samples):
    x, target = (nn.utils.rnn.pad_sequence(list(part), batch_first=True) for part in zip(*samples, strict=True))
    return x, target


def clips(count, long=(), length=400, collate=pad, batch_size=8):
    """A loader of samples of length 4, but for the `long` ones."""
    generator = torch.Generator().manual_seed(2)
    inputs = [torch.randn(length if index in long else 4, WIDTH, generator=generator) for index in range(count)]
    samples = [(x, x[:, :CLASSES].argmax(-1)) for x in inputs]
    return DataLoader(samples, batch_size=batch_size, collate_fn=collate)


def result(trainer):
    return {name: outcome(trainer)[name] for name in ("model", "metrics")}


def assert_near(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_as_with_room(make, room, data, *callbacks, options=dict, tolerance=1e-4, run=fit):
    """Return the cramped module, and the incidents."""
    callback, incidents = monitor()
    cramped = run(module := make(room), data, callback, *callbacks, **options())
    assert_near(result(cramped), result(run(make(None), data, **options())), tolerance)
    return module, incidents


class Wide(LightningModule):
    """Each activation takes 2 KiB for each step of a row. `leak` MiB are kept in each step."""

    def __init__(self, leak=0):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(2, 512), nn.Tanh(), nn.Softsign(), nn.Linear(512, 1))
        self.leak, self.kept = leak, []

    def training_step(self, batch, batch_idx):
        return (self.net(batch) - batch[..., :1]).square().mean()

    def on_train_batch_end(self, *_):
        if self.leak:
            self.kept.append(torch.ones(int(self.leak * MIB) // 4, device=self.device))

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.002)


def signals(count, length):
    return list(torch.randn(count, 16, length, 2, generator=torch.Generator().manual_seed(0)))


def ending(trainer):
    return [parameter.cpu() for parameter in trainer.lightning_module.parameters()], trainer.callback_metrics[
        "val_loss"
    ]


class Hooks(Callback):
    """Counts the calls of a step's hooks, and keeps what the last one is given."""

    def __init__(self):
        self.calls, self.ends = [], []

    def on_before_backward(self, *_):
        self.calls.append(-1.0)

    def on_after_backward(self, trainer, module):
        self.calls.append(float(module.body[0].weight.grad.norm()))

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.ends.append((outputs, len(batch[0]), dict(trainer.callback_metrics)))


class Plain(LightningModule):
    """`room` is in rows. Subclasses `keep` things of their own."""

    def __init__(self, room):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.room = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)), room
        self.prepare()

    def prepare(self):
        pass

    def keep(self, logits, labels, loss):
        pass

    def kept(self):
        return []

    def training_step(self, batch, batch_idx):
        if len(batch[0]) > self.room:
            exhaust()
        logits = self.net(batch[0])
        loss = (functional.cross_entropy(logits, batch[1]) + logits.square().mean()) / 2
        self.keep(logits.detach(), batch[1], loss.detach())
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.2)


def data(count):
    generator = torch.Generator().manual_seed(0)
    inputs, labels = torch.randn(count, 4, generator=generator), torch.randint(3, (count,), generator=generator)
    return DataLoader(list(zip(inputs, labels, strict=True)), 7)
