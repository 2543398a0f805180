"""What Pipeline promises with a GPU and without."""

import collections.abc
import dataclasses
import itertools
import os
import signal
import threading
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

import warpsmith as ws
from warpsmith._nested import signature
from warpsmith.cli import main
from warpsmith.pipeline import _staging

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Frame:
    pixels: object
    name: str


def numbers(count=None):
    return (torch.full((3,), n) for n in itertools.islice(itertools.count(), count))


def firsts(results):
    return [int(result.flatten()[0]) for result in results]


def test_results_come_in_order(threaded):
    assert firsts(threaded(lambda x: x * 2)(numbers(200))) == list(range(0, 400, 2))
    assert list(threaded(torch.neg)([])) == []


def test_any_nesting_and_other_values(make, any_device):
    marker, one = object(), torch.ones(2)
    item = {
        "pair": Pair(one, [np.ones(2, np.float32), None]),
        "frame": Frame((one, marker), "a"),
        "words": np.array(["x"]),
        "users": collections.UserDict(ids=types.SimpleNamespace(a=one)),
        "shape": one.shape,
    }

    def look(given):
        tensors = (
            *given["pair"][:1],
            given["pair"].right[0],
            given["frame"].pixels[0],
            given["users"]["ids"].a,
        )
        assert [tensor.device.type for tensor in tensors] == [any_device] * 4
        return {**given, "max": torch.stack(tensors).max(0)}

    (result,) = make(look)([item])
    assert result["frame"].pixels[1] is marker and result["words"] is item["words"]
    assert result["pair"].right[1] is None and result["shape"] == (2,)
    assert isinstance(result["users"], collections.UserDict) and result["users"]["ids"].a.is_cpu
    assert torch.equal(result["max"].values, one)
    assert isinstance(item["pair"].right[0], np.ndarray)


class Wrapper(collections.abc.MutableMapping):
    def __init__(self, inner):
        self.inner = inner

    __getitem__ = lambda self, key: self.inner[key]  # noqa: E731
    __setitem__ = lambda self, key, value: self.inner.__setitem__(key, value)  # noqa: E731
    __delitem__ = lambda self, key: self.inner.__delitem__(key)  # noqa: E731
    __iter__ = lambda self: iter(self.inner)  # noqa: E731
    __len__ = lambda self: len(self.inner)  # noqa: E731


@pytest.mark.parametrize("kind", [Wrapper, collections.ChainMap, types.MappingProxyType])
def test_a_mapping_that_wraps_a_dict_is_left_alone(kind, make):
    inner = {"x": (array := np.ones(2))}
    (result,) = make(lambda batch: batch["x"].add_(1))([kind(inner)])
    assert inner["x"] is array and (array.tolist(), result.tolist()) == ([1, 1], [2, 2])


@pytest.mark.parametrize("graphed", [False, True])
def test_a_model_of_transformers_takes_a_tokenizers_output(graphed, make):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 9}
    model = transformers.BertModel(transformers.BertConfig(**sizes)).eval()
    batch = transformers.BatchEncoding({"input_ids": torch.randint(9, (2, 5))})
    expected = model(**batch).last_hidden_state
    for result in make(model, cuda_graph=graphed)([batch] * 3):
        torch.testing.assert_close(result.last_hidden_state, expected, rtol=1e-4, atol=1e-4)


def test_any_layout(make):
    base = torch.randn(6, 5, 400, 300)
    frozen = base.numpy().copy()
    frozen.flags.writeable = False
    tensors = [
        base,
        base.contiguous(memory_format=torch.channels_last),
        base[1:, :, ::2, 3:],
        base[:1].expand(6, -1, -1, -1),
        base[0, 0, 0, 0],
        base[:0],
        base > 0,
        torch.view_as_complex(base.view(-1, 2)).conj(),
        base[0, 0].relu().to_sparse(),
        torch.nn.Parameter(base[0]),
    ]
    arrays = [frozen, frozen[..., ::-1], frozen.astype(">f4"), frozen[0, 0, 0, 0, ...]]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not writable")
        results = list(make(lambda x: x)([*tensors, *arrays]))
    expected = [*tensors, base, base.flip(-1), base, base[0, 0, 0, 0]]
    for result, wanted in zip(results, expected, strict=True):
        assert torch.equal(result.to_dense(), wanted.to_dense())
    assert results[1].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("kind", ["pageable", "pinned", "device"])
