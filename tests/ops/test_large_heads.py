"""Linear ops with a `w` that is large enough for numba's blocked matrix products."""

from functools import partial

import pytest
import torch

import impls
from impls.backends.numba.gemm.blocked import MIN_BLOCKED_SIZE
from tests.ops.heads import (
    HEADS,
    IGNORE_INDEX,
    Head,
    differentiate_head,
    make_head_inputs,
    make_head_tensors,
)

PLAIN_LOSS = Head(
    lambda x, w, bias, *rest: impls.linear_cross_entropy(
        x, w, rest[-1], bias=bias, ignore_index=IGNORE_INDEX
    ),
    lambda x, w, bias, *rest: (
        torch.nn.functional.cross_entropy(x @ w.T + bias, rest[-1], reduction="sum")
        / (rest[-1] != IGNORE_INDEX).sum().clamp(1)
    ),
)
LARGE_HEADS = HEADS | {"plain loss": PLAIN_LOSS}
ODD_SIZES = (37, 67, 3917)
LAYOUTS = {
    "column-major": lambda matrix: matrix.T.contiguous().T,
    "padded rows": lambda matrix: torch.cat([matrix[:, :1], matrix], 1)[:, 1:],
    "no contiguous axis": lambda matrix: torch.stack([matrix, matrix], -1)[..., 0],
    "broadcast rows": lambda matrix: matrix[:1].expand_as(matrix),
}


def make_large_inputs(sizes, dtype):
    arrays, target = make_head_inputs(*sizes)
    assert arrays[1].size >= MIN_BLOCKED_SIZE
    return make_head_tensors(arrays, dtype=dtype), target


def assert_matches_float64(head, tensors, target):
    """Allow 100 eps of the working dtype on each result's scale, and one rounding to 16 bits."""
    wide = [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in tensors]
    results = differentiate_head(head.call, tensors, target)
    for actual, expected in zip(
        results, differentiate_head(head.reference, wide, target), strict=True
    ):
        limits = torch.finfo(actual.dtype)
        atol = 100 * torch.finfo(results[0].dtype).eps * expected.abs().max().item()
        atol += limits.smallest_normal * limits.eps
        torch.testing.assert_close(actual.double(), expected, rtol=limits.eps, atol=atol)


@pytest.mark.parametrize("name", LARGE_HEADS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_each_dtype_over_several_blocks(name, dtype, monkeypatch):
    monkeypatch.setattr("impls.ops.linear_blocks.get_block_rows", lambda *_, **__: 11)
    assert_matches_float64(LARGE_HEADS[name], *make_large_inputs(ODD_SIZES, dtype))


@pytest.mark.parametrize(
    "sizes", [(1, 515, 511), (3, 1, 2**18 + 1), (5, 52431, 5), (131, 97, 2711)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_odd_sizes(sizes, dtype):
    assert_matches_float64(HEADS["log_probs"], *make_large_inputs(sizes, dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("index", [0, 1], ids=["x", "w"])
def test_strides(layout, dtype, index):
    tensors, target = make_large_inputs(ODD_SIZES, dtype)
    tensors[index] = LAYOUTS[layout](tensors[index].detach()).requires_grad_(index == 1)
    tensors[0].requires_grad_(index == 0 or layout != "broadcast rows")  # `dx` would cancel to 0
    assert_matches_float64(HEADS["log_probs"], tensors, target)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["float16", ">f2", ">f4"])
def test_reversed_rows_and_byte_order(order, dtype):
    (x, w, *_), target = make_head_inputs(*ODD_SIZES)
    x, w = x.astype("float32"), w.astype(dtype, order)
    call = partial(impls.linear_cross_entropy_and_grad, ignore_index=IGNORE_INDEX, softcap=3)
    for view in (w[::-1], w[:, ::-1]):
        loss, (dx, dw, _) = call(x, view, target)
        expected_loss, (expected_dx, expected_dw, _) = call(x, view.astype("float32", "C"), target)
        torch.testing.assert_close(
            (loss, dx, dw), (expected_loss, expected_dx, expected_dw.astype(dw.dtype))
        )


@pytest.mark.parametrize("name", ["loss", "plain loss", "log_probs"])
@pytest.mark.parametrize("kept_count", [0, 1])
def test_all_rows_or_all_but_one_are_ignored(name, kept_count):
    tensors, target = make_large_inputs(ODD_SIZES, torch.bfloat16)
    target[: len(target) - kept_count] = IGNORE_INDEX
    assert_matches_float64(LARGE_HEADS[name], tensors, target)


def test_float32_features_with_a_frozen_bfloat16_head():
    tensors, target = make_large_inputs(ODD_SIZES, torch.float32)
    tensors[1] = tensors[1].detach().bfloat16()
    assert_matches_float64(PLAIN_LOSS, tensors, target)


def test_an_out_of_range_label_raises():
    tensors, target = make_large_inputs(ODD_SIZES, torch.bfloat16)
    target[-1] = ODD_SIZES[-1]
    for name in ("plain loss", "log_probs"):
        with pytest.raises(ValueError, match=f"label {ODD_SIZES[-1]}"):
            differentiate_head(LARGE_HEADS[name].call, tensors, target)
