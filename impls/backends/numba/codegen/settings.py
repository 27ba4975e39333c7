"""numba's settings, read without importing numba, which takes longer than the rest of start-up."""

import os
import sys
from typing import NamedTuple

from impls.core import loading

_CONFIG_FILE = ".numba_config.yaml"


class Settings(NamedTuple):
    """Each field is the lowercase name of an attribute of `numba.config`, with its default."""

    numba_num_threads: int
    cache_dir: str = ""
    cpu_name: str | None = None
    cpu_features: str | None = None
    disable_jit: int = 0


def needs_numba() -> bool:
    """Return True if numba is imported, or has a setting that only numba should interpret."""
    variables = {name for name in os.environ if name.startswith("NUMBA_")} - {"NUMBA_CACHE_DIR"}
    if os.environ.get("NUMBA_NUM_THREADS", "").lstrip("0").isdecimal():
        variables.remove("NUMBA_NUM_THREADS")
    return "numba" in sys.modules or bool(variables) or os.path.isfile(_CONFIG_FILE)


def read_settings() -> Settings:
    if needs_numba():
        config = loading.import_module("numba").config
        return Settings(*(getattr(config, name.upper()) for name in Settings._fields))
    has_affinity = hasattr(os, "sched_getaffinity")
    cpu_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    thread_count = int(os.environ.get("NUMBA_NUM_THREADS", cpu_count))
    return Settings(thread_count, os.environ.get("NUMBA_CACHE_DIR", ""))
