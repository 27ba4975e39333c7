"""Emits functions, branches, loops and calls.

Python runs the body of a `for` or `with` statement here once, to emit the code that the generated
loop or branch will run.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llvmlite import ir

from impls.backends.numba.codegen.values import (
    INDEX,
    Value,
    ValueLike,
    get_builder,
    to_index,
    to_llvm,
    use_builder,
)


def allocate_stack_slot(llvm_type: ir.Type) -> ir.Value:
    """Emit an `alloca` in the entry block, so that it lasts for the whole function."""
    with get_builder().goto_entry_block():
        return get_builder().alloca(llvm_type)


class Variable:
    """A mutable value, for state that changes in a loop or in a branch."""

    def __init__(self, initial: Value) -> None:
        self._type = initial.llvm.type
        self._slot = allocate_stack_slot(self._type)
        self.set(initial)

    def get(self) -> Value:
        return Value(get_builder().load(self._slot))

    def set(self, value: ValueLike) -> None:
        get_builder().store(to_llvm(value, self._type), self._slot)


@contextmanager
def emit_if(condition: Value, likely: bool | None = None) -> Iterator[None]:
    with get_builder().if_then(condition.llvm, likely=likely):
        yield


@contextmanager
def emit_while(condition: Callable[[], Value]) -> Iterator[None]:
    builder = get_builder()
    test, body, done = (builder.append_basic_block(name) for name in ("test", "body", "done"))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().llvm, body, done)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(done)


def emit_loop(start: ValueLike, stop: ValueLike, step: ValueLike = 1) -> Iterator[Value]:
    """Loop over `range(start, stop, step)`. LLVM may not unroll it: schedules do that by hand."""
    builder = get_builder()
    counter = Variable(to_index(start))
    test, body, done = (builder.append_basic_block(name) for name in ("test", "body", "done"))
    builder.branch(test)
    builder.position_at_end(test)
    current = counter.get()
    builder.cbranch((current < stop).llvm, body, done)
    builder.position_at_end(body)
    yield current
    counter.set(current + step)
    back_edge = builder.branch(test)
    module = builder.module
    # Loop metadata must refer to itself first. The unique string stops llvmlite from reusing it.
    options = module.add_metadata([f"loop {len(module.metadata)}"])
    options.operands = (options, module.add_metadata(["llvm.loop.unroll.disable"]))
    back_edge.set_metadata("llvm.loop", options)
    builder.position_at_end(done)


def emit_reverse_loop(start: ValueLike, stop: ValueLike) -> Iterator[Value]:
    """Loop over `reversed(range(start, stop))`."""
    for step in emit_loop(start, stop):
        yield to_index(start) + stop - 1 - step


@contextmanager
def emit_function(
    module: ir.Module, arity: int, name: str | None = None, inline: bool = False
) -> Iterator[tuple[Value, list[Value]]]:
    """Emit a function from `arity` words to a word. Yields its address and its arguments.

    It returns 0 by default, and has internal linkage unless it has a `name`.
    """
    function = ir.Function(module, _make_signature(arity), name or module.get_unique_name("local"))
    function.linkage = "" if name else "internal"
    function.attributes.add("alwaysinline" if inline else "noinline")
    builder = ir.IRBuilder(function.append_basic_block("entry"))
    start = function.append_basic_block("start")
    builder.branch(start)
    builder.position_at_end(start)
    with use_builder(builder):
        yield Value(function.ptrtoint(INDEX)), [Value(argument) for argument in function.args]
        if not builder.block.is_terminated:
            emit_return(0)


def emit_return(result: ValueLike) -> None:
    get_builder().ret(to_index(result).llvm)


def emit_return_if(condition: Value, result: ValueLike) -> None:
    with emit_if(condition):
        emit_return(result)


def emit_call(address: Value, *arguments: ValueLike) -> Value:
    """Call the function at `address`, which takes words and returns a word."""
    builder = get_builder()
    callee = builder.inttoptr(address.llvm, _make_signature(len(arguments)).as_pointer())
    return Value(builder.call(callee, [to_index(argument).llvm for argument in arguments]))


def emit_c_call(name: str, *arguments: ValueLike, result_type: ir.Type = INDEX) -> Value:
    """Call the external function `name`, each of whose arguments fits in a word."""
    builder = get_builder()
    signature = ir.FunctionType(result_type, [INDEX] * len(arguments))
    callee = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return Value(builder.call(callee, [to_index(argument).llvm for argument in arguments]))


def get_symbol_address(name: str) -> Value:
    """Return the address of an external data symbol, which is resolved when the code is loaded."""
    return Value(ir.GlobalVariable(get_builder().module, INDEX, name).ptrtoint(INDEX))


def _make_signature(arity: int) -> ir.FunctionType:
    return ir.FunctionType(INDEX, [INDEX] * arity)
