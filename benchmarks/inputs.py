"""The inputs and frameworks that several modules of benchmarks share."""

from .checkout.bench.cases.linear import LayerShape, LinearCase, make_linear_case
from .checkout.bench.harness.workload import Workload
from .checkout.bench.implementations import frameworks
from .checkout.testing import OpInput, make_op_input

FRAMEWORKS = {"jax": frameworks.wrap_under_jit(), "torch": frameworks.wrap_on_tensors()}
HEAD_OPS = [
    "linear_cross_entropy_and_grad+softcap",
    "linear_cross_entropy_and_grad+ignored",
    "linear_log_probs_and_vjp+entropy",
    "linear_kl_divergence_and_vjp",
]


def make_case(op: str, workload_text: str) -> OpInput:
    workload = Workload.parse(workload_text)
    return make_op_input(op, workload.make_logits(), workload.axis)


def make_layer_case(op: str, layer_text: str) -> LinearCase:
    return make_linear_case(op, LayerShape(*map(int, layer_text.split(" x "))))
