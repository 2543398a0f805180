import threading

import pytest

import warpsmith as ws
from warpsmith.pipeline import _pipeline, _schedule


@pytest.fixture(params=["threads", pytest.param("cuda", marks=pytest.mark.gpu)])
def threaded(request, monkeypatch):
    """Makes pipelines with threads: on a GPU, or on the CPU in place of the plain loop."""
    if request.param == "cuda":
        return ws.Pipeline
    monkeypatch.setattr(
        _pipeline,
        "plain_loop",
        lambda source, lane, stats: _schedule.Schedule(source, [lane], 3, False, stats),
    )
    return lambda fn, **options: ws.Pipeline(fn, devices="cpu", **options)


@pytest.fixture
def make(any_device):
    return lambda fn, **options: ws.Pipeline(fn, **{"devices": any_device, **options})


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert [t.name for t in threading.enumerate() if t.name.startswith("warpsmith")] == []
