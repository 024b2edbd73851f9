"""Ways to break a run's state or its learning rate, and to check that it came back."""

import math

from torch import nn

from lightning_stability import NaNRollback, Stabilizer
from tests.helpers import Net, adamw, assert_identical, batches

DATA = batches(120, size=32)


class Classifier(Net):
    """Learns which input is largest. Adam does well at lr=0.01; far above it the network dies, and stays finite."""

    def __init__(self, lr, scheduler=None, activation=nn.Tanh, optimizer=adamw):
        super().__init__(optimizer(lr), scheduler)
        self.net = nn.Sequential(nn.Linear(8, 32), activation(), nn.Linear(32, 32), activation(), nn.Linear(32, 8))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), self.labels(batch[0]))

    def labels(self, x):
        return x.argmax(1)


def accuracy(trainer):
    x, _ = batches(1, 99, size=1024)[0]
    return float((trainer.lightning_module.net(x).argmax(1) == x.argmax(1)).float().mean())


def stabilizer(**options):
    incidents = []

    def keep(incident):
        if incident.action != "clip":
            incidents.append(incident)

    return Stabilizer(rollback=NaNRollback(**options), memory=False, on_incident=keep), incidents


def rate(trainer):
    return trainer.optimizers[0].param_groups[0]["lr"]


def poison_buffer(trainer, module):
    module.net[1].running_var[0] = math.inf


def poison_moment(trainer, module):
    trainer.optimizers[0].state[module.net[0].weight]["exp_avg_sq"].fill_(math.inf)


def inflate(trainer, module):
    module.net[3].weight.mul_(1e4)


def assert_restored(history, incident, steps_a_batch=1):
    """The state right after the rollback is the one that the incident names."""
    after, before = history.states[incident.step + steps_a_batch], history.states[incident.details["restored_step"]]
    for part in ("model", "optimizers"):
        assert_identical(after[part], before[part])
