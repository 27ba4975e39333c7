"""Calls of every op, and their comparison between DTensors and plain tensors."""

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_leaves

from tests.kinds.torch.distributed.ranks import get_mesh

LOSS_OPTIONS = {"label_smoothing": 0.1, "softcap": 3.0, "z_loss": 0.01}
LABELS = {"target": "labels", "ignore_index": -100}
LAYER = {"x": "features", "w": "w", "bias": "bias"}
OTHER_LAYER = {"other_x": "other_features", "other_w": "other_w", "other_bias": "weight"}
LOGITS = {"x": "x"}
MASKED = LOGITS | {"where": "where", "temperature": "temperature"}

# A string that is a key of `make_tensors` stands for that tensor.
CALLS = {
    "softmax": LOGITS,
    "softmax-masked": MASKED | {"return_logsumexp": True},
    "softmax-all-axes": LOGITS | {"axis": None},
    "softmax-axis-0": LOGITS | {"axis": 0, "temperature": "scalar"},
    "log_softmax": MASKED | {"return_logsumexp": True},
    "log_softmax-broadcast-mask": LOGITS | {"where": "class_mask"},
    "naive_softmax": LOGITS,
    "logsumexp": LOGITS | {"where": "where", "keepdims": True},
    "logsumexp-factors": LOGITS | {"b": "other", "return_sign": True},
    "jacobian": MASKED,
    "softmax_vjp": {"y": "probabilities", "g": "other"},
    "log_softmax_vjp": {"log_y": "x", "g": "bias"},
    "entropy": MASKED,
    "kl_divergence": MASKED | {"other": "other"},
    "kl_divergence-broadcast": {"x": "bias", "other": "other"},
    "cross_entropy": LOGITS | LABELS,
    "cross_entropy-options": MASKED | LABELS | LOSS_OPTIONS | {"weight": "weight"},
    "cross_entropy-none": LOGITS | LABELS | {"reduction": "none", "label_smoothing": 1.0},
    "cross_entropy-soft": LOGITS | LOSS_OPTIONS | {"target": "probabilities", "weight": "weight"},
    "cross_entropy-soft-masked": MASKED | {"target": "probabilities", "reduction": "sum"},
    "cross_entropy_and_grad": MASKED | LABELS | {"weight": "weight"},
    "log_probs": MASKED | LABELS | {"softcap": 3.0, "return_entropy": True},
    "top_log_probs": MASKED | {"k": 1},
    "sample": MASKED | {"rng": 3, "top_p": 0.9, "num_samples": 4, "return_log_prob": True},
    "sample-axis-0": LOGITS | {"rng": 3, "axis": 0, "num_samples": 2},
    "sampling_mask": MASKED | {"top_k": 2},
    "linear_cross_entropy": LAYER | LABELS,
    "linear_cross_entropy-options": LAYER | LABELS | LOSS_OPTIONS | {"weight": "weight"},
    "linear_cross_entropy_and_grad": LAYER | LABELS | {"temperature": "temperature"},
    "linear_log_probs": LAYER | LABELS | {"temperature": "temperature", "return_entropy": True},
    "linear_kl_divergence": LAYER | OTHER_LAYER | {"softcap": 3.0, "temperature": "scalar"},
}
DIMS = {
    "x": "rows classes",
    "other": "rows classes",
    "probabilities": "rows classes",
    "where": "rows classes",
    "features": "rows features",
    "other_features": "rows other_features",
    "w": "classes features",
    "other_w": "classes other_features",
    "bias": "classes",
    "weight": "classes",
    "class_mask": "classes",
    "labels": "rows",
    "temperature": "rows one",
    "scalar": "",
}


def make_tensors(row_count=5, class_count=7, dtype=torch.float64):
    sizes = {"rows": row_count, "classes": class_count, "features": 4, "other_features": 3}
    tensors = {
        name: torch.randn([sizes.get(dim, 1) for dim in dims.split()]).to(dtype)
        for name, dims in DIMS.items()
    }
    labels = torch.arange(row_count) * 3 % class_count
    where = (tensors["where"] > -0.5).scatter(1, labels[:, None], True)
    labels[1:2] = -100
    tensors |= {name: tensors[name].abs() + 0.5 for name in ("weight", "temperature", "scalar")}
    return tensors | {
        "labels": labels,
        "where": where,
        "class_mask": torch.arange(class_count) % 3 == 0,
        "probabilities": tensors["probabilities"].abs() * where,
    }


def distribute_by_dims(tensors, sharded_dims, mesh=None):
    """Shard the tensors along one named dimension for each mesh dimension."""

    def get_placements(dims):
        return [Shard(dims.index(dim)) if dim in dims else Replicate() for dim in sharded_dims]

    return {
        name: distribute_tensor(
            tensor, mesh or get_mesh(), get_placements(DIMS[name].split()), src_data_rank=None
        )
        for name, tensor in tensors.items()
    }


def gather_tensor(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def bind_arguments(call_name, tensors):
    return {name: tensors.get(value, value) for name, value in CALLS[call_name].items()}


def compute_derivatives(function, arguments, order):
    """Return the results of a call, and for each order the gradients of a scalar function."""
    arguments = {
        name: value.detach().requires_grad_(value.is_floating_point() and order > 0)
        if torch.is_tensor(value)
        else value
        for name, value in arguments.items()
    }
    leaves = {name: item for name, item in arguments.items() if getattr(item, "requires_grad", 0)}
    results = outputs = [item for item in tree_leaves(function(**arguments)) if item is not None]
    collected = {"results": [*map(gather_tensor, results)]}
    for index in range(order):
        outputs = [item for item in outputs if item.requires_grad]
        if not outputs:
            break
        # The cotangents depend on the outputs, so that second derivatives pass through them.
        cotangents = [(item.nan_to_num(0, 0, 0).clamp(-9, 9) + 1).cos() for item in outputs]
        outputs = torch.autograd.grad(
            outputs,
            [*leaves.values()],
            cotangents,
            create_graph=index + 1 < order,
            materialize_grads=True,
        )
        collected[f"order {index + 1}"] = dict(
            zip(leaves, map(gather_tensor, outputs), strict=True)
        )
    return results, collected


def assert_matches_plain(ops, call_name, tensors, distributed, order=1, **tolerances):
    """Return the distributed results, after comparing them and their derivatives."""
    function = getattr(ops, call_name.partition("-")[0])
    if call_name == "linear_cross_entropy_and_grad" and distributed["w"].placements[-1].is_shard():
        order = 0  # its gradients are detached
    _, expected = compute_derivatives(function, bind_arguments(call_name, tensors), order)
    results, actual = compute_derivatives(function, bind_arguments(call_name, distributed), order)
    assert all(isinstance(result, DTensor) for result in results)
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
    return results
