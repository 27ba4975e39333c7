"""The asv suite: thin classes over the cases and measurements of `impls.bench`.

Every commit must be measured by the same code. So `impls` is the commit that asv has installed,
and `benchmarks.checkout` exposes this checkout's `bench` and `testing` packages.

asv identifies a result by its module, class and method name, its parameter values and its
`version`. Changing any of them ends that result's history.

asv starts a process for each of about 700 parameter combinations, so start-up and exit take as long
as the measurements. This module and `base` therefore import only the standard library.
"""

import atexit
import gc
import pkgutil
import runpy
import sys
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parents[1]
_CHECKOUT = ROOT / "impls"

sys.dont_write_bytecode = False  # otherwise each process compiles the checkout's modules again

checkout = sys.modules[f"{__name__}.checkout"] = ModuleType(f"{__name__}.checkout")
checkout.__path__ = [str(_CHECKOUT)]

BACKENDS = list(runpy.run_path(str(_CHECKOUT / "backends" / "__init__.py"))["CPU_NAMES"])
IMPLEMENTATIONS = BACKENDS + [
    f"contrib.{module.name}"
    for module in pkgutil.iter_modules([str(_CHECKOUT / "contrib")])
    if not module.name.startswith("_")
]


@atexit.register
def _skip_final_garbage_collection() -> None:
    """It takes up to 0.3 s after numba or JAX has been imported."""
    if "triton" not in sys.modules:  # it would report the frozen objects as leaks
        gc.freeze()
