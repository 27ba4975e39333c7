"""Names that are stored in results and that reports depend on."""

TOP_LEVEL = "impls"
ON_JAX_ARRAYS = "jax (JAX arrays)"
ON_TENSORS = "impls (tensors)"
UNDER_TORCH_COMPILE = "impls (torch.compile)"
UNDER_JAX_JIT = "impls (jax.jit)"
ON_DEVICE = "impls (device)"
ON_DEVICE_WITH_AUTOGRAD = "impls (device, autograd)"
MATRIX_PRODUCTS = "matrix products"
HOST_OVERHEAD = "launch"
"""The name of the device comparisons that time the host instead of the kernels."""
TORCH_CHUNKED = {"torch (chunked)": None, "torch (1024-row chunks)": 1024}
"""The rows per chunk of PyTorch's chunked linear loss. With None, PyTorch chooses."""

FRAMEWORK_PEERS = {
    ON_TENSORS: ("torch", "torch.compile", "oneDNN", *TORCH_CHUNKED),
    UNDER_TORCH_COMPILE: ("torch.compile",),
    UNDER_JAX_JIT: ("jax.nn", "jax.nn (custom JVP)"),
}
"""The peers of each way to call impls in a framework. The first has the same execution mode."""
TOP_LEVEL_VARIANTS = (*FRAMEWORK_PEERS, ON_DEVICE, ON_DEVICE_WITH_AUTOGRAD)


def format_threads_name(thread_count: int) -> str:
    return f"numba, {thread_count} threads"


def is_contrib(name: str) -> bool:
    """Return True for a module of `impls.contrib`, and False for a user's `module:function`."""
    return name.startswith("contrib.") and ":" not in name
