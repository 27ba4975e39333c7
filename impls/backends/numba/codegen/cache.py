"""The disk cache for machine code, and for the data that is needed to call it.

numba's own cache tracks only one source file, trusts damaged files, and raises if it cannot write.
Here an entry's name is a hash of everything that its code depends on.
"""

import hashlib
import marshal
import mmap
import os
import re
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import llvmlite
import numpy as np

from impls.backends.fingerprint import get_source_hash, is_source_unchanged
from impls.backends.numba.codegen import cpu, jit
from impls.backends.numba.codegen.settings import read_settings
from impls.core import loading

if TYPE_CHECKING:
    from llvmlite import ir
else:
    ir = loading.LazyModule("llvmlite.ir")

MAX_AGE_SECONDS = 30 * 86400
"""An entry that no process has read for this long is evicted."""
MAX_BYTES = 2**29
"""Above this total size, the least recently read entries are evicted."""
_ENTRY_NAME = re.compile(r"impls_[0-9a-f]{32}(\.[0-9a-f]{32})?")
"""An entry, or the temporary file that a killed process left while writing one."""
_CHECKSUM_SIZE = hashlib.sha256().digest_size


def _compute_fingerprint() -> bytes:
    """Hash all that machine code depends on, apart from the key of the individual entry."""
    versions = (sys.version, llvmlite.__version__, np.__version__)
    target = (cpu.TARGET, mmap.PAGESIZE)
    return hashlib.sha256(repr((versions, target)).encode() + get_source_hash()).digest()


_FINGERPRINT = _compute_fingerprint()


@cache
def _get_directory() -> Path:
    return Path(read_settings().cache_dir or _get_user_cache_directory(), "softmax-impls")


def _get_user_cache_directory() -> str:
    if sys.platform == "win32":
        return os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/AppData/Local")
    if sys.platform == "darwin":
        return os.path.expanduser("~/Library/Caches")
    return os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")


def get_symbol_name(key: str) -> str:
    """Return the name of the function, and of the cache entry, that `key` identifies."""
    return "impls_" + hashlib.sha256(_FINGERPRINT + key.encode()).hexdigest()[:32]


@loading.guard_compile
def compile_function(key: str, emit: Callable[[ir.Module, str], None]) -> int:
    """Return the address of the function that `emit(module, name)` defines.

    `key` must identify all run-time inputs to `emit`, which is called only on a cache miss.
    """
    name = get_symbol_name(key)
    if not jit.get_function_address(name):
        object_code = _read_entry(name)
        if object_code is None:
            module = ir.Module()
            emit(module, name)
            _write_entry(name, object_code := jit.compile_object(module))
        jit.load_object(object_code)
    return jit.get_function_address(name)


def load_data[T](key: str, compute: Callable[[], T]) -> T:
    """Return `compute()`, which is called only on a cache miss and must return builtin types."""
    name = get_symbol_name(key)
    if (payload := _read_entry(name)) is None:
        _write_entry(name, payload := marshal.dumps(cast(Any, compute())))
    return marshal.loads(payload)


def _compute_checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def _read_entry(name: str) -> bytes | None:
    """Return the entry's payload, or None if it is missing or damaged."""
    if not is_source_unchanged():  # a module imported since may not match the stored code
        return None
    path = _get_directory() / name
    try:
        content = path.read_bytes()
    except OSError:
        return None
    with suppress(OSError):  # the directory may be read-only
        os.utime(path)  # eviction uses mtime, since many file systems do not update atime
    checksum, payload = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
    return payload if checksum == _compute_checksum(name, payload) else None


def _write_entry(name: str, payload: bytes) -> None:
    if not is_source_unchanged():  # a module imported since may not match the fingerprint
        return
    directory = _get_directory()
    temporary = directory / f"{name}.{os.urandom(16).hex()}"
    with suppress(OSError):  # without a cache, the next process just compiles again
        directory.mkdir(parents=True, exist_ok=True)
        _evict_entries_once()
        try:
            temporary.write_bytes(_compute_checksum(name, payload) + payload)
            os.replace(temporary, directory / name)
        finally:
            temporary.unlink(missing_ok=True)


@cache
def _evict_entries_once() -> None:
    evict_entries(_get_directory())


def evict_entries(directory: Path) -> None:
    """Delete the entries that exceed `MAX_AGE_SECONDS` or `MAX_BYTES`.

    This needs no lock. A reader takes a whole file at once and verifies its checksum, so a
    concurrent deletion costs it at most one compilation.
    """
    entries = []
    for path in directory.glob("impls_*"):
        with suppress(OSError):  # another process may have evicted it
            status = path.lstat()
            if _ENTRY_NAME.fullmatch(path.name) and stat.S_ISREG(status.st_mode):
                entries.append((status.st_mtime, status.st_size, path))
    oldest_allowed, total_bytes = time.time() - MAX_AGE_SECONDS, 0
    for last_read, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if last_read < oldest_allowed or total_bytes > MAX_BYTES:
            with suppress(OSError):
                path.unlink()
