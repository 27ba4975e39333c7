"""Reports how the backend would run a call, without running it."""

import ctypes
import inspect
from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from impls.backends.numba.codegen import jit
from impls.backends.numba.kernels.arguments import DimensionArray, KernelArguments, LaunchConfig
from impls.backends.numba.kernels.config import (
    IntermediateStorage,
    KernelConfig,
    Schedule,
    decode_config,
    get_access,
)
from impls.backends.numba.kernels.signature import KernelSignature
from impls.backends.numba.launch.compiler import emit_kernel
from impls.backends.numba.launch.runner import KernelRunner, read_launch_config
from impls.core.spec import OpSpec
from impls.ops import OP_SCHEMAS

_FLAGS = (
    "is_split",
    "overlaps_tail",
    "uses_nontemporal_stores",
    "has_single_row_tiles",
    "prefetches_columns",
)


class Plan(NamedTuple):
    signature: KernelSignature
    config: KernelConfig[int]
    launch: LaunchConfig[int]
    arguments: bytes
    """The `KernelArguments` up to their last dimension. Unused words are uninitialized."""

    def build_module(self) -> ir.Module:
        module = ir.Module()
        emit_kernel(self.signature, self.config, module, self.signature.name)
        return module

    def assembly(self) -> str:
        """Compile the kernel, and return its assembly text."""
        return jit.compile_assembly(self.build_module())

    def __str__(self) -> str:
        signature, config, launch, _ = self
        flags = [name for name in _FLAGS if getattr(config, name)]
        arrays = enumerate(signature.operands[: signature.array_count])
        lines = [
            f"{signature.name} in float{signature.bits}, {Schedule(config.schedule).name.lower()}",
            f"flags: {', '.join(flags) or 'none'}",
            f"intermediate: {IntermediateStorage(config.intermediate_storage).name.lower()}",
            *(f"{a.name}: {a.storage.name}, {get_access(config, i).value}" for i, a in arrays),
            f"tasks: {launch.task_count}, of {launch.tile_rows} x {launch.split_length}",
        ]
        return "\n".join(lines)


class _PlanningDone(Exception):
    """Aborts a call after planning. Its argument is the `Plan`."""


class _PlanningRunner(KernelRunner):
    def compile_kernel(self, arguments_address: int) -> int:
        launch = read_launch_config(arguments_address)
        size = KernelArguments.DIMENSIONS + launch.dimension_count * DimensionArray.ITEMSIZE
        arguments = ctypes.string_at(arguments_address, size)
        raise _PlanningDone(
            Plan(
                KernelSignature.from_spec(self.spec),
                decode_config(launch.config_key),
                launch,
                arguments,
            )
        )


def plan_call(spec: OpSpec, *arguments: object) -> Plan | None:
    """Return the plan, or None if the call would fall back to Python."""
    run = _PlanningRunner(spec).make_fast_path([], lambda *arguments: None, is_validated=True)
    try:
        run(*arguments)
    except _PlanningDone as done:
        return done.args[0]
    return None


def explain(function: Callable[..., object], *arguments: object, **options: object) -> Plan:
    """Return the plan for a call of a public function, on NumPy arrays that need no conversion."""
    bound = inspect.signature(function).bind(*arguments, **options)
    bound.apply_defaults()
    schema, values = OP_SCHEMAS[function.__name__], list(bound.arguments.values())
    spec = schema.infer_spec(values)
    if plan := plan_call(spec, *values):
        return plan
    raise ValueError(
        f"cannot plan {function.__name__}: axes {spec.axes} of x (strides {values[0].strides}) do "
        "not merge into one stride, or an argument is empty, invalid or needs conversion"
    )
