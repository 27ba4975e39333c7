"""Cases whose inputs and float64 references are computed on a device, as PyTorch tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from ...testing import OpInput
from ...testing.accuracy import MAX_ULPS, get_dtype, get_ulp_threshold
from ..harness.workload import Shape
from .linear import GRADIENT_OP as LINEAR_OP
from .linear import LayerShape

if TYPE_CHECKING:
    from torch import Tensor

LOSS_OP, SAMPLE_OP = "cross_entropy_and_grad", "sample+top_p"
TOP_P = 0.9
_TOP_P_TOLERANCE = 1e-3
_LINEAR_REFERENCE_ROWS = 2048
_MIN_SCALE = 1e-30
"""A GPU may flush smaller float32 intermediates to zero."""

type Tensors = tuple[Tensor, ...]
type _Expected = list[tuple[Tensor, Tensor]]
"""For each output, its value and the magnitude that its error is relative to."""


def _make_labels(logits_shape: Shape, device: object) -> Tensor:
    import torch

    return torch.randint(logits_shape[1], logits_shape[:1], device=device)


def _scale_absolutely(value: Tensor) -> tuple[Tensor, Tensor]:
    return value, value.abs().clamp(min=1)


def _compute_softmax_vjp(y: Tensor, g: Tensor) -> _Expected:
    scale = y * (g.abs() + (y * g.abs()).sum(-1, keepdim=True))
    return [(y * (g - (y * g).sum(-1, keepdim=True)), scale)]


def _compute_loss(x: Tensor, labels: Tensor) -> _Expected:
    log_y = x.log_softmax(-1)
    y, one_hot = log_y.exp(), x.new_zeros(x.shape).scatter_(1, labels[:, None], 1)
    loss = -log_y.gather(1, labels[:, None]).mean()
    return [_scale_absolutely(loss), ((y - one_hot) / len(x), (y + one_hot) / len(x))]


def _compute_linear_loss(x: Tensor, w: Tensor, labels: Tensor) -> _Expected:
    """Work by blocks of rows: all the logits in float64 would not fit on the device."""
    loss, dx, dw = x.new_zeros(()), x.new_empty(x.shape), w.new_zeros(w.shape)
    for start in range(0, len(x), _LINEAR_REFERENCE_ROWS):
        rows = slice(start, start + _LINEAR_REFERENCE_ROWS)
        (block_loss, _), (grad_logits, _) = _compute_loss(x[rows] @ w.T, labels[rows])
        fraction = len(grad_logits) / len(x)
        loss += fraction * block_loss
        dx[rows] = fraction * (grad_logits @ w)
        dw.addmm_(grad_logits.T, x[rows], alpha=fraction)
    # Small elements suffer cancellation, so errors are relative to the largest.
    return [(value, value.abs().max()) for value in (loss, dx, dw)]


class _RowOp(NamedTuple):
    make_operands: Callable[[Tensor], Tensors]
    compute_reference: Callable[..., _Expected]


_ROW_OPS = {
    "softmax": _RowOp(lambda x: (x,), lambda x: [(y := x.softmax(-1), y)]),
    "log_softmax": _RowOp(lambda x: (x,), lambda x: [_scale_absolutely(x.log_softmax(-1))]),
    "logsumexp": _RowOp(lambda x: (x,), lambda x: [_scale_absolutely(x.logsumexp(-1))]),
    "softmax_vjp": _RowOp(
        lambda x: (x.softmax(-1), x.new_empty(x.shape).normal_()), _compute_softmax_vjp
    ),
    LOSS_OP: _RowOp(lambda x: (x, _make_labels(x.shape, x.device)), _compute_loss),
}
OPS = (*_ROW_OPS, SAMPLE_OP, LINEAR_OP)


@dataclass(kw_only=True)
class DeviceCase(OpInput):
    """`x` has the shape and dtype of the logits, and no data. The operands are `tensors`."""

    tensors: Tensors

    @property
    def device(self) -> str:
        return self.tensors[0].device.type

    @property
    def bytes_moved(self) -> int:
        if self.op == LINEAR_OP:
            return 0
        return self.case.count_bytes_moved(self.x.shape, -1, self.x.itemsize)

    @cached_property
    def _expected_with_ulps(self) -> list[tuple[Tensor, Tensor]]:
        import torch

        compute_reference = (
            _compute_linear_loss if self.op == LINEAR_OP else _ROW_OPS[self.op].compute_reference
        )
        operands = [t.double() if t.is_floating_point() else t for t in self.tensors]
        finfo = torch.finfo(self.tensors[0].dtype)
        min_scale = max(finfo.tiny, _MIN_SCALE)
        return [
            (value, finfo.eps * scale.clamp(min=min_scale).log2().floor().exp2())
            for value, scale in compute_reference(*operands)
        ]

    def check(self, result: object) -> tuple[float, bool]:
        outputs = cast("Tensors", result if isinstance(result, tuple) else (result,))
        max_error = 0.0
        for actual, (expected, ulp) in zip(outputs, self._expected_with_ulps, strict=True):
            if actual.shape != expected.shape:
                raise ValueError(f"the result has shape {actual.shape}, not {expected.shape}")
            errors = ((actual.detach() - expected).abs_() / ulp).nan_to_num_(MAX_ULPS)
            # A user's logits may hold infinities, for some of which the reference is undefined.
            error = errors.masked_fill_((actual == expected) | expected.isnan(), 0).max().item()
            max_error = max(max_error, min(error, MAX_ULPS))
        return max_error, max_error < get_ulp_threshold(self.x.dtype)


class _SampleCase(DeviceCase):
    """Samplers map a uniform to different indices, so only membership in the nucleus is checked."""

    @cached_property
    def _min_logits(self) -> Tensor:
        descending = self.tensors[0].double().sort(descending=True).values
        y = descending.softmax(-1)
        is_excluded = y.cumsum(-1) - y >= TOP_P + _TOP_P_TOLERANCE
        return descending.masked_fill(is_excluded, np.inf).amin(-1)

    def check(self, result: object) -> tuple[float, bool]:
        x, indices = self.tensors[0], cast("Tensor", result).long()
        # An index out of range would trigger a device-side assertion, which ends the CUDA context.
        valid_indices = indices.clamp(0, self.row_length - 1)
        is_in_nucleus = x.gather(1, valid_indices[:, None])[:, 0] >= self._min_logits
        is_correct = bool((is_in_nucleus & (indices == valid_indices)).all())
        return (0.0 if is_correct else MAX_ULPS), is_correct


def _make_normal(shape: Shape, stddev: float, dtype: str, device: str) -> Tensor:
    import torch

    return torch.randn(shape, device=device).mul_(stddev).to(getattr(torch, dtype))


def _make_placeholder(shape: Sequence[int], dtype: str) -> tuple[np.ndarray]:
    return (np.broadcast_to(np.zeros((), get_dtype(dtype)), shape),)


def make_row_case(op: str, x: Tensor) -> DeviceCase:
    """Make the operands of `op` for the logits `x`, whose rows lie along the last axis."""
    import torch

    x = x.reshape(-1, x.shape[-1]).contiguous()
    placeholder = _make_placeholder(x.shape, str(x.dtype).removeprefix("torch."))
    if op == SAMPLE_OP:
        return _SampleCase(op, placeholder, -1, tensors=(x, torch.rand(len(x), device=x.device)))
    return DeviceCase(op, placeholder, -1, tensors=_ROW_OPS[op].make_operands(x))


def make_device_case(op: str, shape: Shape, dtype: str, device: str) -> DeviceCase:
    """Make seeded inputs. For the linear loss, `shape` is rows x features x classes."""
    import torch

    torch.manual_seed(0)
    if op != LINEAR_OP:
        return make_row_case(op, _make_normal(shape, 3, dtype, device))
    row_count, feature_count, class_count = LayerShape(*shape)
    x = _make_normal((row_count, feature_count), 1, dtype, device)
    w = _make_normal((class_count, feature_count), 2 / feature_count**0.5, dtype, device)
    logits_shape = (row_count, class_count)
    tensors = (x, w, _make_labels(logits_shape, device))
    return DeviceCase(op, _make_placeholder(logits_shape, dtype), -1, tensors=tensors)
