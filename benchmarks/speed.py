"""Time per call."""

import math

from . import BACKENDS, IMPLEMENTATIONS
from .base import AsvBenchmark, TimedBenchmark
from .checkout.bench.cases import calls, datasets, fit, segments, shapes
from .checkout.bench.cases.forward_backward import make_forward_backward_case
from .checkout.bench.cases.linear import GRADIENT_OP
from .checkout.bench.cases.shape_sequences import SEQUENCES
from .checkout.bench.harness.machine import count_cores
from .checkout.bench.harness.workload import Workload
from .checkout.bench.implementations import backends, estimators, frameworks, linear, rooflines
from .checkout.bench.implementations.registry import get_implementation
from .checkout.testing import CASES, UnsupportedError
from .checkout.testing.cases import SEGMENT_OPS
from .inputs import FRAMEWORKS, HEAD_OPS, make_case, make_layer_case

SMALL, LARGE = "32 x 10 float32", "256 x 1000 float32"
QUADRATIC_OPS = [name for name, case in CASES.items() if case.has_pairwise_output]


class Workloads(TimedBenchmark):
    param_names = ["workload", "backend"]
    params = [list(map(str, shapes.NAMED.values())), IMPLEMENTATIONS]

    def bind(self, workload, backend):
        return get_implementation(backend).bind(make_case("softmax", workload))

    def time_softmax(self, *parameters):
        self.call()


class Functions(TimedBenchmark):
    param_names = ["function", "workload", "backend"]
    params = [[op for op in CASES if op not in QUADRATIC_OPS], [SMALL, LARGE], IMPLEMENTATIONS]

    def bind(self, function, workload, backend):
        return get_implementation(backend).bind(make_case(function, workload))

    def time_call(self, *parameters):
        self.call()


class Jacobian(Functions):
    params = [QUADRATIC_OPS, [SMALL, "16 x 128 float32"], IMPLEMENTATIONS]


class Tokens(Functions):
    """Sampling and top-k on rows as long as a language model's vocabulary."""

    params = [
        [
            *(f"sample+{option}" for option in ("temperature", "top_k", "top_p", "min_p")),
            "top_log_probs",
        ],
        ["1 x 50257 float32", "16 x 151936 float32"],
        ["numba"],
    ]


class TokenOptions(Functions):
    """Log-probabilities, filter masks and several draws, on rows as long as a vocabulary."""

    params = [
        [
            "log_probs+entropy",
            "cross_entropy_and_grad+softcap",
            "cross_entropy_and_grad+z_loss",
            "sampling_mask+top_p",
            "sample+top_p+log_prob",
            "sample+top_p+num_samples",
        ],
        ["16 x 50257 float32"],
        ["numba"],
    ]


class Sizes(TimedBenchmark):
    param_names = ["workload", "backend"]
    params = [list(map(str, shapes.SIZE_SWEEP[::2])), [*IMPLEMENTATIONS, "copy"]]

    def bind(self, workload, name):
        implementation = rooflines.make_host_copy() if name == "copy" else get_implementation(name)
        return implementation.bind(make_case("softmax", workload))

    def time_softmax(self, *parameters):
        self.call()


class Calls(TimedBenchmark):
    """A subset of `compare --calls`."""

    param_names = ["call", "size"]
    params = [
        [
            "softmax, axis=None",
            "softmax, an int temperature",
            "cross_entropy, ignore_index",
            "cross_entropy_and_grad, soft targets",
        ],
        list(calls.SHAPES),
    ]

    def bind(self, call_name, size_name):
        return backends.wrap_top_level().bind(calls.make_call_case(call_name, size_name))

    def time_call(self, *parameters):
        self.call()


class NewShapes(AsvBenchmark):
    """The mean time per call, when every call has a shape that the process has not seen."""

    unit = "seconds"
    param_names = ["stream"]
    params = [list(SEQUENCES)]

    def _make_benchmark(self, sequence_name):
        return SEQUENCES[sequence_name]().make_benchmark([backends.wrap_top_level()])

    def track_mean_time(self, sequence_name):
        [measurement] = self._make_benchmark(sequence_name).run().entries
        if measurement.is_faulty:
            raise RuntimeError(f"{measurement.status}: {measurement.note}")
        return measurement.median or math.nan

    def make_gate_sampler(self, sequence_name):
        return self._make_benchmark(sequence_name).make_gate_sampler()


