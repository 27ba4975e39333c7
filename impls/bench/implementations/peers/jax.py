"""`jax.nn` and optax, under `jax.jit`."""

from ....testing import OpInput, UnsupportedError
from ...cases.forward_backward import SOFTMAX_OP
from ...harness.packages import import_or_skip
from ...harness.timing import Call
from ..jax_binding import JaxArray, JaxFunction, bind_jitted
from ..signatures import require_options, select_function
from . import segments
from .inputs import get_input_converter


def bind_case(case: OpInput) -> Call:
    if case.has_segments:
        return bind_jitted(require_options(segments.make_jax_function(case), case), case)
    function = select_function(make_functions(case.axis), case)
    if case.original_input is None:
        return bind_jitted(function, case)
    jitted = import_or_skip("jax").jit(function)
    original_input, convert = case.original_input, get_input_converter(case)
    return lambda: jitted(convert(original_input)).block_until_ready()


def bind_custom_jvp(case: OpInput) -> Call:
    """Bind softmax with `jax.softmax_custom_jvp`, whose derivative is faster on short rows."""
    jax = import_or_skip("jax")
    if case.op != SOFTMAX_OP:
        raise UnsupportedError("differs from jax.nn only in softmax's gradient")

    def softmax(x: JaxArray) -> JaxArray:
        with jax.softmax_custom_jvp(True):
            return jax.nn.softmax(x, case.axis)

    return bind_jitted(softmax, case)


def make_functions(axis: int | None) -> dict[str, JaxFunction]:
    jax = import_or_skip("jax")
    jnp = jax.numpy

    def softmax(
        x: JaxArray, where: JaxArray | None = None, temperature: float | None = None
    ) -> JaxArray:
        return jax.nn.softmax(x if temperature is None else x / temperature, axis, where)

    def jacobian(x: JaxArray) -> JaxArray:
        y = jnp.moveaxis(jax.nn.softmax(x, axis), axis, -1)
        return y[..., None] * (jnp.eye(y.shape[-1], dtype=y.dtype) - y[..., None, :])

    def cap_logits(x: JaxArray, softcap: float | None) -> JaxArray:
        return x if softcap is None else softcap * jnp.tanh(x / softcap)

    def cross_entropy(
        x: JaxArray,
        target: JaxArray,
        weight: JaxArray | None = None,
        ignore_index: int | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
    ) -> JaxArray:
        optax, x = import_or_skip("optax"), cap_logits(x, softcap)
        if label_smoothing:
            assert axis is not None
            one_hot = jax.nn.one_hot(target, x.shape[axis], dtype=x.dtype, axis=axis)
            target = optax.smooth_labels(one_hot, label_smoothing, axis=axis)
        row_weights = None if weight is None else weight[target]
        if ignore_index is not None:
            row_weights = (target != ignore_index).astype(x.dtype)
            target = jnp.where(target == ignore_index, 0, target)
        if target.ndim == x.ndim:
            losses = optax.softmax_cross_entropy(x, target, axis)
        else:
            losses = optax.softmax_cross_entropy_with_integer_labels(x, target, axis)
        if z_loss:
            losses = losses + z_loss * jax.nn.logsumexp(x, axis) ** 2
        if reduction == "mean":
            return jnp.average(losses, weights=row_weights)
        losses = losses if row_weights is None else losses * row_weights
        return losses.sum() if reduction == "sum" else losses

    def entropy(x: JaxArray) -> JaxArray:
        log_p = jax.nn.log_softmax(x, axis)
        return -(jnp.exp(log_p) * log_p).sum(axis)

    def log_probs(
        x: JaxArray, target: JaxArray, softcap: float | None = None, return_entropy: bool = False
    ) -> JaxArray | tuple[JaxArray, JaxArray]:
        result = -cross_entropy(x, target, reduction="none", softcap=softcap)
        return (result, entropy(cap_logits(x, softcap))) if return_entropy else result

    def sampling_mask(x: JaxArray, top_k: int = 0, top_p: float = 1) -> JaxArray:
        """No op has both filters."""
        if top_k:
            largest = jax.lax.top_k(jnp.moveaxis(x, axis, -1), min(top_k, x.shape[axis or 0]))[0]
            return x >= jnp.expand_dims(largest[..., -1], axis)
        if top_p == 1:
            return x > -jnp.inf
        descending = jnp.sort(x, axis, descending=True)
        y = jax.nn.softmax(descending, axis)
        is_needed = y.cumsum(axis) - y < top_p
        return x >= jnp.where(is_needed, descending, jnp.inf).min(axis, keepdims=True)

    def kl_divergence(x: JaxArray, other: JaxArray) -> JaxArray:
        log_p = jax.nn.log_softmax(x, axis)
        return (jnp.exp(log_p) * (log_p - jax.nn.log_softmax(other, axis))).sum(axis)

    def top_log_probs(x: JaxArray, k: int) -> tuple[JaxArray, ...]:
        outputs = jax.lax.top_k(jnp.moveaxis(jax.nn.log_softmax(x, axis), axis, -1), k)
        return tuple(jnp.moveaxis(output, -1, axis) for output in outputs)

    return {
        "softmax": softmax,
        "log_softmax": lambda x: jax.nn.log_softmax(x, axis),
        "logsumexp": lambda x, b=None, keepdims=False: jax.nn.logsumexp(x, axis, b, keepdims),
        "jacobian": jacobian,
        "softmax_vjp": lambda y, g: y * (g - (y * g).sum(axis, keepdims=True)),
        "log_softmax_vjp": lambda log_y, g: g - jnp.exp(log_y) * g.sum(axis, keepdims=True),
        "cross_entropy": cross_entropy,
        "cross_entropy_and_grad": cross_entropy,
        "entropy": entropy,
        "log_probs": log_probs,
        "sampling_mask": sampling_mask,
        "kl_divergence": kl_divergence,
        "top_log_probs": top_log_probs,
    }
