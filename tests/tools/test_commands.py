"""The command line, and the scripts that users run."""

import dataclasses
import json
import pickle
import re
import sys
import time

import pytest
import torch

import warpsmith as ws
from support import ROOT, run
from warpsmith.bench import runner
from warpsmith.bench.report import peer_tables
from warpsmith.cli import main
from warpsmith.specs import FAMILIES, SPECS

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def report_of(capsys, *arguments, code=0):
    assert main([*map(str, arguments), "--json"]) == code
    return json.loads(capsys.readouterr().out)


def test_status(capsys):
    native = ws.status()["native"]
    report = report_of(capsys, "status", "--require-native", code=int(not native))
    assert (report["native"], report["torch"]) == (native, torch.__version__)
    assert main(["status"]) == 0
    assert "host compiler" in capsys.readouterr().out


@pytest.mark.binding
def test_build_reports_what_it_built(capsys):
    assert report_of(capsys, "build")["binding"].endswith("_warpsmith_binding.so")


def test_verify_passes(capsys):
    report = report_of(capsys, "verify", "transpose")
    assert report["passed"]
    assert len(report["rows"]) == (1 + len(ws.variants("transpose")) if report["native"] else 1)


def test_verify_fails_on_a_wrong_op(capsys, monkeypatch):
    def wrong(input, *, variant=None):
        return ws.gelu(input)

    monkeypatch.setitem(SPECS, "silu", dataclasses.replace(SPECS["silu"], function=wrong))
    assert main(["verify", "silu"]) == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["verify", "sun"], "'sun' is no op or family"),
        (["bench", "matrices"], "'matrices' is not a family"),
        (["bench", "--plot", "plot.txt"], "wanted a .png, .svg or .pdf"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    assert main(arguments) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("family", ["norm", "rope", "cross_entropy", "attention"])
def test_cases_cut_down_for_the_cpu_keep_their_shapes_together(family):
    for case in (*FAMILIES[family].cases, *FAMILIES[family].sweep):
        runner.Workload(runner.shrunk(case, 2**12), "cpu").check()


def test_without_a_gpu_the_benchmark_says_so_and_times_the_reference(tmp_path):
    sizes = [
        "--reduce-n",
        "1000",
        "--elementwise-n",
        "9",
        "--softmax",
        "3",
        "5",
        "--transpose",
        "7",
        "2",
        "--gemm",
        "5",
        "6",
        "7",
    ]
    plot = tmp_path / "plot.png"
    finished = run(
        sys.executable,
        ROOT / "benchmarks/cuda_kernels.py",
        *sizes,
        "--json",
        "--plot",
        plot,
        PYTHONPATH=None,
        **NO_GPU,
    )
    assert "no GPU" in finished.stderr
    rows = json.loads(finished.stdout)["rows"]
    assert "sum 1000 float32" in [row["case"] for row in rows]
    assert [list(row["microseconds"]) for row in rows] == [["reference"]] * 7
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_one_failed_case_loses_no_other(capsys, monkeypatch):
    draw = runner.Workload._draw

    def fails_for_sums(workload):
        if workload.case.op == "sum":
            raise torch.OutOfMemoryError("no room")
        return draw(workload)

    monkeypatch.setattr(runner.Workload, "_draw", fails_for_sums)
    report = report_of(capsys, "bench", "--reduce-n", 9, "--softmax", 3, 5, "--no-compile", code=1)
    assert [row["op"] for row in report["rows"]] == ["softmax"]
    assert "no room" in report["failures"][0]["error"]


@pytest.mark.gpu
def test_the_ladder_times_every_variant(capsys, tmp_path):
    (row,) = report_of(
        capsys, "bench", "--ladder", "--reduce-n", 2**20, "--plot", tmp_path / "a.svg"
    )["rows"]
    assert list(row["microseconds"]) == [*ws.variants("sum"), "eager"]
    assert row["microseconds"]["atomic"] > row["microseconds"]["vectorized"]
    assert "shuffle" in (tmp_path / "a.svg").read_text()


@pytest.mark.gpu
def test_gemm_times_the_whole_ladder_beside_cublas(capsys):
    rows = report_of(capsys, "bench", "--gemm", 256, 136, 72)["rows"]
    steps = list(ws.variants("matmul"))
    assert list(rows[0]["microseconds"]) == [*steps[: steps.index("mma")], "eager"]
    assert [(row["flops"], row["bits"]) for row in rows] == [
        (2 * 256 * 136 * 72, bits) for bits in (32, 16)
    ]
    assert main(["bench", "--gemm", "64", "64", "64"]) == 0
    assert "TFLOP/s" in capsys.readouterr().out


@pytest.mark.gpu
def test_once_launches_each_kernel_once(capsys):
    with ws.record() as calls:
        report_of(capsys, "bench", "--ladder", "--once", "--reduce-n", 1000)
    assert [call.variant for call in calls] == list(ws.variants("sum"))


def test_the_timer_measures_the_host():
    timings = ws.bench.measure(
        {"slow": lambda: time.sleep(0.004), "fast": lambda: None},
        bytes=4000,
        clock="host",
        rounds=5,
    )
    assert timings["fast"].microseconds < 1000 < 4000 <= timings["slow"].microseconds
    assert timings["slow"].gigabytes_per_second == pytest.approx(4 / timings["slow"].microseconds)


def test_the_demo_learns_and_says_what_ran(any_device):
    on_gpu = any_device == "cuda"
    output = run(
        sys.executable, ROOT / "examples/digits.py", "--epochs", "8", **({} if on_gpu else NO_GPU)
    ).stdout
    assert min(map(float, re.findall(r"([\d.]+)%", output))) > 90 and "silu_mul" in output
    assert ("fall back" in output, "warpsmith's kernels" in output) == (not on_gpu, on_gpu)
    assert len(output.splitlines()) < 8 and "build" not in output


def test_every_case_can_be_sent_to_a_process_that_compiles():
    cases = [case for family in FAMILIES.values() for case in (*family.cases, *family.sweep)]
    assert list(map(str, pickle.loads(pickle.dumps(cases)))) == list(map(str, cases))


def test_the_demo_ends_with_an_optimised_model(any_device):
    example = ROOT / "examples/optimize_model.py"
    printed = run(sys.executable, example, **({} if any_device == "cuda" else NO_GPU)).stdout
    assert "LlamaAttention" in printed and len(printed.splitlines()) < 12
    assert ("Forward and backward, ms" in printed) == (any_device == "cuda")


@pytest.mark.parametrize(
    ("family", "peers"),
    [
        ("linear_attention", [["Eager µs", "Compiled µs"], ["Eager µs"]]),
        ("attention", [["Eager µs", "cuDNN µs", "FlashAttention-2 µs"]]),
    ],
)
def test_a_table_has_columns_for_the_peers_that_were_timed(family, peers):
    rows = json.loads((ROOT / f"benchmarks/results/{family}.json").read_text())["rows"]
    tables = peer_tables("", [row for row in rows if row["section"] == "cases"], None)
    assert [[x for x in table.header if x.endswith(" µs")] for table in tables] == peers
