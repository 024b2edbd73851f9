"""The suite itself: its devices do what the tests count on, and a failure cannot pass for a skip."""

import importlib
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.device import build
from tests.device.running import on_devices


@on_devices
def test_mixing_raises_and_waits_are_counted(device):
    values = torch.ones(3, device=device.torch)
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(3)
    with device.counting_waits() as waits:
        total = (2 * values).sum()
        assert waits() == 0
        assert total.item() == 6 and waits() == 1


@on_devices
def test_a_copy_that_does_not_block_is_late_on_the_stand_in(device):
    device.need_the_stand_in()
    values, copy = torch.ones(3, device=device.torch), torch.zeros(3)
    copy.copy_(values, non_blocking=True)
    values.add_(1)
    assert copy.tolist() == [0, 0, 0]
    device.module.synchronize()
    assert copy.tolist() == [1, 1, 1]


@on_devices
def test_an_assert_kills_the_device(device):
    good, bad = (torch.full((3,), value, device=device.torch) for value in (0.5, torch.nan))
    with device.asserts():
        with pytest.raises(RuntimeError, match="device-side assert"):
            nn.functional.binary_cross_entropy(bad, good).item()
        with pytest.raises(RuntimeError, match="device-side assert"):
            good.cpu()


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
@on_devices
def test_recurrent_layers_agree_with_the_cpus(device, layer):
    module, inputs = layer(4, 5), torch.randn(3, 2, 4)
    expected = module(inputs)[0]
    actual = module.to(device.torch)(inputs.to(device.torch))[0]
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=1e-3)


@on_devices
def ending(device, how):
    answer = 6 * 7
    if how == "skip":
        pytest.skip("cannot do that")
    assert answer == 41


def test_failures_and_skips_come_back_and_this_process_is_untouched(device):
    with pytest.raises(AssertionError, match=r"(?s)assert answer == 41.*answer = 42"):
        ending(device, how="fail")
    with pytest.raises(pytest.skip.Exception, match="cannot do that"):
        ending(device, how="skip")
    with pytest.raises(ImportError, match="every later test"):
        importlib.import_module("tests.device.standin")
    assert not hasattr(torch, "standin")


recent_torch = pytest.mark.skipif(torch.__version__ < "2.14", reason="the stand-in needs torch 2.14")


@recent_torch
def test_no_compiler_is_a_reason_to_skip(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "needs a C++ compiler, and `no-such-compiler` was not found" in build.obstacle()


@recent_torch
def test_a_compiler_that_fails_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", f"{sys.executable} -c 'exit(\"no such header\")'")
    assert build.obstacle() is None
    with pytest.raises(RuntimeError, match=r"did not compile:\nno such header"):
        build.build(tmp_path)
    assert not build.library_path(tmp_path).exists()


def test_it_is_compiled_once_however_many_ask(monkeypatch, tmp_path):
    Path("compiler.py").write_text(
        "import sys\nprint('ran', file=open('runs', 'a'))\nopen(sys.argv[sys.argv.index('-o') + 1], 'w')"
    )
    monkeypatch.setenv("CXX", f"{sys.executable} compiler.py")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(build.build, [tmp_path] * 3))
    assert Path("runs").read_text() == "ran\n" and build.library_path(tmp_path).exists()
