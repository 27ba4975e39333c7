"""The Triton backend, for CUDA tensors. Triton itself is imported only for the first call."""

import ctypes
import os
from importlib.util import find_spec

from impls.core import loading
from impls.core.backend import BackendImplementation
from impls.core.spec import OpSpec
from impls.core.types import Array, OpFunction
from impls.ops import OP_SCHEMAS


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def has_gpu() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")  # much faster than importing PyTorch
    except OSError:
        return False
    return loading.import_module("torch").cuda.device_count() > 0


class _TritonBackend(BackendImplementation):
    array_library = "torch"

    def check_available(self) -> None:
        if not _is_interpreted() and not has_gpu():
            raise ImportError(
                "the triton backend needs an NVIDIA GPU, or TRITON_INTERPRET=1 to run on the CPU"
            )
        for name in ("torch", "triton"):
            if find_spec(name) is None:
                loading.import_module(name)  # raises the error that says what to install

    def get_default_device(self) -> str:
        return "cpu" if _is_interpreted() else "cuda"

    def supports_device(self, spec: OpSpec) -> bool:
        return spec.framework != "torch" or spec.device in ("cuda", self.get_default_device())

    def supports(self, spec: OpSpec) -> bool:
        return True

    def compile(self, spec: OpSpec) -> OpFunction:
        if OP_SCHEMAS[spec.op_name].is_linear or spec.has_segments:
            return loading.import_module(f"{__name__}.decompositions").compile_decomposition(spec)
        return loading.import_module(f"{__name__}.calls").compile_row_op(spec)

    def scale_in_place(self, values: Array, factor: Array) -> Array:
        return loading.import_module(f"{__name__}.launch").scale_in_place(values, factor)


BACKEND = _TritonBackend()
