"""Stored sizes of pieces open whole in every later release. If this fails, fix the reader, not the file."""

from pathlib import Path

import torch
import yaml

from tests.helpers import fit
from tests.memory.micro_batches.support import Cramped, sequences
from tests.memory.support import monitor

STORED = yaml.safe_load((Path(__file__).parent / "pieces-1" / "callbacks.yaml").read_text())


def test_resumed_run_splits_without_a_failure():
    fit(Cramped(), sequences(2), monitor()[0]).save_checkpoint("last.ckpt")
    torch.save(torch.load("last.ckpt", weights_only=True) | {"callbacks": STORED}, "last.ckpt")
    (callback, incidents), module = monitor(), Cramped(20)
    fit(module, sequences(2), callback, val=sequences(2), ckpt_path="last.ckpt", max_epochs=2)
    assert not module.failures
    assert [(each.details["split"], each.details["piece_rows"]) for each in incidents] == [("train", 4), ("val", 4)]
