"""Three networks on synthetic data, each written once for both PyTorch and JAX."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import jax
    import torch

type Array = torch.Tensor | jax.Array
type Layers = Sequence[tuple[Array, Array]]
"""For each linear layer, its weights of shape (inputs, outputs), and its biases."""


class FrameworkOps(NamedTuple):
    """The operations that a network needs from its framework. impls can replace the last two."""

    linear: Callable[[Array, Array, Array], Array]
    relu: Callable[[Array], Array]
    layer_norm: Callable[[Array], Array]
    attention: Callable[[Array, Array, Array], Array]
    """Causal attention on queries, keys and values of shape (batch, heads, tokens, width)."""
    cross_entropy: Callable[[Array, Array], Array]


class Model(NamedTuple):
    compute_logits: Callable[[FrameworkOps, Layers, Array], Array]
    input_shape: tuple[int, ...]
    layer_shapes: Sequence[tuple[int, int]]
    has_attention: bool = False

    def make_batch(self) -> tuple[np.ndarray, np.ndarray]:
        """Return inputs and labels."""
        rng = np.random.default_rng(0)
        x = rng.standard_normal(self.input_shape, np.float32)
        return x, rng.integers(self.layer_shapes[-1][1], size=x.size // x.shape[-1])

    def initialize_layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        normal = partial(np.random.default_rng(1).standard_normal, dtype=np.float32)
        return [(normal((m, n)) / m**0.5, np.zeros(n, np.float32)) for m, n in self.layer_shapes]

    def compute_loss(self, ops: FrameworkOps, layers: Layers, x: Array, labels: Array) -> Array:
        return ops.cross_entropy(self.compute_logits(ops, layers, x), labels)


def make_attention(
    masked_softmax: Callable[[Array, Array], Array], make_causal_mask: Callable[[int], Array]
) -> Callable[[Array, Array, Array], Array]:
    """`masked_softmax` takes the scores, and a mask that is True where attention is allowed."""

    def compute_attention(queries: Array, keys: Array, values: Array) -> Array:
        token_count, width = queries.shape[-2:]
        scores = (queries * width**-0.5) @ keys.mT
        return masked_softmax(scores, make_causal_mask(token_count)) @ values

    return compute_attention


def _apply_mlp(ops: FrameworkOps, layers: Layers, x: Array) -> Array:
    for layer in layers[:-1]:
        x = ops.relu(ops.linear(x, *layer))
    return ops.linear(x, *layers[-1])


def _apply_decoder(head_count: int, ops: FrameworkOps, layers: Layers, x: Array) -> Array:
    batch_size, token_count, width = x.shape
    x = x.reshape(-1, width)
    for start in range(0, len(layers) - 1, 6):
        query, key, value, output, *feed_forward = layers[start : start + 6]
        normalized = ops.layer_norm(x)
        projections = [
            ops.linear(normalized, *layer)
            .reshape(batch_size, token_count, head_count, -1)
            .swapaxes(1, 2)
            for layer in (query, key, value)
        ]
        x = x + ops.linear(ops.attention(*projections).swapaxes(1, 2).reshape(-1, width), *output)
        x = x + _apply_mlp(ops, feed_forward, ops.layer_norm(x))
    return ops.linear(ops.layer_norm(x), *layers[-1])


def make_mlp(batch_size: int, *widths: int) -> Model:
    return Model(_apply_mlp, (batch_size, widths[0]), list(pairwise(widths)))


def make_decoder(
    input_shape: tuple[int, int, int], head_count: int, block_count: int, class_count: int
) -> Model:
    """Return a causal transformer on embedded tokens of shape (batch, tokens, width)."""
    width = input_shape[-1]
    block = [*[(width, width)] * 4, (width, 4 * width), (4 * width, width)]
    layer_shapes = [*block * block_count, (width, class_count)]
    return Model(partial(_apply_decoder, head_count), input_shape, layer_shapes, has_attention=True)


MODELS = {
    "attention": make_decoder((8, 256, 128), head_count=4, block_count=2, class_count=256),
    "vocabulary": make_mlp(512, 256, 256, 50257),
    "mlp": make_mlp(128, 784, 256, 10),
}
