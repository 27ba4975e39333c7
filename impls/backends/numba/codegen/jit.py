"""Optimizes LLVM modules, compiles them to object code, and loads that into this process."""

import ctypes
from functools import cache
from typing import TYPE_CHECKING

import llvmlite.binding as llvm

from impls.backends.numba.codegen import cpu

if TYPE_CHECKING:
    from llvmlite import ir


def _create_target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, name, features = cpu.TARGET
    # The relocation model of numba's own compiler, whose code can be loaded at any address.
    reloc = "static" if triple.startswith("x86") else "pic" if triple.startswith("p") else "default"
    return llvm.Target.from_triple(triple).create_target_machine(
        name, features, opt=3, reloc=reloc, codemodel="jitdefault", jit=True
    )


def _optimize_module(module: ir.Module, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=3)  # level 3 unswitches loops
    options.loop_vectorization = options.slp_vectorization = False  # the IR is already vectorized
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(parsed, passes)
    return parsed


def compile_object(module: ir.Module) -> bytes:
    machine = _create_target_machine()
    return machine.emit_object(_optimize_module(module, machine))


def compile_assembly(module: ir.Module) -> str:
    machine = _create_target_machine()
    return machine.emit_assembly(_optimize_module(module, machine))


@cache
def _get_engine() -> llvm.ExecutionEngine:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine())
    leak_reference(engine)
    return engine


def leak_reference(owner: object) -> None:
    """Leak a reference to `owner`, whose memory machine code uses.

    Another thread may still be running that code while the interpreter shuts down.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


def load_object(object_code: bytes) -> None:
    _get_engine().add_object_file(llvm.ObjectFileRef.from_data(object_code))
    _get_engine().finalize_object()


def get_function_address(name: str) -> int:
    """Return the address of a loaded function, or 0 if there is none with that name."""
    return _get_engine().get_function_address(name)