def test_an_item_may_be_overwritten_and_a_result_kept(kind, make, any_device):
    size = 1 << 22
    buffer = (
        ws.host_empty(size, torch.int32)
        if kind == "pinned"
        else torch.empty(size, dtype=torch.int32)
    )
    buffer = buffer.to(any_device if kind == "device" else "cpu")
    own = torch.empty(size, dtype=torch.int32, device=any_device)
    results = list(make(lambda x: own.copy_(x.add_(1)))(buffer.fill_(n) for n in range(16)))
    assert [result.unique().tolist() for result in results] == [[n + 1] for n in range(16)]
    assert buffer.unique().tolist() == [15]


def test_a_result_arrives_while_the_source_blocks(threaded):
    answered = threading.Semaphore(0)

    def camera():
        for item in numbers(5):
            yield item
            assert answered.acquire(timeout=20)

    for _ in threaded(torch.neg)(camera()):
        answered.release()


def test_an_endless_source_is_read_only_a_little_ahead(threaded):
    read = []
    results = threaded(torch.clone)(read.append(item) or item for item in numbers())
    for count in range(1, 20):
        next(results)
        time.sleep(0.005)
        assert len(read) <= count + 3
    results.close()
    assert len(read) > 20


@pytest.mark.parametrize("culprit", ["fn", "source"])
@pytest.mark.parametrize("plain", [False, True])
def test_an_error_comes_at_its_item(culprit, plain, threaded, monkeypatch):
    def checked(item, place="fn"):
        if place == culprit and item["n"] == 7:
            raise KeyError("seven")
        return item

    if plain:
        monkeypatch.undo()
    pipe = ws.Pipeline(checked, devices="cpu") if plain else threaded(checked)
    for _ in range(2):
        results = pipe(checked({"n": n, "x": x}, "source") for n, x in enumerate(numbers()))
        assert [next(results)["n"] for _ in range(7)] == list(range(7))
        with pytest.raises(KeyError, match="seven"):
            next(results)


def test_stopping_early_and_running_again(threaded):
    pipe = threaded(torch.clone)
    for _ in range(3):
        for result in pipe(numbers()):
            if result[0] == 4:
                break
        assert pipe.stats().items == 5
    results = pipe(numbers())
    next(results)
    with pytest.raises(RuntimeError, match="an earlier run has not ended"):
        next(pipe(numbers()))
    assert firsts([next(results)]) == [1]
    results.close()


def test_ctrl_c_while_the_source_blocks(threaded, request):
    # A process that was started in the background ignores the signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def camera():
        yield from numbers(2)
        time.sleep(0.3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.3)
        yield from numbers(100)

    results = []
    with pytest.raises(KeyboardInterrupt):
        results.extend(threaded(torch.clone)(camera()))
    assert firsts(results) == [0, 1]


def test_drop_stale_keeps_the_newest(make):
    first_taken, all_read = threading.Event(), threading.Event()

    def camera():
        yield torch.tensor([-1])
        assert first_taken.wait(20)
        buffer = torch.empty(1, dtype=torch.long)
        yield from (buffer.fill_(n) for n in range(50))
        all_read.set()

    pipe = make(torch.clone, depth=2, drop_stale=True)
    results = pipe(camera())
    next(results)
    first_taken.set()
    assert all_read.wait(20)
    assert firsts(results) == [0, 1, 49]
    assert pipe.stats().dropped == 47


