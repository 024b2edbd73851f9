"""A scenario on one device, which is run both with and without float64."""

from tests.helpers import actions
from tests.rollback.support import DATA, Classifier, accuracy, stabilizer


def recover_by_trials(device):
    callback, incidents = stabilizer()
    trainer = device.fit(Classifier(2.0), DATA, callback)
    assert accuracy(trainer) > 0.75 and actions(incidents).count("rollback") == 1
    assert incidents[-1].details["trial_steps"] > 0 and 0.002 < incidents[-1].details["suggested_lr"] < 0.1
