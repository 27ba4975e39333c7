"""The cross-entropy and its gradient."""

from math import inf
from typing import NamedTuple

from impls.backends.numba.codegen.values import (
    Value,
    cast_width,
    fma,
    select,
)
from impls.backends.numba.ir.elementary import (
    exp,
    to_indicator,
)
from impls.backends.numba.ir.reductions import (
    Gather,
    KahanSum,
    Max,
    PlainSum,
    UnboundedSum,
)
from impls.backends.numba.ir.tracing import (
    IsLabelIndex,
    RowTracer,
)
from impls.backends.numba.kernels.common import (
    ExpSum,
    apply_mask,
    cap_logits,
    divide_by_temperature,
    make_exp_sum_reductions,
    mask_ignored_rows,
    mask_invalid_labels,
    multiply_or_zero,
    scale_row_max,
    shift_logits,
)


class _LossOptions(NamedTuple):
    weight: Value | None
    temperature: Value | None
    z_loss: Value | None
    gradient_scale: Value


def cross_entropy(
    rows: RowTracer,
    x: Value,
    scale: Value,
    losses: Value,
    labels: Value | None = None,
    probabilities: Value | None = None,
    weight: Value | None = None,
    label_smoothing: Value | None = None,
    ignore_index: Value | None = None,
    temperature: Value | None = None,
    softcap: Value | None = None,
    z_loss: Value | None = None,
    where: Value | None = None,
    out: Value | None = None,
) -> None:
    """Write each row's loss to `losses` and its gradient to `out`, both multiplied by `scale`."""
    x, cap_derivative = cap_logits(rows.bits, apply_mask(x, where), softcap)
    scale = cast_width(scale, 64)  # a per-row scale is loaded in the working dtype
    if labels is not None:  # a compiled caller cannot raise
        scale = mask_invalid_labels(rows, labels, scale)
    options = _LossOptions(weight, temperature, z_loss, cast_width(scale, rows.bits))
    at_label = None
    if labels is not None and label_smoothing is None:
        loss, gradient, label_gradient = _compute_label_loss(
            rows, x, cap_derivative, labels, options
        )
        at_label = (labels, mask_ignored_rows(labels, ignore_index, label_gradient))
    else:
        target = probabilities if labels is None else to_indicator(IsLabelIndex(labels), x)
        assert target is not None
        loss, gradient = _compute_soft_loss(rows, x, target, label_smoothing, options)
    rows.write(losses, mask_ignored_rows(labels, ignore_index, cast_width(loss, 64) * scale))
    if out is not None:
        rows.write(
            out, mask_ignored_rows(labels, ignore_index, gradient * cap_derivative), at_label
        )


def mean_denominator(
    rows: RowTracer,
    total: Value,
    labels: Value | None = None,
    probabilities: Value | None = None,
    weight: Value | None = None,
    ignore_index: Value | None = None,
    **unused: Value,
) -> None:
    """The prepass for the denominator of a mean loss. An out-of-range label gives NaN."""
    if labels is None:
        assert probabilities is not None
        terms = probabilities if weight is None else probabilities * weight
        [mass] = rows.reduce(UnboundedSum(terms))
    else:
        [mass] = [rows.make_float(1)] if weight is None else rows.reduce(Gather(weight, labels))
        mass = mask_invalid_labels(rows, labels, mass)
        mass = mask_ignored_rows(labels, ignore_index, mass)
    rows.write(total, cast_width(mass, 64))


def _compute_penalty(
    rows: RowTracer, row_max: Value, exp_sum: ExpSum, options: _LossOptions
) -> tuple[Value, Value]:
    """Return z_loss * logsumexp^2, and its derivative, which is 0 for an infinite logsumexp."""
    assert options.z_loss is not None
    logsumexp = scale_row_max(rows, row_max, options.temperature) + exp_sum.log()
    product = cast_width(options.z_loss, rows.bits) * logsumexp
    return product * logsumexp, select(abs(logsumexp) == inf, 0.0, 2 * product)


