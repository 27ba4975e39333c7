"""What only a GPU can show: streams, graphs, autocast, compilation and very large tensors."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import impls
from tests.backends.triton.programs import PROGRAMS, run_with_backward
from tests.backends.triton.tensors import DEVICE, make_labels, make_logits

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="it needs a GPU")


@pytest.mark.parametrize("name", PROGRAMS)
def test_nothing_synchronizes_and_a_graph_replays_on_new_values(name):
    x, stream = make_logits(6, 300 if name == "jacobian" else 20011), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_with_backward(name, x)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # a synchronization would raise
        results = run_with_backward(name, x)
    for seed in (1, 2):
        x.copy_(make_logits(*x.shape, seed=seed))
        graph.replay()
        assert_close(results, run_with_backward(name, x), equal_nan=True)


def test_work_is_queued_on_the_current_stream():
    x, source = torch.zeros(64, 50257, device=DEVICE), make_logits(64, 50257)
    expected, stream = impls.softmax(source), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        y = impls.softmax(x.copy_(source))
    stream.synchronize()
    assert_close(y, expected)


def test_cooperative_launches_on_many_streams_finish():
    x = make_logits(256, 131072, dtype=torch.bfloat16)
    expected, results = impls.softmax(x), []
    torch.cuda.synchronize()
    for index in range(24):
        with torch.cuda.stream(torch.cuda.Stream(priority=-(index % 2))):
            results.append(impls.softmax(x))
    torch.cuda.synchronize()
    assert all(result.equal(expected) for result in results)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_gives_the_dtypes_of_pytorch(dtype):
    x, w = make_logits(8, 16), make_logits(40, 16, seed=1).requires_grad_()
    labels, narrow = make_labels(x), x.to(dtype)
    with torch.autocast("cuda", dtype):
        for name in ("softmax", "log_softmax", "logsumexp"):
            assert_close(getattr(impls, name)(narrow), getattr(torch, name)(narrow, -1))
        loss = impls.linear_cross_entropy(x, w, labels)
    assert_close(loss, F.cross_entropy(narrow.float() @ w.to(dtype).float().T, labels))
    assert torch.autograd.grad(loss, w)[0].dtype == torch.float32


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_torch_compile(mode):
    def compute_loss(x, w, labels, temperature):
        y = impls.softmax(x * 2, temperature=temperature)
        return impls.cross_entropy(x, labels) + impls.linear_cross_entropy(y, w, labels)

    compiled = torch.compile(compute_loss, fullgraph=True, mode=mode)
    for seed, temperature in enumerate((0.5, 0.7, 0.9, 1.1)):
        x, w = (make_logits(n, 24, seed=seed).requires_grad_() for n in (8, 30))
        results = []
        for function in (compute_loss, compiled):
            loss = function(x, w, make_labels(x), temperature)
            results.append([item.clone() for item in (loss, *torch.autograd.grad(loss, (x, w)))])
        assert_close(*results)


def test_arguments_on_the_host():
    x = make_logits(2, 3)
    assert_close(impls.softmax(x, temperature=torch.tensor(2.0)), (x / 2).softmax(-1))
    assert_close(impls.cross_entropy(x, [0, 1]), F.cross_entropy(x, make_labels(x)))
    with pytest.raises(TypeError, match="target is on the device cpu, but x is on cuda:0"):
        impls.cross_entropy(x, torch.tensor([0, 1]))


def test_sample_draws_on_the_device_and_marks_invalid_rows():
    x = torch.tensor([[0, 9, -math.inf], [0, math.nan, 0], [-math.inf] * 3], device=DEVICE)
    for rng in (None, torch.Generator(DEVICE), 0):
        assert impls.sample(x, rng, top_k=1).tolist() == [1, -1, -1]


@pytest.mark.parametrize("row_length", [128, 50257, 2**31 + 5])
def test_more_than_2_to_the_31_elements(row_length):
    if torch.cuda.mem_get_info()[0] < 2**34:
        pytest.skip("it needs 16 GB of free device memory")
    x = torch.zeros(2**31 // row_length + 1, row_length, dtype=torch.bfloat16, device=DEVICE)
    x[-1, -1] = 20
    labels = torch.full(x.shape[:1], row_length - 1, device=DEVICE)
    losses, gradient = impls.cross_entropy_and_grad(x, labels, reduction="none", out=x)
    others = (row_length - 1) * math.exp(-20)
    assert losses[-1].item() == pytest.approx(math.log1p(others), rel=1e-5)
    expected = [math.exp(-20) / (1 + others), -others / (1 + others)]
    assert gradient[-1, -2:].tolist() == pytest.approx(expected, rel=2**-8)
    del x, gradient
    torch.cuda.empty_cache()
