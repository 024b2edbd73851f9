"""Allocations that really fail, in batches that are skipped and not split."""

import gc
import re
import weakref

import numpy as np
import pytest
import torch

from lightning_stability import NaNRollback, StabilityError, Stabilizer
from tests.helpers import Net, actions, assert_identical, batches, fit, outcome, without
from tests.memory.support import LARGE, Greedy, only, skipping, with_large


@pytest.mark.parametrize("others", [list, lambda: [NaNRollback()]], ids=["alone", "with NaNRollback"])
@pytest.mark.parametrize("bad", [[0], [7, 8], [19]])
def test_the_batch_is_as_if_unseen(bad, others):
    data = with_large(20, bad)
    callback, incidents = skipping()
    guarded = fit(Greedy(), data, *others(), callback)
    assert_identical(outcome(guarded), outcome(fit(Greedy(), without(data, bad))))
    assert [(incident.step, incident.kind, incident.action) for incident in incidents] == [
        (step, "out_of_memory", "skip") for step in bad
    ]
    assert "(48, 8)" in incidents[0].message
    assert "host room" in incidents[0].message
    assert incidents[0].details["host_bytes"] > 0


@pytest.mark.parametrize("ask", [lambda: np.empty(2**50), lambda: bytearray(2**60)], ids=["numpy", "python"])
def test_other_allocators(ask):
    callback, incidents = skipping()
    fit(Greedy(ask), with_large(6, [3]), callback)
    assert actions(incidents) == ["skip"]


def raising(words):
    def ask():
        raise RuntimeError(words)

    return Greedy(ask)


@pytest.mark.parametrize(
    "words",
    [
        "CUDA error: out of memory",
        "CUDA driver error: out of memory",
        "Triton Error [CUDA]: out of memory",
        "Triton Error [HIP]:  Code: 2, Messsage: out of memory",
        "cusolver error: CUSOLVER_STATUS_ALLOC_FAILED, when calling `cusolverDnCreate(handle)`",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "MPS backend out of memory (MPS allocated: 17.40 GB, other allocations: 0.68 GB, max allowed: 18.13 GB).",
        "Invalid buffer size: 9.75 GB",
        "Invalid buffer size: 19.38 GiB",
        "The following operation failed in the TorchScript interpreter.\n"
        "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB",
    ],
)
def test_the_words_of_drivers_and_libraries(words):
    incidents = []
    fit(raising(words), with_large(4, [2]), Stabilizer(memory=skipping()[0], on_incident=incidents.append))
    assert (only(incidents).kind, incidents[0].action) == ("out_of_memory", "skip")


@pytest.mark.parametrize(
    "words",
    [
        "CUDA driver error: invalid argument",
        "Triton Error [CUDA]: an illegal memory access was encountered",
        "out of resource: shared memory, Required: 135200, Hardware limit: 101376.",  # a kernel's, whatever the batch
        "cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`",
        "Invalid buffer size: -1",
    ],
)
def test_their_other_errors_are_raised(words):
    with pytest.raises(RuntimeError, match=re.escape(words)):
        fit(raising(words), with_large(4, [2]), skipping()[0])


def test_a_failure_inside_the_compiler():
    def backend(graph, inputs):
        raise torch.OutOfMemoryError("no room to tune a kernel")

    class Compiling(Net):
        def loss(self, prediction, target):
            doubled = torch.compile(lambda x: 2 * x, backend=backend)(target) if len(target) == LARGE else target
            return super().loss(prediction, doubled)

    callback, incidents = skipping()
    fit(Compiling(), with_large(4, [2]), callback)
    assert (only(incidents).kind, incidents[0].action) == ("out_of_memory", "skip")


def test_cudnn_finding_no_engine_counts_only_if_an_allocation_has_failed_since(monkeypatch):
    words, (callback, incidents) = "FIND was unable to find an engine to execute this computation", skipping()
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda: {"num_ooms": 3})
    fit(raising(words), with_large(4, [2]), callback)
    assert (only(incidents).kind, incidents[0].action) == ("out_of_memory", "skip")
    with pytest.raises(RuntimeError, match=words):
        fit(raising(words), with_large(4, [2]), skipping()[0])


def test_a_failure_in_the_backward_pass():
    class Backward(Net):
        def loss(self, prediction, target):
            if len(target) == LARGE:
                prediction.register_hook(lambda _: torch.empty(2**46))
            return super().loss(prediction, target)

    data = with_large(8, [3])
    assert_identical(outcome(fit(Backward(), data, skipping()[0])), outcome(fit(Backward(), without(data, [3]))))


def test_under_accumulation_the_shapes_are_those_of_the_batch_that_failed():
    data = with_large(12, [4])
    callback, incidents = skipping()
    guarded = fit(Greedy(), data, callback, accumulate_grad_batches=4)
    assert_identical(outcome(guarded), outcome(fit(Greedy(), without(data, range(4, 8)), accumulate_grad_batches=4)))
    assert "batch 4 of epoch 0, batch[0]: (48, 8)" in only(incidents).message


def test_its_memory_is_free_by_the_next_batch():
    held, alive = [], []

    def ask():
        activation = torch.ones(1000)
        cycle = [activation]
        cycle.append(cycle)
        held.append(weakref.ref(activation))
        torch.empty(2**46)

    module = Greedy(ask)
    module.on_train_batch_start = lambda *_: alive.extend(reference() is not None for reference in held)
    gc.disable()
    try:
        fit(module, with_large(5, [3]), skipping()[0])
    finally:
        gc.enable()
    assert alive == [False]


def test_repeated_ones_stop_the_run_with_the_evidence_and_it_resumes():
    data = with_large(30, range(10, 30))
    with pytest.raises(StabilityError, match=r"(?s)More than 2 of the last 100.*\(48, 8\).*host room") as raised:
        fit(Greedy(), data, skipping(max_oom_skips=2)[0])
    assert isinstance(raised.value.__cause__, RuntimeError)
    callback, incidents = skipping(max_oom_skips=2)
    fit(Greedy(), with_large(30, [2]), callback, ckpt_path=raised.value.checkpoint_path, max_epochs=2)
    assert set(actions(incidents)) == {"skip"}


def test_rare_ones_never_add_up():
    callback, incidents = skipping(max_oom_skips=1)
    fit(Greedy(), with_large(101, [50]), callback, max_epochs=3)
    assert actions(incidents) == ["skip"] * 3


def test_a_short_run_in_which_nothing_fitted_does_not_end_quietly():
    with pytest.raises(StabilityError, match="nothing was learned"):
        fit(Greedy(), with_large(3, range(3)), skipping()[0])


def test_other_errors_pass_through_whatever_they_say():
    def ask():
        raise ValueError("out of memory")

    with pytest.raises(ValueError, match="out of memory"):
        fit(Greedy(ask), with_large(5, [3]), skipping()[0])


class FailsLate(torch.optim.SGD):
    calls = 0

    def step(self, closure=None):
        loss = super().step(closure)
        self.calls += 1
        if self.calls == 6:
            torch.empty(2**46)
        return loss


def test_a_failure_inside_the_update_is_rolled_back_or_else_stops():
    callback, incidents = skipping()
    fit(Net(lambda parameters: FailsLate(parameters, lr=0.01)), batches(10), callback, NaNRollback())
    assert actions(incidents) == ["rollback"]
    assert "(16, 8)" in incidents[0].message
    with pytest.raises(StabilityError, match="inside the optimizer's step") as raised:
        fit(Net(lambda parameters: FailsLate(parameters, lr=0.01)), batches(10), skipping()[0])
    assert raised.value.checkpoint_path is None
