"""Resolve a user's `MODULE[:FUNCTION]` reference, where MODULE is a dotted name or a file path."""

import importlib
import importlib.util
import os
import pkgutil
import re
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

_module_directories: dict[str, Path] = {}
"""The search directory of each top-level module that a candidate file imported from beside it."""


class _SourceFile(NamedTuple):
    path: Path
    module_name: str
    search_directory: Path
    """The directory that holds the file, or its top-level package if it has one."""


def split_reference(reference: str) -> tuple[str, str]:
    """Return the module name or path, and the function name ("" if there is none).

    A path may itself contain colons, and pytest's `::` separator is accepted.
    """
    match = re.fullmatch(r"(.*?)::?(\w*)", reference)
    return (match[1], match[2]) if match else (reference, "")


def import_user_module(location: str) -> ModuleType:
    """Import a dotted name or a file. The working directory is searched, as by `python -m`."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    if not _is_path(location):
        return importlib.import_module(location)
    return _import_source_file(_locate_source_file(location))


def format_import_statement(reference: str) -> str:
    """Return one line of Python that imports the function of `reference`."""
    location, function_name = split_reference(reference)
    if not _is_path(location):
        return f"from {location} import {function_name}"
    path, module_name, directory = _locate_source_file(location)
    setup = (
        "" if directory == Path.cwd() else f"import sys; sys.path.insert(0, {str(directory)!r}); "
    )
    parts = module_name.split(".")
    if all(map(str.isidentifier, parts)) and parts[0] not in sys.stdlib_module_names:
        return f"{setup}from {module_name} import {function_name}"
    return (
        f"{setup}import runpy; {function_name} = runpy.run_path({str(path)!r})[{function_name!r}]"
    )


def _is_path(location: str) -> bool:
    return location.endswith(".py") or "/" in location or os.sep in location


def _locate_source_file(location: str) -> _SourceFile:
    path = Path(os.path.abspath(os.path.expanduser(location)))
    if path.suffix != ".py":
        path = path / "__init__.py" if path.is_dir() else Path(f"{path}.py")
    directory = path.parent
    while (directory / "__init__.py").is_file() and directory != directory.parent:
        directory = directory.parent
    # Below the working directory, a plain directory is a namespace package: relative imports work.
    is_in_namespace = directory == path.parent and path.is_relative_to(Path.cwd())
    parts = path.with_suffix("").relative_to(Path.cwd() if is_in_namespace else directory).parts
    # A dot in a file or directory name would be read as a package separator.
    module_name = ".".join(part.replace(".", "-") for part in parts if part != "__init__")
    return _SourceFile(path, module_name, directory)


@cache
def _import_source_file(source: _SourceFile) -> ModuleType:
    if not source.path.is_file():
        raise FileNotFoundError(f"{source.path} does not exist")
    directory = source.search_directory
    local_names = {module.name for module in pkgutil.iter_modules([str(directory)])}
    # Two candidates may both have a `utils.py`, and each must import its own.
    conflicts = {
        name for name in local_names if _module_directories.get(name, directory) != directory
    }
    for name in [name for name in sys.modules if name.partition(".")[0] in conflicts]:
        del sys.modules[name]
    _module_directories.update(dict.fromkeys(local_names - sys.modules.keys(), directory))
    sys.path.insert(0, str(directory))
    return _import_by_name(source) or _import_by_path(source.path)


def _import_by_name(source: _SourceFile) -> ModuleType | None:
    """Return None if the module name does not resolve to this file.

    The real name is preferred because relative imports and numba's `cache=True` depend on it.
    """
    try:
        spec = importlib.util.find_spec(source.module_name)
    except ModuleNotFoundError:
        return None
    if spec and spec.origin and Path(spec.origin).resolve() == source.path.resolve():
        return importlib.import_module(source.module_name)
    return None


def _import_by_path(path: Path) -> ModuleType:
    name = re.sub(r"\W", "_", str(path))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
