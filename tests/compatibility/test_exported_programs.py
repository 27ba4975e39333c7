"""`torch.export` programs saved by 78e6e66, the first commit with PyTorch operators."""

import pytest
import torch

from tests.compatibility.exported_models import MODELS, PROGRAMS, differentiate_row_ops
from tests.support import run_python

ROW_OPS = [
    "softmax",
    "log_softmax",
    "naive_softmax",
    "logsumexp",
    "jacobian",
    "softmax_vjp",
    "log_softmax_vjp",
    "cross_entropy",
    "cross_entropy_and_grad",
    "entropy",
    "kl_divergence",
    "top_log_probs",
    "sample",
]


@pytest.fixture(scope="module")
def child_results(tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "results.pt"
    run_python("from tests.compatibility.run_exported_programs import main; main()", path)
    return torch.load(path)


def promote_inputs(inputs):
    return {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}


def assert_outputs_match(actual, expected, dtype, eps_count):
    """Check dtypes, shapes and values, to `eps_count` eps of each output's largest element."""
    assert actual.keys() == expected.keys()
    for name in expected:
        # 78e6e66 returns the input's dtype, for 16-bit losses too, unless `dtype=` is passed.
        float_dtype = torch.float32 if name == "cross_entropy_float32" else dtype
        is_tuple = isinstance(expected[name], tuple)
        pairs = (actual[name], expected[name]) if is_tuple else ([actual[name]], [expected[name]])
        for output, reference in zip(*pairs, strict=True):
            is_float = reference.is_floating_point()
            assert output.dtype == (float_dtype if is_float else torch.int64), name
            tolerance = eps_count * torch.finfo(float_dtype).eps * reference.abs().max().item()
            torch.testing.assert_close(
                output,
                reference,
                rtol=0,
                atol=tolerance if is_float else 0,
                check_dtype=False,
                msg=lambda message, name=name: f"{name}: {message}",
            )


@pytest.mark.parametrize("program", PROGRAMS, ids="-".join)
def test_program_keeps_its_values_and_dtypes(child_results, program):
    result = child_results["programs"][program.file_name]
    expected = MODELS[program.model_name].reference(**promote_inputs(result["inputs"]))
    dtype = getattr(torch, program.dtype_name)
    assert_outputs_match(result["outputs"], expected, dtype, 8 if dtype == torch.float32 else 1)


@pytest.mark.parametrize("dtype_name", ["float32", "bfloat16"])
def test_loaded_program_is_differentiable(child_results, dtype_name):
    result = child_results["programs"][f"row_ops-{dtype_name}-exported.pt2"]
    expected = differentiate_row_ops(
        lambda inputs: MODELS["row_ops"].reference(**inputs), promote_inputs(result["inputs"])
    )
    assert_outputs_match(result["gradients"], expected, getattr(torch, dtype_name), 8)


@pytest.mark.parametrize("dtype_name", ["float32", "bfloat16"])
def test_programs_hold_every_released_operator(child_results, dtype_name):
    actual = {
        operator.removeprefix("impls.")
        for program in PROGRAMS
        if program.dtype_name == dtype_name
        for operator in child_results["programs"][program.file_name]["operators"]
        if operator.startswith("impls.")
    }
    expected = {f"{name}.{overload}" for name in ROW_OPS for overload in ("default", "bare")}
    assert actual == expected | {"linear_cross_entropy.default"}
