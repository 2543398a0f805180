"""`warpsmith tune`, what `auto` makes of it, and `warpsmith verify --report`."""

import getpass
import json
import sys
import time
from pathlib import Path

import pytest
import torch

import warpsmith as ws
from support import gpu_facts, run
from warpsmith._native import crossovers, loader
from warpsmith._native.crossovers import Crossovers
from warpsmith.bench.tuning import FAMILIES, Point, crossovers_of
from warpsmith.cli import main, tune, verify

ENTRY = Crossovers("A GPU", "matmul", "GEMM", "float16", True, [1e9, 1e11])


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """For what is tuned. The builds are still found where they were."""
    monkeypatch.setattr(crossovers, "_FOLDER", str(tmp_path / "tuned"))
    yield tmp_path / "tuned"
    monkeypatch.undo()
    if loader.module is not None:
        crossovers.follow(loader.module)


def test_the_lead_changes_half_way_between_sizes_with_different_winners():
    ratios = {1e6: 1.5, 1e8: 0.99, 1e10: 0.7, 1e12: 1.2}
    points = [Point("GEMM", *point) for point in reversed(ratios.items())]
    found = crossovers_of("A GPU", "matmul", "float16", [*points, Point("other", 1e6, 0.5)])
    assert found == [ENTRY, ENTRY._replace(kind="other", wins_smallest=False, flops=[])]
    assert (
        tune.described(ENTRY)
        == "warpsmith, then PyTorch from 1 GFLOP, then warpsmith from 100 GFLOP"
    )


def test_they_are_stored_by_gpu_family_and_version(own_cache, monkeypatch):
    others = [ENTRY._replace(gpu="Another"), ENTRY._replace(family="attention")]
    for entry in (ENTRY._replace(flops=[]), ENTRY, *others):
        crossovers.replace(entry.gpu, entry.family, [entry])
    assert sorted(crossovers.stored()) == sorted([ENTRY, *others])
    crossovers.replace(ENTRY.gpu, ENTRY.family, [])
    assert sorted(crossovers.stored()) == sorted(others)
    monkeypatch.setattr(torch, "__version__", "3.0.0")
    assert crossovers.stored() == []


@pytest.mark.parametrize("text", ["", "[[1]]", '[["g", "f", "k", "int8", true, []]]', "7"])
def test_a_damaged_file_is_named_and_ignored(text, own_cache):
    crossovers.replace(ENTRY.gpu, ENTRY.family, [ENTRY])
    (path,) = own_cache.iterdir()
    path.write_text(text)
    with pytest.warns(RuntimeWarning, match=f"{path.name}, which is damaged"):
        assert crossovers.stored() == []


def test_bad_uses(capsys):
    assert main(["tune", "softmax"]) == 1
    assert "wanted one of matmul, attention, convolution" in capsys.readouterr().err
    command = [sys.executable, "-m", "warpsmith", "tune"]
    assert "nothing to tune" in run(*command, code=1, CUDA_VISIBLE_DEVICES="").stderr


@pytest.mark.gpu
def test_auto_follows_the_crossovers_of_its_own_gpu(own_cache):
    def winners():
        sides = (256, 1024, 4096)
        squares = (torch.ones(n, n, device="cuda", dtype=torch.float16) for n in sides)
        return [ws.explain(ws.linear, x, x).native for x in squares]

    untuned = winners()
    crossovers.follow(loader.module, [ENTRY._replace(wins_smallest=False)])
    assert winners() == untuned
    for wins in (True, False):
        entry = ENTRY._replace(gpu=gpu_facts()["name"], wins_smallest=wins)
        crossovers.follow(loader.module, [entry])
        assert winners() == [wins, not wins, wins]


@pytest.mark.gpu
def test_tuning_stores_every_family_in_under_two_minutes(own_cache, capsys):
    start = time.monotonic()
    assert main(["tune", "--json"]) == 0
    assert time.monotonic() - start < 120
    printed = [Crossovers(**entry) for entry in json.loads(capsys.readouterr().out)["crossovers"]]
    assert sorted(printed) == sorted(crossovers.stored())
    assert {entry.family for entry in printed} == set(FAMILIES)
    assert {"fused GEMM", "masked attention in training"} <= {entry.kind for entry in printed}
    assert main(["tune", "--reset", "matmul"]) == 0
    assert {entry.family for entry in crossovers.stored()} == set(FAMILIES) - {"matmul"}


def test_the_report_has_everything_but_paths(own_cache, tmp_path, monkeypatch):
    crossovers.replace(ENTRY.gpu, ENTRY.family, [ENTRY])
    monkeypatch.setenv("CUDAHOSTCXX", "/home/Ada (work)/bin/g++")
    path = tmp_path / "report.json"
    assert main(["verify", "silu", "--report", str(path)]) == 0
    report = json.loads(text := path.read_text())
    assert report["status"]["torch"] == torch.__version__
    assert report["crossovers"] == [ENTRY._asdict()]
    assert report["results"][0]["op"] == "silu" and report["results"][0]["cases"] > 0
    for private in (str(Path.home()), f"{getpass.getuser()}/", "Ada", "work", "/usr"):
        assert private not in text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("13.0 (/opt/my tools/nvcc)", "13.0 (<path>)"),
        (r"C:\Users\Ada L\cl.exe: not found", "<path>: not found"),
        ("3 GB/s, 1 / 2 and NVIDIA H100/PCIe", "3 GB/s, 1 / 2 and NVIDIA H100/PCIe"),
    ],
)
def test_what_counts_as_a_path(text, expected):
    assert verify._without_paths(text, []) == expected


def test_a_report_with_nowhere_to_go_is_refused_before_the_checks(tmp_path, capsys):
    assert main(["verify", "--report", str(tmp_path / "missing" / "report.json")]) == 1
    assert "wanted a file in a folder that exists" in capsys.readouterr().err