def test_the_function_has_the_callers_modes(threaded):
    with torch.inference_mode():
        pipe = threaded(lambda x: (x + 1, torch.is_inference_mode_enabled()))
        assert [mode for _, mode in pipe(numbers(3))] == [True] * 3


@pytest.mark.parametrize("slow", ["source", "compute", "caller"])
def test_stats_name_the_bottleneck(slow, make):
    def stage(name, value):
        time.sleep(0.03 * (name == slow))
        return value

    pipe = make(lambda x: stage("compute", x))
    assert pipe.stats().bottleneck is None and str(pipe.stats()) == "No results yet"
    for _ in range(2):
        for result in pipe(stage("source", item) for item in numbers(8)):
            stage("caller", result)
    stats = pipe.stats()
    assert (stats["items"], stats.bottleneck) == (8, slow)
    assert 0.2 < stats[slow] < stats.seconds + 0.1
    assert f"Bottleneck: {slow}." in str(stats)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"fn": 3}, TypeError, "`fn` is 3; wanted a function"),
        ({"depth": 0}, ValueError, "`depth` is 0"),
        ({"output": "gpu"}, ValueError, "`output` is 'gpu'; wanted 'cpu' or 'cuda'"),
        ({"devices": []}, ValueError, "one or more GPUs"),
        ({"devices": ["meta"]}, ValueError, "`devices` is 'meta'"),
        ({"devices": "nonsense"}, ValueError, "`devices` is 'nonsense'"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        ws.Pipeline(**{"fn": torch.neg, **options})
    with pytest.raises(TypeError, match="`batches` is 5; wanted an iterable"):
        ws.Pipeline(torch.neg)(5)


def test_with_no_gpu_every_option_gives_a_plain_loop(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    threads = []
    source = (threads.append(threading.current_thread()) or item for item in numbers(3))
    pipe = ws.Pipeline(torch.neg, devices=[0, 1], cuda_graph=True, output="cuda", borrow=True)
    assert firsts(pipe(source)) == [0, -1, -2]
    assert set(threads) == {threading.current_thread()}
    assert main(["bench", "transfers"]) == main(["bench", "transfers", "softmax"]) == 1


def test_items_share_a_graph_only_if_nothing_but_their_tensors_differs():
    x = torch.ones(4, 4)
    assert signature({"x": x, "k": 1}) == signature({"x": x + 1, "k": 1})
    others = [(x, 1), (x, 1.0), (x, True), [x, 1], (x.T, 1), (x.half(), 1), (x[:2], 1), (x, 2)]
    assert len(set(map(signature, others))) == len(others)
    assert signature((x, object())) is signature([x.to_sparse()]) is None


@pytest.mark.parametrize("threads", [0, pytest.param(5, marks=pytest.mark.binding)])
def test_staging_copies_every_byte_and_leaves_no_thread(threads, monkeypatch):
    monkeypatch.setattr(
        _staging, *(("_threads", lambda: threads) if threads else ("_library", lambda: None))
    )
    copier = _staging.Copier()
    sources = [
        torch.randint(256, (size,), dtype=torch.uint8) for size in (0, 1, 2**20 + 1, 9_000_001)
    ]
    sources += [sources[-1][::2], sources[-1][3:]]

    def copies_rightly(_):
        pairs = [
            (torch.zeros(len(source) + 1, dtype=torch.uint8)[1:], source) for source in sources
        ]
        copier.copy(pairs)
        return all(torch.equal(*pair) for pair in pairs)

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(copies_rightly, range(20)))
        running = set(os.listdir("/proc/self/task"))
        copier.close()
        time.sleep(0.1)
        assert bool(running - set(os.listdir("/proc/self/task"))) == bool(threads)


def test_an_item_whose_attributes_are_its_keys():
    class Record(dict):
        def __getattr__(self, name):
            return self[name] if "array" in name else super().__getattribute__(name)

    (found,) = ws.Pipeline(lambda item: item["x"] + 1)([Record(x=torch.ones(2))])
    assert found.tolist() == [2, 2]
