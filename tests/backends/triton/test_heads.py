"""The ops of language-model heads and their gradients, against the python backend in float64."""

import pytest
import torch
from numpy import inf, nan
from torch.testing import assert_close

import impls
from impls.backends.triton import formulas
from impls.core.types import unpack_results
from impls.testing.logits import make_edge_case_logits
from tests.backends.triton.tensors import DEVICE, FUNCTIONS, make_logits

REFERENCE = impls.backend("python")
ROW_COUNT = 12
"""Enough for every kind of row in `make_edge_case_logits`."""
LAYOUTS = {
    "short rows": (37, -1),
    "long odd rows": ({"cuda": 50257, "cpu": 1101}[DEVICE], -1),
    "long columns": ({"cuda": 70001, "cpu": 150}[DEVICE], 0),
}
FLOAT32 = torch.finfo(torch.float32)


def convert(value, device, dtype):
    if not isinstance(value, torch.Tensor):
        return value
    converted = value.detach().to(device, dtype if value.is_floating_point() else None)
    return converted.requires_grad_(value.requires_grad)


def run_with_gradients(functions, name, arguments, options, device, dtype):
    """Return the outputs, and then the gradients of the `arguments` that require one."""
    arguments = [convert(value, device, dtype) for value in arguments]
    options = {key: convert(value, device, dtype) for key, value in options.items()}
    outputs = unpack_results(getattr(functions, name)(*arguments, **options))
    inputs = [value for value in arguments if getattr(value, "requires_grad", False)]
    cotangents = [
        (torch.arange(output.numel()) % 3 - 1.5 + 2 * index).view(output.shape).to(output)
        for index, output in enumerate(outputs)
    ]
    return outputs, torch.autograd.grad(outputs, inputs, cotangents)


def assert_matches_float64(name, *arguments, gradient_axis=-1, dtype=torch.float32, **options):
    """A gradient's error is relative to the largest in its row, however confident that row is.

    128 eps covers the rounding of a shifted logit, whose exponential underflows below -88.
    """
    outputs, gradients = run_with_gradients(FUNCTIONS, name, arguments, options, DEVICE, dtype)
    expected = run_with_gradients(REFERENCE, name, arguments, options, "cpu", torch.float64)
    tolerance = 128 * min(FLOAT32.eps, torch.finfo(dtype).eps)
    for output, reference in zip(outputs, expected[0], strict=True):
        reference = reference.to(output.dtype)
        assert_close(output.cpu(), reference, rtol=tolerance, atol=tolerance, equal_nan=True)
    tolerance = max(tolerance, torch.finfo(dtype).eps)
    for gradient, reference in zip(gradients, expected[1], strict=True):
        assert gradient.dtype == dtype
        scale = reference.nan_to_num(0).abs().amax(gradient_axis, True) + FLOAT32.tiny / FLOAT32.eps
        assert_close(
            gradient.cpu() / scale, reference / scale, rtol=0, atol=tolerance, equal_nan=True
        )


def make_rows(layout):
    """Return logits with special values, a mask that keeps the last two classes, and the axis."""
    length, axis = LAYOUTS[layout]
    x = torch.from_numpy(make_edge_case_logits((ROW_COUNT, length), -1))
    where = make_logits(ROW_COUNT, length, seed=3).cpu() > -3
    where[:, -2:] = True
    x, where = (item.movedim(-1, axis).contiguous() for item in (x, where))
    return x.requires_grad_(), where, axis


def make_target(x, axis):
    """Row 6 is confident and correct, row 8 is ignored, and some labels are masked."""
    labels = torch.arange(ROW_COUNT) * 101 % x.shape[axis]
    labels[6], labels[8] = x.shape[axis] - 2, -100
    return labels


