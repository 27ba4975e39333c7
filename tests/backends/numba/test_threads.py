"""Threads, forks and process pools, with each of numba's threading layers."""

import platform
import sys

import pytest

from tests.support import run_python

# TBB has wheels only for x86.
THREADING_LAYERS = ["workqueue", "omp", *["tbb"] * (platform.machine() == "x86_64")]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and all three layers")


@pytest.fixture(params=THREADING_LAYERS)
def run(request):
    def run_on_layer(source, *arguments, **environment):
        variables = {
            "NUMBA_THREADING_LAYER": request.param,
            "NUMBA_NUM_THREADS": 4,
            "LD_LIBRARY_PATH": f"{sys.prefix}/lib",  # where pip installs TBB
        }
        return run_python(source, *arguments, **variables | environment)

    run_on_layer.layer = request.param
    return run_on_layer


def test_eight_threads_at_once_from_the_first_compile(run, tmp_path):
    output = run(
        """
        from tests.backends.numba.subprocess_helpers import *
        run_on_eight_threads(lambda seed: check_softmax("numba", seed))
        print(numba.threading_layer())
        """,
        NUMBA_CACHE_DIR=tmp_path,
    )
    assert output.strip() == run.layer


def test_while_another_thread_runs_a_prange_loop(run):
    run("""
        from tests.backends.numba.subprocess_helpers import *
        check_softmax()
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(lambda: [run_user_prange_loop(10**6) for _ in range(300)])
            while not future.done():
                check_softmax()
        assert future.result() == [999_999] * 300
    """)


@pytest.mark.parametrize("before", ["pass", "check_softmax()", "run_user_prange_loop(1000)"])
def test_in_a_forked_child(run, before):
    run(f"""
        from tests.backends.numba.subprocess_helpers import *
        {before}
        check_in_forked_child()
        check_softmax()
    """)


def test_in_a_child_forked_after_pytorch_used_its_threads():
    run_python("""
        from tests.backends.numba.subprocess_helpers import *
        import torch
        torch.softmax(torch.ones(1000, 1000), 1)
        check_in_forked_child()
    """)


@pytest.mark.parametrize(
    "before",
    [
        "import torch; torch.softmax(torch.ones(1000, 1000), 1)",
        "import numba; numba.vectorize('f8(f8)', target='parallel')(lambda x: x)([0.0] * 9999)",
    ],
    ids=["PyTorch", "numba"],
)
def test_in_a_forked_child_that_is_the_first_to_import_the_package(before):
    run_python(f"""
        import os, signal
        {before}
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        else:
            signal.alarm(60)
            from tests.backends.numba.subprocess_helpers import check_softmax
            os._exit(0 if check_softmax() else 1)
    """)


@pytest.mark.parametrize("first_call", ["pass", "impls.softmax([0])"])
@pytest.mark.parametrize(
    "registration",
    ["atexit.register(print_softmax)", "threading.Thread(target=run_after_main_thread).start()"],
)
def test_after_the_main_thread_has_returned(first_call, registration):
    output = run_python(
        f"""
        import atexit, threading, numpy, impls
        def print_softmax():
            print(impls.softmax(numpy.zeros((128, 1024)))[0, 0])
        def run_after_main_thread():
            threading.main_thread().join()
            print_softmax()
        {first_call}
        {registration}
    """,
        PYTHONWARNINGS="error::UserWarning",
    )
    assert float(output) == 2**-10


def test_in_a_child_forked_while_its_parent_compiles_or_runs(run, tmp_path):
    run(
        """
        from tests.backends.numba.subprocess_helpers import *
        import threading, time
        stop = threading.Event()
        def call_until_stopped():
            while not stop.is_set():
                check_softmax()
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(call_until_stopped)
            try:
                for _ in range(4):
                    time.sleep(0.1)
                    check_in_forked_child()
            finally:
                stop.set()
        future.result()
        """,
        NUMBA_CACHE_DIR=tmp_path,
    )


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_in_a_process_pool(run, method):
    run(f"""
        from tests.backends.numba.subprocess_helpers import *
        import multiprocessing
        check_softmax()
        with multiprocessing.get_context({method!r}).Pool(2) as pool:
            assert all(pool.map_async(check_softmax, NUMPY_BACKENDS * 2).get(120))
    """)


FORK_SERVER_SCRIPT = """
import os, signal
from concurrent.futures import ProcessPoolExecutor
import numpy as np
import impls
{preload}

def run_in_worker():
    from tests.backends.numba.subprocess_helpers import check_in_forked_child, check_softmax
    signal.alarm(120)
    before = set(os.listdir("/proc/self/task"))
    check_softmax()
    has_new_threads = len(set(os.listdir("/proc/self/task")) - before) >= 3
    check_in_forked_child()
    return has_new_threads

if __name__ == "__main__":
    with ProcessPoolExecutor(1) as executor:
        print(executor.submit(run_in_worker).result())
"""
OPENMP_REGION = """
import ctypes
openmp = ctypes.CDLL("libgomp.so.1")
body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None)
"""


@pytest.mark.parametrize(
    ("preload", "expected_threads"),
    [
        ("impls.softmax([0.0])", True),
        (OPENMP_REGION, True),
        (OPENMP_REGION + "openmp.GOMP_parallel(body, None, 4, 0)", False),
        ("impls.softmax(np.zeros((70, 1000)))", False),
        ("import numba; numba.set_num_threads(4)", False),
    ],
    ids=["serial call", "OpenMP loaded", "OpenMP used", "threaded call", "layer started"],
)
def test_fork_server_workers_use_threads_unless_the_server_has(tmp_path, preload, expected_threads):
    script = tmp_path / "script.py"
    script.write_text(FORK_SERVER_SCRIPT.format(preload=preload))
    output = run_python(
        f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')",
        NUMBA_NUM_THREADS=4,
        NUMBA_THREADING_LAYER="omp",
    )
    assert output.strip() == str(expected_threads)


