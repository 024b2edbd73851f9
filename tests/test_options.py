"""Arguments are checked at construction, and can be given from a LightningCLI config."""

from pathlib import Path

import pytest
import pytorch_lightning
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_stability import NaNRollback
from tests.helpers import Net, actions, batches, finite, fit, guard, loader, read_incidents, spoiled


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (ValueError, {"max_skips": -1}),
        (ValueError, {"max_skips": 400}),
        (TypeError, {"max_rollbacks": 2.5}),
        (TypeError, {"max_rollbacks": True}),
        (ValueError, {"budget_window": 0}),
        (TypeError, {"lower_lr": "no"}),
        (ValueError, {"snapshot_every": 0}),
        (ValueError, {"max_snapshots": 1}),
        (ValueError, {"snapshot_storage": "gpu"}),
        (TypeError, {"skip_exceptions": AssertionError}),
        (TypeError, {"skip_exceptions": "AssertionError"}),
        (TypeError, {"skip_exceptions": [KeyboardInterrupt]}),
        (ValueError, {"skip_exceptions": ["NoSuchError"]}),
        (TypeError, {"on_incident": "print"}),
    ],
)
def test_bad_argument_is_named(error, options):
    with pytest.raises(error, match=f"`{next(iter(options))}`"):
        NaNRollback(**options)


def test_given_twice():
    with pytest.raises(RuntimeError, match="more than one"):
        fit(Net(), batches(2), NaNRollback(), NaNRollback())


class Failing(BoringModel):
    def training_step(self, batch, batch_idx):
        assert batch_idx != 1
        return super().training_step(batch, batch_idx)


def leave_a_note(incident):
    Path("note").write_text(incident.kind)


@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")
def test_from_yaml():
    Path("run.yaml").write_text("""
        trainer:
          max_steps: 3
          logger: false
          accelerator: cpu
          callbacks:
            - class_path: lightning_stability.NaNRollback
              init_args:
                skip_exceptions: [AssertionError, torch.linalg.LinAlgError]
                snapshot_storage: disk
                on_incident: tests.test_options.leave_a_note
    """)
    LightningCLI(Failing, args=["fit", "--config", "run.yaml"], seed_everything_default=False)
    assert Path("note").read_text() == read_incidents()[0]["kind"] == "listed_exception"


def test_in_a_trainer_of_the_pytorch_lightning_package():
    class Module(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 1)

        def training_step(self, batch):
            return self.layer(batch[0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    callback, incidents = guard()
    module = Module()
    trainer = pytorch_lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, callbacks=[callback])
    trainer.fit(module, loader(spoiled(batches(5), [2])))
    assert actions(incidents) == ["skip"] and finite(module.state_dict())
