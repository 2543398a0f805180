"""Choosing tools and architectures, and saying what is missing."""

import re
import shutil

import pytest
import torch

import warpsmith as ws
from support import ROOT, program, run_python
from warpsmith._native import (
    architectures,
    binding,
    driver,
    sources,
    status,
    toolchain,
    tools,
)
from warpsmith._native.errors import UnavailableError

SUPPORTED = {"7.0", "7.5", "8.0", "8.6", "9.0", "10.0"}


@pytest.mark.parametrize(
    ("listed", "visible", "chosen"),
    [
        ("", [], ["7.5", "8.0", "9.0a+PTX"]),
        ("", ["8.6", "9.0"], ["8.6", "9.0a"]),
        ("", ["13.0"], ["10.0+PTX"]),
        ("8.0;9.0+PTX", ["8.6"], ["8.0", "9.0a+PTX"]),
        ("6.1 7.0 7.5", [], ["7.5"]),
        ("Ampere", [], ["8.0", "8.6+PTX"]),
    ],
)
def test_architectures(monkeypatch, listed, visible, chosen):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    monkeypatch.setattr(architectures, "visible_capabilities", lambda: visible)
    assert architectures.choose(SUPPORTED) == chosen


@pytest.mark.parametrize(("listed", "error"), [("sm_80", ValueError), ("6.1", UnavailableError)])
def test_architectures_that_cannot_be_built(monkeypatch, listed, error):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    with pytest.raises(error, match=re.escape(listed)):
        architectures.choose(SUPPORTED)


def test_which_gpus_a_build_covers():
    gpus = ["7.0", "7.5", "8.9", "9.0", "12.0"]
    assert [gpu for gpu in gpus if architectures.covers(architectures.DEFAULT, gpu)] == gpus[1:]
    assert [gpu for gpu in gpus if architectures.covers(["8.0"], gpu)] == ["8.9"]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "nvcc was not found"),
        ("echo release 11.8", "nvcc 11.8 .* is too old"),
        (
            "echo release 13.0; echo 'error: unsupported GNU version' >&2; exit 1",
            "no host compiler that it accepts",
        ),
    ],
)
def test_an_unusable_nvcc_is_explained(tmp_path, monkeypatch, script, message):
    nvcc = tmp_path / "nvcc"
    if script:
        program(nvcc, script)
    monkeypatch.setenv("CUDACXX", str(nvcc))
    with pytest.raises(UnavailableError, match=message):
        toolchain.find_cuda_compiler()


def test_jobs_are_bounded_by_memory_and_max_jobs(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(tools, "_free_bytes", lambda: 9 << 30)
    for most, jobs in (("", 4), ("3", 3), ("0", 1)):
        monkeypatch.setenv("MAX_JOBS", most)
        assert tools.job_count() == jobs


def test_hashes_follow_contents_alone(tmp_path):
    copy = shutil.copytree(sources.CSRC, tmp_path / "elsewhere", copy_function=shutil.copyfile)
    assert sources.csrc_hash(copy) == sources.csrc_hash()
    with (copy / "device" / "pack.cuh").open("a") as header:
        header.write("\n")
    assert sources.library_hash(copy) != sources.library_hash()
    assert sources.binding_hash(copy) == sources.binding_hash()
    with (copy / "core" / "dtype.h").open("a") as header:
        header.write("\n")
    assert sources.binding_hash(copy) != sources.binding_hash()


def test_the_stamp_follows_pytorch(monkeypatch):
    before = binding.stamp()
    monkeypatch.setattr(torch, "__version__", "99.0")
    assert binding.stamp() != before


def test_a_driver_that_is_too_old_is_named_with_both_versions(monkeypatch):
    monkeypatch.setattr(driver, "driver_cuda_version", lambda: "12.2")
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert "supports CUDA 12.2, too old for the kernels (CUDA 13.0)" in status._why_no_gpu("13.0")


def test_status_never_raises(monkeypatch):
    monkeypatch.setattr(toolchain, "find_nvcc", lambda: 1 / 0)
    report = ws.status()
    assert report["native"] is False
    assert "ZeroDivisionError" in report["error"]
    assert "falls back" in str(report)


@pytest.mark.gpu
def test_status_describes_the_gpu():
    report = ws.status()
    gpu = report["gpus"][0]
    assert (report["native"], report["error"]) == (True, None)
    assert 1e11 < gpu["bandwidth"] < 2e13
    assert 1 < gpu["flops_per_byte"]["float32"] < 200
    assert gpu["name"] in str(report)


def test_importing_compiles_and_initialises_nothing(tmp_path):
    script = """
        import sys, torch
        started = []
        sys.addaudithook(lambda event, _: event == "subprocess.Popen" and started.append(event))
        import warpsmith as ws
        ws.silu(torch.ones(1))
        loaded = "libwarpsmith" in open("/proc/self/maps").read()
        print(torch.cuda.is_initialized(), loaded, started, "torch._dynamo" in sys.modules)
    """
    assert run_python(script, WARPSMITH_CACHE_DIR=tmp_path).stdout == "False False [] False\n"
    assert list(tmp_path.iterdir()) == []


def test_cmake_has_the_packages_version():
    assert (
        f"project(warpsmith VERSION {ws.__version__} " in (ROOT / "csrc/CMakeLists.txt").read_text()
    )
