"""A pair of gloo processes on loopback, which run the functions that the tests send them."""

import multiprocessing.connection
import os
import socket
import traceback
from datetime import timedelta
from functools import cache, wraps
from inspect import signature
from pkgutil import resolve_name

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

RANK_COUNT = 2
TIMEOUT_SECONDS = 120


@cache
def get_mesh(*shape):
    return init_device_mesh("cpu", shape or (RANK_COUNT,))


def run_on_ranks(test):
    """Decorate a test so that its body runs in both processes, with the same seed."""

    @wraps(test)
    def send_test(ranks, **arguments):
        ranks.run(f"{test.__module__}:{test.__name__}.__wrapped__", arguments)

    parameters = [*signature(test).parameters.values()]
    parameters.append(signature(send_test, follow_wrapped=False).parameters["ranks"])
    send_test.__signature__ = signature(test).replace(parameters=parameters)
    return send_test


def serve_requests(rank, store_path, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(store_path, RANK_COUNT),
        rank=rank,
        world_size=RANK_COUNT,
        timeout=timedelta(seconds=TIMEOUT_SECONDS),
    )
    while True:
        function_name, arguments = connection.recv()
        try:
            torch.manual_seed(0)
            resolve_name(function_name)(**arguments)
            connection.send(None)
        except Exception, pytest.fail.Exception:
            connection.send(f"rank {rank}: {traceback.format_exc(limit=-8)}")


class RankPool:
    def __init__(self, make_directory):
        self._make_directory, self._processes = make_directory, {}

    def run(self, function_name, arguments):
        """Call a function on every rank, and fail if it raises on any."""
        if not self._processes:
            self._start_processes()
        pending, failure = list(self._processes), None
        for connection in pending:
            connection.send((function_name, arguments))
        while pending:
            # After a failure, the other rank may be blocked in a collective.
            ready = multiprocessing.connection.wait(pending, 2 if failure else TIMEOUT_SECONDS)
            if not ready:
                self.stop_processes()
                pytest.fail(failure or "a rank timed out", pytrace=False)
            pending.remove(ready[0])
            failure = ready[0].recv() or failure
        if failure:
            pytest.fail(failure, pytrace=False)

    def stop_processes(self):
        for process in self._processes.values():
            process.kill()
            process.join()
        self._processes = {}

    def _start_processes(self):
        context = multiprocessing.get_context("spawn")
        store_path = str(self._make_directory("ranks") / "store")
        for rank in range(RANK_COUNT):
            connection, child_connection = context.Pipe()
            process = context.Process(
                target=serve_requests, args=(rank, store_path, child_connection)
            )
            process.start()
            self._processes[connection] = process
