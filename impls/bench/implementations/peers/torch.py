"""PyTorch: eager, under `torch.compile`, or on oneDNN tensors."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from ....testing import OpInput, UnsupportedError
from ...harness.packages import import_or_skip
from ...harness.timing import Call
from ..signatures import select_function
from ..torch_binding import bind_on_tensors, to_tensor
from . import segments
from .inputs import get_input_converter

if TYPE_CHECKING:
    from torch import Tensor


def bind_case(case: OpInput, compiled: bool = False) -> Call:
    return bind_on_tensors(select_function(make_binders(case), case), case, compiled)


def bind_onednn(case: OpInput) -> Call:
    """The conversions to and from oneDNN's layout are not timed."""
    torch = import_or_skip("torch")
    if case.op != "softmax":
        raise UnsupportedError(f"has no {case.op}")
    try:
        call = partial(torch.softmax, to_tensor(case.x).to_mkldnn(), case.axis)
        call()
    except RuntimeError:  # the supported dtypes depend on the build and the processor
        raise UnsupportedError(f"has no {case.x.dtype.name} on this machine") from None
    return call


def make_binders(case: OpInput) -> dict[str, Callable[..., Call]]:
    if case.has_segments:
        return {case.function: segments.make_torch_binder(case)}
    torch, axis = import_or_skip("torch"), case.axis
    # PyTorch's cross_entropy requires the classes on axis 1.
    needs_movedim = case.x.ndim > 1 and axis not in (1, 1 - case.x.ndim)

    def bind_softmax(
        x: Tensor, where: Tensor | None = None, temperature: float | None = None
    ) -> Call:
        if where is not None:
            return lambda: torch.softmax(torch.where(where, x, -torch.inf), axis)
        if temperature is not None:
            return lambda: torch.softmax(x / temperature, axis)
        if axis is None:
            return lambda: torch.softmax(x.view(-1), 0).view_as(x)
        if isinstance(case.original_input, list):
            # Converting through NumPy is faster than torch.tensor.
            original_input, convert = case.original_input, get_input_converter(case)
            return lambda: torch.softmax(torch.from_numpy(convert(original_input)), axis)
        return partial(torch.softmax, x, axis)

    def bind_logsumexp(x: Tensor, keepdims: bool = False) -> Call:
        return partial(torch.logsumexp, x, tuple(range(x.ndim)) if axis is None else axis, keepdims)

    def bind_cross_entropy(
        x: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
    ) -> Call:
        loss = torch.nn.functional.cross_entropy
        if softcap or z_loss:  # no op combines them with another option
            return partial(compute_regularized_loss, x, target, softcap, z_loss)
        options = (weight, None, ignore_index, None, reduction, label_smoothing)
        if target.dtype == torch.int32:  # PyTorch rejects int32 labels, so the cast is timed
            return lambda: loss(x.movedim(axis, 1) if needs_movedim else x, target.long(), *options)
        if not needs_movedim:
            return partial(loss, x, target, *options)
        target = target.movedim(axis, 1) if target.ndim == x.ndim else target
        return lambda: loss(x.movedim(axis, 1), target, *options)

    def cap_logits(x: Tensor, softcap: float | None) -> Tensor:
        return x if softcap is None else softcap * torch.tanh(x / softcap)

    def gather_labels(x: Tensor, target: Tensor) -> Tensor:
        return x.gather(axis, target.unsqueeze(axis)).squeeze(axis)

    def compute_regularized_loss(
        x: Tensor, target: Tensor, softcap: float | None, z_loss: float
    ) -> Tensor:
        x = cap_logits(x, softcap)
        if not z_loss:
            return bind_cross_entropy(x, target)()
        log_total = torch.logsumexp(x, axis)
        return (log_total - gather_labels(x, target) + z_loss * log_total**2).mean()

    def log_probs(
        x: Tensor, target: Tensor, softcap: float | None, return_entropy: bool
    ) -> Tensor | tuple[Tensor, Tensor]:
        log_p = torch.log_softmax(cap_logits(x, softcap), axis)
        result = gather_labels(log_p, target)
        return (result, compute_entropy(log_p)) if return_entropy else result

    def sampling_mask(x: Tensor, top_k: int, top_p: float) -> Tensor:
        """No op has both filters."""
        if top_k:
            return x >= x.topk(min(top_k, x.shape[axis]), axis, sorted=False)[0].amin(axis, True)
        if top_p == 1:
            return x > -torch.inf
        descending = x.sort(axis, descending=True)[0]
        y = torch.softmax(descending, axis)
        return x >= torch.where(y.cumsum(axis) - y < top_p, descending, torch.inf).amin(axis, True)

    def jacobian(x: Tensor) -> Tensor:
        y = torch.softmax(x, axis).movedim(axis, -1)
        return torch.diag_embed(y).addcmul_(y.unsqueeze(-1), y.unsqueeze(-2), value=-1)

    def compute_entropy(log_p: Tensor) -> Tensor:
        return -(log_p.exp() * log_p).sum(axis)

    def kl_divergence(x: Tensor, other: Tensor) -> Tensor:
        log_p = torch.log_softmax(x, axis)
        return (log_p.exp() * (log_p - torch.log_softmax(other, axis))).sum(axis)

    return {
        "softmax": bind_softmax,
        "log_softmax": lambda x: partial(torch.log_softmax, x, axis),
        "logsumexp": bind_logsumexp,
        "jacobian": lambda x: partial(jacobian, x),
        # The kernels that autograd runs, without autograd's overhead.
        "softmax_vjp": lambda y, g: partial(torch._softmax_backward_data, g, y, axis, y.dtype),
        "log_softmax_vjp": lambda y, g: partial(
            torch._log_softmax_backward_data, g, y, axis, y.dtype
        ),
        "cross_entropy": bind_cross_entropy,
        "cross_entropy_and_grad": bind_cross_entropy,
        "entropy": lambda x: lambda: compute_entropy(torch.log_softmax(x, axis)),
        "log_probs": lambda x, target, softcap=None, return_entropy=False: partial(
            log_probs, x, target, softcap, return_entropy
        ),
        "sampling_mask": lambda x, top_k=0, top_p=1: partial(sampling_mask, x, top_k, top_p),
        "kl_divergence": lambda x, other: partial(kl_divergence, x, other),
        "top_log_probs": lambda x, k: lambda: (*torch.log_softmax(x, axis).topk(k, axis),),
    }