def _compute_label_loss(
    rows: RowTracer, x: Value, cap_derivative: Value | float, labels: Value, options: _LossOptions
) -> tuple[Value, Value, Value]:
    """For integer labels without smoothing. The last result is the gradient at the label."""
    weight, temperature, z_loss, factor = options
    per_element = [x, *(value for value in (cap_derivative, weight) if isinstance(value, Value))]
    row_max, *gathered = rows.reduce(Max(x), *(Gather(value, labels) for value in per_element))
    at_label = dict(zip(per_element, gathered, strict=True))
    z, label_z = (
        shift_logits(rows.bits, value, row_max, temperature) for value in (x, at_label[x])
    )
    terms = exp(z)
    rows.cache_intermediate(terms)
    exp_sum = ExpSum(*rows.reduce(*make_exp_sum_reductions(z, terms)))

    # At the label, y - 1 is minus the sum of the other probabilities.
    loss, label_gradient = exp_sum.log() - label_z, -exp_sum.compute_total_without(label_z)
    mass: Value | float = 1.0
    if z_loss is not None:
        penalty, extra_mass = _compute_penalty(rows, row_max, exp_sum, options)
        loss, mass, label_gradient = (
            loss + penalty,
            1 + extra_mass,
            label_gradient + extra_mass * exp(label_z),
        )
    if weight is not None:
        loss = multiply_or_zero(at_label[weight], loss) + exp_sum.remainder * 0  # propagates NaN
        factor = factor * at_label[weight]
    factor = divide_by_temperature(rows.bits, factor / exp_sum.compute_total(), temperature)
    label_gradient = apply_mask(label_gradient, at_label[x] != -inf, 0.0) * factor
    label_cap_derivative = (
        at_label[cap_derivative] if isinstance(cap_derivative, Value) else cap_derivative
    )
    return loss, terms * (factor * mass), label_gradient * label_cap_derivative


def _compute_soft_loss(
    rows: RowTracer, x: Value, target: Value, smoothing: Value | None, options: _LossOptions
) -> tuple[Value, Value]:
    """For a per-element `target`. Smoothing covers only unmasked classes."""
    weight, temperature, z_loss, factor = options
    is_unmasked, unsmoothed = x != -inf, target if weight is None else target * weight
    if smoothing is None:
        [row_max], target = rows.reduce(Max(x)), unsmoothed
    else:
        row_max, class_count = rows.reduce(Max(x), PlainSum(to_indicator(is_unmasked, x)))
        uniform = select(is_unmasked, cast_width(smoothing, rows.bits) / class_count, 0.0)
        target = fma(target, cast_width(1 - smoothing, rows.bits), uniform)
        target = target if weight is None else target * weight
    z = shift_logits(rows.bits, x, row_max, temperature)
    terms = exp(z)
    rows.cache_intermediate(terms)
    max_count, remainder, max_mass, other_mass, target_dot_z, *row_weights = rows.reduce(
        *make_exp_sum_reductions(z, terms),
        KahanSum(select(z == 0, target, 0.0)),
        KahanSum(select(z == 0, 0.0, target)),
        UnboundedSum(multiply_or_zero(target, z)),
        *([] if z_loss is None else [KahanSum(unsmoothed)]),
    )
    exp_sum, mass = ExpSum(max_count, remainder), max_mass + other_mass
    loss, inverse = mass * exp_sum.log() - target_dot_z, 1 / exp_sum.compute_total()
    for row_weight in row_weights:
        penalty, extra_mass = _compute_penalty(rows, row_max, exp_sum, options)
        loss = loss + multiply_or_zero(row_weight, penalty)
        mass, other_mass = mass + row_weight * extra_mass, other_mass + row_weight * extra_mass

    # y * mass - target, rearranged for a maximal element so that no large terms cancel.
    at_max = fma(target, -exp_sum.compute_total_minus_one(), other_mass + (max_mass - target))
    elsewhere = terms * (mass * inverse) - apply_mask(target, is_unmasked, 0.0)
    gradient = select(z == 0, at_max * inverse, elsewhere)
    return loss, gradient * divide_by_temperature(rows.bits, factor, temperature)
