"""Runs a test on each device, in processes of its own: the stand-in, or a device that has died, changes a process."""

import multiprocessing
import reprlib
import traceback
from functools import partial, wraps

import pytest

from tests.device.devices import KINDS
from tests.distributed.launch import CONTEXT, on_ranks


def on_devices(test=None, *, ranks=1):
    """Run the test's body with a `devices.Device` as its argument `device`, on each of `ranks` at once.

    Its other arguments are pickled, so it takes plain parameters, and no fixture such as `monkeypatch`.
    """
    if test is None:
        return partial(on_devices, ranks=ranks)

    @wraps(test)
    def run(device, **arguments):
        context = multiprocessing.get_context("spawn") if device == "mps" else CONTEXT  # Metal does not survive a fork
        for reason in on_ranks(_run_body, run, device, ranks, arguments, size=ranks, context=context):
            if reason is not None:
                pytest.skip(reason)

    return run


def _run_body(rank, test, kind, ranks, arguments):
    """Returns the reason for a skip, if there is one."""
    body = test.__wrapped__
    try:
        body(device=KINDS[kind](rank, ranks), **arguments)
    except pytest.skip.Exception as skip:
        return skip.msg
    except AssertionError as error:  # pytest does not rewrite assertions in this process
        frame = next((f for f, _ in traceback.walk_tb(error.__traceback__) if f.f_code is body.__code__), None)
        brief = reprlib.Repr()
        brief.maxstring = brief.maxother = 400
        for name, value in frame.f_locals.items() if frame else ():
            error.add_note(f"  {name} = {brief.repr(value)}")
        raise
    return None
