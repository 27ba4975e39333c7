"""Dask arrays, which stay lazy: a call is validated without values, and runs chunk by chunk."""

import dask.array as da

from impls.core.spec import OpSpec
from impls.core.types import Arguments, Array, Results, pack_results
from impls.dispatch.adapter import Adapter, ArgumentTypes, CompiledCall
from impls.dispatch.validation import validate_before
from impls.kinds.dask import split_rows, whole_rows
from impls.kinds.dask.chunked_call import ChunkedCall, check_unknown_sizes, describe_array


class _DaskAdapter(Adapter):
    out_requirement = "must be None for Dask arrays"

    def is_canonical_array(self, value_type: type) -> bool:
        return issubclass(value_type, da.Array) or super().is_canonical_array(value_type)

    def is_canonical_out(self, value_type: type) -> bool:
        return False

    def compile(self, backend_name: str, spec: OpSpec, types: ArgumentTypes) -> CompiledCall:
        validate = validate_before(lambda *arguments: None, spec, types)

        def build_graph(arguments: Arguments) -> Results:
            check_unknown_sizes(spec, arguments)
            validate([*map(describe_array, arguments)])
            call = ChunkedCall.from_arguments(backend_name, spec, arguments)
            strategy = split_rows if split_rows.supports(call) else whole_rows
            return pack_results(strategy.build_outputs(call))

        return CompiledCall(build_graph)

    def read_values(self, array: Array) -> None:
        return None


ADAPTER = _DaskAdapter()
