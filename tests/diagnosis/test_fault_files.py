"""What is saved of a fault, and the cap on it."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_stability.diagnosis.reproduction import MAX_BYTES
from tests.diagnosis.support import AnyBatch, Samples, only_incident
from tests.helpers import NAN, Net, batches, fit, guard, spoiled
from tests.models import Rooted

FOLDER = Path("stability/faults")


def leave_room(size):
    FOLDER.mkdir(parents=True)
    with open(FOLDER / "older.pt", "wb") as file:
        file.truncate(MAX_BYTES - size)


def used():
    return sum(path.stat().st_size for path in FOLDER.iterdir())


@pytest.mark.parametrize("token", [7, "word"])
def test_tokens_ahead_of_a_bad_tensor(token):
    def collate(samples):
        return {"tokens": [token] * 2000, "features": torch.stack([s["features"] for s in samples]).repeat(1, 1000)}

    leave_room(300_000)  # for two batches of 128 kB
    callback, incidents = guard()
    fit(
        AnyBatch(lambda batch: batch["features"][:, :8]),
        DataLoader(Samples([5, 9, 13]), 4, collate_fn=collate),
        callback,
    )
    for incident, index in zip(incidents, [5, 9, 13], strict=True):
        named = f"batch['features'] held non-finite values, for row 1 of the batch (dataset index {index} if collate_fn"
        assert named in incident.message and "word" not in incident.message
    assert ["saved" in incident.details for incident in incidents] == [True, True, False] and used() <= MAX_BYTES
    assert torch.load(incidents[0].details["saved"], weights_only=True)["batch"]["tokens"] == [token] * 2000


def test_long_list_of_rows_says_that_it_is_cut():
    data = DataLoader(Samples(range(32, 52)), 32)
    message = only_incident(AnyBatch(lambda batch: batch["features"]), data).message
    assert "7 and 12 more of the batch (dataset indices 32, 33, 34, 35, 36, 37, 38, 39 and 12 more, " in message
    assert "'clip39.wav', and 12 more)" in message


class Wrapping(Net):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap

    def log(self, *args, **kwargs):
        super().log(*args, **kwargs, batch_size=16)

    def transfer_batch_to_device(self, batch, *_):
        return self.wrap({"pair": batch})

    def training_step(self, batch, batch_idx):
        return super().training_step(batch["pair"], batch_idx)


def test_batch_that_refers_to_itself_is_saved():
    def wrap(batch):
        batch["links"] = ([batch], {"back": batch})
        batch["links"][0].append(batch["links"])
        return batch

    incident = only_incident(Wrapping(wrap), spoiled(batches(3), [1]))
    saved = torch.load(incident.details["saved"], weights_only=True)["batch"]
    inner = saved["links"][1]["back"]
    assert inner["links"][1]["back"] is inner and inner["pair"][0].isnan().any()


@pytest.mark.parametrize(
    "data_set",
    [lambda: [str(n) * 2000 for n in range(1000)], lambda: torch.zeros(1).long().expand(2**40)],
    ids=["text", "tensor"],
)
def test_batch_that_refers_to_its_data_set_is_named_and_not_saved(data_set):
    leave_room(10**6)
    incident = only_incident(Wrapping(lambda batch: {"all": data_set(), **batch}), spoiled(batches(3), [1], NAN))
    assert incident.details["cause"] == "batch['pair'][0] held non-finite values"
    assert "saved" not in incident.details and len(list(FOLDER.iterdir())) == 1


@pytest.mark.filterwarnings(
    "ignore:Error detected in", "ignore:Anomaly Detection", "ignore:You are trying to `self.log"
)
@pytest.mark.parametrize("frozen", [True, False])
def test_model_that_does_not_fit(frozen):
    def build(seed):
        module = Rooted(seed=seed)
        module.base = nn.Linear(500, 500).requires_grad_(not frozen)
        module.register_buffer("table", torch.zeros(500, 500))
        return module

    leave_room(200_000)
    trained, fresh = build(0), build(5)
    path = only_incident(trained, spoiled(batches(3), [2], 0.0, part=1)).details["saved"]
    lines = (Path(__file__).parents[2] / "docs/nan-loss.md").read_text().split("```python\n")[1].split("```")[0]
    with pytest.raises(RuntimeError, match="returned nan"):
        exec(lines, {"module": fresh, "path": path})
    saved = torch.load(path, weights_only=True)
    assert saved["format"] == 1 and used() <= MAX_BYTES
    if frozen:
        torch.testing.assert_close(saved["state_dict"], {f"net.{k}": v for k, v in trained.net.state_dict().items()})
        assert torch.equal(fresh.net[0].weight, trained.net[0].weight)
    else:
        assert saved["state_dict"] is None
