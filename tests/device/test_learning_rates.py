"""Learning rates that are kept on the device, as for compiled optimizers and CUDA graphs."""

import pytest
import torch
from lightning.pytorch import Callback

from lightning_stability import StabilityError
from tests.device.running import on_devices
from tests.helpers import Net, batches, finite, guard
from tests.state.rates import Descent


class OnDevice(Net):
    """Its schedule is written by hand, on the device."""

    def __init__(self, lr, factor=lambda step: 0.999):
        super().__init__(norm=False)
        self.lr, self.factor = lr, factor

    def configure_optimizers(self):
        groups = [{"params": [p], "lr": torch.tensor(self.lr, device=self.device)} for p in self.parameters()]
        return Descent(groups, self.lr)

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        for group in optimizer.param_groups:
            group["lr"].mul_(self.factor(self.global_step))
        optimizer.step(closure)


@on_devices
def test_lowered_rate_follows_its_schedule_and_costs_no_wait(device):
    class Tally(Callback):
        def on_train_batch_end(self, *_):
            totals.append(waits())

    added, (callback, incidents) = [], guard()
    for module, callbacks in ((OnDevice(0.01), []), (OnDevice(3.0), [callback])):
        totals = []
        with device.counting_waits() as waits:
            trainer = device.fit(module, batches(60), *callbacks, Tally())
        added.append(torch.tensor(totals).diff()[30:])
    scale = incidents[-1].details["lr_scale"]
    assert incidents[-1].step < 30 and scale < 0.2
    assert (added[1] - added[0]).float().mean() <= 1.2
    for group in trainer.optimizers[0].param_groups:
        assert float(group["lr"]) == pytest.approx(3.0 * 0.999**60 * scale, rel=1e-4)
    trainer.save_checkpoint("end.ckpt")
    resumed = device.fit(OnDevice(3.0), batches(5), guard()[0], ckpt_path="end.ckpt", max_epochs=2)
    assert float(resumed.optimizers[0].param_groups[0]["lr"]) == pytest.approx(3.0 * 0.999**65 * scale, rel=1e-4)


@pytest.mark.parametrize("late", [False, True], ids=["ahead of the step", "in on_before_optimizer_step"])
@on_devices
def test_negative_rate_stops_the_run_before_its_update(device, late):
    class Negate(Callback):
        def on_before_optimizer_step(self, trainer, pl_module, optimizer):
            if late and trainer.global_step == 5:
                optimizer.param_groups[0]["lr"].neg_()

    module = OnDevice(0.01, lambda step: -1.0 if step == 5 and not late else 1.0)
    with pytest.raises(StabilityError, match=r"step 5: .* group 0 of Descent is negative") as caught:
        device.fit(module, batches(9), guard()[0], Negate())
    saved = torch.load(caught.value.checkpoint_path)
    assert finite(saved["state_dict"]) and saved["optimizer_states"][0]["param_groups"][0]["lr"] > 0
