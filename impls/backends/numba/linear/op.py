"""Adapts the linear loss's kernel to its callers: the op on NumPy arrays, and the estimator."""

from collections.abc import Hashable

import numpy as np

from impls.backends.numba.gemm.blocked import MIN_BLOCKED_SIZE
from impls.backends.numba.launch.runner import create_guarded_call
from impls.backends.numba.linear.inputs import LinearLossInputs
from impls.backends.numba.linear.runner import LinearLauncher
from impls.core.backend import FusedLoss
from impls.core.dtypes import FLOAT64, INT64
from impls.core.namespace import ArrayNamespace
from impls.core.spec import OpSpec
from impls.core.types import Arguments, Array, OpFunction, Results
from impls.ops.linear import compute_row_scale, get_gradient_names
from impls.ops.targets import get_ignore_index, wrap_to_int64

_NUMPY = ArrayNamespace(np)
_ESTIMATOR_IGNORE_INDEX = -1
_MAX_CACHED_LAUNCHERS = 256
_MAX_MULTIPLY_COUNT = 2**29


def _prefers_blocks(x: np.ndarray, w: np.ndarray, working_dtype: np.dtype) -> bool:
    """The decomposition skips ignored rows, and converts `w` block by block."""
    return w.dtype != working_dtype or x.size * len(w) > _MAX_MULTIPLY_COUNT


class LinearLossRunner:
    """Runs the validated calls of one spec. A small call spends most of its time in this class."""

    def __init__(self, spec: OpSpec) -> None:
        self._spec, self._wrt = spec, get_gradient_names(spec)
        self._ignore_index = wrap_to_int64(get_ignore_index(spec))
        self._launchers: dict[Hashable, tuple[LinearLauncher, np.ndarray | None]] = {}
        """Each with the scale of the losses, if that depends only on the number of rows."""

    @np.errstate(all="ignore")
    def __call__(self, *arguments: Array) -> Results:
        x, w, target, bias, weight, label_smoothing, _, reduction = arguments[:8]
        if w.size >= MIN_BLOCKED_SIZE and _prefers_blocks(x, w, self._spec.working_dtype):
            return NotImplemented
        spec, dtype, is_summed = self._spec, self._spec.working_dtype, reduction != "none"
        features = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
        wide_w = w if w.dtype is dtype else w.astype(dtype, copy=False)
        labels = np.ascontiguousarray(target, INT64)
        wide_bias = bias if bias is None else np.ascontiguousarray(bias, dtype)
        weight = weight if weight is None else np.ascontiguousarray(weight, dtype)
        arrays = (features, wide_w, labels, wide_bias, weight)

        key = (x.shape, w.shape, features.strides, wide_w.strides, label_smoothing, reduction)
        launcher, scale = self._launchers.get(key) or (None, None)
        if launcher is None or scale is None:
            loss_scale = arguments[-1] if self._wrt else None
            factor = compute_row_scale(
                _NUMPY, labels, weight, self._ignore_index, reduction, loss_scale, FLOAT64
            )
            scale = np.asarray(factor, FLOAT64, order="C")
            if launcher is None:
                options = (label_smoothing, self._ignore_index, scale, self._wrt, spec.framework)
                launcher = LinearLauncher(LinearLossInputs(*arrays, *options, is_summed))
                if len(self._launchers) >= _MAX_CACHED_LAUNCHERS:
                    self._launchers.clear()
                self._launchers[key] = launcher, scale if type(factor) is float else None

        losses, *gradients = launcher.run(*arrays, scale)
        loss = (losses if is_summed else losses.reshape(target.shape)).astype(spec.dtype)[()]
        if not self._wrt:
            return loss
        return loss, *(
            gradient.astype(argument.dtype, copy=False).reshape(argument.shape)
            for gradient, argument in zip(gradients, (x, w, bias), strict=True)
            if gradient is not None
        )

    def make_fast_path(self, example: Arguments, fallback: OpFunction) -> OpFunction:
        """Skip the validation of labels: the kernel gives NaN for one that is out of range."""
        if any(operand.name == "loss_scale" for operand in self._spec.inputs):
            return fallback

        def run_if_valid(*arguments: Array) -> Results:
            x, w, target, bias, weight, label_smoothing = arguments[:6]
            shape, (class_count, feature_count) = x.shape, w.shape
            if (
                shape[-1] == feature_count
                and shape[:-1] == target.shape
                and x.size * class_count
                and (bias is None or len(bias) == class_count)
                and (weight is None or len(weight) == class_count)
                and 0 <= label_smoothing <= 1
            ):
                results = self(*arguments)
                if results is NotImplemented:
                    return fallback(*arguments)
                loss = results[0] if self._wrt else results
                if not (np.isnan(loss).any() if loss.ndim else loss != loss):
                    return results
            return fallback(*arguments)

        return create_guarded_call(example, run_if_valid, fallback)


def plan_estimator_loss(
    x: np.ndarray,
    labels: np.ndarray,
    row_weights: np.ndarray,
    center: np.ndarray,
    w: np.ndarray,
    bias: np.ndarray,
) -> FusedLoss:
    """See `BackendImplementation.plan_estimator_loss`."""
    ignore_index = None
    if not (is_weighted := row_weights > 0).all():  # a zero-weight row must not overflow
        ignore_index = _ESTIMATOR_IGNORE_INDEX
        labels = np.where(is_weighted, labels, ignore_index)
    inputs = LinearLossInputs(
        x=x,
        w=w,
        labels=labels,
        bias=bias,
        weight=None,
        label_smoothing=0.0,
        ignore_index=ignore_index,
        scale=row_weights,
        wrt=("w", "bias"),
        center=center,
        has_base_class=len(w) == 1,
    )
    launcher, row_weights = LinearLauncher(inputs), np.asarray(row_weights, FLOAT64)

    def compute_loss() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        losses, _, dw, dbias = launcher.run(x, w, labels, bias, None, row_weights, center)
        assert dw is not None and dbias is not None
        return losses, dw, dbias

    return compute_loss
