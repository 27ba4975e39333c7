"""Jagged nested tensors, against the same call on each component."""

from math import inf, nan

import pytest
import torch
from torch.nested import nested_tensor_from_jagged
from torch.testing import assert_close

import impls
from tests.kinds.torch.tensors import compute_gradient, make_leaf

OFFSETS = torch.tensor([0, 3, 3, 4, 9])
LAYOUTS = {
    "contiguous": lambda values: nested_tensor_from_jagged(values, OFFSETS),
    "transposed": lambda values: nested_tensor_from_jagged(values, OFFSETS).transpose(1, 2),
    "ragged last": lambda values: nested_tensor_from_jagged(values, OFFSETS).transpose(1, 3),
    "holes": lambda values: nested_tensor_from_jagged(
        values, torch.tensor([1, 4, 4, 6, 9]), torch.tensor([2, 0, 2, 2])
    ),
    "holes, out of order": lambda values: nested_tensor_from_jagged(
        values, torch.tensor([6, 0, 3, 3, 9]), torch.tensor([2, 3, 0, 2])
    ),
}

each_function = pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])


def assert_matches_components(name, values, x, axis, where=None, **options):
    function = getattr(impls, name)
    result = function(x, axis, where=where, **options)
    masks = [None] * x.shape[0] if where is None else where.unbind()
    expected = [
        function(component, axis % x.ndim - 1, where=mask, **options)
        for component, mask in zip(x.unbind(), masks, strict=True)
    ]
    assert_close(list(result.unbind()), expected)
    losses = [
        sum(part.exp().square().sum() for part in parts) for parts in (result.unbind(), expected)
    ]
    assert_close(*(compute_gradient(loss, values, retain_graph=True) for loss in losses))
    return result


@pytest.mark.parametrize("axis", [1, 2, -1])
@pytest.mark.parametrize("layout", LAYOUTS)
@each_function
def test_values_and_gradients(name, layout, axis):
    values = make_leaf((9, 2, 3))
    x = LAYOUTS[layout](values)
    result = assert_matches_components(name, values, x, axis)
    assert name == "logsumexp" or result.shape == x.shape  # so that they can be multiplied


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@each_function
def test_options(name, layout, axis):
    values = make_leaf((9, 2, 3), torch.float32)
    x = LAYOUTS[layout](values)
    options = {"keepdims": True} if name == "logsumexp" else {"temperature": 0.5}
    assert_matches_components(name, values, x, axis, x > -1, dtype=torch.float64, **options)


@each_function
def test_unused_values_have_no_effect(name):
    values = torch.tensor([nan, 1, 1, inf, 2], requires_grad=True)
    x = nested_tensor_from_jagged(values, torch.tensor([1, 4, 5]), torch.tensor([2, 1]))
    assert_matches_components(name, values, x, 1)


def test_components_of_one_axis():
    x = nested_tensor_from_jagged(torch.tensor([1.0, 3, 1000]), torch.tensor([0, 2, 2, 3]))
    assert_close(impls.softmax(x).values(), torch.tensor([0.119203, 0.880797, 1]))
    assert_close(impls.logsumexp(x, -1), torch.tensor([3.126928, -inf, 1000]))


@pytest.mark.parametrize("axis", [1, 2])
def test_padding_keeps_the_known_maximum_length(axis):
    x = torch.nested.nested_tensor([torch.zeros(2, 4), torch.zeros(3, 4)], layout=torch.jagged)
    assert impls.softmax(x, axis).to_padded_tensor(0).shape == (2, 3, 4)


@each_function
def test_compile(name):
    torch.compiler.reset()
    values = make_leaf((9, 2))
    x = nested_tensor_from_jagged(values, OFFSETS)
    call = torch.compile(lambda x: getattr(impls, name)(x, 1), backend="aot_eager", fullgraph=True)
    results = [
        result.values() if result.is_nested else result
        for result in (call(x), getattr(impls, name)(x, 1))
    ]
    assert_close(*results)
    assert_close(
        *(compute_gradient(y.exp().square().sum(), values, retain_graph=True) for y in results)
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: impls.softmax(x, 0), ValueError, "axis"),
        (lambda x: impls.softmax(x, (1, 2)), ValueError, "axis"),
        (lambda x: impls.logsumexp(x, None), ValueError, "axis"),
        (lambda x: impls.softmax(x, 3), ValueError, "axis"),
        (lambda x: impls.softmax(x, 1, temperature=0), ValueError, "temperature"),
        (lambda x: impls.softmax(x, 1, temperature=torch.ones(2)), TypeError, "temperature"),
        (lambda x: impls.softmax(x, where=torch.ones(2) > 0), TypeError, "where"),
        (lambda x: impls.softmax(x, return_logsumexp=True), TypeError, "return_logsumexp"),
        (lambda x: impls.softmax(x, out=x), TypeError, "out"),
        (lambda x: impls.logsumexp(x, b=x), TypeError, "b is"),
        (impls.entropy, TypeError, "entropy takes no jagged"),
    ],
)
def test_unsupported_calls(call, error, message):
    with pytest.raises(error, match=message):
        call(nested_tensor_from_jagged(torch.zeros(9, 2), OFFSETS))
