"""DataLoader workers need room in /dev/shm. Filling the real one would break other tests, so its size is made up."""

import os
import shutil
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from torch.utils.data import DataLoader

from lightning_stability.util.limits import SHARED_MEMORY, shared_memory
from tests.memory.support import MIB, Tiny, isolated, linux_only, only, rows, watch


def alerts(size, used_at_first, workers):
    """Of a run of 60 steps, each of which takes another MiB."""

    def usage(path):
        return SimpleNamespace(total=size * MIB, free=(size - used_at_first - len(module.kept)) * MIB)

    module = Tiny(lambda module, _: module.kept.append(None))
    data = DataLoader(rows(60), None, num_workers=workers, multiprocessing_context="fork" if workers else None)
    with patch.object(shutil, "disk_usage", usage):
        return watch(module, data)


@isolated
def test_one_alert_before_it_is_full():
    incident = only(alerts(64, 0, workers=1))
    assert (incident.kind, incident.action) == ("shared_memory_low", "alert")
    assert 8 * MIB <= incident.details["room_bytes"] < 16 * MIB and incident.details["limit_bytes"] == 64 * MIB
    assert all(words in incident.message for words in ("/dev/shm has", "of its 64 MiB left", "--shm-size", ".clone()"))


@pytest.mark.parametrize("case", [(64, 0, 0), (64_000, 60_000, 1)], ids=["no workers", "large, and nearly full"])
@isolated
def test_no_alert_where_no_worker_is_in_danger(case):
    assert not alerts(*case)


@linux_only
def test_the_real_one_is_read():
    real, limit = os.statvfs(SHARED_MEMORY), shared_memory()
    assert 0 <= limit.room <= limit.size == real.f_blocks * real.f_frsize
