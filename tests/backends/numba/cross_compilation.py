"""Compiles kernels for AArch64 on any CPU. The process can no longer run kernels afterwards."""

import re

import llvmlite.binding as llvm
import numpy as np

from impls.backends.numba.codegen import cpu
from impls.backends.numba.kernels.config import Schedule
from impls.testing.logits import LAYOUTS
from tests.backends.numba.kernel_calls import KernelCall
from tests.support import DTYPES, make_labels, make_random_logits


def compile_for_aarch64():
    plans = []
    for i, (shape, axis) in enumerate(LAYOUTS.values()):
        x = make_random_logits(shape, DTYPES[i % 4])
        labels, weight = make_labels(x, axis), np.ones(shape[axis])
        plans += [
            KernelCall("softmax", x, axis, where=x > 0, temperature=2.0).plan(),
            KernelCall("log_softmax_vjp", x, x, axis).plan(),
            KernelCall("logsumexp", x, axis, b=x).plan(),
            KernelCall("cross_entropy_and_grad", x, labels, axis, weight=weight).plan(),
        ]
    for x in (make_random_logits((20, 5)), make_random_logits((20, 50), np.float64)):
        plans += [
            KernelCall("sample", x, np.zeros(20), top_k=3, top_p=0.5).plan(),
            KernelCall("top_log_probs", x, 3).plan(),
        ]
    assert {plan.config.schedule for plan in plans} == set(Schedule)

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine()
    vars(cpu).update(VECTOR_BYTES=16, HAS_FMA=True, HAS_FLOAT16_CONVERSION=True)
    for plan in {(plan.signature, plan.config): plan for plan in plans}.values():
        assembly = machine.emit_assembly(llvm.parse_assembly(str(plan.build_module())))
        assert re.search(r"fmla\s+v\d+\.(4s|2d)", assembly), "no NEON arithmetic"
        # No compiler runtime library is linked, so a call into one would crash.
        callees = set(re.findall(r"\bbl\s+(?!local)(\w+)", assembly))
        assert callees <= {"memcpy", "memset", "madvise", "PyMem_RawMalloc", "PyMem_RawFree"}
