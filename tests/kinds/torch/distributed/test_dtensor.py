"""Ops on DTensors, against the same calls on plain tensors. Most use the numpy backend, which
compiles nothing."""

from math import inf, nan
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import impls
from impls.ops import OP_SCHEMAS, linear_blocks
from tests.kinds.torch.distributed.calls import (
    CALLS,
    assert_matches_plain,
    bind_arguments,
    compute_derivatives,
    distribute_by_dims,
    make_tensors,
)
from tests.kinds.torch.distributed.ranks import get_mesh, run_on_ranks

OPS = impls.backend("numpy")
TOLERANCES = {"rtol": 1e-11, "atol": 1e-13}
ROW_CALLS = ["softmax-masked", "log_softmax", "logsumexp", "entropy", "kl_divergence", "log_probs"]
ROW_CALLS += [name for name in CALLS if name.startswith("cross_entropy")]
LINEAR_CALLS = [name for name in CALLS if name.startswith("linear")]
SHARDINGS = pytest.mark.parametrize("dim", ["rows", "classes"])


def shard_tensor(tensor, axis):
    return distribute_tensor(tensor, get_mesh(), [Shard(axis)], src_data_rank=None)


def test_every_op_has_a_call():
    public_names = {name for name, schema in OP_SCHEMAS.items() if not schema.is_internal}
    assert {name.partition("-")[0] for name in CALLS} == public_names


@pytest.mark.parametrize("dim", ["rows", "classes", "features"])
@pytest.mark.parametrize("call_name", CALLS)
@run_on_ranks
def test_uneven_shards(call_name, dim):
    """Sharding by features replicates the arguments of the ops that have none."""
    tensors = make_tensors()
    assert_matches_plain(OPS, call_name, tensors, distribute_by_dims(tensors, [dim]), **TOLERANCES)


@SHARDINGS
@pytest.mark.parametrize("call_name", CALLS)
@run_on_ranks
def test_empty_shard(call_name, dim):
    tensors = make_tensors(row_count=1) if dim == "rows" else make_tensors(class_count=1)
    assert_matches_plain(OPS, call_name, tensors, distribute_by_dims(tensors, [dim]), **TOLERANCES)


@SHARDINGS
@pytest.mark.parametrize("call_name", ["softmax", "cross_entropy", "linear_cross_entropy"])
@run_on_ranks
def test_no_rows(call_name, dim):
    tensors = make_tensors(row_count=0)
    assert_matches_plain(OPS, call_name, tensors, distribute_by_dims(tensors, [dim]))


@pytest.mark.parametrize("shape", [(1, 2), (2, 1)])
@pytest.mark.parametrize("dims", [("rows", "classes"), ("classes", "classes"), ("rows", "rows")])
@run_on_ranks
def test_two_dimensional_mesh(shape, dims):
    tensors = make_tensors()
    distributed = distribute_by_dims(tensors, dims, get_mesh(*shape))
    for call_name in ("log_softmax", "cross_entropy-options", "linear_cross_entropy", "sample"):
        assert_matches_plain(OPS, call_name, tensors, distributed, **TOLERANCES)


@SHARDINGS
@pytest.mark.parametrize("call_name", [*ROW_CALLS, "linear_cross_entropy", "linear_log_probs"])
@run_on_ranks
def test_second_derivatives(call_name, dim):
    tensors = make_tensors()
    distributed = distribute_by_dims(tensors, [dim])
    assert_matches_plain(OPS, call_name, tensors, distributed, order=2, **TOLERANCES)


@SHARDINGS
@pytest.mark.parametrize("call_name", ["cross_entropy-options", "linear_log_probs"])
@run_on_ranks
def test_plain_tensors_count_as_replicated(call_name, dim):
    tensors = make_tensors()
    distributed = distribute_by_dims({name: tensors[name] for name in ("x", "features")}, [dim])
    assert_matches_plain(OPS, call_name, tensors, tensors | distributed, **TOLERANCES)


@SHARDINGS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@run_on_ranks
def test_default_backend(dtype, dim):
    tensors = make_tensors(dtype=dtype)
    distributed = distribute_by_dims(tensors, [dim])
    for call_name in ("softmax", "cross_entropy", "linear_cross_entropy"):
        results = assert_matches_plain(impls, call_name, tensors, distributed, order=0)
        assert results[0].dtype == (dtype if call_name == "softmax" else torch.float32)


