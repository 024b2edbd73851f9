"""Whose code a file holds."""

import os

import pytest

from lightning_stability.util.origin import is_users


@pytest.mark.parametrize(("folder", "own"), [("site-packages", False), ("dist-packages", False), ("project", True)])
def test_library_outside_the_environment(folder, own):
    assert is_users(os.path.join(os.sep, "elsewhere", folder, "loguru", "_logger.py")) == own
