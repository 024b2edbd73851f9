"""Printing cannot end a run, and shows users' text as text."""

import io
import logging
import os
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from tqdm import tqdm

from lightning_stability import NaNRollback, StabilityError
from tests.helpers import After, Net, batches, fit, poison_weight, read_incidents, spoiled
from tests.incidents.report.support import report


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


NAME, SHOWN = "größe\x1b[2J\x9b\u202e\x07", r"größe\x1b[2J\x9b\u202e\x07"


@pytest.mark.skipif(sys.platform == "win32", reason="needs control characters in a folder's name")
def test_escape_codes_in_names_are_shown_as_text(caplog, capsys):
    class Unreadable(Net):
        def training_step(self, batch, batch_idx):
            if batch_idx:
                raise OSError(f"cannot read {clip}")
            return super().training_step(batch, batch_idx)

    (clip := Path(NAME, "clip.wav")).parent.mkdir()
    clip.touch()
    with pytest.raises(StabilityError) as raised:
        fit(Unreadable(), batches(9), NaNRollback(skip_exceptions=[OSError], max_skips=3), default_root_dir=NAME)
    said = [record.message for record in caplog.records if record.name == "lightning_stability"]
    texts = [*said, str(raised.value), report(capsys, NAME, "--html", f"{NAME}.html")]
    texts += [Path(f"{NAME}.html").read_text(encoding="utf-8"), report(capsys, f"{NAME}/absent", status=2)]
    assert f"cannot read {SHOWN}/clip.wav" in said[0] and "This fit had" in said[-1]
    assert all(SHOWN in text and text.replace("\n", "").isprintable() for text in texts)
    assert Path(raised.value.checkpoint_path).is_file()  # values for programs stay as they are


def test_stop_quotes_an_error_as_text():
    class Unsaveable(Net):
        def on_save_checkpoint(self, checkpoint):
            raise OSError("größe\x1b[2J\x9b\u202e\x07\n  try:   what a file's name says")

    with pytest.raises(StabilityError) as raised:
        fit(Unsaveable(), spoiled(batches(5), range(1, 5)), NaNRollback(max_skips=1, replay=False))
    assert f"OSError: {SHOWN} try: what" in str(raised.value)
