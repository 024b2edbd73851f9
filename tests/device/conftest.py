import pytest
import torch

from tests.device import build
from tests.device.devices import KINDS

PRESENT = [kind for kind in KINDS if kind == "standin" or torch.get_device_module(kind).is_available()]


@pytest.fixture(scope="session")
def compiled_standin():
    if reason := build.obstacle():
        pytest.skip(reason)
    build.build()


@pytest.fixture(params=PRESENT)
def device(request):
    """The name of a kind of device, which `on_devices` turns into a `Device` in the test's own process."""
    if request.param == "standin":
        request.getfixturevalue("compiled_standin")
    return request.param
