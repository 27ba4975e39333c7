"""`OpTable`: the entry points of all ops for one backend name, and the registry of those tables."""

from typing import cast

from impls.core.namespace import Ops
from impls.core.types import Arguments, OpFunction, Results
from impls.dispatch.adapter import AdapterSelector
from impls.dispatch.dispatcher import Dispatcher
from impls.ops import OP_SCHEMAS


class OpTable:
    """`impls.Backend` extends this with a method for each op."""

    def __init__(self, name: str, select_adapter: AdapterSelector) -> None:
        self.name = name
        self._entries: dict[str, OpFunction] = {}
        for schema in OP_SCHEMAS.values():
            Dispatcher(schema, name, select_adapter, self._entries)

    def _call_op(self, op_name: str, arguments: Arguments) -> Results:
        return self._entries[op_name](*arguments)


OP_TABLES: dict[str, OpTable] = {}
"""By backend name. `impls.interface` fills it, so that lower layers can call ops by name."""


def get_ops(backend_name: str) -> Ops:
    return cast("Ops", OP_TABLES[backend_name])


def call_op(backend_name: str, op_name: str, arguments: Arguments) -> Results:
    return OP_TABLES[backend_name]._call_op(op_name, arguments)
