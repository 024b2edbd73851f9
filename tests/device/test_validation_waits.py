"""How often a healthy validation waits for the device, beyond the waits of an unguarded one."""

from lightning.pytorch import Callback

from lightning_stability import NaNRollback
from tests.device.running import on_devices
from tests.helpers import Net, batches


class Measured(Net):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.mse.update(batch[1], batch[1])


@on_devices
def test_validation_waits_twice_however_many_batches_it_has(device):
    class Tally(Callback):
        def on_validation_epoch_start(self, *_):
            counts.append(-waits())

        def on_validation_end(self, *_):
            counts[-1] += waits()

    counts = []
    for callbacks in ([], [NaNRollback()]):
        with device.counting_waits() as waits:
            device.fit(Measured(), batches(2), Tally(), *callbacks, val=batches(30))
    assert counts[1] - counts[0] == 2
