"""Runs an op on a rank that holds a shard of the classes: its labels, blocks and reduction."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import torch
from torch.utils.checkpoint import checkpoint

from impls.core.spec import OpSpec
from impls.kinds.dtensor.formulas import ABSENT_LABEL, FORMULAS, Formula
from impls.kinds.dtensor.means import compute_mean_scale
from impls.kinds.dtensor.sharding import LocalArguments, ShardedCall
from impls.ops.linear_blocks import LAYERS, get_block_rows
from impls.ops.targets import find_kept_rows

_BUFFERS_PER_LAYER = 4
"""About how many arrays of the size of a block's logits a formula holds."""


def _get_formula(spec: OpSpec) -> Formula | None:
    return FORMULAS.get(spec.op_name.removeprefix("linear_").removesuffix("_and_grad"))


def supports(spec: OpSpec) -> bool:
    has_signs = any(operand.name in ("b", "sign") for operand in spec.inputs + spec.outputs)
    return _get_formula(spec) is not None and not has_signs


def compute_outputs(call: ShardedCall, arguments: LocalArguments) -> Sequence[torch.Tensor]:
    if call.spec.op_name.endswith("_and_grad"):
        return _append_gradients(call, partial(_compute_results, call), arguments)
    return _compute_results(call, arguments)


def _compute_results(call: ShardedCall, arguments: LocalArguments) -> list[torch.Tensor]:
    formula = _get_formula(call.spec)
    assert formula
    if any(operand.name == "labels" for operand in call.spec.inputs):
        arguments = arguments | _localize_labels(call, arguments)
    if call.schema.is_linear:
        outputs = _map_row_blocks(formula, call, arguments)
    else:
        outputs = formula(call, arguments)
    reduction = arguments.get("reduction", "none")
    if reduction == "none":
        return outputs
    total = outputs[0].sum()
    return [total * compute_mean_scale(call, arguments) if reduction == "mean" else total]


def _localize_labels(call: ShardedCall, arguments: LocalArguments) -> LocalArguments:
    """An invalid label stays out of range, so that the local op gives NaN for it."""
    is_kept = find_kept_rows(call.xp, arguments["target"], arguments["ignore_index"])
    labels, class_count = arguments["target"].long(), call.shapes.sizes["classes"]
    start, stop = call.get_class_range()
    local = torch.where((start <= labels) & (labels < stop), labels - start, ABSENT_LABEL)
    local = local.masked_fill((labels < 0) | (labels >= class_count), class_count)
    local = local if is_kept is None else local.masked_fill(~is_kept, ABSENT_LABEL)
    return {"target": local, "ignore_index": ABSENT_LABEL, "is_kept": is_kept}


def _map_row_blocks(
    formula: Formula, call: ShardedCall, arguments: LocalArguments
) -> list[torch.Tensor]:
    """The backward pass recomputes each block's logits, so that none are saved."""
    layers, dtype = [layer for layer in LAYERS if layer.x in arguments], call.working_dtype
    batch_shape, device_type = arguments["x"].shape[:-1], arguments["x"].device.type
    weights = {
        name: arguments[name].to(dtype)
        for layer in layers
        for name in (layer.w, layer.bias)
        if arguments[name] is not None
    }
    per_row = {
        name: arguments[name]
        for name in (*(layer.x for layer in layers), "target", "is_kept")
        if arguments.get(name) is not None
    }
    if getattr(arguments["temperature"], "ndim", 0):
        per_row["temperature"] = arguments["temperature"].expand(*batch_shape, 1)

    def compute_block(*blocks: torch.Tensor) -> list[torch.Tensor]:
        rows = arguments | weights | dict(zip(per_row, blocks, strict=True))
        for name, layer in zip(("x", "other"), layers, strict=False):
            features = rows[layer.x].to(dtype)
            if "is_kept" in per_row:  # a NaN in an ignored row must not reach the gradient of `w`
                features = torch.where(rows["is_kept"][:, None], features, 0)
            with torch.autocast(device_type, enabled=False):
                rows[name] = torch.nn.functional.linear(features, rows[layer.w], rows[layer.bias])
        return formula(call, rows)

    # From global sizes, since the ranks that share a row must use the same blocks.
    row_length = call.shapes.sizes["classes"] // call.shard_count * len(layers) * _BUFFERS_PER_LAYER
    block_rows = get_block_rows(call.xp, row_length, 0, dtype.itemsize)
    splits = [
        tensor.reshape(prod(batch_shape), *tensor.shape[len(batch_shape) :]).split(block_rows)
        for tensor in per_row.values()
    ]
    results = [
        checkpoint(compute_block, *blocks, use_reentrant=False, preserve_rng_state=False)
        for blocks in zip(*splits, strict=True)
    ]
    return [torch.cat(blocks).reshape(batch_shape) for blocks in zip(*results, strict=True)]


def _append_gradients(
    call: ShardedCall,
    compute_losses: Callable[[LocalArguments], list[torch.Tensor]],
    arguments: LocalArguments,
) -> list[torch.Tensor]:
    """A linear op's gradients are detached, since their graph would hold all the logits."""
    outputs = call.schema.get_outputs([*arguments.values()])
    names = [output.gradient_of for output in outputs if output.gradient_of]
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    is_recorded = torch.is_grad_enabled() and any(item.requires_grad for item in tensors.values())
    with torch.inference_mode(False), torch.enable_grad():
        for name, tensor in tensors.items():
            if not (is_recorded and tensor.requires_grad):
                tensor = tensor.clone() if tensor.is_inference() else tensor.detach()
                tensors[name] = tensor.requires_grad_(name in names)
        [losses] = compute_losses(arguments | tensors)
        gradients = names and torch.autograd.grad(
            losses.sum(),
            [tensors[name] for name in names],
            retain_graph=is_recorded,
            create_graph=is_recorded and not call.schema.is_linear,
        )
    return [losses if is_recorded else losses.detach(), *gradients]
