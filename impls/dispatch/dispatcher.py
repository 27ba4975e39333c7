"""`Dispatcher`: from a call's argument types to an adapter, and from its signature to a kernel.

A call whose arguments need converting is redispatched with the converted ones. Nothing that is
cached depends on an array's sizes.
"""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np

from impls.core import loading
from impls.core.schema import OpSchema
from impls.core.spec import PER_ELEMENT, OpSpec
from impls.core.types import Arguments, Handler, OpFunction, Results, pack_results, unpack_results
from impls.dispatch.adapter import Adapter, AdapterSelector, ArgumentTypes
from impls.dispatch.canonicalization import (
    Converter,
    count_segments,
    draw_samples,
    make_converter,
    move_axis_last,
)

MAX_CACHED_SIGNATURES = 128
"""For one dispatcher. Beyond this its caches are cleared."""

type _Readers = list[tuple[int, Callable[[Any], Hashable]]]


class Dispatcher:
    """Dispatches one op for one backend name.

    It keeps `entries[schema.name]` set to its entry point: `call`, behind any fast paths that a
    backend has built for known signatures. With `adapter`, the argument types do not select one.
    """

    def __init__(
        self,
        schema: OpSchema,
        backend_name: str,
        select_adapter: AdapterSelector,
        entries: dict[str, OpFunction],
        adapter: Adapter | None = None,
    ) -> None:
        self.schema, self.backend_name, self.select_adapter = schema, backend_name, select_adapter
        self._entries, self._adapter = entries, adapter
        self._clear_cache()

    def call(self, *arguments: object) -> Results:
        types = (*map(type, arguments),)
        return (self._by_types.get(types) or self._resolve_types(types))(arguments)

    def redispatch(self, arguments: Arguments) -> Results:
        """Enter as a new call would, but leave the results unchecked."""
        return self.entry(*arguments)

    def make_handler(self, adapter: Adapter, types: ArgumentTypes) -> Handler:
        """Return the handler that canonicalizes, validates and runs calls with `types`."""
        if convert := make_converter(self, adapter, types):
            return self._convert_then_redispatch(convert)
        readers = [
            (position, read)
            for position, value_type in enumerate(types)
            if (read := adapter.get_signature_reader(value_type))
            and not self.schema.parameters[position].is_size
        ]
        return partial(self._look_up_signature, adapter, types, readers)

    def _clear_cache(self) -> None:
        self._by_types: dict[tuple[type, ...], Handler] = {}
        self._by_signature: dict[tuple[Hashable, ...], Handler] = {}
        self._set_entry(self.call)

    def _set_entry(self, entry: OpFunction) -> None:
        self.entry = entry
        self._entries[self.schema.name] = self._call_checked if self.schema.check_results else entry

    def _call_checked(self, *arguments: object) -> Results:
        assert self.schema.check_results
        results = self.entry(*arguments)
        values = results[-1] if type(results) is tuple else results
        if type(values) is not np.ndarray:
            values = self.select_adapter("auto", (type(values),)).read_values(values)
        if values is not None:
            self.schema.check_results(values, arguments)
        return results

    def _resolve_types(self, types: tuple[type, ...]) -> Handler:
        if len(self._by_types) >= MAX_CACHED_SIGNATURES:
            self._clear_cache()
        adapter = self._adapter or self.select_adapter(self.backend_name, types)
        handler = self._by_types[types] = adapter.make_handler(self, types)
        return handler

    def _convert_then_redispatch(self, convert: Converter) -> Handler:
        return lambda arguments: self.entry(*convert(arguments))

    def _look_up_signature(
        self, adapter: Adapter, types: ArgumentTypes, readers: _Readers, arguments: Arguments
    ) -> Results:
        signature = (adapter, types, *[read(arguments[position]) for position, read in readers])
        handler = self._by_signature.get(signature)
        return (handler or self._resolve_signature(adapter, types, signature, arguments))(arguments)

    def _resolve_signature(
        self,
        adapter: Adapter,
        types: ArgumentTypes,
        signature: tuple[Hashable, ...],
        arguments: Arguments,
    ) -> Handler:
        builder = self.schema.parse_arguments([*map(adapter.describe, arguments)])
        device = adapter.get_device(arguments[0])
        spec = builder.build()._replace(framework=adapter.framework, device=device)
        if len(self._by_signature) >= MAX_CACHED_SIGNATURES:
            self._clear_cache()
        if (position := builder.generator_position) is not None:
            handler = self._convert_then_redispatch(partial(draw_samples, self, adapter, position))
        elif builder.casts:
            handler = self._convert_then_redispatch(
                partial(_cast_arguments, adapter, builder.casts)
            )
        elif builder.needs_axis and not builder.ndim:
            handler = partial(self._call_on_scalar, spec)
        elif builder.needs_segment_count:
            handler = self._convert_then_redispatch(partial(count_segments, self))
        elif builder.needs_last_axis and spec.axes != (spec.ndim - 1,):
            handler = self._convert_then_redispatch(
                partial(move_axis_last, self.schema, adapter, spec)
            )
        else:
            handler, make_fast_path = adapter.compile(self.backend_name, spec, types)
            if make_fast_path:
                self.add_fast_path(partial(make_fast_path, arguments))
        if not builder.depends_on_sizes:
            self._by_signature[signature] = handler
        return handler

    @loading.guard_compile
    def add_fast_path(self, wrap_entry: Callable[[OpFunction], OpFunction]) -> None:
        """Replace the entry point with a function that passes it the calls that it declines."""
        self._set_entry(wrap_entry(self.entry))

    def _call_on_scalar(self, spec: OpSpec, arguments: Arguments) -> Results:
        """Treat 0-d logits as a row of one element, for an op that needs an axis."""
        expanded = list(arguments)
        for operand in (spec.logits, *spec.outputs):
            if operand.position is not None:
                expanded[operand.position] = arguments[operand.position][None]
        outputs = list(unpack_results(self.entry(*expanded)))
        for index, operand in enumerate(spec.outputs):
            if operand.layout is PER_ELEMENT:
                is_new = operand.position is None
                outputs[index] = outputs[index][0] if is_new else operand.get_value(arguments)
        return pack_results(outputs)


def _cast_arguments(
    adapter: Adapter, casts: Mapping[int, np.dtype | type], arguments: Arguments
) -> Arguments:
    return [
        adapter.cast(value, casts[position]) if position in casts else value
        for position, value in enumerate(arguments)
    ]
