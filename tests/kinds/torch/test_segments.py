"""The segment functions under PyTorch's transformations."""

from math import inf, nan

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import impls
from tests.kinds.torch.tensors import compute_gradient, make_leaf
from tests.segments import FUNCTIONS, NORMALIZERS

IDS = torch.tensor([2, 0, 2, 4, 2, 0])

each_function = pytest.mark.parametrize("function", FUNCTIONS)


def apply_dense(function, x, ids=IDS, **options):
    """Apply the dense function to each segment. Empty segments are omitted."""
    dense = getattr(impls, function.removeprefix("segment_"))
    results = [dense(x[ids == index], 0, **options) for index in ids.unique()]
    if function in NORMALIZERS:
        return torch.cat(results)[ids.argsort(stable=True).argsort()]
    return torch.stack(results)


def apply_segments(function, x, ops=impls, **options):
    result = getattr(ops, function)(x, IDS, 5, **options)
    return result if function in NORMALIZERS else result[::2]


@pytest.mark.filterwarnings("ignore:`torch.jit")
@each_function
def test_first_and_second_derivatives(backend, function):
    def call(x, temperature=None):
        options = {} if temperature is None else {"temperature": temperature}
        return apply_segments(function, x, backend, **options)

    x, temperature = make_leaf((6, 2)), make_leaf(2).detach().exp().requires_grad_()
    for inputs in [(x,), (x, temperature)][: 1 + (function in NORMALIZERS)]:
        assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(call, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "values",
    [[0, 0, -40, 1, -200, -40], [inf, -inf, 0, -inf, inf, -inf], [1, 0, nan, 2, -inf, 3]],
    ids=["confident", "infinite", "NaN"],
)
@each_function
def test_gradients_equal_the_dense_ones(backend, function, values, dtype):
    x = torch.tensor(values, dtype=dtype, requires_grad=True)
    actual, expected = apply_segments(function, x, backend), apply_dense(function, x)
    for g in torch.eye(len(actual), dtype=dtype):
        gradients = [
            compute_gradient(result, x, grad_outputs=g, retain_graph=True)
            for result in (actual, expected)
        ]
        assert_close(*gradients, rtol=1e-5 if dtype.itemsize > 2 else 2**-7, atol=0, equal_nan=True)


@each_function
def test_a_broadcast_gradient_and_another_result_dtype(function):
    x = make_leaf((6, 2), torch.float32)
    actual = apply_segments(function, x, dtype=torch.float64)
    expected = apply_dense(function, x, dtype=torch.float64)
    assert_close(*(compute_gradient(result.sum(0)[0], x) for result in (actual, expected)))


@each_function
def test_gradient_of_empty_input(function):
    x = make_leaf((0, 2))
    for num_segments in (None, 3):
        result = getattr(impls, function)(x, IDS[:0], num_segments)
        assert compute_gradient(result.sum(), x).shape == x.shape


@each_function
def test_vmap_over_logits_ids_or_both(function):
    def call(x, ids):
        return getattr(impls, function)(x, ids, 5)

    def compute_row_gradient(x, ids):
        return torch.func.grad(lambda x: call(x, ids)[2].sum())(x)

    x, ids = make_leaf((3, 6, 2)).detach(), torch.stack([IDS, IDS.flip(0), IDS // 2])
    for mapped in (call, compute_row_gradient):
        for in_dims, xs, all_ids in [
            ((0, None), x, ids[:1].expand(3, -1)),
            ((None, 0), x[:1].expand(3, -1, -1), ids),
            ((0, 0), x, ids),
        ]:
            arguments = [
                a[0] if dim is None else a for a, dim in zip((x, ids), in_dims, strict=True)
            ]
            expected = torch.stack([*map(mapped, xs, all_ids)])
            assert_close(torch.vmap(mapped, in_dims)(*arguments), expected)


@each_function
def test_new_sizes_do_not_recompile(function):
    def call(x, ids, num_segments):
        return getattr(impls, function)(x, ids, num_segments)

    def check_call(size, num_segments):
        x, ids = make_leaf((size, 2)), torch.arange(size) % num_segments
        results = [run(x, ids, num_segments) for run in (compiled, call)]
        assert_close(*results)
        assert_close(*(compute_gradient(result.exp().square().sum(), x) for result in results))

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager", dynamic=True)
    check_call(7, 3)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_call(9, 5)
        check_call(4, 11)
        with pytest.raises(ValueError, match="id 4"):
            compiled(make_leaf((6, 2)), IDS.clone(), 3)


def test_only_logsumexp_needs_num_segments_when_compiled():
    torch.compiler.reset()
    x, options = make_leaf(6), {"backend": "aot_eager", "fullgraph": True}
    result = torch.compile(lambda x, ids: impls.segment_softmax(x, ids), **options)(x, IDS)
    assert_close(result, impls.segment_softmax(x, IDS))
    with pytest.raises(RuntimeError, match="needs num_segments"):
        torch.compile(lambda x, ids: impls.segment_logsumexp(x, ids), **options)(x, IDS)


@pytest.mark.filterwarnings("ignore:`torch.jit")
@each_function
def test_export_with_a_dynamic_segment_count(function):
    class Model(torch.nn.Module):
        def forward(self, x, ids, nodes):
            return getattr(impls, function)(x, ids, nodes.shape[0])

    edges, nodes = torch.export.Dim("edges"), torch.export.Dim("nodes")
    example = make_leaf((6, 2)).detach(), IDS, torch.zeros(5)
    shapes = [{0: edges}, {0: edges}, {0: nodes}]
    program = torch.export.export(Model(), example, dynamic_shapes=shapes).module()
    arguments = make_leaf((12, 2)).detach(), IDS.repeat(2) * 2, torch.zeros(20)
    assert_close(program(*arguments), Model()(*arguments))


@each_function
def test_meta_tensors_are_rejected_as_by_the_dense_functions(function):
    with pytest.raises(TypeError, match="x is on the device meta"):
        getattr(impls, function)(torch.zeros(6, device="meta"), IDS.to("meta"), 5)


@each_function
def test_fake_tensors(function):
    with FakeTensorMode():
        x, ids = torch.zeros(2, 6, requires_grad=True), torch.zeros(6, dtype=torch.int32)
        result = getattr(impls, function)(x, ids, 9, 1)
        assert result.shape == (2, 6 if function in NORMALIZERS else 9)
        assert compute_gradient(result.sum(), x).shape == x.shape
        with pytest.raises(TypeError, match="needs num_segments"):
            impls.segment_logsumexp(x, ids, axis=1)
