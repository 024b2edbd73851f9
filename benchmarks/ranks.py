"""Ranks on this machine that make one fit after another, and are launched again after an error or a hang."""

import gc
import logging
import multiprocessing
import os
import pickle
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from benchmarks.tasks import quieten

_CONTEXT = multiprocessing.get_context("forkserver")
_AFTER_AN_ERROR = 2  # seconds for the other ranks, which may be waiting for the one that raised


def _serve(fit: Callable[[Any, int], Any], connection: Connection, rank: int, size: int, port: int) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME=socket.if_nameindex()[0][1])
    os.environ.update(WORLD_SIZE=str(size), RANK=str(rank), LOCAL_RANK=str(rank), NODE_RANK="0")
    quieten()
    logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
    gc.freeze()  # or a collection would copy every page that this process shares with the server
    with suppress(AttributeError, OSError):  # on busy cores, gloo's polling would interrupt the thread that it awaits
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    while True:
        connection.send_bytes(pickle.dumps(fit(connection.recv(), rank)))  # `send` would put tensors in shared memory


class Ranks:
    """Call it with a run to get each rank's outcome, and close it at the end.

    Args:
        fit: Makes a run on one rank, and returns an ``outcome``, which has an ``error``.
        timeout: In seconds for a fit, the launch included.
    """

    def __init__(
        self, size: int, fit: Callable[[Any, int], Any], outcome: Callable[..., Any], timeout: float = 60
    ) -> None:
        self._size, self._fit, self._outcome, self._timeout = size, fit, outcome, timeout
        self._processes: dict[Connection, BaseProcess] = {}

    def __call__(self, run: object) -> list[Any]:
        if not self._processes:
            self._launch()
        for connection in self._processes:
            connection.send(run)
        outcomes = {connection: self._outcome(error="no answer") for connection in self._processes}
        waiting, deadline = list(self._processes), time.monotonic() + self._timeout
        while waiting and wait(waiting, deadline - time.monotonic()):
            waiting.remove(ready := next(connection for connection in waiting if connection.poll()))
            try:
                outcomes[ready] = pickle.loads(ready.recv_bytes())
            except (EOFError, ConnectionError):
                outcomes[ready] = self._outcome(error="the process died")
            if outcomes[ready].error:
                deadline = time.monotonic() + _AFTER_AN_ERROR
        if any(outcome.error for outcome in outcomes.values()):
            self.close()
        return list(outcomes.values())

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
        while self._processes:
            connection, process = self._processes.popitem()
            process.join()
            connection.close()

    def _launch(self) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        for rank in range(self._size):
            ours, theirs = _CONTEXT.Pipe()
            self._processes[ours] = _CONTEXT.Process(target=_serve, args=(self._fit, theirs, rank, self._size, port))
            self._processes[ours].start()
            theirs.close()
