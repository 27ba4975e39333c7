"""The loop behind every linear op: for each block of rows, the logits, a row op, and the products
of the backward pass."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from impls.core.namespace import ArrayNamespace
from impls.core.types import Array
from impls.ops.targets import find_kept_rows


class LayerNames(NamedTuple):
    x: str
    w: str
    bias: str


LAYERS = (LayerNames("x", "w", "bias"), LayerNames("other_x", "other_w", "other_bias"))
MAX_LOGIT_BYTES = 80 * 2**20
"""For one block of rows, in all layers together."""
_CACHE_BYTES = 2**23
_MIN_BLOCK_ROWS = 512
"""Enough to amortize a pass over `w`."""

type RowFunction = Callable[
    [Sequence[Array], Mapping[int, Array | None], Mapping[str, Any]],
    tuple[list[Array], Sequence[Array]],
]
"""Takes each layer's logits for a block; for each layer that needs a gradient, by index, the `out`
for that; and the call's arguments for the block's rows. Returns per-row outputs, and the gradients
of the logits, which it must compute in the order of the layers."""


def get_block_rows(xp: ArrayNamespace, class_count: int, feature_count: int, itemsize: int) -> int:
    """Return how many rows keep a block in the cache, within the limit on its logits."""
    # A namespace that cannot overwrite copies each block of x, so fewer blocks are faster.
    row_bytes = max(1, class_count + feature_count * xp.can_overwrite) * itemsize
    preferred = max(_MIN_BLOCK_ROWS, _CACHE_BYTES // row_bytes)
    return max(1, min(preferred, MAX_LOGIT_BYTES // max(1, class_count * itemsize)))


class LinearCall:
    """The arguments of a linear op, by name and in the order of its schema."""

    def __init__(self, xp: ArrayNamespace, arguments: Mapping[str, Any]) -> None:
        self.xp, self.arguments = xp, arguments
        self._layers = [layer for layer in LAYERS if layer.x in arguments]
        names = [
            name
            for name, value in arguments.items()
            if value is not None and any(name in layer for layer in self._layers)
        ]
        self._wrt = [name for name in names if name in arguments.get("wrt", ())]
        self._differentiated = [
            index for index, layer in enumerate(self._layers) if set(layer) & set(self._wrt)
        ]
        self.batch_shape = tuple(arguments["x"].shape[:-1])
        input_dtype = xp.get_working_dtype(*(arguments[name].dtype for name in names))
        dtype = arguments["dtype"]
        self.result_dtype = input_dtype if dtype is None else xp.parse_dtype(dtype)
        self.working_dtype = xp.get_working_dtype(input_dtype, self.result_dtype)
        matrices = [arguments[name] for layer in self._layers for name in (layer.x, layer.w)]
        self._product_dtype = xp.get_product_dtype(
            self.working_dtype, *(matrix.dtype for matrix in matrices)
        )

    def run(
        self, compute_rows: RowFunction, per_row_names: Sequence[str], scale: Array | float = 1.0
    ) -> tuple[list[Array], list[Array]]:
        """Return the per-row outputs in the working dtype, and the gradients that `wrt` names.

        Both are multiplied by `scale`: a scalar, or one number for each row.
        """
        xp, arguments = self.xp, self.arguments
        per_row = self._flatten_rows(per_row_names, scale)
        weights = [
            xp.cast_weights(arguments[layer.w], self._product_dtype) for layer in self._layers
        ]
        class_count, feature_count = arguments["w"].shape
        # Scaling the products saves a pass over the logits' gradient, and keeps float16 in range.
        is_narrow = self._product_dtype != self.working_dtype
        scales_products = "scale" not in per_row and (
            is_narrow or (xp.can_overwrite and class_count > feature_count)
        )
        is_unscaled = type(scale) is float and scale == 1

        def cast_gradient(gradient: Array, name: str) -> Array:
            if scales_products and not is_unscaled:
                return xp.scale_and_cast(gradient, scale, arguments[name].dtype)
            return xp.astype(gradient, arguments[name].dtype)

        def compute_block(*blocks: Array) -> tuple[list[Array], list[Array]]:
            rows = {**arguments, "scale": scale, **dict(zip(per_row, blocks, strict=True))}
            is_kept = self._find_kept_rows(rows)

            def mask_ignored_rows(array: Array) -> Array:
                """Needed before and after the products, where 0 times inf or NaN would give NaN."""
                return array if is_kept is None else xp.where(is_kept[:, None], array, 0)

            features = [
                mask_ignored_rows(xp.astype(rows[layer.x], self._product_dtype))
                for layer in self._layers
            ]
            logits = [*map(self._compute_logits, self._layers, features, weights, strict=True)]
            outputs, gradients = compute_rows(logits, self._choose_outs(logits, features), rows)
            outputs, sums = [output * rows["scale"] for output in outputs], []
            for index, gradient in zip(self._differentiated, gradients, strict=True):
                layer = self._layers[index]
                if not (scales_products or is_unscaled):
                    factor = rows["scale"][:, None] if "scale" in per_row else scale
                    gradient = xp.multiply_by(gradient, factor)
                if layer.x in self._wrt:
                    dx = cast_gradient(xp.matmul(gradient, weights[index]), layer.x)
                    outputs.append(mask_ignored_rows(dx))
                if layer.w in self._wrt:
                    sums.append(xp.defer_matmul(gradient.T, features[index]))
                if layer.bias in self._wrt:
                    sums.append(gradient.sum(0, dtype=self.working_dtype))
            return outputs, sums

        outputs, sums = xp.map_row_blocks(
            compute_block, [*per_row.values()], self._get_max_rows(), self._find_kept_rows(per_row)
        )
        gradients = {}
        for layer in reversed(self._layers):
            if layer.x in self._wrt:
                gradients[layer.x] = outputs.pop().reshape(arguments[layer.x].shape)
            for name in (layer.bias, layer.w):
                if name in self._wrt:
                    gradients[name] = cast_gradient(sums.pop(), name)
        outputs = [output.reshape(self.batch_shape) for output in outputs]
        return outputs, [gradients[name] for name in self._wrt]

    def _flatten_rows(self, names: Sequence[str], scale: Array | float) -> dict[str, Array]:
        """Return what is cut into blocks. All blocks share a scalar scale or temperature."""
        xp, arguments, row_count = self.xp, self.arguments, prod(self.batch_shape)
        per_row = {
            layer.x: arguments[layer.x].reshape(row_count, arguments[layer.x].shape[-1])
            for layer in self._layers
        }
        for name in names:
            if arguments[name] is not None:
                per_row[name] = arguments[name].reshape(row_count)
        if getattr(scale, "ndim", 0):
            per_row["scale"] = xp.reshape(scale, (row_count,))
        if getattr(arguments["temperature"], "ndim", 0):
            temperatures = xp.broadcast_to(arguments["temperature"], (*self.batch_shape, 1))
            per_row["temperature"] = temperatures.reshape(row_count, 1)
        return per_row

    def _find_kept_rows(self, rows: Mapping[str, Array]) -> Array | None:
        return find_kept_rows(self.xp, rows.get("target"), self.arguments.get("ignore_index"))

    def _get_max_rows(self) -> int | None:
        row_count, (class_count, feature_count) = prod(self.batch_shape), self.arguments["w"].shape
        if not all(isinstance(size, int) for size in (row_count, class_count, feature_count)):
            return None  # symbolic
        buffer_count = len(self._layers) + max(0, len(self._differentiated) - 1)
        itemsize = 8 if self.working_dtype == self.xp.float64 else 4
        max_rows = get_block_rows(self.xp, class_count * buffer_count, feature_count, itemsize)
        return max(max_rows, self.xp.get_min_block_rows(row_count))

    def _compute_logits(self, layer: LayerNames, features: Array, w: Array) -> Array:
        xp, bias = self.xp, self.arguments[layer.bias]
        logits = xp.matmul(features, w.T)
        return logits if bias is None else xp.add_to(logits, xp.astype(bias, self.working_dtype))

    def _choose_outs(
        self, logits: Sequence[Array], features: Sequence[Array]
    ) -> dict[int, Array | None]:
        """Only the last gradient may overwrite its logits, which the others depend on."""
        xp, indices = self.xp, self._differentiated
        if self._product_dtype != self.working_dtype:
            return {
                index: xp.make_buffer(logits[index].shape, features[index]) for index in indices
            }
        return {
            index: logits[index] if xp.can_overwrite and index == indices[-1] else None
            for index in indices
        }