@pytest.mark.parametrize("layer", THREADING_LAYERS[1:])
def test_numba_shares_the_layer_that_started_without_it(layer):
    output = run_python(
        """
        import sys, numpy as np, impls
        from impls.backends.numba.launch.numba_threads import thread_pool
        assert (impls.softmax(np.zeros((128, 1024))) == 2**-10).all()
        address = thread_pool.get_parallel_for()
        assert address and "numba" not in sys.modules
        from tests.backends.numba.subprocess_helpers import *
        assert run_user_prange_loop(300) == 300 and check_softmax()
        assert thread_pool.get_parallel_for() == address
        print(numba.threading_layer())
        """,
        NUMBA_NUM_THREADS=4,
        LD_LIBRARY_PATH=f"{sys.prefix}/lib" if layer == "tbb" else "",
    )
    assert output.strip() in (layer, "tbb")  # the system may have TBB too


def test_a_layer_chosen_after_the_first_call_takes_over():
    run_python(
        """
        import numpy as np, impls
        from impls.backends.numba.launch.numba_threads import thread_pool
        impls.softmax(np.zeros((128, 1024)))
        address = thread_pool.get_parallel_for()
        import numba
        numba.config.THREADING_LAYER = "workqueue"
        assert (impls.softmax(np.zeros((128, 1024))) == 2**-10).all()
        assert numba.threading_layer() == "workqueue"
        assert thread_pool.get_parallel_for() not in (0, address)
        """,
        NUMBA_NUM_THREADS=4,
    )


def test_an_unknown_layer_raises_numbas_error():
    program = """
        import numpy as np, pytest, impls
        with pytest.raises(ValueError, match="'unknown' is unknown"):
            impls.softmax(np.zeros((128, 1024)))
    """
    run_python(program, NUMBA_NUM_THREADS=2, NUMBA_THREADING_LAYER="unknown")


def test_a_call_with_few_workers_keeps_numbas_thread_count(run):
    run("""
        from tests.backends.numba.subprocess_helpers import *
        x = make_random_logits((40, 1000))
        assert_softmax(impls.softmax(x), x)
        assert numba.get_num_threads() == 4
    """)


def test_kernels_release_the_gil():
    # With no forced switches, the other thread runs only if the caller releases the GIL.
    run_python("""
        from tests.backends.numba.subprocess_helpers import *
        import sys, threading, time
        x = make_random_logits((2000, 1000))
        impls.softmax(x, out=x)
        iterations = []
        def count_iterations():
            while True:
                iterations.append(None)
                time.sleep(1e-5)
        threading.Thread(target=count_iterations, daemon=True).start()
        sys.setswitchinterval(1000)
        before = len(iterations)
        for _ in range(200):
            impls.softmax(x, out=x)
        assert len(iterations) > before
    """)


def test_no_process_wide_setting_changes(run):
    run("""
        import multiprocessing, os, signal, sys, warnings
        import numba, numpy as np
        def get_settings():
            return (
                dict(os.environ), np.geterr(), np.get_printoptions(), list(warnings.filters),
                multiprocessing.get_start_method(allow_none=True), sys.getswitchinterval(),
                signal.getsignal(signal.SIGINT), numba.config.THREADING_LAYER,
                numba.config.NUMBA_NUM_THREADS, np.float32(1e-38) / np.float32(4) > 0,
            )
        before = get_settings()
        import impls
        for name in ("python", "numpy", "numba"):
            impls.backend(name).softmax(np.zeros((70, 1000)))
        assert get_settings() == before
    """)


def test_pytorch_keeps_its_thread_count():
    run_python("""
        from tests.backends.numba.subprocess_helpers import *
        import torch
        torch.set_num_threads(7)
        assert torch.get_num_threads() == 7
        check_softmax()
        assert torch.get_num_threads() == 7
    """)


@pytest.mark.parametrize(
    ("max_threads", "requested", "expected_new_threads"),
    [(1, None, 0), (4, 1, 0), (4, 2, 1), (4, None, 3)],
)
def test_numbas_thread_count_is_respected(max_threads, requested, expected_new_threads):
    # OpenMP starts each thread when it is first needed.
    output = run_python(
        f"""
        from tests.backends.numba.subprocess_helpers import *
        if {requested}:
            numba.set_num_threads({requested})
        before = set(os.listdir("/proc/self/task"))
        check_softmax()
        import time; time.sleep(0.2)
        print(len(set(os.listdir("/proc/self/task")) - before))
        """,
        NUMBA_NUM_THREADS=max_threads,
        NUMBA_THREADING_LAYER="omp",
        OPENBLAS_NUM_THREADS=1,
    )
    assert int(output) == expected_new_threads


def test_results_are_bit_identical_for_any_thread_count():
    source = """
        from tests.backends.numba.subprocess_helpers import *
        for count in range(1, numba.config.NUMBA_NUM_THREADS + 1):
            numba.set_num_threads(count)
            print(hash_results())
    """
    digests = [run_python(source, NUMBA_NUM_THREADS=max_threads).split() for max_threads in (1, 5)]
    assert digests[1] == digests[0] * 5
