"""Compiles the kernels that calls would launch, with no GPU. It must run without the interpreter.

As a script, it takes a compute capability and prints a JSON line for each kernel.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import impls
from impls.backends import registry
from impls.backends.triton import BACKEND, launch
from impls.backends.triton.kernels.rows import row_kernel
from impls.core.types import unpack_results

REGIMES = {
    "short rows": (4096, 128),
    "a row in registers": (64, 4096),
    "long odd rows": (64, 50257),
    "a very long row": (1, 2**23),
}


def make_labels(x):
    return x.new_empty(x.shape[:-1], dtype=torch.int64)


def run_backward(function, x):
    outputs = unpack_results(function(x := x.detach().requires_grad_()))
    torch.autograd.grad(outputs, x, [*map(torch.empty_like, outputs)])


def compute_log_probs(x):
    options = {"temperature": 0.7, "softcap": 30.0, "ignore_index": -100, "return_entropy": True}
    return impls.log_probs(x, make_labels(x), **options)


def call_capped_divergence(op_name, *arguments):
    """Only `linear_kl_divergence` passes a `softcap`, and its logits are in float32."""
    from impls.backends.triton.decompositions import _XP

    where_and_out = () if op_name == "capped_kl_divergence" else (None, arguments[0])
    _XP.call_op(op_name, (*arguments, -1, 0.7, 30.0, *where_and_out))


CALLS = {
    "softmax": impls.softmax,
    "log_softmax": lambda x: impls.log_softmax(x, temperature=0.7, return_logsumexp=True),
    "logsumexp": impls.logsumexp,
    "softmax_vjp": lambda x: impls.softmax_vjp(x, x),
    "log_softmax_vjp": lambda x: impls.log_softmax_vjp(x, x),
    "labels": lambda x: impls.cross_entropy_and_grad(x, make_labels(x), ignore_index=-100),
    "probabilities": lambda x: impls.cross_entropy_and_grad(x, x, label_smoothing=0.1),
    "entropy": impls.entropy,
    "kl_divergence": lambda x: impls.kl_divergence(x, x),
    "sample": lambda x: impls.sample(x, x.new_empty(len(x), dtype=torch.float64), top_p=0.9),
    "capped labels": lambda x: impls.cross_entropy_and_grad(
        x, make_labels(x), softcap=30.0, z_loss=0.1
    ),
    "capped probabilities": lambda x: impls.cross_entropy_and_grad(
        x, x, label_smoothing=0.1, softcap=30.0, z_loss=0.1
    ),
    "log_probs_vjp": lambda x: run_backward(compute_log_probs, x),
    "entropy_vjp": lambda x: run_backward(impls.entropy, x),
    "capped_kl_divergence": lambda x: call_capped_divergence("capped_kl_divergence", x, x),
    "kl_divergence_vjp": lambda x: call_capped_divergence("kl_divergence_vjp", x, x, x[:, 0]),
    "kl_divergence_other_vjp": lambda x: call_capped_divergence(
        "kl_divergence_other_vjp", x, x, x[:, 0]
    ),
    "several samples": lambda x: impls.sample(
        x, x.new_empty(len(x), 3, dtype=torch.float64), num_samples=3, return_log_prob=True
    ),
    "sampling_mask": lambda x: impls.sampling_mask(x, temperature=0.7, top_k=50, min_p=0.1),
}


def capture_kernels(capability):
    """Make calls on meta tensors compile their kernels into the returned list, and not run them."""
    target, kernels = GPUTarget("cuda", capability, 32), []
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )

    def compile_kernel(kernel, arguments, warp_count):
        options = {"num_warps": warp_count, **launch.COMPILER_OPTIONS}
        kernels.append(kernel.warmup(*arguments, grid=(1,), **options))

    redirect_launches(compile_kernel)
    return kernels


def redirect_launches(record):
    """Make meta tensors reach the backend, and call `record(kernel, arguments, warp_count)`."""

    def launch_cooperatively(device, plan, arguments):
        record(row_kernel, arguments, plan.warp_count)
        return True

    launch.launch_kernel = lambda kernel, device, program_count, *call, **options: record(
        kernel, *call, **options
    )
    launch.launch_cooperatively = launch_cooperatively
    BACKEND.check_available, BACKEND.get_default_device = lambda: None, lambda: "meta"
    registry._PREFERENCES["torch", "meta"] = ("triton",)


def run_cuobjdump(kernel, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.check_output(command, text=True)


def describe_kernel(kernel):
    usage = dict(re.findall(r"(\w+):(\d+)", run_cuobjdump(kernel, "--dump-resource-usage")))
    accesses = re.findall(r"\b(ld|st)\.global\S*\.(?:v4\.b32|v2\.b64)", kernel.asm["ptx"])
    return {
        "registers": int(usage["REG"]),
        "stack_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "wide_accesses": sorted(set(accesses)),
    }


def main(capability, dtype_name, pattern=""):
    kernels = capture_kernels(int(capability))
    for regime, shape in REGIMES.items():
        x = torch.empty(shape, dtype=getattr(torch, dtype_name), device="meta")
        for name, call in CALLS.items():
            if re.search(pattern, f"{name} {regime}"):
                kernels.clear()
                call(x)
                described = [*map(describe_kernel, kernels)]
                print(
                    json.dumps({"call": name, "regime": regime, "kernels": described}), flush=True
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
