"""Printing cannot end a run."""

import io
import logging
import os
import sys
from contextlib import suppress

import pytest
from tqdm import tqdm

from lightning_stability import NaNRollback
from tests.helpers import After, Net, batches, fit, poison_weight, read_incidents, spoiled


@pytest.fixture(scope="module")
def lowered(tmp_path_factory):
    """A checkpoint from which a resume says that the learning rate is lowered."""
    folder = tmp_path_factory.mktemp("lowered")
    trouble = After([4, 6, 8], poison_weight)
    trainer = fit(Net(), batches(10), NaNRollback(replay=False), trouble, default_root_dir=folder)
    trainer.save_checkpoint(folder / "lowered.ckpt")
    return folder / "lowered.ckpt"


@pytest.fixture
def log(monkeypatch):
    logger = logging.getLogger("lightning_stability")
    monkeypatch.setattr(logger, "handlers", [])
    return logger


def assert_resumes(checkpoint):
    trainer = fit(Net(), spoiled(batches(10), [3]), NaNRollback(), ckpt_path=checkpoint, max_epochs=2)
    assert trainer.global_step == 20 and [line["action"] for line in read_incidents()] == ["skip"]


def closed():
    stream = io.StringIO()
    stream.close()
    return stream


@pytest.fixture
def broken_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    with suppress(BrokenPipeError), open(writer, "w", buffering=1) as stream:
        yield stream


@pytest.mark.parametrize("state", ["closed", "absent", "broken pipe"])
def test_resume_without_stderr(lowered, log, broken_pipe, monkeypatch, caplog, state):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", {"closed": closed(), "absent": None, "broken pipe": broken_pipe}[state])
        patch.setattr(log, "propagate", False)
        log.handlers += [caplog.handler, logging.StreamHandler()]
        assert_resumes(lowered)
    assert "The learning rate resumes at" in caplog.text


def test_handler_that_raises_is_mentioned_once(lowered, log, capsys):
    class Offline(Exception):
        pass

    class Pager(logging.Handler):
        def emit(self, record):
            raise Offline

    log.addHandler(Pager())
    assert_resumes(lowered)
    assert capsys.readouterr().err.count("logger raised Offline. Training goes on") == 1


def test_bar_on_a_broken_stream_does_not_keep_a_message_from_the_log(lowered, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream := io.TextIOWrapper(io.BytesIO()))
        with suppress(ValueError), tqdm(total=1):
            stream.detach()
            assert_resumes(lowered)
    assert "The learning rate resumes at" in caplog.text and "This fit had 1 incident" in caplog.text