@run_on_ranks
def test_placements():
    x, labels = torch.randn(3, 5, 7), torch.zeros(3, 7, dtype=torch.long)
    assert OPS.softmax(shard_tensor(x, 2)).placements == (Shard(2),)
    assert OPS.entropy(shard_tensor(x, 2)).placements == (Replicate(),)
    assert OPS.sampling_mask(shard_tensor(x, 2)).placements == (Replicate(),)
    assert OPS.cross_entropy(shard_tensor(x, 2), labels, 1).placements == (Replicate(),)
    for axis, expected_placement in enumerate([Shard(0), Replicate(), Shard(1)]):
        log_probs = OPS.log_probs(shard_tensor(x, axis), labels, 1)
        assert log_probs.placements == (expected_placement,)
        assert_close(log_probs.full_tensor(), OPS.log_probs(x, labels, 1))


@run_on_ranks
def test_partial_input_is_reduced():
    terms = torch.randn(2, 3, 4)
    x = DTensor.from_local(terms[dist.get_rank()], get_mesh(), [Partial()])
    assert_close(OPS.softmax(x).full_tensor(), OPS.softmax(terms.sum(0)))


@pytest.mark.parametrize("call_name", LINEAR_CALLS)
@run_on_ranks
def test_blocks_of_sharded_rows_and_classes(call_name):
    tensors = make_tensors(row_count=11)
    tensors["features"][1] = 0 if "kl" in call_name else nan  # an ignored row
    tensors["temperature"] = 2.0
    arrays = {name: tensor for name, tensor in tensors.items() if name != "temperature"}
    distributed = tensors | distribute_by_dims(arrays, ["classes"])
    distributed["features"] = shard_tensor(tensors["features"], 0)
    with mock.patch.object(linear_blocks, "MAX_LOGIT_BYTES", 400):
        assert_matches_plain(OPS, call_name, tensors, distributed, **TOLERANCES)


@pytest.mark.parametrize("call_name", [*ROW_CALLS, "softmax"])
@pytest.mark.parametrize(
    "row",
    [
        [-inf, -inf, 1, 2],
        [1, 2, -inf, -inf],
        [-inf] * 4,
        [inf, inf, 0, inf],
        [inf, 0, 1, 2],
        [0, 1, nan, 2],
        [1e300, 1e300, 1e300, -1e300],
    ],
    ids=str,
)
@run_on_ranks
def test_special_values(call_name, row):
    tensors = make_tensors(row_count=3, class_count=4)
    tensors["x"][:2] = tensors["other"][2] = torch.tensor(row, dtype=torch.float64)
    tensors["where"][:] = True
    distributed = distribute_by_dims(tensors, ["classes"])
    assert_matches_plain(OPS, call_name, tensors, distributed, **TOLERANCES)


@pytest.mark.parametrize("call_name", ["log_softmax", "entropy", "cross_entropy"])
@run_on_ranks
def test_confident_rows_keep_relative_accuracy(call_name):
    tensors = make_tensors(row_count=1, class_count=4, dtype=torch.float32)
    tensors["x"][0] = torch.tensor([1000.0, 969, 970, 968])
    tensors["where"][:], tensors["temperature"][:] = True, 1
    distributed = distribute_by_dims(tensors, ["classes"])
    rtol = (8 + 2 * 32) * torch.finfo(torch.float32).eps
    assert_matches_plain(OPS, call_name, tensors, distributed, rtol=rtol, atol=0)


@run_on_ranks
def test_small_divergence_keeps_relative_accuracy():
    x = 5 * torch.randn(8, 101)
    other = x + 1e-3 * torch.randn(8, 101)
    actual = OPS.kl_divergence(shard_tensor(x, 1), shard_tensor(other, 1)).full_tensor()
    assert_close(actual, OPS.kl_divergence(x.double(), other.double()).float(), rtol=5e-5, atol=0)
    assert not OPS.kl_divergence(shard_tensor(x, 1), x).full_tensor().any()


class TensorSizeRecorder(TorchDispatchMode):
    """Records the most elements in a local tensor that a collective, or any operator, returns."""

    max_collective_size = max_size = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented
        results = operator(*arguments, **(options or {}))
        for result in tree_leaves(results):
            if type(result) is torch.Tensor and result.is_cpu:
                self.max_size = max(self.max_size, result.numel())
                if operator.namespace in ("c10d", "_c10d_functional", "_dtensor"):
                    self.max_collective_size = max(self.max_collective_size, result.numel())
        return results


