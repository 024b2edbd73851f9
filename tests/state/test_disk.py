"""Snapshots go to the user's folder in the background, and no state of that disk stalls or ends a run."""

import os
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_stability.state import disk
from lightning_stability.state import storage as storage_module
from lightning_stability.state.blocks import on_its_own, powers_of_two
from lightning_stability.state.storage import Storage
from tests.helpers import After, History, Net, actions, assert_identical, batches, fit, guard, poison_weight
from tests.rollback.support import assert_restored


def writers_done(*_):
    for thread in threading.enumerate():
        if isinstance(thread, disk.FileWrite):
            thread.join()


@pytest.fixture
def stuck_disk(monkeypatch):
    """No folder can be made until the test is over, as on a network drive that has gone away."""
    over, make = threading.Event(), os.makedirs

    def stuck(path, **options):
        if "slow" in str(path):
            assert over.wait(60)
        make(path, **options)

    monkeypatch.setattr(os, "makedirs", stuck)
    monkeypatch.setattr(storage_module, "_LAST_WAIT", 0)
    yield
    over.set()
    writers_done()


def roll_back(*callbacks, **options):
    (callback, incidents), history = guard(snapshot_storage="disk", snapshot_every=5, **options), History()
    fit(Net(), batches(30), callback, *callbacks, After([22], poison_weight), history)
    assert incidents[-1].details["restored_step"] == 20
    assert_restored(history, incidents[-1])
    return incidents


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="only Linux shows a file that has no name")
def test_files_are_in_the_chosen_folder_and_leave_nothing_behind():
    maps = []
    look = After([21], lambda *_: maps.append(Path("/proc/self/maps").read_text()))
    assert actions(roll_back(After(range(30), writers_done), look, snapshot_dir=Path("fast"))) == ["rollback"]
    assert f"{Path('fast').resolve()}/snapshot-" in maps[0] and not list(Path("fast").iterdir())


def test_folder_that_takes_no_files_costs_one_alert_and_no_snapshot():
    Path("full").touch()
    alert, _ = roll_back(After(range(30), writers_done), snapshot_dir="full/snapshots")
    assert (alert.kind, alert.action) == ("snapshot_failed", "alert") and "to full/snapshots. It stays" in alert.message


@pytest.mark.parametrize(("total", "free", "written"), [(10**6, 8000, True), (10**6, 7999, False), (0, 0, True)])
def test_ranks_leave_room_on_the_disk_for_a_checkpoint(monkeypatch, total, free, written):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=total, free=free))
    storage = Storage("disk", "scratch", (failures := []).append)
    copies = storage.store([torch.ones(250)], crowd=4)
    storage.move_to_disk(patience=60)
    assert storage.host_bytes(copies) == 1000 * len(failures) == 1000 * (not written) and copies[0].all()


def test_stuck_disk_holds_up_nothing(stuck_disk):
    assert actions(roll_back(snapshot_dir="slow")) == ["rollback"]


def test_stuck_disk_keeps_only_one_stale_copy_in_memory(stuck_disk):
    storage = Storage("disk", "slow")
    for _ in range(5):
        copies = storage.store([torch.ones(10)])
        storage.move_to_disk()
    assert storage.host_bytes(copies) == 40
    assert list(map(len, storage.unwritten)) == [0] * 4 + [1]


def test_stuck_disk_is_given_up_on_where_memory_is_full_too(stuck_disk, monkeypatch):
    monkeypatch.setattr(storage_module, "host_room", lambda: 0)
    monkeypatch.setattr(storage_module, "_LEAST_PATIENCE", 0.2)
    monkeypatch.setattr(storage_module, "_SHARE_OF_TIME", 0)
    callback, incidents = guard(snapshot_every=5, snapshot_dir="slow")
    assert fit(Net(), batches(30), callback).global_step == 30
    assert actions(incidents) == ["alert"] and "slow took over 0.2 s" in incidents[0].message
    assert sum(isinstance(thread, disk.FileWrite) for thread in threading.enumerate()) == 1  # it was not tried again


def test_wait_for_a_stuck_disk_has_a_limit_however_long_the_run(stuck_disk, monkeypatch):
    monkeypatch.setattr(storage_module, "_SHARE_OF_TIME", 1e12)
    monkeypatch.setattr(storage_module, "_MOST_PATIENCE", 0.1)
    monkeypatch.setattr(storage_module, "host_room", lambda: 0)
    with pytest.raises(TimeoutError, match=r"took over 0\.1 s"):
        Storage("disk", "slow").store([torch.ones(10)])


def test_copies_of_one_dtype_share_a_block_and_can_be_saved_apart():
    tensors = [torch.randn(300, 20).T, torch.arange(5), torch.randn(10_000), torch.randn(3).double(), torch.randn(())]
    copies = Storage("host", ".").store(tensors)
    assert len({copy.untyped_storage().data_ptr() for copy in copies}) == 3
    torch.save(on_its_own(copies[0]), "one.pt")
    assert_identical([torch.load("one.pt"), *copies[1:]], tensors)
    assert os.path.getsize("one.pt") < 1.1 * tensors[0].nbytes


@given(st.lists(st.integers(1, 2**30), min_size=1, max_size=200))
def test_pinned_blocks_hold_each_tensor_once(sizes):
    blocks = powers_of_two(dict(enumerate(sizes)))
    assert sorted(index for block in blocks for index in block.indices) == list(range(len(sizes)))
    for block in blocks:
        assert block.size.bit_count() == 1 and sum(sizes[index] for index in block.indices) == block.fill <= block.size


@pytest.mark.parametrize("ranks", [1, 8])
def test_pinned_blocks_for_seven_billion_parameters_waste_little(ranks):
    layer = [4096 * 4096] * 4 + [4096 * 11008] * 3 + [4096] * 2
    sizes = sorted([4 * count for count in layer * 32 + [32000 * 4096] * 2] * 3)[::ranks]
    blocks = powers_of_two(dict(enumerate(sizes)))
    assert len(blocks) <= 8 and sum(block.size for block in blocks) < 1.03 * sum(sizes)
