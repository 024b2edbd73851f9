"""Content that must not get out, and a search for it in all that a fit leaves behind."""

from pathlib import Path

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import Dataset

from tests.helpers import NAN, adamw
from tests.incidents.report.support import report

MARKS = ("quagga", "斑驴", "555-010", "555.010.", "47110815", "471108.")  # every text and value below has one
SENTENCE = "Mrs. O'Neil, of ward 4711, keeps a quagga in the shed: see notes.txt"
TEXTS = [
    SENTENCE,
    "quagga",
    "Quagga",
    "quagga4711",
    "jane.quagga",
    "quagga/zebra",
    "It died.Quagga was its name",
    "the quagga is in scans/ward/zoo.png",
    "/me sent you a quagga in this.png",
    "her-quagga-is-4711",
    "我养了一只斑驴",
    "请看斑驴的照片.jpg",
    "quagga@example.org",
    "+1-555-010-4711",
    "555.010.4711",
    "https://example.org/a.jpg?token=quagga",
    "https://example.org/quagga/a.jpg",
    "s3://bucket/a.wav?signature=quagga",
    "quagga\nclip.wav",
    b"quagga.wav",
]
VALUE = 471108.0


class Texts(Dataset):
    """Every fourth sample is NaN."""

    def __init__(self, text=SENTENCE):
        self.text = text

    def __len__(self):
        return 32

    def __getitem__(self, index):
        features = torch.ones(8)
        features[0] = NAN if index % 4 == 1 else 1.0
        return {"x": features, "income": VALUE, "text": self.text, "file": f"clips/{index}.wav"}


class Reader(LightningModule):
    def __init__(self, check=lambda batch: None):
        super().__init__()
        self.layer, self.check = nn.Linear(8, 1), check

    def training_step(self, batch):
        self.check(batch)
        return self.layer(batch["x"]).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch), batch_size=len(batch["x"]))

    def configure_optimizers(self):
        return adamw()(self.parameters())


def left_behind(caplog, capsys):
    """The console, the report, the files of lines, and the values in all other files."""
    texts = [record.message for record in caplog.records if record.name == "lightning_stability"]
    texts += [report(capsys, "."), *(path.read_text() for path in Path().rglob("*.jsonl"))]
    stored = [torch.load(path, weights_only=True) for path in Path().glob("*/**/*.*pt")]
    texts += map(str, stored)
    return "\n".join(texts)


def assert_private(text):
    assert not [mark for mark in MARKS if mark in text.lower() or ascii(mark)[1:-1] in text], text
