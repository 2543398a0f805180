"""The workbench's examples. With no GPU each builds what it can, and says so."""

import importlib.util
import runpy
import shutil
import sys

import pytest
import torch

import warpsmith as ws
from support import ROOT, run, run_python
from warpsmith.testing import assert_right

EXAMPLES = ROOT / "examples" / "workbench"
pytestmark = pytest.mark.binding


@pytest.fixture(params=["no GPU", pytest.param("GPU", marks=pytest.mark.gpu)])
def on_gpu(request, monkeypatch):
    if request.param == "no GPU":
        if torch.cuda.is_available():
            pytest.skip("it runs on the GPU instead")
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0a")
    return request.param == "GPU"


def output_of(example):
    return run(sys.executable, EXAMPLES / example).stdout


def test_vector_add(on_gpu):
    assert ("all equal" if on_gpu else "Built and loaded vector_add") in output_of("vector_add.py")


def test_cuda_and_triton(on_gpu):
    if importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")
    assert ("\n1024 " if on_gpu else "no GPU") in output_of("cuda_and_triton.py")


def test_fused_activation(on_gpu):
    printed = output_of("fused_activation.py")
    assert printed.count("compile     passed") == 2 and ("best: block=" in printed) == on_gpu


def test_fused_activations_kernels(emulated):
    example = runpy.run_path(str(EXAMPLES / "fused_activation.py"))
    inputs = torch.randn(2, 5, 67).bfloat16()
    with ws.backend("native"):
        for op in ("quick", "by_hand"):
            assert_right(example[op](*inputs), example["reference"](*inputs.double()))


def test_an_extension_of_its_own(on_gpu, tmp_path):
    project = shutil.copytree(EXAMPLES / "extension", tmp_path / "project")
    options = ["--no-build-isolation", "--no-deps", "--no-index", "--target", tmp_path / "site"]
    run(sys.executable, "-m", "pip", "install", *options, project)
    device = "cuda" if on_gpu else "cpu"
    script = f"""
        import torch, row_norms
        try:
            print(row_norms.row_norms(torch.full((2, 900), 2.0, device="{device}")).tolist())
        except RuntimeError as error:
            print(error)
    """
    printed = run_python(script, PYTHONPATH=tmp_path / "site").stdout
    assert printed.startswith("[60.0, 60.0]" if on_gpu else "wanted a matrix on a GPU")
