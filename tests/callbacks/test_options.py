"""Arguments are checked at construction, and can be given from a LightningCLI config."""

from pathlib import Path

import pytest
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_stability import NaNRollback
from tests.helpers import Net, batches, fit, read_incidents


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
        (ValueError, {"snapshot_every": 10, "max_snapshots": 2}),
        (ValueError, {"snapshot_storage": "gpu"}),
        (ValueError, {"snapshot_dir": "s3://bucket/snapshots"}),
        (TypeError, {"snapshot_dir": True}),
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
                on_incident: tests.callbacks.test_options.leave_a_note
    """)
    LightningCLI(Failing, args=["fit", "--config", "run.yaml"], seed_everything_default=False)
    assert Path("note").read_text() == read_incidents()[0]["kind"] == "listed_exception"
