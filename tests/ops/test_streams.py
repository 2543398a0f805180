"""Streams, graphs, threads and devices."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import warpsmith as ws
from support import Example, assert_close, each_op, each_op_of_any_shape, gradients, run_python

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("native")]


@each_op
def test_runs_on_the_current_stream_without_waiting(spec):
    example = Example(spec, "cuda")
    expected = example.reference(*example.inputs)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        late = [torch.zeros_like(x) for x in example.inputs]
        example.ours(*late)  # loading a kernel may synchronise
        torch.cuda.synchronize()
        torch.cuda._sleep(10**9)
        for target, source in zip(late, example.inputs, strict=True):
            target.copy_(source)
        found = example.ours(*late)
        assert not stream.query()
    stream.synchronize()
    assert_close(found, expected)


@each_op
def test_a_replayed_graph_sees_new_inputs(spec):
    example = Example(spec, "cuda")

    def step(function):
        leaves = [x.detach().requires_grad_(spec.differentiable) for x in example.inputs]
        output = function(*leaves)
        return output.detach(), gradients(output, leaves) if spec.differentiable else ()

    step(example.ours)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(example.ours)
    for x in example.inputs:
        x.normal_(std=spec.input_scale / 3)
    graph.replay()
    assert_close(captured, step(example.reference))


@pytest.mark.parametrize("shape", [(8, 256), (512, 4099), (4, 200_000)])
def test_chained_kernels_wait_for_each_other(shape):
    """Each starts before the last has ended, and reuses memory that it has only just freed."""

    def chain(x, wait):
        for _ in range(20):
            for step in (
                ws.silu,
                ws.transpose,
                ws.log_softmax,
                lambda x: ws.add(x, ws.mean(x), alpha=-1),
            ):
                x = step(x)
                wait()
        return x

    x = torch.randn(shape, device="cuda")
    expected = chain(x, torch.cuda.synchronize)
    torch.cuda._sleep(10**8)
    assert torch.equal(chain(x, lambda: None), expected)


def test_threads_with_streams_of_their_own():
    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()), ws.backend("native"):
            x = torch.full((64, 20_000 + 8000 * seed), float(seed), device="cuda")
            totals = [ws.sum(ws.add(ws.softmax(x), x)) / x.numel() for _ in range(50)]
            return torch.stack(totals).round().unique().tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[0], [1], [2], [3]]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_op
def test_a_gpu_that_is_not_the_current_one(spec):
    example = Example(spec, "cuda:1")
    example.assert_matches(lambda function: function(*example.inputs))
    assert torch.cuda.current_device() == 0


@each_op_of_any_shape
def test_workspaces_are_small(spec):
    example = Example(spec, "cuda", torch.bfloat16)
    inputs = [
        torch.randn(2048, 4100, dtype=torch.bfloat16, device="cuda")[:, 1:] for _ in example.inputs
    ]
    torch.cuda.reset_peak_memory_stats()
    output = example.ours(*inputs)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2**20
    assert output.numel() > 0


def test_atomic_sums_refuse_deterministic_mode():
    x = torch.ones(1000, device="cuda")
    torch.use_deterministic_algorithms(True)
    try:
        assert ws.sum(x) == 1000
        with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
            ws.sum(x, variant="atomic")
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_child_forked_after_import_can_use_the_gpu():
    script = """
        import os, torch, warpsmith as ws
        if os.fork() == 0:
            with ws.backend("native"):
                print(ws.sum(torch.ones(5, device="cuda")).item(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(script).stdout.strip() == "5.0"


def test_a_small_share_of_the_gpu_gets_no_cluster_that_it_cannot_hold():
    run_python("""
        import torch
        import warpsmith as ws

        rows = torch.randn(4, 2**18, device="cuda")
        share = torch.cuda.green_contexts.GreenContext.create(num_sms=8, device_id=0)
        share.set_context()
        with ws.backend("native"):
            torch.testing.assert_close(ws.softmax(rows, -1), rows.softmax(-1))
    """)
