"""Under a real limit on the process, as `ulimit -d` sets it."""

import resource

import psutil
import pytest

from tests.helpers import actions, fit
from tests.memory.pieces.support import Wide, assert_near, ending, signals
from tests.memory.support import MIB, isolated, monitor


@isolated
def test_under_a_limit_on_the_data_segment():
    data, (callback, incidents) = signals(2, 1280), monitor()
    roomy = ending(fit(Wide(), data, val=data[:1]))
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 100 * MIB, resource.RLIM_INFINITY))
    with pytest.raises(RuntimeError, match="allocate"):
        fit(Wide(), data)
    assert_near(ending(fit(Wide(), data, callback, val=data[:1])), roomy)
    assert actions(incidents) == ["split", "split"]
