"""The XLA handler matches jaxlib's FFI, and JAX calls still work if jaxlib rejects it."""

import shutil
import subprocess

import jax
import pytest

from impls.backends.numba.runtimes import xla_ffi
from tests.support import run_python


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_struct_offsets_match_the_installed_header():
    word_offsets = {
        "Api, XLA_FFI_Error_Create": xla_ffi._ERROR_CREATE,
        "Api, XLA_FFI_ThreadPool_Schedule": xla_ffi._THREAD_POOL_SCHEDULE,
        "Api, XLA_FFI_ThreadPool_NumThreads": xla_ffi._THREAD_POOL_NUM_THREADS,
        "CallFrame, extension_start": 1,
        "CallFrame, api": 2,
        "CallFrame, ctx": 3,
        "CallFrame, args.args": xla_ffi._ARGS,
        "CallFrame, rets.rets": xla_ffi._RETS,
        "CallFrame, attrs.attrs": xla_ffi._ATTRS,
        "Buffer, data": xla_ffi._BUFFER_DATA,
        "Array, data": xla_ffi._ARRAY_DATA,
        "Metadata_Extension, extension_base.type": 1,
        "Metadata_Extension, metadata": 3,
        "Metadata, api_version.major_version": 3,
        "Metadata, traits": 4,
        "Error_Create_Args, message": 2,
        "Error_Create_Args, errc": 3,
        "ThreadPool_Schedule_Args, ctx": 2,
        "ThreadPool_Schedule_Args, task": 3,
        "ThreadPool_Schedule_Args, data": 4,
        "ThreadPool_NumThreads_Args, ctx": 2,
        "ThreadPool_NumThreads_Args, num_threads": 3,
    }
    source = '#include "xla/ffi/api/c_api.h"\n' + "".join(
        f"static_assert(offsetof(XLA_FFI_{field}) == {8 * offset});\n"
        for field, offset in word_offsets.items()
    )
    command = ["c++", "-fsyntax-only", "-fpermissive", "-I", jax.ffi.include_dir(), "-xc++", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("installed", "expected"),
    [((0, 3), (0, 3)), ((0, 6), (0, 6)), ((0, 9), (0, 6)), (None, (0, 6))],
)
def test_the_declared_version_is_the_newest_that_both_sides_know(tmp_path, installed, expected):
    if installed:
        header = tmp_path / "xla/ffi/api/c_api.h"
        header.parent.mkdir(parents=True)
        header.write_text(
            "#define XLA_FFI_API_MAJOR {}\n\n#define XLA_FFI_API_MINOR {}\n".format(*installed)
        )
    assert xla_ffi.choose_version(tmp_path) == expected


@pytest.mark.parametrize("is_rejected", [False, True])
def test_a_rejected_handler_falls_back_to_jax_with_one_warning(is_rejected):
    program = f"""
        import warnings
        import jax, numpy as np, impls
        from impls.backends.numba.runtimes import xla_ffi
        from impls.kinds.jax import custom_call
        if {is_rejected}:
            xla_ffi.VERSION = (0, 0)  # older than any that jaxlib accepts

        def compute_losses(x, w, labels):
            return impls.logsumexp(x[0]), impls.linear_cross_entropy(x, w, labels)

        arguments = np.zeros((4, 2), "f4"), np.zeros((3, 2), "f4"), np.zeros(4, "i4")
        with warnings.catch_warnings(record=True, action="always") as caught:
            # Before JAX creates its CPU client, jaxlib would defer the registration.
            assert custom_call.ensure_handler_registered() != {is_rejected}
            lowered = jax.jit(compute_losses).lower(*arguments)
            np.testing.assert_allclose(lowered.compile()(*arguments), np.log([2, 3]), 1e-6)
        print(lowered.as_text().count("@" + custom_call.TARGET))
        print(sum("XLA" in str(warning.message) for warning in caught))
    """
    output = run_python(program, JAX_PLATFORMS="cpu").split()
    assert output == (["0", "1"] if is_rejected else ["2", "0"])
