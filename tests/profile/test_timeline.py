"""`warpsmith profile --timeline`. The traces that are written here are made up, not recorded."""

import gzip
import json
import os
import sys
from pathlib import Path

import pytest

from support import ROOT, run
from warpsmith.cli import main
from warpsmith.profile.timeline import read_timelines


def event(category, name, start, end, **details):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "ts": start,
        "dur": end - start,
        "args": details,
    }


def launched(at, start, end, name="k", stream=7, category="kernel"):
    return [
        event("cuda_runtime", "cudaLaunchKernel", at, at + 5, correlation=at),
        event(category, name, start, end, correlation=at, stream=stream, device=0),
    ]


FIRST = launched(0, 10, 1000)
WAIT = [
    event("cpu_op", "aten::item", 20, 1020),
    event("cuda_runtime", "cudaStreamSynchronize", 30, 1005),
]


@pytest.mark.parametrize(
    ("events", "idle"),
    [
        (launched(20, 1003, 2000), ("launches", 3, "between queued kernels")),
        (
            [*launched(970, 1000, 1002), *launched(1010, 1020, 1022)],
            ("launches", 18, "one launch after another"),
        ),
        ([*WAIT, *launched(1200, 1210, 2000)], ("synchronisation", 210, "aten::item")),
        (launched(20, 1500, 2000), ("synchronisation", 500, "a stream waits for an event")),
        (
            [*WAIT, event("user_annotation", "load", 1100, 3900), *launched(3990, 4000, 5000)],
            ("host work", 3000, "load"),
        ),
        (launched(3990, 4000, 5000), ("host work", 3000, "Python")),
        (launched(3990, 4000, 5000)[1:], ("host work", 3000, "a launch that the trace lacks")),
        (
            [*launched(20, 900, 1400, "ncclDevKernel", 9), *launched(40, 1400, 2000)],
            ("communication", 400, "ncclDevKernel"),
        ),
        (
            [event("user_annotation", "gloo:all_reduce", 900, 1900), *launched(1990, 2000, 2100)],
            ("communication", 1000, "gloo:all_reduce"),
        ),
    ],
)
def test_the_cause_of_a_gap(events, idle):
    (timeline,) = read_timelines({"traceEvents": [*FIRST, *events]})
    cause, microseconds, during = idle
    assert timeline.idle == [(cause, microseconds, 1, [(during, microseconds)])]


def test_overlap_and_a_training_loops_warm_up(tmp_path, capsys):
    events = [{"ph": "M", "name": "process_name"}]
    for begin in (0, 50_000, 51_000, 52_000, 53_000):
        events += launched(begin, begin + 100, begin + 600, "product")
        events += launched(begin + 10, begin + 400, begin + 1000, "Memcpy HtoD", 9, "gpu_memcpy")
        events.append(
            event("user_annotation", "Optimizer.step#SGD.step", begin + 900, begin + 1000)
        )
    trace = tmp_path / "trace.json.gz"
    trace.write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode()))
    assert main(["profile", "--json", str(trace)]) == 0
    (gpu,) = json.loads(capsys.readouterr().out)["traces"][0]["gpus"]
    assert [gpu[key] for key in ("steps", "span", "busy", "overlapped")] == [3, 3000, 2700, 600]
    assert gpu["streams"] == [
        {"stream": 7, "kernels": 1500, "copies": 0},
        {"stream": 9, "kernels": 0, "copies": 1800},
    ]
    assert main(["profile", str(trace)]) == 0
    assert f"stream 9 copies    |{(' ' * 8 + '█' * 12) * 3}| 3, 1.8 ms" in capsys.readouterr().out

    trace.write_bytes(trace.read_bytes()[:-20])
    assert main(["profile", str(trace)]) == 1
    assert "is not a whole trace" in capsys.readouterr().err


def test_any_damage_to_a_trace_gives_one_line(tmp_path, capsys):
    whole = (Path(__file__).parent / "recorded" / "training_step.json.gz").read_bytes()
    event = {"ph": "X", "ts": 1, "dur": 2, "name": "k", "cat": "kernel", "args": {"stream": 7}}
    odd = [
        {**event, key: value} for key in event for value in (None, [], "x", 10**400, {"stream": []})
    ]
    damaged = [whole[:place] + bytes(9) + whole[place + 9 :] for place in (3, 20, 900, 40_000)]
    damaged += [gzip.compress(json.dumps([event, each]).encode()) for each in odd]
    for number, data in enumerate([gzip.compress(b"[" * 100_000), *damaged]):
        (tmp_path / "trace.json.gz").write_bytes(data)
        code, error = main(["profile", str(tmp_path / "trace.json.gz")]), capsys.readouterr().err
        assert (code, error.count("\n")) == (1, 1) or (code == 0 and number > 4)


def test_a_training_step_with_no_gpu(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; print('the own one', file=sys.stderr)")
    (tmp_path / "profile-1.json").write_text("an earlier one")
    finished = run(
        *(sys.executable, "-m", "warpsmith", "profile", "--timeline", "--json", "--"),
        *(sys.executable, ROOT / "examples/workbench/training_step.py"),
        cwd=tmp_path,
        PYTHONPATH=os.pathsep.join([str(ROOT / "python"), str(tmp_path)]),
        CUDA_VISIBLE_DEVICES="",
    )
    assert "step 19" in finished.stderr and finished.stderr.count("the own one") >= 2
    (traced,) = json.loads(finished.stdout)["traces"]
    assert traced["trace"] == "profile-2.json"
    names = [
        e.get("name") for e in json.loads((tmp_path / traced["trace"]).read_text())["traceEvents"]
    ]
    assert names.count("load a batch") >= 20