@pytest.mark.parametrize("call_name", [*ROW_CALLS, *LINEAR_CALLS])
@run_on_ranks
def test_only_per_row_data_is_exchanged(call_name):
    row_count, class_count, feature_count = 24, 200, 4
    distributed = distribute_by_dims(make_tensors(row_count, class_count), ["classes"])
    for name in ("x", "other", "features", "w", "other_features", "other_w"):
        distributed[name].requires_grad_()
    function = getattr(OPS, call_name.partition("-")[0])
    with mock.patch.object(linear_blocks, "MAX_LOGIT_BYTES", 2**15), TensorSizeRecorder() as sizes:
        result = tree_leaves(function(**bind_arguments(call_name, distributed)))[0]
        result.backward(torch.ones_like(result))
    assert 0 < sizes.max_collective_size <= row_count * feature_count
    shard_size = row_count * class_count // 2
    assert sizes.max_size <= (shard_size // 2 if call_name in LINEAR_CALLS else shard_size)


@pytest.mark.parametrize("call_name", LINEAR_CALLS)
@run_on_ranks
def test_no_logits_are_saved(call_name):
    distributed = distribute_by_dims(make_tensors(50, 200), ["classes"])
    distributed["w"].requires_grad_()
    sizes = []

    def record_size(tensor):
        sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        getattr(OPS, call_name.partition("-")[0])(**bind_arguments(call_name, distributed))
    assert 0 < sum(sizes) < 50 * 100


@pytest.mark.parametrize("call_name", ["cross_entropy_and_grad", "linear_cross_entropy_and_grad"])
@run_on_ranks
def test_gradients_in_inference_mode(call_name):
    with torch.inference_mode():
        tensors = make_tensors()
        distributed = distribute_by_dims(tensors, ["classes"])
        assert_matches_plain(OPS, call_name, tensors, distributed, order=0, **TOLERANCES)


@pytest.mark.parametrize("placement", [Replicate(), Shard(0), Shard(1)], ids=str)
@run_on_ranks
def test_sample_uses_the_draws_of_the_first_rank(placement):
    x = torch.zeros(16, 1000)
    expected = OPS.sample(x)
    torch.manual_seed(dist.get_rank())
    actual = OPS.sample(distribute_tensor(x, get_mesh(), [placement], src_data_rank=None))
    assert_close(actual.full_tensor(), expected)


@run_on_ranks
def test_sample_with_a_generator_for_each_row():
    def make_generators():
        return [torch.Generator().manual_seed(seed) for seed in range(5)]

    x = torch.zeros(5, 1000)
    actual = OPS.sample(shard_tensor(x, 0), make_generators())
    assert_close(actual.full_tensor(), OPS.sample(x, make_generators()))


@pytest.mark.parametrize("axis", [0, 1])
@run_on_ranks
def test_out(axis):
    x = torch.randn(3, 5)
    out = shard_tensor(x.clone(), axis)
    assert OPS.softmax(out, out=out) is out
    assert_close(out.full_tensor(), OPS.softmax(x))


@pytest.mark.parametrize("axis", [0, 1])
@run_on_ranks
def test_invalid_arguments_raise_on_every_rank(axis):
    x = shard_tensor(torch.tensor([[0.0, 1], [2, 3], [nan, 5]]), axis)
    with pytest.raises(ValueError, match="label 2, out of range for 2 classes"):
        OPS.cross_entropy(x, shard_tensor(torch.tensor([0, 1, 2]), 0))
    with pytest.raises(ValueError, match="temperature must be finite and above 0"):
        OPS.softmax(x, temperature=[[1], [1], [-1]])
    with pytest.raises(ValueError, match=r"target must have shape \(3,\)"):
        OPS.cross_entropy(x, [0, 1])
    with pytest.raises(ValueError, match="nothing can be drawn from row 2 of x"):
        OPS.sample(x)
    with pytest.raises(TypeError, match="out must be a DTensor, not Tensor"):
        OPS.softmax(x, out=torch.empty(3, 2))
    with pytest.raises(TypeError, match=r"w is a DTensor, but x is not.*forward method"):
        OPS.linear_cross_entropy(torch.ones(1, 2), x, [0])
    other = distribute_tensor(torch.ones(3, 2), get_mesh(1, 2), src_data_rank=None)
    with pytest.raises(ValueError, match="other is on DeviceMesh"):
        OPS.kl_divergence(x, other)


@SHARDINGS
@pytest.mark.parametrize("call_name", ["log_softmax", "cross_entropy", "linear_cross_entropy"])
@run_on_ranks
def test_compile(call_name, dim):
    tensors, op_name = make_tensors(), call_name.partition("-")[0]

    def call_op(**arguments):
        return getattr(OPS, op_name)(**arguments)

    torch.compiler.reset()
    compiled = torch.compile(call_op, backend="aot_eager", fullgraph=True)
    arguments = bind_arguments(call_name, distribute_by_dims(tensors, [dim]))
    _, actual = compute_derivatives(compiled, arguments, order=1)
    _, expected = compute_derivatives(call_op, bind_arguments(call_name, tensors), order=1)
    assert_close(actual, expected, **TOLERANCES)
