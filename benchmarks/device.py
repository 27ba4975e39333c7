"""The triton and jax backends on a GPU. SOFTMAX_BENCH_DEVICE=cpu gives a dry run without one."""

import os
import shutil

from .base import TimedBenchmark
from .checkout.bench.cases import shapes
from .checkout.bench.cases.device import make_device_case
from .checkout.bench.harness import device, names
from .checkout.bench.harness.workload import Workload
from .checkout.bench.implementations.device import get_implementation

PLATFORM = os.environ.get("SOFTMAX_BENCH_DEVICE", "gpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch holds the inputs


class Device(TimedBenchmark):
    """The wall time of one call, until its result is complete."""

    param_names = ["function", "workload", "contender"]
    params = [
        list(shapes.DEVICE_OPS),
        list(map(str, shapes.make_device_workloads(PLATFORM))),
        [names.ON_JAX_ARRAYS, "jax.nn", "torch", "torch.compile", "copy", names.ON_DEVICE],
    ]
    if PLATFORM == "gpu" and not shutil.which("nvidia-smi"):
        # asv starts a process even for a combination that it skips.
        params = [values[:1] for values in params]

    def bind(self, function, workload, name):
        shape, dtype, _ = Workload.parse(workload)
        case = make_device_case(function, shape, dtype, device.get_torch_device(PLATFORM))
        call = get_implementation(name).bind(case)
        return lambda: device.wait_for_result(case.device, call())

    def time_call(self, *parameters):
        self.call()
