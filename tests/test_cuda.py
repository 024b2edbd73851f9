"""What only an accelerator can show."""

import warnings
from contextlib import contextmanager

import pytest
import torch
from lightning.pytorch import Callback

from lightning_stability import AdaptiveGradientClipping, NaNRollback, Stabilizer
from lightning_stability.state.storage import Storage
from tests.helpers import (
    After,
    History,
    Net,
    actions,
    adamw,
    assert_as_if_unseen,
    batches,
    finite,
    fit,
    guard,
    outcome,
    poison_weight,
    spoiled,
)
from tests.test_amp import amp_guard, in_large_units
from tests.test_rollback import assert_restored

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_bad_batch(precision, fused):
    options = {"accelerator": "cuda", "devices": 1, "precision": precision}
    assert_as_if_unseen(lambda: Net(adamw(fused=fused)), spoiled(batches(20), [15]), [15], lambda: options)


@pytest.mark.parametrize("storage", ["host", "disk"])
def test_rollback(storage):
    callback, incidents = guard(snapshot_every=4, snapshot_storage=storage)
    history = History()
    fit(Net(), batches(30), callback, history, After([22], poison_weight), accelerator="cuda", devices=1)
    assert_restored(history, incidents[0])


def test_snapshots_take_no_device_memory():
    class Allocated(Callback):
        def on_train_batch_end(self, *_):
            self.bytes = torch.cuda.memory_allocated()

    def allocated(*callbacks):
        module, reading = Net(), Allocated()
        module.wide = torch.nn.Linear(2048, 2048)
        fit(module, batches(10), reading, *callbacks, accelerator="cuda", devices=1)
        return reading.bytes

    assert allocated(NaNRollback(snapshot_every=2)) - allocated() < 2**20


@contextmanager
def waits_for_the_device():
    """Yields a function that counts them so far."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: sum("called a synchronizing" in str(warning.message) for warning in caught)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_healthy_step_waits_for_the_device_once(precision):
    class Waits(Callback):
        def on_train_batch_start(self, *_):
            totals.append(count())

    waits = []
    for callbacks in ([], [Stabilizer()]):
        totals, options = [], {"accelerator": "cuda", "devices": 1, "precision": precision}
        with waits_for_the_device() as count:
            fit(Net(adamw(0.001)), batches(100), Waits(), *callbacks, **options)
        waits.append(torch.tensor(totals).diff())
    added = (waits[1] - waits[0])[50:].tolist()
    assert added.count(1) >= len(added) - 3  # all but two reviews and a snapshot


def test_snapshots_go_into_reused_pinned_buffers_without_waiting():
    storage, tensors = Storage("host", "."), [torch.randn(512, 512, device="cuda") for _ in range(3)]
    first = storage.store(tensors)
    torch._foreach_add_(tensors, 1.0)
    with waits_for_the_device() as count:
        second = storage.store(tensors, spare=first)
        assert count() == 0
    torch.cuda.synchronize()
    assert all(copy.is_pinned() for copy in second)
    assert {copy.data_ptr() for copy in second} == {copy.data_ptr() for copy in first}
    assert all(torch.equal(copy, tensor.cpu()) for copy, tensor in zip(second, tensors, strict=True))


@pytest.mark.parametrize("fused", [False, True])
def test_clipping_and_fallback_under_fp16(fused):
    callback, incidents = amp_guard()
    data = in_large_units(batches(60), range(20, 60))
    options = {"accelerator": "cuda", "devices": 1, "precision": "16-mixed"}
    trainer = fit(Net(adamw(fused=fused)), data, callback, AdaptiveGradientClipping(), **options)
    assert "fallback" in actions(incidents) and finite(outcome(trainer))
