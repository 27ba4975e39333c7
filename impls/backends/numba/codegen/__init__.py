"""LLVM code generation: values, control flow, memory access, JIT compilation and its disk cache."""
