"""Models that collapse, models that never could learn, and healthy ones that look like either."""

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional

from tests.helpers import adamw


class Model(LightningModule):
    """Learns which input is largest, unless it is given another `loss` of the module and the inputs."""

    def __init__(self, build, lr=0.01, optimizer=adamw, loss=None):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.make_optimizer, self.loss = build(), optimizer(lr), loss or cross_entropy

    def training_step(self, batch, batch_idx):
        return self.loss(self, batch[0])

    def configure_optimizers(self):
        return self.make_optimizer([p for p in self.parameters() if p.requires_grad])


def cross_entropy(module, x):
    return functional.cross_entropy(module.net(x), x.argmax(1))


def perceptron(middle=None, width=32):
    layers = [nn.Linear(8, width), nn.ReLU(), nn.Linear(width, width), middle or nn.Identity(), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 8))


class PostNorm(nn.Module):
    """Each input is a token."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.positions = nn.Linear(1, 16), nn.Parameter(torch.randn(8, 16))
        self.layers = nn.Sequential(
            *[nn.TransformerEncoderLayer(16, 2, 32, dropout, batch_first=True) for _ in range(3)]
        )
        self.head = nn.Linear(16, 1)

    def forward(self, x):
        return self.head(self.layers(self.embed(x[..., None]) + self.positions))[..., 0]


class Gate(nn.Module):
    factor = 0.0

    def forward(self, x):
        return x * self.factor


class ClosingGate(Model):
    """A schedule with a bug in it."""

    def __init__(self, step):
        super().__init__(lambda: perceptron(Gate()))
        self.closes_at = step

    def training_step(self, batch, batch_idx):
        self.net[3].factor = float(self.global_step < self.closes_at)
        return super().training_step(batch, batch_idx)


def dead_units(dropout=0.0):
    net = perceptron()
    nn.init.constant_(net[0].bias, -100)
    net[3] = nn.Dropout(dropout)
    return net


def one_feature():
    return nn.Sequential(nn.Linear(8, 1), nn.LayerNorm(1), nn.Linear(1, 8))


def agreement(module, x):
    """Two views of a row are pulled together, and nothing pushes rows apart."""
    return -functional.cosine_similarity(*(module.net(x + torch.randn_like(x)) for _ in range(2))).mean()


class Experts(nn.Module):
    """From the tenth step on, all rows go to two of the eight. The others have no gradient, or one of zeros."""

    def __init__(self, *, dense):
        super().__init__()
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)) for _ in range(8))
        self.router, self.dense = nn.Linear(8, 8), dense
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        weights = self.router(x).masked_fill((torch.arange(8) < 6) & (self.calls > 10), -torch.inf).softmax(1)
        used = [index for index in range(8) if self.dense or weights[:, index].any()]
        return sum(weights[:, index, None] * self.experts[index](x) for index in used)


class Adapted(nn.Module):
    """LoRA: a frozen layer, and a product that starts at zero."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, 8, bias=False), nn.Linear(8, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def adapted():
    return nn.Sequential(Adapted(8, 32), nn.GELU(), Adapted(32, 32), nn.GELU(), Adapted(32, 8))


class Lookup(nn.Module):
    def __init__(self, *, sparse):
        super().__init__()
        self.table = nn.EmbeddingBag(8 * 500, 8, mode="sum", sparse=sparse)

    def forward(self, x):
        return self.table((x * 2 + 250).long() + 500 * torch.arange(8))


class LearnedPrior(nn.Module):
    """Its last layer gives the same for every row."""

    def __init__(self):
        super().__init__()
        self.body, self.prior = perceptron(nn.BatchNorm1d(32)), nn.Linear(1, 8)

    def forward(self, x):
        return self.body(x) + self.prior(torch.ones(len(x), 1))


class Scaled(nn.Module):
    """A residual block that starts all but switched off."""

    def __init__(self):
        super().__init__()
        self.branch, self.scale = perceptron(), nn.Parameter(torch.full((8,), 1e-8))

    def forward(self, x):
        return x + self.scale * self.branch(x)


def hinge(module, x):
    """Easy enough to reach a loss of exactly zero."""
    return functional.multi_margin_loss(module.net(functional.one_hot(x.argmax(1), 8).float()), x.argmax(1))


def far_from_zero(module, x):
    return functional.mse_loss(module.net(x), 1000 + x)


def offset():
    net = perceptron(nn.BatchNorm1d(32))
    nn.init.constant_(net[-1].bias, 1000)
    return net


class Gan(LightningModule):
    def __init__(self, lr):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization, self.lr = False, lr
        self.generator, self.critic = perceptron(), nn.Sequential(*perceptron()[:-1], nn.Linear(32, 1))

    def training_step(self, batch, batch_idx):
        real, fake = batch[0] / 2 + 1, self.generator(torch.randn_like(batch[0]))
        losses = (
            lambda: functional.softplus(-self.critic(fake)).mean(),
            lambda: (functional.softplus(self.critic(fake.detach())) + functional.softplus(-self.critic(real))).mean(),
        )
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss())
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), self.lr, (0.5, 0.999)) for part in (self.generator, self.critic)]


class FromAStartToken(nn.Module):
    """A recurrent cell, whose first call is the same for every row."""

    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.head = nn.Embedding(9, 8), nn.GRUCell(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        state = self.cell(self.embed(torch.full((len(x),), 8)))
        return self.head(state) + self.head(self.cell(self.embed(x.argmax(1) // 2), state))


class UnusedHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.extra = perceptron(), nn.Linear(8, 8, bias=False)
        nn.init.zeros_(self.extra.weight)

    def forward(self, x):
        return (logits := self.body(x)) + 0 * self.extra(logits)


class OnlyPositions(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.gate, self.positions, self.head = nn.Linear(1, 8), Gate(), nn.Embedding(8, 8), nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.gate(self.tokens(x[..., None])) + self.positions(torch.arange(8)))[..., 0]


def small_weights():
    net = perceptron(width=64)
    for parameter in net.parameters():
        nn.init.normal_(parameter, std=0.02)
    return net


def ramped_in(module, x):
    weight = min(1, module.global_step / 100)
    return cross_entropy(module, x) + weight * functional.mse_loss(module.net(x), 3 * x.flip(1))
