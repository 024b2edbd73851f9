import pytest


@pytest.fixture
def forget_the_seed(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # seed_everything sets it; this restores it afterwards
