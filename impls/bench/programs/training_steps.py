"""One training step of a network, in PyTorch and in JAX: forward, backward and an SGD update."""

from collections.abc import Callable
from functools import partial

import numpy as np

import impls

from ...testing import OpInput
from ..harness.benchmark import Benchmark
from ..harness.implementation import Implementation
from ..harness.names import ON_TENSORS, UNDER_JAX_JIT, UNDER_TORCH_COMPILE
from ..harness.packages import import_or_skip
from ..harness.results import Category
from ..harness.timing import Call
from ..implementations import jax_binding, torch_binding
from .case import ProgramCase
from .models import MODELS, Array, FrameworkOps, Layers, Model, make_attention

_LEARNING_RATE = 0.1
"""With plain SGD a wrongly scaled gradient changes the loss. Adam would normalize it away."""
_STEPS_BEFORE_CHECK = 3
_RELATIVE_TOLERANCE = 1e-5


def make_benchmark(model_name: str, framework: str) -> Benchmark:
    model = MODELS[model_name]
    if framework == "torch":
        label, implementations = "PyTorch", _make_torch_implementations(model)
    else:
        label, implementations = "JAX", _make_jax_implementations(model)
    reference = next(peer for peer in implementations if peer.category == "peer")
    case = ProgramCase(
        model_name,
        model.make_batch(),
        -1,
        compute_reference=reference.evaluate,
        relative_tolerance=_RELATIVE_TOLERANCE,
    )
    return Benchmark(case, implementations, label)


def _wrap_step(
    name: str, category: Category, bind_step: Callable[[OpInput], Call]
) -> Implementation:
    """`bind_step` returns a call that runs one step and returns the loss before its update."""

    def bind_case(case: OpInput) -> Call:
        run_step = bind_step(case)
        for _ in range(_STEPS_BEFORE_CHECK):  # so that the checked loss depends on the gradients
            run_step()
        return run_step

    return Implementation(name, category, bind_case)


def _use_impls(ops: FrameworkOps, make_causal_mask: Callable[[int], Array]) -> FrameworkOps:
    attention = make_attention(lambda x, mask: impls.softmax(x, where=mask), make_causal_mask)
    return ops._replace(attention=attention, cross_entropy=impls.cross_entropy)


def _make_torch_implementations(model: Model) -> list[Implementation]:
    torch = import_or_skip("torch")
    functional = torch.nn.functional

    def make_causal_mask(token_count: int) -> Array:
        return torch.ones(token_count, token_count, dtype=torch.bool).tril()

    def softmax(scores: Array, mask: Array) -> Array:
        # Unlike masked_fill, an additive mask adds no work to the backward pass.
        return torch.softmax(scores + torch.where(mask, 0.0, -torch.inf), -1)

    native_ops = FrameworkOps(
        linear=lambda x, weights, biases: torch.addmm(biases, x, weights),
        relu=torch.relu,
        layer_norm=lambda x: functional.layer_norm(x, x.shape[-1:]),
        attention=make_attention(softmax, make_causal_mask),
        cross_entropy=functional.cross_entropy,
    )
    variants: list[tuple[str, str, Category, FrameworkOps]] = [
        (ON_TENSORS, UNDER_TORCH_COMPILE, "backend", _use_impls(native_ops, make_causal_mask)),
        ("torch", "torch.compile", "peer", native_ops),
    ]
    if model.has_attention:
        fused_attention = partial(functional.scaled_dot_product_attention, is_causal=True)
        names = "torch, fused attention", "torch.compile, fused attention"
        variants.append((*names, "peer", native_ops._replace(attention=fused_attention)))
    return [
        _wrap_step(name, category, partial(_bind_torch_step, model, ops, name == compiled_name))
        for eager_name, compiled_name, category, ops in variants
        for name in (eager_name, compiled_name)
    ]


def _bind_torch_step(model: Model, ops: FrameworkOps, compiled: bool, case: OpInput) -> Call:
    torch, to_tensor = import_or_skip("torch"), torch_binding.to_tensor
    layers = [
        (to_tensor(weights).requires_grad_(), to_tensor(biases).requires_grad_())
        for weights, biases in model.initialize_layers()
    ]
    optimizer = torch.optim.SGD([tensor for layer in layers for tensor in layer], _LEARNING_RATE)
    x, labels = map(to_tensor, case.arguments)

    forward: torch_binding.TensorCall = partial(model.compute_loss, ops, layers, x, labels)
    if compiled:
        forward = torch_binding.compile_static(forward)

    def run_step() -> Array:
        optimizer.zero_grad()
        loss = forward()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return run_step


def _make_jax_implementations(model: Model) -> list[Implementation]:
    jax, optax = import_or_skip("jax"), import_or_skip("optax")
    make_causal_mask = partial(jax.numpy.tri, dtype=bool)

    def softmax(scores: Array, mask: Array) -> Array:
        return jax.nn.softmax(jax.numpy.where(mask, scores, -np.inf))

    def compute_fused_attention(*projections: Array) -> Array:
        token_major = [projection.swapaxes(1, 2) for projection in projections]
        return jax.nn.dot_product_attention(*token_major, is_causal=True).swapaxes(1, 2)

    def cross_entropy(logits: Array, labels: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    native_ops = FrameworkOps(
        linear=lambda x, weights, biases: x @ weights + biases,
        relu=jax.nn.relu,
        layer_norm=jax.nn.standardize,
        attention=make_attention(softmax, make_causal_mask),
        cross_entropy=cross_entropy,
    )
    variants: list[tuple[str, Category, FrameworkOps]] = [
        (UNDER_JAX_JIT, "backend", _use_impls(native_ops, make_causal_mask)),
        ("jax.nn", "peer", native_ops),
    ]
    if model.has_attention:
        fused_ops = native_ops._replace(attention=compute_fused_attention)
        variants.append(("jax.nn, dot_product_attention", "peer", fused_ops))
    return [
        _wrap_step(name, category, partial(_bind_jax_step, model, ops))
        for name, category, ops in variants
    ]


def _bind_jax_step(model: Model, ops: FrameworkOps, case: OpInput) -> Call:
    jax, device = import_or_skip("jax"), jax_binding.get_device("cpu")
    layers, batch = jax.device_put((model.initialize_layers(), case.arguments), device)

    @partial(jax.jit, donate_argnums=0)
    def update_layers(layers: Layers, x: Array, labels: Array) -> tuple[Layers, Array]:
        loss, gradients = jax.value_and_grad(partial(model.compute_loss, ops))(layers, x, labels)
        return jax.tree.map(lambda old, g: old - _LEARNING_RATE * g, layers, gradients), loss

    def run_step() -> Array:
        nonlocal layers
        layers, loss = update_layers(layers, *batch)
        return loss.block_until_ready()

    return run_step
