"""The first call compiles under a lock, which is safe with forks, signals and other threads."""

from concurrent.futures import ThreadPoolExecutor

import jax

import impls
from impls.core import loading
from tests.kinds.torch.tensors import make_linear_tensors
from tests.linear_loss import TARGET, W, X
from tests.support import run_python


def test_calls_import_nothing_outside_the_compile_lock():
    """A child that is forked during such an import would wait for its module lock forever."""
    program = """
        import sys, numpy as np, impls
        from impls.core import loading

        def record(event, arguments):
            if event == "import" and not loading.compile_lock.locked():
                print(arguments[0])

        sys.addaudithook(record)
        x = np.zeros((70, 1000), "float32")
        for functions in (impls, impls.backend("numpy")):
            functions.softmax(x, where=[True], out=x)
            functions.cross_entropy_and_grad([[0, 1]], [0])
            functions.linear_cross_entropy_and_grad([[0, 1]], [[1, 2]], [0])
            functions.top_log_probs(x, 2)
            functions.sample(x, 0, top_p=0.5)
            functions.jacobian(np.zeros(3000))
    """
    assert run_python(program) == ""


def test_first_call_keeps_a_sigint_handler_installed_from_c():
    program = """
        import faulthandler, signal, tempfile, impls
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with tempfile.TemporaryFile() as log:
            faulthandler.register(signal.SIGINT, log, all_threads=False)
            impls.softmax([0, 0])
            signal.raise_signal(signal.SIGINT)
            log.seek(0)
            assert b"most recent call first" in log.read()
    """
    run_python(program)


def test_sigint_during_first_call_reaches_asyncio_once():
    program = """
        import asyncio, signal, sys, impls

        def interrupt(event, arguments):
            if event == "import" and arguments[0] == "llvmlite.binding.ffi" and not sent:
                sent.append(signal.raise_signal(signal.SIGINT))

        async def call():
            asyncio.get_running_loop().add_signal_handler(signal.SIGINT, print, "handled")
            sys.addaudithook(interrupt)
            impls.softmax([0, 0])
            await asyncio.sleep(0.1)

        sent = []
        asyncio.run(call())
    """
    assert run_python(program) == "handled\n"


def test_first_call_while_numba_compiles_does_not_deadlock():
    program = """
        import numpy as np, impls
        from numba.core.compiler_lock import global_compiler_lock
        with global_compiler_lock:  # as in a function under `numba.extending.overload`
            print(impls.softmax(np.zeros((100, 1000))).sum().round())
    """
    assert run_python(program, timeout=120) == "100.0\n"


def test_compiled_call_takes_no_lock():
    arguments = [
        (X, W, TARGET),
        (*make_linear_tensors()[:2], TARGET),
        (*map(jax.numpy.asarray, (X, W)), TARGET),
    ]

    def call_on_every_array_type():
        return [impls.linear_cross_entropy(*arrays).item() for arrays in arguments]

    expected = call_on_every_array_type()
    with ThreadPoolExecutor(1) as executor, loading.compile_lock:
        assert executor.submit(call_on_every_array_type).result(timeout=60) == expected
