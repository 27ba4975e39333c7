"""What the runner must know of a kernel, as builtin types that the disk cache can hold."""

from impls.backends.numba.codegen.values import Scope
from impls.backends.numba.kernels import definitions
from impls.backends.numba.kernels.config import IntermediateStorage
from impls.backends.numba.kernels.signature import KernelSignature
from impls.backends.numba.selection import SELECTION_EMITTERS
from impls.core.spec import OpSpec


def list_kernel_names() -> set[str]:
    return {*definitions.__all__, *(name for name, _ in SELECTION_EMITTERS)}


def describe_kernel(spec: OpSpec) -> tuple[str, dict[str, int]]:
    """Return the `repr` of the signature, and the `PlannerInput` fields that it determines."""
    signature = KernelSignature.from_spec(spec)
    operands = signature.operands
    per_element = [i for i, operand in enumerate(operands) if operand.scope is Scope.ELEMENT]
    fields = {
        "per_element_arrays": sum(1 << i for i in per_element),
        "output_index": -1,
        "result_count": 0,
        "intermediate_storage": IntermediateStorage.NONE,
        "is_memory_bound": False,
        "is_selection": signature.is_selection,
    }
    if not signature.is_selection:
        graph, stages = signature.graph, filter(None, (signature, signature.prepass))
        if graph.intermediate is None:
            storage = IntermediateStorage.NONE
        elif graph.intermediate_output is None:
            storage = IntermediateStorage.SCRATCH
        else:
            storage = IntermediateStorage.OUTPUT
        fields.update(
            output_index=next((i for i in per_element if operands[i].is_output), -1),
            result_count=max(stage.graph.result_count for stage in stages),
            intermediate_storage=storage,
            is_memory_bound=graph.is_memory_bound,
        )
    return repr(signature), {name: int(value) for name, value in fields.items()}
