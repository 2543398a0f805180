"""Pipeline's streams, graphs and memory."""

import gc
import itertools
import random

import pytest
import torch

import warpsmith as ws

pytestmark = pytest.mark.gpu

SIZE = 1 << 22


def filled(count, size=SIZE):
    return (torch.full((size,), float(n)) for n in range(count))


def slowly(x):
    torch.cuda._sleep(2_000_000)
    return x + 1


def pinned_bytes():
    return torch.cuda.host_memory_stats()["allocated_bytes.current"]


@pytest.mark.parametrize("output", ["cpu", "cuda"])
def test_a_result_is_complete_when_it_comes(output):
    for n, result in enumerate(ws.Pipeline(slowly, output=output)(filled(20))):
        assert result.device.type == output and result[-1] == n + 1


def test_a_borrowed_item_may_be_overwritten_once_its_result_has_come():
    buffers = [ws.host_empty(SIZE, torch.float32) for _ in range(5)]
    pipe = ws.Pipeline(slowly, borrow=True)
    source = (buffer.fill_(n) for n, buffer in zip(range(30), itertools.cycle(buffers)))
    assert [result[-1].item() for result in pipe(source)] == list(range(1, 31))


def test_the_stages_overlap():
    batches = [ws.host_empty(4 * SIZE, torch.float32)] * 24
    pipe = ws.Pipeline(slowly, borrow=True)

    def overlap(count):
        assert sum(1 for _ in pipe(batches[:count])) == count
        return pipe.stats().overlap

    # Other processes on the GPU can stretch one stage until the rest hardly count.
    assert any(overlap(24) > 0.2 for _ in range(30))
    assert overlap(1) < 0.05
    pipe = ws.Pipeline(lambda x: x[:1], borrow=True)
    assert len(list(pipe(batches))) == 24 and pipe.stats().upload > pipe.stats().download


def test_work_queued_by_the_caller_comes_first():
    with torch.cuda.stream(torch.cuda.Stream()):
        item, weight = torch.zeros(2, 8, device="cuda")
        torch.cuda._sleep(10**8)
        item.fill_(2)
        weight.fill_(3)
        assert next(ws.Pipeline(lambda x: x * weight)([item])).tolist() == [6] * 8


def test_a_graph_for_each_shape():
    calls = []

    def scale(item):
        calls.append(item["x"].shape)
        return {"y": item.pop("x").mul_(item["by"]), "by": item["by"]}

    items = [{"x": torch.randn(3 + n % 2, 1000), "by": 2 + n // 20} for n in range(40)]
    pipe = ws.Pipeline(scale, cuda_graph=True)
    for _ in range(2):
        for item, result in zip(items, list(pipe(items)), strict=True):
            assert torch.equal(result["y"], item["x"] * item["by"])
    assert len(calls) == 2 * 4


def test_more_shapes_than_there_are_graphs():
    items = [torch.full((1 + n // 3 % 40,), float(n)) for n in range(240)]
    results = ws.Pipeline(lambda x: x.sum(), cuda_graph=True)(items)
    assert [result.item() for result in results] == [item.sum().item() for item in items]


def test_a_graph_under_autocast():
    model, items = torch.nn.Linear(64, 64).cuda(), list(torch.randn(6, 8, 64))
    pipe = ws.Pipeline(model, cuda_graph=True)
    for enabled in (True, False, True):
        with torch.no_grad(), torch.autocast("cuda", enabled=enabled):
            torch.testing.assert_close(list(pipe(items)), [model(x.cuda()).cpu() for x in items])


def test_one_device_listed_twice():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros((), device="cuda"))

        def forward(self, x):
            # The first device is the slow one, so the second's results are ready out of turn.
            torch.cuda._sleep(4_000_000 * (self is model))
            return x[0], self.calls.add_(1)

    model = Counting()
    results = ws.Pipeline(model, devices=[0, "cuda:0"])(filled(20, 8))
    assert [(x.item(), calls.item()) for x, calls in results] == [
        (n, n // 2 + 1) for n in range(20)
    ]
    with pytest.raises(ValueError, match="`devices` is 99; wanted the CPU or one of"):
        ws.Pipeline(model, devices=[0, 99])


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_a_copied_module_follows_its_original(cuda_graph):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
    pipe, batches = ws.Pipeline(model, cuda_graph=cuda_graph), list(torch.randn(3, 2, 4))
    model.eval()
    for _ in range(2):
        model[0].weight.data.normal_()
        torch.testing.assert_close(list(pipe(batches)), [model(batch) for batch in batches])


def test_a_module_on_the_cpu_is_copied():
    model, x = torch.nn.Linear(4, 4), torch.randn(4)
    torch.testing.assert_close(next(ws.Pipeline(model)([x])), model(x))
    assert model.weight.is_cpu


def test_memory_levels_off():
    base, sizes, used = torch.ones(1 << 18), random.Random(0), []
    source = (base[: sizes.randint(1, len(base))] for _ in range(10_000))
    for n, _ in enumerate(ws.Pipeline(torch.neg)(source)):
        if n in (2_000, 9_999):
            used.append((pinned_bytes(), torch.cuda.memory_reserved()))
    assert all(late <= early + (8 << 20) for early, late in zip(*used, strict=True))


def test_collected_results_do_not_all_stay_pinned():
    results = list(ws.Pipeline(torch.neg)(filled(30)))
    assert 0 < sum(result.is_pinned() for result in results) <= 7
    assert [result[-1].item() for result in results] == [-n for n in range(30)]


def test_stopping_early_leaves_no_memory_and_no_work():
    streams = set()

    def work(x):
        streams.add(torch.cuda.current_stream())
        return slowly(x).sum()

    pipe, used = ws.Pipeline(work), []
    for size in (1, SIZE):
        gc.collect()
        for _ in pipe(filled(100, size)):
            break
        assert all(stream.query() for stream in streams)
        used.append((pinned_bytes(), torch.cuda.memory_allocated()))
    assert used[1] <= used[0] and used[1][1] == used[0][1]
