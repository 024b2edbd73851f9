"""What only newer releases of Lightning have. On an older one, a test that calls it is skipped."""

import inspect

import pytest
from lightning.pytorch import callbacks


def _absent(*args, **kwargs):
    pytest.skip("needs Lightning 2.6")


EMAWeightAveraging = getattr(callbacks, "EMAWeightAveraging", _absent)


def saving_on_exception(*args, **kwargs):
    if "save_on_exception" not in inspect.signature(callbacks.ModelCheckpoint).parameters:
        _absent()
    return callbacks.ModelCheckpoint(*args, save_on_exception=True, **kwargs)
