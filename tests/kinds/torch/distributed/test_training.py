"""Training steps under DDP, FSDP2 and tensor parallelism, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing import assert_close

import impls
from tests.kinds.torch.distributed.calls import (
    CALLS,
    bind_arguments,
    gather_tensor,
    make_tensors,
)
from tests.kinds.torch.distributed.ranks import RANK_COUNT, get_mesh, run_on_ranks

CLASS_COUNT, FEATURE_COUNT = 11, 8


class FusedHead(nn.Linear):
    def forward(self, x, labels):
        return impls.linear_cross_entropy(x, self.weight, labels)


class LanguageModel(nn.Module):
    def __init__(self, is_tied):
        super().__init__()
        self.embedding = nn.Embedding(CLASS_COUNT, FEATURE_COUNT)
        self.body = nn.Linear(FEATURE_COUNT, FEATURE_COUNT)
        self.lm_head = FusedHead(FEATURE_COUNT, CLASS_COUNT, bias=False)
        if is_tied:
            self.lm_head.weight = self.embedding.weight

    def forward(self, tokens, labels):
        return self.lm_head(self.body(self.embedding(tokens)), labels)


class OpModule(nn.Module):
    """Its parameters are the floating-point arguments of one call."""

    def __init__(self, call_name):
        super().__init__()
        self.op_name = call_name.partition("-")[0]
        self.arguments = bind_arguments(call_name, make_tensors() | {"scalar": 2.0})
        for name, value in self.arguments.items():
            if torch.is_tensor(value) and value.is_floating_point():
                self.register_parameter(name, nn.Parameter(value))

    def forward(self, scale):
        parameters = {name: getattr(self, name) for name in self.arguments if hasattr(self, name)}
        results = getattr(impls.backend("numpy"), self.op_name)(**self.arguments | parameters)
        loss = sum(parameter.sum() for parameter in parameters.values())  # for `sampling_mask`
        for result in torch.utils._pytree.tree_leaves(results):
            loss = loss + result.double().nan_to_num(0, 0, 0).sin().sum()
        return scale * loss


def wrap_model(model, engine):
    is_ddp = engine == "ddp"
    return nn.parallel.DistributedDataParallel(model) if is_ddp else shard_module(model)


def shard_module(module, dtype=None):
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=dtype and torch.float32)
    return fully_shard(module, mesh=get_mesh(), mp_policy=policy, reshard_after_forward=True)


def get_gradients(model):
    return [gather_tensor(parameter.grad) for parameter in model.parameters()]


def assert_steps_match(model, reference, dtype):
    """The reference computes each rank's gradient in `dtype`, and averages them in float32."""
    optimizers = [torch.optim.SGD(item.parameters(), 0.1) for item in (model, reference)]
    for _ in range(2):
        batches = torch.randint(CLASS_COUNT, (RANK_COUNT, 2, 6))
        model(*batches[dist.get_rank()]).backward()
        for batch in batches:
            values = {name: value.to(dtype) for name, value in reference.named_parameters()}
            (torch.func.functional_call(reference, values, (*batch,)) / RANK_COUNT).backward()
        assert_close(get_gradients(model), get_gradients(reference))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
@run_on_ranks
def test_every_op(engine):
    for call_name in CALLS:
        reference = OpModule(call_name)
        model = wrap_model(copy.deepcopy(reference), engine)
        model(1.0 + 2 * dist.get_rank()).backward()
        reference(2.0).backward()
        assert_close(get_gradients(model), get_gradients(reference), msg=call_name)


@pytest.mark.parametrize("is_tied", [False, True])
@run_on_ranks
def test_ddp_with_fused_loss(is_tied):
    reference = LanguageModel(is_tied)
    assert_steps_match(wrap_model(copy.deepcopy(reference), "ddp"), reference, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_tied", [False, True])
@run_on_ranks
def test_fsdp_with_fused_loss(is_tied, dtype):
    reference = LanguageModel(is_tied)
    model = copy.deepcopy(reference)
    for module in (model.body, model) if is_tied else (model.body, model.lm_head, model):
        shard_module(module, dtype)
    assert_steps_match(model, reference, dtype)


@run_on_ranks
def test_fsdp_weight_outside_forward():
    reference, x, labels = nn.Linear(4, 5, bias=False), torch.randn(6, 4), torch.arange(6) % 5
    head = shard_module(copy.deepcopy(reference))
    with pytest.raises(TypeError, match="inside the forward method of the module that owns w"):
        impls.linear_cross_entropy(x, head.weight, labels)
    local_x = DTensor.from_local(x.chunk(RANK_COUNT)[dist.get_rank()], get_mesh(), [Shard(0)])
    impls.linear_cross_entropy(local_x, head.weight, labels).backward()
    F.cross_entropy(reference(x), labels).backward()
    assert head.weight.grad.placements == head.weight.placements
    assert_close(get_gradients(head), get_gradients(reference))


@pytest.mark.parametrize("is_fused", [False, True])
@run_on_ranks
def test_column_parallel_head(is_fused):
    reference, x, labels = nn.Linear(4, 5), torch.randn(6, 4), torch.arange(6) % 5
    style = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
    head = parallelize_module(copy.deepcopy(reference), get_mesh(), style)
    if is_fused:
        replicated = DTensor.from_local(x, get_mesh(), [Replicate()])
        loss = impls.linear_cross_entropy(replicated, head.weight, labels, bias=head.bias)
    else:
        loss = impls.cross_entropy(head(x), labels)
    loss.backward()
    F.cross_entropy(reference(x), labels).backward()
    assert_close(get_gradients(head), get_gradients(reference))
