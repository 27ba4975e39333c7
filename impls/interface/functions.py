"""The public functions: their signatures and documentation. Each only calls dispatch."""

from collections.abc import Collection
from functools import partial
from typing import Literal

from numpy.typing import ArrayLike

from impls import kinds
from impls.backends import NAMES, registry
from impls.core.types import Array, DType, OpFunction, unpack_results
from impls.dispatch.selection import AUTO
from impls.dispatch.table import OP_TABLES, OpTable
from impls.ops.linear import WRT

type Axis = int | tuple[int, ...] | None
type Reduction = Literal["mean", "sum", "none"]


class Backend(OpTable):
    """One implementation of the softmax family. Get one from `impls.backend(name)`.

    Shapes are given for the default axis: `(..., n)` is any number of rows of n elements.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name, kinds.select_adapter)

    def __repr__(self) -> str:
        return f"impls.backend({self.name!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return backend, (self.name,)

    def _get_entry(self, op_name: str) -> OpFunction:
        return self._entries[op_name]

    def softmax(
        self,
        x: ArrayLike,
        axis: Axis = -1,
        *,
        temperature: ArrayLike = 1.0,
        where: ArrayLike | None = None,
        dtype: DType = None,
        return_logsumexp: bool = False,
        out: Array | None = None,
    ) -> Array:
        """`exp(z) / sum(exp(z))` along `axis`, with `z = (x - max(x)) / temperature`.

        Args:
            x: Logits, `(..., n)`.
            axis: An int, a tuple of them, or None for all.
            temperature: Finite and above 0: a scalar, or `(..., 1)`.
            where: Booleans that broadcast to `x`. An element where it is False counts as `-inf`.
            dtype: Of the result, if not that of `x`.
            return_logsumexp: Whether to return `(result, logsumexp(x / temperature))`.
            out: `(..., n)`, to hold the result. It may be an input.

        Returns:
            Probabilities, `(..., n)`.

        >>> import impls
        >>> impls.softmax([1010, 1000, 990])
        array([9.99955e-01, 4.53979e-05, 2.06106e-09])
        """
        return self._get_entry("softmax")(x, axis, temperature, where, dtype, return_logsumexp, out)

    def log_softmax(
        self,
        x: ArrayLike,
        axis: Axis = -1,
        *,
        temperature: ArrayLike = 1.0,
        where: ArrayLike | None = None,
        dtype: DType = None,
        return_logsumexp: bool = False,
        out: Array | None = None,
    ) -> Array:
        """The logarithm of `softmax`, accurate however small or close to 1 a probability is.

        Args:
            x: Logits, `(..., n)`.
            axis: An int, a tuple of them, or None for all.
            temperature: Finite and above 0: a scalar, or `(..., 1)`.
            where: Booleans that broadcast to `x`. An element where it is False counts as `-inf`.
            dtype: Of the result, if not that of `x`.
            return_logsumexp: Whether to return `(result, logsumexp(x / temperature))`.
            out: `(..., n)`, to hold the result. It may be an input.

        Returns:
            Log-probabilities, `(..., n)`.

        >>> import impls
        >>> impls.log_softmax([0, -40])
        array([-4.248354e-18, -4.000000e+01])
        """
        return self._get_entry("log_softmax")(
            x, axis, temperature, where, dtype, return_logsumexp, out
        )

    def naive_softmax(self, x: ArrayLike, axis: Axis = -1) -> Array:
        """`exp(x) / sum(exp(x))` in the dtype of `x`: the baseline that overflows.

        Args:
            x: Logits, `(..., n)`.
            axis: An int, a tuple of them, or None for all.

        Returns:
            Probabilities or NaN, `(..., n)`.

        >>> import impls
        >>> impls.naive_softmax([1010, 1000, 990])
        array([nan, nan, nan])
        """
        return self._get_entry("naive_softmax")(x, axis)

    def logsumexp(
        self,
        x: ArrayLike,
        axis: Axis = -1,
        *,
        b: ArrayLike | None = None,
        where: ArrayLike | None = None,
        dtype: DType = None,
        keepdims: bool = False,
        return_sign: bool = False,
    ) -> Array:
        """`log(sum(b * exp(x)))` along `axis`, without overflow.

        Args:
            x: Logits, `(..., n)`.
            axis: An int, a tuple of them, or None for all.
            b: Factors that broadcast with `x`. A 0 masks its element.
            where: Booleans that broadcast to `x`. An element where it is False counts as `-inf`.
            dtype: Of the result, if not that of `x`.
            keepdims: Whether to return `(..., 1)`.
            return_sign: Whether to return `(log(abs(sum)), sign(sum))`. Without it, a negative
                sum gives NaN.

        Returns:
            A number for each row, `(...)`.

        >>> import impls
        >>> print(impls.logsumexp([1000, 1000]))
        1000.693147
        """
        return self._get_entry("logsumexp")(x, axis, b, where, dtype, keepdims, return_sign)

    def jacobian(
        self,
        x: ArrayLike,
        axis: int = -1,
        *,
        temperature: ArrayLike = 1.0,
        where: ArrayLike | None = None,
    ) -> Array:
        """The derivatives `dy_i/dx_j` of `y = softmax(x)`.

        Args:
            x: Logits, `(..., n)`.
            axis: An int.
            temperature: Finite and above 0: a scalar, or `(..., 1)`.
            where: Booleans that broadcast to `x`. An element where it is False counts as `-inf`.

        Returns:
            `(..., n, n)`: the other axes of `x`, then i, then j.

        >>> import impls
        >>> impls.jacobian([0, 0])
        array([[ 0.25, -0.25],
               [-0.25,  0.25]])
        """
        return self._get_entry("jacobian")(x, axis, temperature, where)

    def softmax_vjp(
        self,
        y: ArrayLike,
        g: ArrayLike,
        axis: Axis = -1,
        *,
        temperature: ArrayLike = 1.0,
        out: Array | None = None,
    ) -> Array:
        """The Jacobian times `g`, `y * (g - sum(y * g)) / temperature`, given `y = softmax(x)`.

        The Jacobian is symmetric, so this is the JVP too.

        Args:
            y: Probabilities, `(..., n)`.
            g: The gradient with respect to `y`. It broadcasts, and is ignored where `y` is 0.
            axis: An int, a tuple of them, or None for all.
            temperature: The one that gave `y`.
            out: `(..., n)`, to hold the result. It may be an input.

        Returns:
            The gradient with respect to `x`, `(..., n)`.

        >>> import impls
        >>> impls.softmax_vjp([0.5, 0.5], [1, 0])
        array([ 0.25, -0.25])
        """
        return self._get_entry("softmax_vjp")(y, g, axis, temperature, out)

    def log_softmax_vjp(
        self,
        log_y: ArrayLike,
        g: ArrayLike,
        axis: Axis = -1,
        *,
        temperature: ArrayLike = 1.0,
        out: Array | None = None,
    ) -> Array:
        """`(g - exp(log_y) * sum(g)) / temperature`, given `log_y = log_softmax(x)`.

        Args:
            log_y: Log-probabilities, `(..., n)`.
            g: The gradient with respect to `log_y`. It broadcasts, and is ignored at `-inf`.
            axis: An int, a tuple of them, or None for all.
            temperature: The one that gave `log_y`.
            out: `(..., n)`, to hold the result. It may be an input.

        Returns:
            The gradient with respect to `x`, `(..., n)`.

        >>> import impls
        >>> impls.log_softmax_vjp(impls.log_softmax([0, 0]), [1, 0])
        array([ 0.5, -0.5])
        """
        return self._get_entry("log_softmax_vjp")(log_y, g, axis, temperature, out)

    def cross_entropy(
        self,
        x: ArrayLike,
        target: ArrayLike,
        axis: int = -1,
        *,
        weight: ArrayLike | None = None,
        label_smoothing: float = 0.0,
        ignore_index: int | None = None,
        reduction: Reduction = "mean",
        temperature: ArrayLike = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        where: ArrayLike | None = None,
        dtype: DType = None,
    ) -> Array:
        """`-sum(weight * target * log_softmax(x))` for each row of logits, then reduced.

        Args:
            x: Logits, `(..., n)`.
            target: Integer labels, `(...)`, or probabilities, `(..., n)`.
            axis: An int.
            weight: For each class, `(n,)`.
            label_smoothing: The fraction of the target, from 0 to 1, that is spread evenly.
            ignore_index: The label of rows to skip.
            reduction: "mean" or "sum" of the rows' losses, or "none".
            temperature: Finite and above 0: a scalar, or `(..., 1)`.
            softcap: Replaces `x` with `softcap * tanh(x / softcap)`, before the temperature.
            z_loss: Adds `z_loss * logsumexp**2` to each row's loss, weighted as the row is.
            where: Booleans that broadcast to `x`. An element where it is False counts as `-inf`.
            dtype: Of the loss. By default that of `x`, and at least float32.

        Returns:
            A scalar, or `(...)` with `reduction="none"`.

        >>> import impls
        >>> print(impls.cross_entropy([[0, 1], [2, 0]], [1, 0]))
        0.220095
        """
        return self._get_entry("cross_entropy")(
            x,
            target,
            axis,
            weight,
            label_smoothing,
            ignore_index,
            reduction,
            temperature,
            softcap,
            z_loss,
            where,
            dtype,
        )

    def cross_entropy_and_grad(
        self,
        x: ArrayLike,
        target: ArrayLike,
        axis: int = -1,
        *,
        weight: ArrayLike | None = None,
        label_smoothing: float = 0.0,
        ignore_index: int | None = None,
        reduction: Reduction = "mean",
        temperature: ArrayLike = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        where: ArrayLike | None = None,
        dtype: DType = None,
        out: Array | None = None,
    ) -> tuple[Array, Array]:
        """`cross_entropy` and its gradient with respect to `x`, fused.

        Args:
            x: Logits, `(..., n)`. The arguments up to `dtype` are those of `cross_entropy`.
            out: `(..., n)`, to hold the gradient. It may be `x`.

        Returns:
            The loss, and the gradient, `(..., n)`, which keeps the dtype of `x`. With
            `reduction="none"`, it is that of the sum.

        >>> import impls
        >>> impls.cross_entropy_and_grad([0, 0], 1)
        (np.float64(0.693147), array([ 0.5, -0.5]))
        """
        return self._get_entry("cross_entropy_and_grad")(
            x,
            target,
            axis,
            weight,
            label_smoothing,
            ignore_index,
            reduction,
            temperature,
            softcap,
            z_loss,
            where,
            dtype,
            out,
        )

    def log_probs(
        self,
        x: ArrayLike,
        target: ArrayLike,
        axis: int = -1,
        *,
        temperature: ArrayLike = 1.0,
        softcap: float | None = None,
        where: ArrayLike | None = None,
        ignore_index: int | None = None,
        return_entropy: bool = False,
        dtype: DType = None,
    ) -> Array:
        """`log_softmax(x)` at each row's label, without computing the other elements.

        Args:
            x: Logits, `(..., n)`.
            target: Integer labels, `(...)`.
            axis: An int.
            temperature: Finite and above 0: a scalar, or `(..., 1)`.
            softcap: Replaces `x` with `softcap * tanh(x / softcap)`, before the temperature.
            where: Booleans that broadcast to `x`. An element where it is False counts as `-inf`.
            ignore_index: The label of rows whose results are 0.
            return_entropy: Whether to return `(log_probs, entropy)`.
            dtype: Of the results. By default that of `x`, and at least float32.

        Returns:
            A number of at most 0 for each row, `(...)`.

        >>> import impls
        >>> impls.log_probs([[1, 2, 3]], [0], temperature=2, return_entropy=True)
        (array([-1.68027]), array([1.020191]))
        """
        return self._get_entry("log_probs")(
            x, target, axis, temperature, softcap, where, ignore_index, return_entropy, dtype
        )

    def entropy(
        self,
        x: ArrayLike,
        axis: Axis = -1,
        *,
        temperature: ArrayLike = 1.0,
        where: ArrayLike | None = None,
        dtype: DType = None,
    ) -> Array:
        """`-sum(p * log(p))` in nats, with `p = softmax(x)`.

        Args:
            x: Logits, `(..., n)`.
            axis: An int, a tuple of them, or None for all.
            temperature: Finite and above 0: a scalar, or `(..., 1)`.
            where: Booleans that broadcast to `x`. An element where it is False counts as `-inf`.
            dtype: Of the result. By default that of `x`, and at least float32.

        Returns:
            A number of at least 0 for each row, `(...)`.

        >>> import impls
        >>> impls.entropy([[5, 5], [0, -40]])
        array([6.931472e-01, 1.741825e-16])
        """
        return self._get_entry("entropy")(x, axis, temperature, where, dtype)

    def kl_divergence(
        self,
        x: ArrayLike,
        other: ArrayLike,
        axis: Axis = -1,
        *,
        temperature: ArrayLike = 1.0,
        where: ArrayLike | None = None,
        dtype: DType = None,
    ) -> Array:
        """`sum(p * log(p / q))` in nats, with `p = softmax(x)` and `q = softmax(other)`.

        Args:
            x: Logits, `(..., n)`.
            other: Logits that broadcast with `x`. The temperature and the mask apply to both.
            axis: An int, a tuple of them, or None for all.
            temperature: Finite and above 0: a scalar, or `(..., 1)`.
            where: Booleans that broadcast to `x`. An element where it is False counts as `-inf`.
            dtype: Of the result. By default that of `x`, and at least float32.

        Returns:
            A number of at least 0 for each row, `(...)`.

        >>> import impls
        >>> print(impls.kl_divergence([0, 0], [0, 2**-10]))
        1.192093e-07
        """
        return self._get_entry("kl_divergence")(x, other, axis, temperature, where, dtype)

    def top_log_probs(
        self,
        x: ArrayLike,
        k: int,
        axis: int = -1,
        *,
        temperature: ArrayLike = 1.0,
        where: ArrayLike | None = None,
        dtype: DType = None,
    ) -> tuple[Array, Array]:
        """The `k` largest of `log_softmax(x)`, in descending order, and ties by index.

        Args:
            x: Logits, `(..., n)`.
            k: From 1 to n.
            axis: An int.
            temperature: Finite and above 0: a scalar, or `(..., 1)`.
            where: Booleans that broadcast to `x`. An element where it is False counts as `-inf`.
            dtype: Of the log-probabilities, if not that of `x`.

        Returns:
            The log-probabilities and their indices, each `(..., k)`.

        >>> import impls
        >>> impls.top_log_probs([1, 3, 3, 0], 2)
        (array([-0.781672, -0.781672]), array([1, 2]))
        """
        return self._get_entry("top_log_probs")(x, k, axis, temperature, where, dtype)

    def sample(
        self,
        x: ArrayLike,
        rng: object = None,
        axis: int = -1,
        *,
        temperature: ArrayLike = 1.0,
        where: ArrayLike | None = None,
        top_k: ArrayLike | None = None,
        top_p: ArrayLike | None = None,
        min_p: ArrayLike | None = None,
        num_samples: int | None = None,
        return_log_prob: bool = False,
    ) -> Array:
        """Draws an index from each row's softmax, after the filters in the order given here.

        Each filter renormalizes, and keeps any element that equals the last one kept. It is a
        scalar, or `(..., 1)`, as is the temperature.

        Args:
            x: Logits, `(..., n)`.
            rng: What `numpy.random.default_rng` takes, a `torch.Generator` for a tensor, or a key
                for a JAX array. Or a sequence with one generator or key for each row. Or the draws
                themselves: floats from 0 up to 1, in the shape of the result.
            axis: An int.
            temperature: Finite and at least 0, which gives the first maximum.
            where: Booleans that broadcast to `x`. An element where it is False is never drawn.
            top_k: Keeps this many of the largest logits, or all for 0.
            top_p: Keeps the fewest largest logits whose total probability reaches this.
            min_p: Keeps the elements with at least this fraction of the largest probability.
            num_samples: How many independent draws each row gets, on a new last axis.
            return_log_prob: Whether to return `(indices, log_probs)`, with each draw's
                log-probability under the filtered distribution.

        Returns:
            Indices, `(...)` or `(..., num_samples)`.

        >>> import impls
        >>> impls.sample([[0, 9, 9, 1]] * 5, rng=0, top_k=2)
        array([2, 1, 1, 1, 2])
        """
        results = self._get_entry("sample")(
            x, rng, axis, temperature, where, top_k, top_p, min_p, num_samples, return_log_prob
        )
        return results[::-1] if return_log_prob else results  # an op's differentiable outputs lead

    def sampling_mask(
        self,
        x: ArrayLike,
        axis: int = -1,
        *,
        temperature: ArrayLike = 1.0,
        where: ArrayLike | None = None,
        top_k: ArrayLike | None = None,
        top_p: ArrayLike | None = None,
        min_p: ArrayLike | None = None,
    ) -> Array:
        """True for the elements that `sample` can draw. As `where`, it applies the same filters.

        Args:
            x: Logits, `(..., n)`. The other arguments are those of `sample`.

        Returns:
            Booleans, `(..., n)`.

        >>> import impls
        >>> impls.sampling_mask([0, 9, 9, 1], top_k=1)
        array([False,  True,  True, False])
        """
        return self._get_entry("sampling_mask")(x, axis, temperature, where, top_k, top_p, min_p)

    def linear_cross_entropy(
        self,
        x: ArrayLike,
        w: ArrayLike,
        target: ArrayLike,
        *,
        bias: ArrayLike | None = None,
        weight: ArrayLike | None = None,
        label_smoothing: float = 0.0,
        ignore_index: int | None = None,
        reduction: Reduction = "mean",
        temperature: ArrayLike = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        dtype: DType = None,
    ) -> Array:
        """`cross_entropy(x @ w.T + bias, target)`, without ever holding all the logits.

        Args:
            x: Features, `(..., features)`.
            w: `(classes, features)`.
            target: Integer labels, `(...)`.
            bias: `(classes,)`.
            weight: For each class. It and the later options are those of `cross_entropy`.

        Returns:
            A scalar, or `(...)` with `reduction="none"`.

        >>> import impls
        >>> print(impls.linear_cross_entropy([[1, 2]], [[0, 0], [1, 0]], [1], bias=[1, 0]))
        0.693147
        """
        return self._get_entry("linear_cross_entropy")(
            x,
            w,
            target,
            bias,
            weight,
            label_smoothing,
            ignore_index,
            reduction,
            temperature,
            softcap,
            z_loss,
            dtype,
        )

    def linear_cross_entropy_and_grad(
        self,
        x: ArrayLike,
        w: ArrayLike,
        target: ArrayLike,
        *,
        bias: ArrayLike | None = None,
        weight: ArrayLike | None = None,
        label_smoothing: float = 0.0,
        ignore_index: int | None = None,
        reduction: Reduction = "mean",
        temperature: ArrayLike = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        dtype: DType = None,
        wrt: Collection[str] = ("x", "w", "bias"),
    ) -> tuple[Array, tuple[Array | None, Array | None, Array | None]]:
        """`linear_cross_entropy` and its gradients, from one pass over `x`.

        Args:
            x: Features. The arguments up to `dtype` are those of `linear_cross_entropy`.
            wrt: The names of the arguments whose gradients to return.

        Returns:
            `(loss, (dx, dw, dbias))`. A gradient has its argument's shape and dtype, or is None if
            it is not in `wrt` or there is no bias. With `reduction="none"`, it is that of the sum.

        >>> import impls
        >>> impls.linear_cross_entropy_and_grad([[1, 2]], [[0, 0], [0, 0]], [1], wrt=["w"])
        (np.float64(0.693147), (None, array([[ 0.5,  1. ], [-0.5, -1. ]]), None))
        """
        wrt = WRT.convert(wrt)
        options = (label_smoothing, ignore_index, reduction, temperature, softcap, z_loss, dtype)
        results = self._get_entry("linear_cross_entropy_and_grad")(
            x, w, target, bias, weight, *options, wrt, None
        )
        loss, *gradients = unpack_results(results)
        dx = gradients.pop(0) if "x" in wrt else None
        dw = gradients.pop(0) if "w" in wrt else None
        return loss, (dx, dw, gradients[0] if gradients else None)

    def linear_log_probs(
        self,
        x: ArrayLike,
        w: ArrayLike,
        target: ArrayLike,
        *,
        bias: ArrayLike | None = None,
        temperature: ArrayLike = 1.0,
        softcap: float | None = None,
        ignore_index: int | None = None,
        return_entropy: bool = False,
        dtype: DType = None,
    ) -> Array:
        """`log_probs(x @ w.T + bias, target)`, without ever holding all the logits.

        Args:
            x: Features, `(..., features)`.
            w: `(classes, features)`.
            target: Integer labels, `(...)`.
            bias: `(classes,)`.
            temperature: It and the later options are those of `log_probs`.

        Returns:
            A number of at most 0 for each row, `(...)`.

        >>> import impls
        >>> impls.linear_log_probs([[1, 2]], [[0, 0], [1, 0]], [1], bias=[1, 0])
        array([-0.693147])
        """
        return self._get_entry("linear_log_probs")(
            x, w, target, bias, temperature, softcap, ignore_index, return_entropy, dtype
        )

    def linear_kl_divergence(
        self,
        x: ArrayLike,
        w: ArrayLike,
        other_x: ArrayLike,
        other_w: ArrayLike,
        *,
        bias: ArrayLike | None = None,
        other_bias: ArrayLike | None = None,
        temperature: ArrayLike = 1.0,
        softcap: float | None = None,
        reduction: Reduction = "mean",
        dtype: DType = None,
    ) -> Array:
        """`kl_divergence` of two linear layers' logits, without ever holding all of them.

        In distillation, `x` and `w` are the teacher's, and the others are the student's.

        Args:
            x: Features, `(..., features)`.
            w: `(classes, features)`.
            other_x: `(..., other_features)`, for the same rows.
            other_w: `(classes, other_features)`.
            bias: `(classes,)`.
            other_bias: `(classes,)`.
            temperature: Finite and above 0: a scalar, or `(..., 1)`. It applies to both layers.
            softcap: Replaces both layers' logits with `softcap * tanh(logits / softcap)`.
            reduction: "mean" or "sum" of the rows' divergences, or "none".
            dtype: Of the result. By default the widest of the arrays', and at least float32.

        Returns:
            A scalar, or `(...)` with `reduction="none"`.

        >>> import impls
        >>> print(impls.linear_kl_divergence([[1]], [[0], [0]], [[1, 2]], [[0, 0], [1, 0]]))
        0.120115
        """
        return self._get_entry("linear_kl_divergence")(
            x, w, other_x, other_w, bias, other_bias, temperature, softcap, reduction, dtype
        )

    def segment_softmax(
        self,
        x: ArrayLike,
        segment_ids: ArrayLike,
        num_segments: int | None = None,
        axis: int = 0,
        *,
        temperature: ArrayLike = 1.0,
        dtype: DType = None,
    ) -> Array:
        """`softmax` of each group of elements that have the same id.

        Args:
            x: Logits, `(n, ...)`. Each index of the other axes has its own groups.
            segment_ids: Integers of at least 0, `(n,)`, in any order.
            num_segments: A bound above the ids. By default the largest id plus 1.
            axis: An int.
            temperature: Finite and above 0: a scalar, or `(1, ...)`.
            dtype: Of the result, if not that of `x`.

        Returns:
            Probabilities, `(n, ...)`.

        >>> import impls
        >>> impls.segment_softmax([1, 1000, 3], [0, 2, 0])
        array([0.119203, 1.      , 0.880797])
        """
        return self._get_entry("segment_softmax")(
            x, segment_ids, num_segments, axis, temperature, dtype
        )

    def segment_log_softmax(
        self,
        x: ArrayLike,
        segment_ids: ArrayLike,
        num_segments: int | None = None,
        axis: int = 0,
        *,
        temperature: ArrayLike = 1.0,
        dtype: DType = None,
    ) -> Array:
        """`log_softmax` of each group of elements that have the same id.

        Args:
            x: Logits, `(n, ...)`. The other arguments are those of `segment_softmax`.

        Returns:
            Log-probabilities, `(n, ...)`.

        >>> import impls
        >>> impls.segment_log_softmax([1, 1000, 3], [0, 2, 0])
        array([-2.126928,  0.      , -0.126928])
        """
        return self._get_entry("segment_log_softmax")(
            x, segment_ids, num_segments, axis, temperature, dtype
        )

    def segment_logsumexp(
        self,
        x: ArrayLike,
        segment_ids: ArrayLike,
        num_segments: int | None = None,
        axis: int = 0,
        *,
        dtype: DType = None,
    ) -> Array:
        """`logsumexp` of each group of elements that have the same id.

        Args:
            x: Logits, `(n, ...)`. The other arguments are those of `segment_softmax`.
            num_segments: It must be given if the ids are traced, lazy or on a device.

        Returns:
            `(num_segments, ...)`, with `-inf` for an empty segment.

        >>> import impls
        >>> impls.segment_logsumexp([1, 1000, 3], [0, 2, 0])
        array([   3.126928,        -inf, 1000.      ])
        """
        return self._get_entry("segment_logsumexp")(x, segment_ids, num_segments, axis, dtype)


_BACKENDS = {name: Backend(name) for name in (AUTO, *NAMES)}
OP_TABLES.update(_BACKENDS)
default_backend = _BACKENDS[AUTO]
"""Behind `impls.softmax` and its siblings. It selects a backend for each call."""


def backend(name: str) -> Backend:
    """Return the backend "python", "numpy", "numba", "jax" or "triton", or "auto" to select one.

    >>> import impls
    >>> impls.backend("python").softmax([0, 0])
    array([0.5, 0.5])
    """
    if name != AUTO:
        registry.load_backend(name)
    return get_backend(name)


def get_backend(name: str) -> Backend:
    """Return a backend without importing its implementation."""
    return _BACKENDS[name]


backend.__module__ = "impls"  # so that pickles hold the documented path


def _get_traceable_entry(self: Backend, op_name: str) -> OpFunction:
    from impls.kinds.torch import dynamo

    return partial(dynamo.trace_call, self.name, op_name)


# torch.compile traces these instead, which needs no import of PyTorch here. They make no call of
# their own, because after a graph break inside one, torch.compile would trace the original.
Backend._get_entry._torchdynamo_inline = _get_traceable_entry  # type: ignore[attr-defined]
backend._torchdynamo_inline = get_backend  # type: ignore[attr-defined]
