"""Overflow and accuracy. Both are tracked, because removing the shift improves the accuracy.

asv imports this module in about 300 processes that only look up a value of `setup_cache`. So NumPy
and `impls` are imported in the functions that measure, and the parameters are literals, which a
test compares with `impls.testing`.
"""

from functools import partial

from . import BACKENDS, IMPLEMENTATIONS
from .base import AsvBenchmark, enable_jax_cache, measure_all_combinations

WIDE_DTYPES = ["float32", "float64"]
DTYPES = ["float16", "bfloat16", *WIDE_DTYPES]
FUNCTIONS = [
    "softmax",
    "log_softmax",
    "logsumexp",
    "jacobian",
    "softmax_vjp",
    "log_softmax_vjp",
    "cross_entropy",
    "cross_entropy_and_grad",
    "entropy",
    "kl_divergence",
    "top_log_probs",
    "sample",
    "sampling_mask",
    "log_probs",
]
SEGMENT_FUNCTIONS = ["segment_softmax", "segment_log_softmax", "segment_logsumexp"]


def _get_implementation(name):
    enable_jax_cache()
    from .checkout.bench.implementations import backends, registry

    return backends.wrap_naive_softmax() if name == "naive" else registry.get_implementation(name)


def _count_failed_probes(direction, dtype, name):
    from .checkout.bench.conformance import overflow

    ops = SEGMENT_FUNCTIONS if direction == "segments" else overflow.OP_GROUPS[direction]
    return overflow.count_failed_probes(_get_implementation(name), dtype, ops)


def _measure_max_error(function, dtype, name):
    from .checkout.bench.conformance import accuracy

    return accuracy.measure_max_error(_get_implementation(name), function, dtype)


def _measure_softmax_error(dtype, stddev, name):
    from .checkout.bench.conformance import accuracy

    return accuracy.measure_softmax_error(_get_implementation(name), dtype, stddev)


class Overflow(AsvBenchmark):
    """Failed probes in a sweep of magnitudes. "naive" is the control, which must fail some."""

    unit = "failed probes"
    param_names = ["direction", "dtype", "backend"]
    params = [["forward", "gradient", "summary"], DTYPES, [*IMPLEMENTATIONS, "naive"]]

    def setup_cache(self):
        return measure_all_combinations(_count_failed_probes, self.params)

    def track_overflow(self, results, *parameters):
        return results[parameters]


class Accuracy(AsvBenchmark):
    unit = "ULP"
    param_names = ["function", "dtype", "backend"]
    params = [FUNCTIONS, WIDE_DTYPES, IMPLEMENTATIONS]

    def setup_cache(self):
        return measure_all_combinations(_measure_max_error, self.params)

    def track_worst_error(self, results, *parameters):
        return results[parameters]


class SegmentOverflow(Overflow):
    """The sum over the three segment functions."""

    param_names = ["dtype", "backend"]
    params = [DTYPES, BACKENDS]

    def setup_cache(self):
        return measure_all_combinations(partial(_count_failed_probes, "segments"), self.params)


class SegmentAccuracy(Accuracy):
    params = [SEGMENT_FUNCTIONS, WIDE_DTYPES, BACKENDS]

    def setup_cache(self):
        return measure_all_combinations(_measure_max_error, self.params)


class Spread(AsvBenchmark):
    """Softmax's maximum error against the standard deviation of the logits."""

    unit = "ULP"
    param_names = ["dtype", "spread", "backend"]
    params = [["float32"], [0.1, 0.3, 1.0, 3.0, 10.0, 30.0], IMPLEMENTATIONS]

    def setup_cache(self):
        return measure_all_combinations(_measure_softmax_error, self.params)

    def track_error(self, results, *parameters):
        return results[parameters]
