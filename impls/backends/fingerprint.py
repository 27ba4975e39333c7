"""Identifies the source code that this process runs, for the keys of caches on disk."""

import hashlib
import os
import time
from collections.abc import Collection, Iterator
from functools import cache
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path

from impls.backends import IMPORT_TIME

_TOOL_PACKAGES = ("bench", "cli", "contrib", "testing")
"""Subpackages that no compiled code depends on. Any other may have its constants compiled in."""


def _list_modules(directory: Traversable, excluded: Collection[str] = ()) -> Iterator[Traversable]:
    """Yield the installed module files, which may be in a zip file or have no source."""
    for child in sorted(directory.iterdir(), key=lambda child: child.name):
        if child.name.endswith((".py", ".pyc")) and child.is_file():
            yield child
        elif child.is_dir() and child.name not in ("__pycache__", *excluded):
            yield from _list_modules(child)


_MODULES = list(_list_modules(resources.files("impls"), _TOOL_PACKAGES))


def is_source_unchanged() -> bool:
    """Return True if the module files are known to hold the code that this process runs."""
    try:
        times = [module.stat().st_mtime for module in _MODULES if isinstance(module, Path)]
    except OSError:
        return False
    now = time.time()  # a later timestamp is clock skew, not an edit
    return bool(_MODULES) and not any(IMPORT_TIME < modified <= now for modified in times)


@cache
def get_source_hash() -> bytes:
    """Hash the module files. If one has changed since the import, return a unique value."""
    digest = hashlib.sha256()
    for module in _MODULES:
        digest.update(module.read_bytes())
    return digest.digest() if is_source_unchanged() else os.urandom(16)
