"""The kernels. Each backend is a module here, with a `BACKEND` as in `impls.core.backend`."""

# The asv suite reads this file beside older commits of the package, so it imports none of `impls`.
import time

NAMES = ("python", "numpy", "numba", "jax", "triton")
"""The registry of backends."""
GPU_NAMES = ("triton",)
"""Those that need a GPU. `compare`, `fastest`, the estimator and asv's CPU benchmarks omit them."""
CPU_NAMES = tuple(name for name in NAMES if name not in GPU_NAMES)
IMPORT_TIME = time.time()
"""When `impls` was imported. A source file modified since may differ from the running code."""