class InsideJit(TimedBenchmark):
    """The top-level functions under `jax.jit`."""

    param_names = ["function", "workload"]
    params = [["softmax", "cross_entropy_and_grad"], [SMALL, LARGE]]

    def bind(self, function, workload):
        return frameworks.wrap_under_jit().bind(make_case(function, workload))

    def time_call(self, *parameters):
        self.call()


class Autodiff(TimedBenchmark):
    param_names = ["workload", "gradient"]
    params = [[SMALL, LARGE], ["analytic", "jit(jax.grad)"]]

    def bind(self, workload, gradient):
        wrap = frameworks.wrap_jax_backend if gradient == "analytic" else frameworks.wrap_jax_grad
        return wrap().bind(make_case("cross_entropy_and_grad", workload))

    def time_loss_gradient(self, *parameters):
        self.call()


class Linear(TimedBenchmark):
    """The linear loss and its gradients. A layer is rows x features x classes."""

    param_names = ["layer", "backend"]
    params = [["32 x 16 x 10", "19200 x 128 x 10", "256 x 256 x 8191"], BACKENDS]

    def bind(self, layer, backend):
        return linear.wrap_backend(backend).bind(make_layer_case(GRADIENT_OP, layer))

    def time_loss_and_gradients(self, *parameters):
        self.call()


class Backward(TimedBenchmark):
    """The forward and backward pass of a function of logits, through a framework's autodiff."""

    param_names = ["function", "workload", "framework"]
    params = [
        ["entropy_and_vjp", "kl_divergence_and_vjp", "log_probs_and_vjp+entropy"],
        [LARGE],
        list(FRAMEWORKS),
    ]

    def bind(self, function, workload, framework):
        case = make_forward_backward_case(function, Workload.parse(workload).make_logits())
        return FRAMEWORKS[framework].bind(case)

    def time_call(self, *parameters):
        self.call()


class Heads(Backward):
    """The same of a linear function. A layer is rows x features x classes."""

    param_names = ["function", "layer", "framework"]
    params = [HEAD_OPS, ["256 x 256 x 8191"], list(FRAMEWORKS)]

    def bind(self, function, layer, framework):
        return FRAMEWORKS[framework].bind(make_layer_case(function, layer))


class Segments(TimedBenchmark):
    """A million elements, on each distribution of segment sizes."""

    param_names = ["function", "workload", "backend"]
    params = [list(SEGMENT_OPS), list(segments.DEFAULT_WORKLOADS), ["numba"]]

    def bind(self, function, workload, backend):
        return get_implementation(backend).bind(segments.make_named_case(function, workload))

    def time_call(self, *parameters):
        self.call()


class SegmentBackward(Segments):
    param_names = ["function", "workload", "framework"]
    params = [["segment_softmax_and_vjp"], ["heavy-tailed", "8-heads"], list(FRAMEWORKS)]

    def bind(self, function, workload, framework):
        return FRAMEWORKS[framework].bind(segments.make_named_case(function, workload))


class SegmentFunctions(Functions):
    """Every backend, on a size that the python backend can run."""

    params = [list(SEGMENT_OPS), ["4000 x 8 float32, axis 0"], BACKENDS]


class Training(TimedBenchmark):
    param_names = ["problem", "backend"]
    params = [["digits", "breast-cancer"], [*BACKENDS, "scikit-learn"]]

    def bind(self, dataset_name, backend):
        case = fit.make_fit_case(datasets.load_dataset(dataset_name))
        if backend in BACKENDS:
            return estimators.wrap_softmax_regression(backend).bind(case)
        return estimators.wrap_sklearn().bind(case)

    def time_fit(self, *parameters):
        self.call()


class Threads(TimedBenchmark):
    param_names = ["workload", "threads"]
    params = [[LARGE, "12 x 512 x 512 float32"], [1, 2, 4, 8, 16]]

    def bind(self, workload, thread_count):
        if thread_count > count_cores():
            raise UnsupportedError("more threads than cores")
        return backends.wrap_numba_with_threads(thread_count).bind(make_case("softmax", workload))

    def time_softmax(self, *parameters):
        self.call()
