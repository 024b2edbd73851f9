"""An AMPOverflowGuard to listen to, and data that overflows fp16."""

import pytest

from lightning_stability import AMPOverflowGuard, NaNRollback

company = pytest.mark.parametrize(
    "others", [lambda **options: [], lambda **options: [NaNRollback(**options)]], ids=["alone", "with NaNRollback"]
)


def amp_guard(**options):
    incidents = []
    return AMPOverflowGuard(on_incident=incidents.append, **options), incidents


def kinds(incidents):
    return [(incident.kind, incident.action) for incident in incidents]


def in_large_units(data, steps=None):
    """Inputs that BatchNorm would make harmless, if the layer before it could hold them."""
    return [(x * 1e5 if steps is None or index in steps else x, y) for index, (x, y) in enumerate(data)]
