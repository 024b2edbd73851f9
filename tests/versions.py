"""What only newer releases of Lightning have. On an older one, a test that calls it is skipped."""

import pytest
from lightning.pytorch import callbacks


def _absent(*args, **kwargs):
    pytest.skip("needs Lightning 2.6")


EMAWeightAveraging = getattr(callbacks, "EMAWeightAveraging", _absent)
