"""The report reads a log that an editor has saved again, or that a crash has left with NUL bytes."""

import json
from pathlib import Path

import pytest

from lightning_stability import NaNRollback
from lightning_stability.incidents.report.run import read_run
from tests.helpers import Net, batches, fit, spoiled
from tests.incidents.report.support import report, write_incident

LOG = Path("stability/incidents.jsonl")
UNICODE = pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
MARKS = pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "marked"])


def edited(*messages):
    """The lines of a log with its letters unescaped, as a JSON tool leaves them."""
    LOG.unlink(missing_ok=True)
    for step, message in enumerate(messages):
        write_incident(step, message=message)
    return [json.dumps(json.loads(line), ensure_ascii=False) + "\r\n" for line in LOG.read_text().splitlines()]


@UNICODE
@MARKS
def test_copy_in_another_encoding(capsys, encoding, mark):
    for message in ["plain", "é", "größe", "音声" * 200]:
        Path("copy.txt").write_bytes("".join([mark, *edited(message, "text")]).encode(encoding))
        text = report(capsys, "copy.txt")
        assert "2 skips" in text and text.endswith(f"   {message}\n")


@UNICODE
@MARKS
def test_damage_costs_its_own_line_in_any_encoding(encoding, mark):
    first, second, third, last = edited("größe", "b", "c", "d")
    damaged = b"\xff\xd8\xd8\xff" + second.encode(encoding)
    LOG.write_bytes((mark + first).encode(encoding) + damaged + (third + last).encode(encoding)[:-15] + bytes(4096))
    run = read_run(".")
    assert [cause.steps for cause in run.causes] == [[0, 2]] and run.causes[0].first.message == "größe"


@pytest.mark.parametrize("encoding", ["cp1252", "shift_jis"])
def test_legacy_code_page_costs_only_its_letters(capsys, encoding):
    LOG.write_bytes("".join(edited("clip §.wav", "text")).encode(encoding))
    text = report(capsys, ".")
    assert "2 skips" in text and "clip \ufffd" in text and "Note" not in text


def test_nul_bytes_at_the_head_cost_one_line(capsys):
    fit(Net(), spoiled(batches(8), [1, 3, 5]), NaNRollback())
    whole = {path: path.read_bytes() for path in Path("stability").glob("*.jsonl")}
    for count in [*range(1, 20), 4096]:
        for path, content in whole.items():
            path.write_bytes(bytes(count) + content)
        text = report(capsys, ".")
        assert "2 incidents in steps 2 to 7" in text and text.count("Left out 1 line") == 2, count


def test_fit_goes_on_with_a_log_that_is_all_nul_bytes(capsys):
    fit(Net(), batches(4), NaNRollback()).save_checkpoint("one.ckpt")
    LOG.write_bytes(bytes(700))
    fit(Net(), spoiled(batches(4), [1, 2]), NaNRollback(), ckpt_path="one.ckpt", max_epochs=2)
    text = report(capsys, ".")
    assert "2 skips" in text and "Left out 1 line of incidents.jsonl" in text
