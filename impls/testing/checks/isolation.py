"""Run calls in a child process, so that a crash or a hang does not end the checks."""

import faulthandler
import multiprocessing
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Protocol, Self

from .errors import CallError, Failure

_MIN_STARTUP_TIMEOUT = 120.0
_EXIT_TIMEOUT = 5.0


def get_default_timeout() -> float:
    """Return the seconds for one call. Triton's interpreter takes milliseconds for each program."""
    return 1800.0 if os.environ.get("TRITON_INTERPRET") == "1" else 60.0


class Executor(Protocol):
    def run[T](self, call: Callable[[], T]) -> T: ...


class CurrentProcess:
    def run[T](self, call: Callable[[], T]) -> T:
        return call()


def _serve_calls(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    reply: tuple[object, Exception | None]
    with suppress(EOFError, ConnectionError):
        while True:
            try:
                call, timeout = connection.recv()
                # If the parent is killed during a hang, this ends the child. It needs no GIL.
                faulthandler.dump_traceback_later(timeout + _EXIT_TIMEOUT, exit=True)
                reply = call(), None
            except EOFError:
                raise
            except Exception as error:
                reply = None, error
            faulthandler.cancel_dump_traceback_later()
            connection.send(reply)


def _describe_exit(exit_code: int | None) -> str:
    if exit_code is not None and -exit_code in signal.Signals:
        return f"It crashes with {signal.Signals(-exit_code).name}."
    return f"It ends the process, with exit status {exit_code}."


class ChildProcess:
    """Runs picklable calls. After a crash or a timeout, the next call starts a new process."""

    def __init__(self, initialize: Callable[[], object], timeout: float) -> None:
        """`initialize` runs first in each process, so that imports do not count in `timeout`."""
        if not 0 < timeout <= 1e6:
            raise ValueError(f"timeout must be above 0 and at most 1e6 seconds, got {timeout}")
        self._initialize, self._timeout = initialize, timeout
        self._process: BaseProcess | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *unused: object) -> None:
        self._stop(0 if error_type else _EXIT_TIMEOUT)

    def run[T](self, call: Callable[[], T]) -> T:
        """Return the result of `call`. Raise its exception, or `CallError` if the process ends."""
        if self._process is None:
            self._start()
        return self._send_call(call, self._timeout)

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA and OpenMP do not survive a fork
        self._connection, child_connection = context.Pipe()
        process = context.Process(target=_serve_calls, args=(child_connection,))
        process.start()
        self._process = process
        child_connection.close()
        try:
            self._send_call(self._initialize, max(self._timeout, _MIN_STARTUP_TIMEOUT))
        except CallError as error:
            raise ImportError(f"the function cannot be loaded. {error.failure.message}") from None

    def _send_call[T](self, call: Callable[[], T], timeout: float) -> T:
        try:
            self._connection.send((call, timeout))
            if not self._connection.poll(timeout):
                self._stop(0)
                raise CallError(Failure("timeout", f"It does not return within {timeout:g} s."))
            result, error = self._connection.recv()
        except EOFError, ConnectionError:
            raise CallError(Failure("crash", _describe_exit(self._stop(_EXIT_TIMEOUT)))) from None
        if isinstance(error, CallError) and error.failure.is_fatal:
            self._stop(0)
        if error:
            raise error
        return result

    def _stop(self, timeout: float) -> int | None:
        """Wait up to `timeout` seconds for the process to exit, and return its exit code."""
        process, self._process = self._process, None
        if process is None:
            return None
        self._connection.close()
        process.join(timeout)
        process.kill()
        process.join()
        return process.exitcode
