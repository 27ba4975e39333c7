"""`torch.compile` and `torch.export` record each function as a custom operator."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close as assert_tensors_close

import impls
from impls.kinds.torch.stored_programs import get_operator_name
from impls.ops import OP_SCHEMAS
from tests.differentiable import LABELS
from tests.kinds.torch.tensors import CALLS, compute_gradient, make_leaf
from tests.support import run_python


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def compile_aot_eager(function, **options):
    """Apply `torch.compile` without Inductor's slow C++ code generation."""
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients_match_eager_mode(name):
    x = make_leaf()
    actual, expected = compile_aot_eager(CALLS[name])(x), CALLS[name](x)
    assert_tensors_close(actual, expected)
    assert_tensors_close(
        compute_gradient(actual.sin().sum(), x), compute_gradient(expected.sin().sum(), x)
    )


def make_linear_arguments(x):
    return x, make_leaf((5, 4)), torch.tensor(LABELS), make_leaf(5)


def make_linear_divergence_arguments(x):
    layers = x, make_leaf((5, 4)), make_leaf((3, 2)), make_leaf((5, 2)), None, make_leaf(5)
    return *layers, None, 2.0, "mean", None


def make_divergence_vjp_arguments(x):
    return x, make_leaf((4, 3)).detach().T.requires_grad_(), make_leaf(3), [-1], None, 2.0, None


LOSS_OPTIONS = None, 0.1, 3, "mean", None, 2.0, 0.1


OPERANDS = {
    "softmax": lambda x: (
        x.T,
        [0],
        make_leaf(()).detach().exp().requires_grad_(),
        x.T > 0,
        None,
        True,
    ),
    "log_softmax": lambda x: (x, None, None, None, torch.float32, False),
    "naive_softmax": lambda x: (x, [1]),
    "logsumexp": lambda x: (x, [0], make_leaf((2, 1, 4)), None, None, True, True),
    "jacobian": lambda x: (x, 0, None, None),
    "softmax_vjp": lambda x: (x, make_leaf(4), [-1], None),
    "log_softmax_vjp": lambda x: (x, make_leaf(), [-1], None),
    "cross_entropy": lambda x: (x, torch.tensor(LABELS), -1, *LOSS_OPTIONS, x > -9, None),
    "cross_entropy_and_grad": lambda x: (
        *(x, make_leaf(), -1, make_leaf(4), 0.0, None, "none"),
        *(None, None, 0.0, None, None),
    ),
    "log_probs": lambda x: (x, torch.tensor(LABELS), -1, None, 2.0, None, 3, True, None),
    "log_probs_vjp": lambda x: (
        *(x, torch.tensor(LABELS), make_leaf(3), None),
        *(-1, None, 2.0, None, 3),
    ),
    "entropy_vjp": lambda x: (x.T, make_leaf(3), [0], None, None),
    "capped_kl_divergence": lambda x: (x, make_leaf(4), [-1], None, 2.0),
    "kl_divergence_vjp": make_divergence_vjp_arguments,
    "kl_divergence_other_vjp": make_divergence_vjp_arguments,
    "entropy": lambda x: (x, [-1], make_leaf((3, 1)).detach().exp(), None, None),
    "kl_divergence": lambda x: (x, make_leaf((2, 1, 4)), [-1], None, None, None),
    "segment_softmax": lambda x: (x, torch.tensor([2, 0, 2]), None, 0, None, None),
    "segment_log_softmax": lambda x: (x.T, torch.tensor([0, 0, 2]), 3, 1, None, torch.float32),
    "segment_logsumexp": lambda x: (x, torch.tensor([1, 0, 1]), 2, 0, None),
    "segment_softmax_vjp": lambda x: (x, make_leaf(), torch.tensor([2, 0, 2]), None, 0, None),
    "segment_log_softmax_vjp": lambda x: (x, make_leaf(), torch.tensor([2, 0, 2]), 3, 0, None),
    "top_log_probs": lambda x: (x, 2, 0, None, None, None),
    "linear_cross_entropy": lambda x: (*make_linear_arguments(x), *LOSS_OPTIONS, None),
    "linear_cross_entropy_and_grad": lambda x: (
        *make_linear_arguments(x),
        *(None, 0.1, 3, "none", None, None, 0.0, None, "w bias", None),
    ),
    "linear_log_probs": lambda x: (*make_linear_arguments(x), None, 2.0, 3, True, None),
    "linear_log_probs_vjp": lambda x: (
        *make_linear_arguments(x),
        *(None, 2.0, 3, None, None, make_leaf(3), "x bias"),
    ),
    "linear_kl_divergence": make_linear_divergence_arguments,
    "linear_kl_divergence_and_grad": lambda x: (
        *make_linear_divergence_arguments(x),
        *("x other_w", None),
    ),
    "sample": lambda x: (
        *(x, torch.rand(3, 2).double(), -1, None, None),
        *(torch.tensor(2.0), None, None, 2, True),
    ),
    "sampling_mask": lambda x: (x.T, 0, None, None, torch.tensor(2.0), None, None),
}


