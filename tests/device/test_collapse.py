"""The signs of a collapse are measured on the device, and read with the state check."""

from tests.device.running import on_devices
from tests.helpers import batches, guard
from tests.rollback.collapsing import Model, dead_units


@on_devices
def test_dead_end_is_found_on_the_device(device):
    callback, incidents = guard(replay=False)
    device.fit(Model(dead_units), batches(85), callback)
    assert [incident.details for incident in incidents] == [{"submodule": "net.1 (ReLU)"}]
