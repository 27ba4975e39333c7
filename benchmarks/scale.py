"""Arrays that are very large, or distributed over a cluster."""

import atexit
import tracemalloc
from itertools import product
from uuid import uuid4

from .base import AsvBenchmark, TimedBenchmark
from .checkout.bench.cases import datasets, fit
from .checkout.bench.harness import timing
from .checkout.bench.implementations import backends, estimators
from .inputs import make_case


class TenTimes(TimedBenchmark):
    """Time should be linear in the size."""

    param_names = ["shape", "times"]
    params = [["rows of 1024", "one row"], [1, 10]]

    def bind(self, shape, scale):
        size = f"{12288 * scale} x 1024" if shape == "rows of 1024" else f"1 x {2**24 * scale}"
        return backends.wrap_backend("numba").bind(make_case("softmax+out", f"{size} float32"))

    def time_softmax(self, *parameters):
        self.call()


class Fits(AsvBenchmark):
    """Time and memory should be linear in the number of rows."""

    param_names = ["problem", "times"]
    params = [["binary", "binary-float32", "tall", "raw-table", "pixels", "words"], [1, 10]]

    def setup_cache(self):
        def measure_fit(dataset_name, row_multiplier):
            case = fit.make_fit_case(datasets.load_dataset(dataset_name, row_multiplier))
            call = estimators.wrap_softmax_regression("numba").bind(case)
            run_count = 3 if row_multiplier == 1 else 1  # the smaller fit has loaded the kernels
            seconds = min(timing.measure_wall_time(call) for _ in range(run_count))
            tracemalloc.start()  # resident memory would miss blocks that the allocator reuses
            call()
            peak_bytes = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            return seconds, peak_bytes / (case.x.size * case.x.dtype.itemsize)

        return {parameters: measure_fit(*parameters) for parameters in product(*self.params)}

    def track_time(self, results, *parameters):
        return results[parameters][0]

    def track_memory(self, results, *parameters):
        return results[parameters][1]

    track_time.unit, track_memory.unit = "seconds", "input sizes"


class Dask(TimedBenchmark):
    """Two worker processes hold the input. SciPy first gathers it into the client's process."""

    param_names = ["chunks", "library"]
    params = [["whole rows", "split rows"], ["impls", "scipy"]]

    def bind(self, chunks, library):
        import dask.array
        import distributed
        import scipy.special

        import impls

        self.client = distributed.Client(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        )
        atexit.register(self.client.shutdown)
        chunk_shape = (64, -1) if chunks == "whole rows" else (-1, 8192)
        x = dask.array.random.default_rng(0).standard_normal((512, 65536), chunks=chunk_shape)
        x = x.astype("float32").persist()
        if library == "scipy":
            return lambda: scipy.special.softmax(x, axis=-1)

        def run_softmax():
            # Without a new task name, the scheduler could reuse the previous result.
            renamed = x.map_blocks(lambda chunk: chunk, name=uuid4().hex, meta=x._meta)
            distributed.wait(impls.softmax(renamed).persist())

        return run_softmax

    def time_softmax(self, *parameters):
        self.call()
