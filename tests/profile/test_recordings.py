"""Real profiles: as a GPU records them now, and as an earlier one did into `recorded/`.

With WARPSMITH_TEST_RECORD set to a folder, the GPU tests leave new recordings there.
"""

import gzip
import json
import os
import re
import sys
from pathlib import Path

import pytest

from support import ROOT, program, run
from warpsmith.cli import main
from warpsmith.profile import ncu
from warpsmith.profile.counters import read_launches
from warpsmith.profile.roofline import point_of

HERE = Path(__file__).parent
PLANTED = (
    "memory bound",
    "compute bound",
    "too little parallelism",
    "waiting on global loads",
    "uncoalesced access",
    "warp divergence",
    "contended atomics",
    "register spills",
    "launch overhead",
)
DIAGNOSES = {
    **{diagnosis.replace(" ", "_"): diagnosis for diagnosis in PLANTED},
    "transpose::naive": "uncoalesced access",
    "transpose::shared": "bank conflicts",
    "transpose::padded": "memory bound",
    "reduction::atomic": "contended atomics",
    "matmul::naive": "uncoalesced access",
    "matmul::wgmma": "compute bound",
}
HOT_LINES = {"contended_atomics": "atomicAdd(y", "transpose::shared": "turned[lane][column]"}


def name_of(kernel):
    return re.search(r"warpsmith::([\w:]+)", kernel)[1]


def recorded(name):
    return gzip.decompress((HERE / "recorded" / f"{name}.gz").read_bytes()).decode()


def keep(name, text, tmp_path):
    if folder := os.environ.get("WARPSMITH_TEST_RECORD"):
        for place in (tmp_path, ROOT):
            text = text.replace(f"{place}/", "")
        Path(folder, f"{name}.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def profile(capsys, *arguments):
    assert main(["profile", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def check_counters(capsys, folder, report):
    roofline = folder / "all.png"
    options = ("--json", "-k", "warpsmith", "--top=14", "--roofline", roofline)
    kernels = json.loads(profile(capsys, *options, report))["kernels"]
    kernels = {name_of(kernel["name"]): kernel for kernel in kernels}
    found = {name: [f["diagnosis"] for f in kernels[name]["findings"]] for name in DIAGNOSES}
    assert {name: diagnoses[0] for name, diagnoses in found.items()} == DIAGNOSES
    assert "bank conflicts" not in found["transpose::padded"]
    for name, text in HOT_LINES.items():
        assert text in kernels[name]["hot_line"]["text"]
    assert roofline.read_bytes().startswith(b"\x89PNG")


def check_timeline(printed):
    ((gpu,),) = (trace["gpus"] for trace in json.loads(printed)["traces"])
    idle = {idle["cause"]: dict(idle["during"]) for idle in gpu["idle"]}
    assert gpu["steps"] == 18
    assert idle["host work"]["load a batch"] > 17 * 2000
    assert "synchronisation" in idle


@pytest.fixture
def report(tmp_path, monkeypatch):
    """A report, and in the place of ncu a program that prints what ncu printed for it."""
    raw = recorded("raw.csv")
    (tmp_path / "raw.csv").write_text(raw)
    for launch in read_launches(raw):
        if (name := name_of(launch.name)) in HOT_LINES:
            page = recorded(f"{name.replace('::', '_')}.csv")
            (tmp_path / f"{launch.place}.csv").write_text(page)
    script = f"""for word; do case $word in
        --version) echo Nsight Compute Version 1.0;;
        --page=raw) cat '{tmp_path}/raw.csv';;
        --launch-skip=*) cat '{tmp_path}'/${{word#*=}}.csv || exit 1;;
    esac; done"""
    monkeypatch.setenv("WARPSMITH_NCU", str(program(tmp_path / "ncu", script)))
    (tmp_path / "planted.ncu-rep").touch()
    return tmp_path / "planted.ncu-rep"


def test_recorded_counters(report, capsys, tmp_path):
    check_counters(capsys, tmp_path, report)
    printed = profile(capsys, "-k", "transpose::shared", report)
    assert "bank conflicts: shared memory takes 16.5 times" in printed
    assert re.search(r"through_shared\.cuh:\d+ \(\d+%\)", printed)


def test_the_recorded_roofline():
    launches = {name_of(launch.name): launch for launch in read_launches(recorded("raw.csv"))}
    product, churn = launches["matmul::wgmma"], launches["compute_bound"]
    for launch, unit, flops in (
        (product, "tensor cores", 2 * 4096**3),
        (churn, "float32", 2 * 2000 * 2**20),
    ):
        point = point_of(launch)
        assert point.unit == unit
        assert point.flops * launch.microseconds / 1e6 == pytest.approx(flops, rel=0.1)
        assert 0.7 < point.flops / point.peak_flops < 1
    assert point_of(launches["transpose::padded"]) is None


def test_a_recorded_timeline(capsys):
    trace = HERE / "recorded" / "training_step.json.gz"
    check_timeline(profile(capsys, "--json", trace))
    assert "Idle for host work" in profile(capsys, trace)


@pytest.mark.gpu
@pytest.mark.xdist_group("profiler")
def test_counters_on_a_gpu(real_ncu, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))
    options = ("-k", "warpsmith", "--top=3", "--roofline=roof.png")
    profile(capsys, *options, "--", sys.executable, HERE / "planted.py")
    report = tmp_path / "profile-1.ncu-rep"
    assert {path.name for path in tmp_path.iterdir()} == {report.name, "roof.png"}

    raw = ncu.raw_page(str(real_ncu), report)
    keep("raw.csv", raw, tmp_path)
    for launch in read_launches(raw):
        if (name := name_of(launch.name)) in HOT_LINES:
            page = ncu.source_page(str(real_ncu), report, launch)
            keep(f"{name.replace('::', '_')}.csv", page, tmp_path)
    check_counters(capsys, tmp_path, report)


@pytest.mark.gpu
@pytest.mark.xdist_group("profiler")
def test_a_timeline_on_a_gpu(tmp_path):
    command = (sys.executable, ROOT / "examples/workbench/training_step.py")
    finished = run(
        *(sys.executable, "-m", "warpsmith", "profile", "--timeline", "--json", "--", *command),
        cwd=tmp_path,
    )
    check_timeline(finished.stdout)
    trace = (tmp_path / "profile-1.json").read_text()
    assert '"warpsmith::gelu"' in trace
    keep("training_step.json", trace, tmp_path)
