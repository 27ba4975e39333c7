"""Memory, start-up time, and time under CPU contention."""

from . import BACKENDS
from .base import AsvBenchmark, measure_all_combinations, skip_if_unsupported
from .checkout.bench.harness import subprocesses
from .checkout.bench.harness.memory import measure_peak_bytes
from .checkout.bench.implementations import backends, peers
from .inputs import FRAMEWORKS, HEAD_OPS, make_case, make_layer_case


class Memory(AsvBenchmark):
    """Peak memory above the baseline, in multiples of the input. Allocating the result gives 1."""

    unit = "input sizes"
    param_names = ["function", "backend"]
    params = [["softmax", "softmax+out", "logsumexp", "cross_entropy_and_grad"], BACKENDS]

    def setup(self, function, backend):
        with skip_if_unsupported():
            case = make_case(function, "256 x 50257 float32")
            call = backends.wrap_backend(backend).bind(case)
            self.ratio = measure_peak_bytes(call) / case.x.nbytes

    def track_working_memory(self, *parameters):
        return self.ratio


class HeadMemory(AsvBenchmark):
    """The peak memory of a linear function's two passes, in multiples of the logits."""

    unit = "logit sizes"
    param_names = ["function", "layer", "framework"]
    params = [HEAD_OPS, ["2048 x 64 x 32768"], list(FRAMEWORKS)]

    def setup(self, function, layer, framework):
        with skip_if_unsupported():
            case = make_layer_case(function, layer)
            peak_bytes = measure_peak_bytes(FRAMEWORKS[framework].bind(case))
            self.ratio = peak_bytes / (len(case.x) * case.class_count * case.x.itemsize)

    def track_working_memory(self, *parameters):
        return self.ratio


class Import(AsvBenchmark):
    repeat = 5
    rounds = 1

    def timeraw_import(self):
        return "import impls"


class FirstCall(AsvBenchmark):
    """The time to load a backend and run its first softmax, in a new process."""

    unit = "seconds"
    param_names = ["backend", "cache"]
    params = [BACKENDS, ["cold", "cached"]]

    def setup_cache(self):
        def measure_seconds(backend, cache):
            backends.load_backend(backend)  # skips a backend that the commit lacks
            return subprocesses.measure_first_call(backend, is_cached=cache == "cached")

        return measure_all_combinations(measure_seconds, self.params)

    def track_first_call(self, results, *parameters):
        return results[parameters]


class Decoding(AsvBenchmark):
    """The total compilation stalls of a loop over 8 x 32 x 1 x n, with an empty kernel cache."""

    unit = "seconds"
    param_names = ["longest"]
    params = [[2048]]

    def track_stall(self, max_length):
        return subprocesses.measure_decode_stalls(max_length)


class BusyNeighbours(AsvBenchmark):
    """The mean time, which includes every stall, while other processes spin."""

    unit = "seconds"
    param_names = ["neighbours", "contender"]
    params = [[0, 1, 2], ["numba", "numba, one thread", "torch", "onnxruntime"]]

    def setup(self, process_count, name):
        implementations = {peer.name: peer for peer in peers.make_cpu_peers()} | {
            "numba": backends.wrap_backend("numba"),
            "numba, one thread": backends.wrap_numba_with_threads(1),
        }
        with skip_if_unsupported():
            self.call = implementations[name].bind(make_case("softmax", "256 x 1000 float32"))

    def track_mean_time(self, process_count, name):
        return subprocesses.measure_under_contention(self.call, process_count)