@pytest.mark.parametrize("name", OP_SCHEMAS)
def test_operators_pass_opcheck(name):
    operator = getattr(torch.ops.impls, get_operator_name(name)).default
    report = torch.library.opcheck(operator, (*OPERANDS[name](make_leaf()), "auto"))
    assert set(report.values()) == {"SUCCESS"}


def test_new_sizes_and_temperatures_do_not_recompile():
    def apply_softmax(x, temperature):
        return impls.softmax(x, temperature=temperature)

    compiled = compile_aot_eager(apply_softmax, dynamic=True)
    compiled(make_leaf((5, 7)), 0.5)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_tensors_close(
            compiled(make_leaf((9, 4)), 0.7), apply_softmax(make_leaf((9, 4)), 0.7)
        )


def test_softcap_and_z_loss_may_change_between_compiled_calls():
    def compute_loss(x, value):
        return impls.cross_entropy(x, LABELS, softcap=value, z_loss=value / 100)

    compiled, x = compile_aot_eager(compute_loss), make_leaf()
    for value in (2.0, 3.0, 4.0):
        losses = compiled(x, value), compute_loss(x, value)
        assert_tensors_close(*[(loss, compute_gradient(loss, x)) for loss in losses])


def test_a_compiled_call_is_still_validated():
    with pytest.raises(ValueError, match="label 9"):
        compile_aot_eager(impls.cross_entropy)(make_leaf(), torch.tensor([0, 9, 1]))


def test_out_and_a_named_backend():
    def softmax_into(x, out):
        return impls.backend("numpy").softmax(x, out=out) * 2

    x, out = make_leaf().detach(), make_leaf().detach()
    assert_tensors_close(compile_aot_eager(softmax_into)(x, out), x.softmax(-1) * 2)
    assert_tensors_close(out, x.softmax(-1))


GRAPH_BREAK_CALLS = {
    "softmax": lambda x: impls.softmax(x * 2),
    "sample": lambda x: impls.sample(x * 2, 0),
    "sample with a seed": lambda x: impls.sample(torch.from_numpy(x), 0),
    "linear loss": lambda x: impls.linear_cross_entropy(x * 2, x, np.array(LABELS) % 3),
}


@pytest.mark.filterwarnings("error:Dynamo")  # Dynamo warns if it traces into impls
@pytest.mark.parametrize("name", GRAPH_BREAK_CALLS)
def test_a_call_with_a_graph_break_matches_eager_mode(name):
    torch._dynamo.utils.warn_once_cache.clear()
    call, x = GRAPH_BREAK_CALLS[name], make_leaf().detach().numpy()
    assert torch.compile(call, backend="aot_eager")(x).tolist() == call(x).tolist()


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_an_exported_program_records_the_call():
    class Model(torch.nn.Module):
        def forward(self, x):
            return impls.log_softmax(x, temperature=2)

    x = make_leaf().detach()
    program = torch.export.export(Model(), (x,)).module()
    assert_tensors_close(program(x + x), x.log_softmax(-1))


def test_the_first_call_of_a_process_may_be_compiled():
    program = """
        import torch, impls

        def compute_loss(x, labels):
            return impls.cross_entropy(impls.softmax(x.T * 2).T + x, labels)

        x, labels = torch.randn(5, 40, requires_grad=True), torch.arange(5)
        actual = torch.compile(compute_loss, fullgraph=True)(x, labels)
        expected = torch.nn.functional.cross_entropy((x * 2).softmax(0) + x, labels)
        results = [(loss, torch.autograd.grad(loss, x)) for loss in (actual, expected)]
        torch.testing.assert_close(*results)
        print("same")
    """
    assert run_python(program) == "same\n"


def test_a_later_process_hits_the_aot_autograd_cache_unless_the_source_changed(tmp_path):
    program = """
        import torch, impls
        from torch._dynamo.utils import counters

        x = torch.tensor([0.0, 1.0], requires_grad=True)
        y = torch.compile(lambda x: impls.backend("numpy").softmax(x), fullgraph=True)(x)
        [dx] = torch.autograd.grad(y, x, torch.tensor([1.0, 0.0]))
        print(counters["aot_autograd"]["autograd_cache_hit"], f"{dx[0]:.2f}")
    """
    package = shutil.copytree(Path(impls.__file__).parent, tmp_path / "impls")
    variables = {"PYTHONPATH": tmp_path, "TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache"}
    variables["TORCHINDUCTOR_VEC_ISA_OK"] = 1  # skips the C++ programs that probe the processor
    run_program = partial(run_python, program, PYTHONSAFEPATH=1, **variables)
    assert [run_program(), run_program()] == ["0 0.20\n", "1 0.20\n"]
    rules = package / "ops" / "softmax.py"
    rules.write_text(
        rules.read_text().replace("softmax_vjp(out, grad_out,", "softmax_vjp(out, out,")
    )
    assert run_program() == "0 -0.09\n"
