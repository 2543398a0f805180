"""Graphs that share a pool."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import warpsmith as ws
from warpsmith._capture import GraphPool


def test_each_thread_runs_new_work_once_before_it_is_captured():
    pool = GraphPool()
    assert [pool.is_warm("a"), pool.is_warm("b"), pool.is_warm("a")] == [False, False, True]
    with ThreadPoolExecutor(1) as other:
        assert list(other.map(pool.is_warm, "aa")) == [False, True]


@pytest.mark.gpu
def test_a_failure_ends_the_capture_and_keeps_its_own_error():
    pool, x = GraphPool(), torch.ones(3, device="cuda")
    with pytest.raises(KeyError):
        pool.capture(lambda: {}[(x + 1).shape])
    graph, result = pool.capture(lambda: x * 2)
    graph.replay()
    assert result.tolist() == [2, 2, 2]


@pytest.mark.gpu
def test_a_pipeline_may_move_to_a_thread_that_has_not_used_cublas():
    pipe = ws.Pipeline(torch.nn.Linear(512, 512).cuda(), cuda_graph=True)
    batch = torch.randn(64, 512)
    (expected,) = pipe([batch])
    with ThreadPoolExecutor(1) as other:
        found = other.submit(lambda: list(pipe([batch] * 3))).result()
    torch.testing.assert_close(found, [expected] * 3)


@pytest.mark.gpu
def test_a_replay_writes_to_no_workspace_that_cublas_has_given_back():
    weight = torch.randn(65536, 64, device="cuda").bfloat16()
    pipe = ws.Pipeline(lambda x: x @ weight, cuda_graph=True)
    batches = [torch.randn(64, 65536).bfloat16()] * 3
    expected = list(pipe(batches))
    torch._C._cuda_clearCublasWorkspaces()  # as the end of any graph does in PyTorch 2.12 to 2.14
    with torch.cuda.stream(pipe._lanes[0]._computing):
        others = [torch.zeros(32 << 20, dtype=torch.uint8, device="cuda") for _ in range(4)]
    torch.testing.assert_close(list(pipe(batches)), expected)
    assert not any(other.any() for other in others)
