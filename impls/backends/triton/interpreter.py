"""Runs a kernel in Triton's interpreter, without the work that takes most of its time."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
from triton.runtime import interpreter


def run_interpreted(run: Callable[..., None], arguments: tuple[object, ...]) -> None:
    """Triton patches its language anew for each call of a helper, although once is enough, and
    computes overflow checks that it then discards."""
    patch_language, builder = interpreter._patch_lang, interpreter.interpreter_builder
    scopes: dict[bool, object] = {}

    def patch_language_once(function: Callable[..., Any]) -> object:
        is_builtin = function.__module__.startswith("triton.")  # these see other modules
        if is_builtin not in scopes:
            scopes[is_builtin] = patch_language(function)
        return scopes[is_builtin]

    with (
        patch.object(interpreter, "_patch_lang", patch_language_once),
        patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore"),
    ):
        run(*arguments)