CAPPED = {"softcap": 12.0, "temperature": 0.75}
LABEL_CALLS = {
    "log_probs": ("log_probs", {}),
    "log_probs and entropy": ("log_probs", {"return_entropy": True}),
    "capped log_probs": ("log_probs", {"return_entropy": True, **CAPPED}),
    "z_loss": ("cross_entropy", {"reduction": "none", "z_loss": 0.01}),
    "capped labels": ("cross_entropy", {"reduction": "none", "z_loss": 0.01, **CAPPED}),
    "capped smoothing": (
        "cross_entropy",
        {"reduction": "none", "z_loss": 0.01, "label_smoothing": 0.1, **CAPPED},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("call", LABEL_CALLS)
def test_ops_with_labels(small_limits, call, layout):
    (name, options), (x, where, axis) = LABEL_CALLS[call], make_rows(layout)
    options = {"where": where, "ignore_index": -100, **options}
    assert_matches_float64(name, x, make_target(x, axis), axis, gradient_axis=axis, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("has_labels", [True, False])
def test_z_loss_is_weighted_as_the_row_is_in_the_mean(has_labels, dtype):
    x, weight = make_logits(5, 9).requires_grad_(), make_logits(9, seed=1).abs()
    target = torch.arange(5) if has_labels else make_logits(5, 9, seed=2).abs()
    options = {"weight": weight, "z_loss": 0.125, "softcap": 4}
    assert_matches_float64("cross_entropy", x, target, dtype=dtype, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_softcap_has_a_small_relative_error(dtype):
    logits = -torch.logspace(-6, 3, 4000, dtype=dtype, device=DEVICE)
    x, labels = torch.stack([logits, 0 * logits], 1), torch.zeros_like(logits, dtype=torch.int64)
    # At this temperature the other class has probability 1, so the result is the scaled logit.
    actual = FUNCTIONS.log_probs(x, labels, softcap=30, temperature=2.0**-30) * 2.0**-30
    expected = 30 * (logits.double() / 30).tanh()
    assert_close(actual.double(), expected, rtol=4 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_entropy(small_limits, layout):
    x, where, axis = make_rows(layout)
    assert_matches_float64("entropy", x, axis, gradient_axis=axis, where=where, temperature=2.0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_kl_divergence(small_limits, layout):
    x, where, axis = make_rows(layout)
    other = x.detach() + make_logits(*x.shape, seed=1).cpu()
    rows, other_rows = (item.detach().movedim(axis, -1) for item in (x, other))
    rows[6, -2], other_rows[6, -2] = 27, 29  # confident, within the reference's precision
    rows[0, -1], rows[0, :-1] = -95, rows[0, :-1] / 8  # p underflows, but not p * log(q)
    other_rows[0, -1], other_rows[1] = FLOAT32.min, other_rows[7]
    other_rows[7, : len(rows[7]) // 2] = FLOAT32.min  # whole blocks, and their sum overflows
    other_rows[8, -1], other_rows[10, -1], other_rows[11] = -inf, nan, 0
    where.movedim(axis, -1)[10] = True  # backends differ at the masked elements of a NaN row
    assert_matches_float64(
        "kl_divergence", x, other.requires_grad_(), axis, gradient_axis=axis, where=where
    )


@pytest.mark.parametrize("temperature", [2.0**-80, 0.5, 2.0**100])
def test_kl_divergence_with_a_temperature_and_a_broadcast_operand(temperature):
    x, other = (make_logits(n, 9, seed=n).mul(temperature).requires_grad_() for n in (4, 1))
    assert_matches_float64("kl_divergence", x, other, temperature=temperature)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "name", ["linear_cross_entropy", "linear_log_probs", "linear_kl_divergence"]
)
def test_linear_ops_in_two_blocks(monkeypatch, name, dtype):
    monkeypatch.setattr("impls.backends.triton.decompositions._MIN_BLOCK_ROWS", 1)
    monkeypatch.setattr("impls.ops.linear_blocks.get_block_rows", lambda *arguments: 6)
    x, w, other_x, other_w = (
        make_logits(*shape, seed=seed).div(4).to(dtype).requires_grad_()
        for seed, shape in enumerate([(ROW_COUNT, 8), (19, 8), (ROW_COUNT, 5), (19, 5)])
    )
    labels = make_target(w, 0)
    arguments, options = {
        "linear_cross_entropy": ([labels], {"ignore_index": -100, "z_loss": 0.01}),
        "linear_log_probs": ([labels], {"ignore_index": -100, "return_entropy": True}),
        "linear_kl_divergence": ([other_x, other_w], {}),
    }[name]
    options |= {"softcap": 4, "temperature": torch.arange(4, 4 + ROW_COUNT)[:, None] / 8}
    assert_matches_float64(name, x, w, *arguments, gradient_axis=(0, 1), dtype=dtype, **options)


def test_an_invalid_label_gives_nan_in_its_row():
    x, labels = make_logits(3, 5).requires_grad_(), torch.tensor([0, 5, -1], device=DEVICE)
    log_probs, entropy = FUNCTIONS.log_probs(x, labels, return_entropy=True)
    [gradient] = torch.autograd.grad(entropy.sum(), x)
    for is_nan in (log_probs.isnan(), entropy.isnan(), gradient.isnan().all(1)):
        assert is_nan.tolist() == [False, True, True]


def make_filters(axis):
    """Row 3, whose maxima are tied, and row 4, which has two of +inf, are greedy."""
    rows = torch.arange(ROW_COUNT).unsqueeze(axis)
    return {
        "temperature": torch.where((rows == 3) | (rows == 4), 0, 1.5),
        "top_k": torch.where(rows % 4 == 0, 9, 0),
        "top_p": torch.where(rows % 6 == 2, 0.75, 1),
        "min_p": torch.where(rows == 7, 0.125, 0),
    }


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sampling_mask(small_limits, layout):
    x, where, axis = make_rows(layout)
    options = {"where": where, **make_filters(axis)}
    on_device = {name: value.to(DEVICE) for name, value in options.items()}
    mask = FUNCTIONS.sampling_mask(x.detach().to(DEVICE), axis, **on_device)
    assert_close(mask.cpu(), REFERENCE.sampling_mask(x.detach(), axis, **options))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_several_draws_and_their_log_probabilities(small_limits, layout):
    x, _, axis = make_rows(layout)
    x, is_valid = x.detach(), (torch.arange(ROW_COUNT) % 6 != 5).unsqueeze(axis)
    draws = make_logits(ROW_COUNT, 3, dtype=torch.float64).sigmoid().cpu()
    filters = make_filters(axis)
    del filters["top_k"], filters["top_p"]  # their search is slow to interpret
    options = {"num_samples": 3, "return_log_prob": True}
    indices, log_probs = REFERENCE.sample(x.where(is_valid, 0), draws, axis, **filters, **options)

    is_rejected = ~is_valid.view(-1, 1).repeat(1, 3)
    draws[0, 1], is_rejected[0, 1] = 1, True
    expected = indices.masked_fill(is_rejected, -1), log_probs.masked_fill(is_rejected, nan)
    # The public function raises for a rejected row of a CPU tensor.
    operands = {
        name: value.movedim(axis, -1).to(DEVICE) for name, value in {"x": x, **filters}.items()
    }
    actual = [torch.empty_like(item, device=DEVICE) for item in expected]
    outputs = {"indices": actual[0], "log_probs": actual[1]}
    formulas.sample(torch.float32, 3, **operands, draws=draws.to(DEVICE), **outputs)
    assert_close(actual, expected, equal_nan=True, check_device=False)


@pytest.mark.parametrize(
    ("name", "operand_names"),
    [
        ("softmax", ["x", "out"]),
        ("naive_softmax", ["x", "out"]),
        ("jacobian", ["x", "out"]),
        ("logsumexp", ["x", "b", "result"]),
        ("top_log_probs", ["x", "k", "log_probs", "indices"]),
        ("sampling_mask", ["x", "mask"]),
    ],
)
def test_a_formula_rejects_an_unknown_operand(name, operand_names):
    operands = dict.fromkeys(operand_names, make_logits(2, 3))
    with pytest.raises(TypeError, match="softcap"):
        getattr(formulas, name)(torch.float32, **operands, softcap=30.0)
