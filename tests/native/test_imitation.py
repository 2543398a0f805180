"""WARPSMITH_IMITATE."""

import re

import pytest
import torch

from support import ROOT, gpu_facts, run_python
from warpsmith._native import architectures, imitation

KNOWN = re.findall(r'(\d+), false, 1, "(\w+)"', (ROOT / "csrc/core/known_gpus.h").read_text())


@pytest.mark.parametrize(("code", "name"), KNOWN)
def test_each_gpu_gets_the_library_that_its_facts_ask_for(code, name, monkeypatch):
    monkeypatch.setenv("WARPSMITH_IMITATE", name)
    monkeypatch.setattr(imitation, "visible_capabilities", lambda: ["9.0"])
    built = imitation.architectures() or ["9.0a"]
    assert built[0].replace(".", "").startswith(code)
    assert imitation.suits(built) and architectures.covers(built, "9.0")
    assert imitation.suits(["7.5", "8.0", "9.0a"]) == (code == "90")


def test_a_library_for_imitation_is_never_used_otherwise(monkeypatch):
    monkeypatch.delenv("WARPSMITH_IMITATE", raising=False)
    assert len(KNOWN) == 8
    assert imitation.suits(["9.0a"]) and not imitation.suits(["8.0@9.0"])


@pytest.mark.gpu
def test_selection_sees_the_imitated_gpu():
    assert gpu_facts()["name"] == (imitation.gpu() or torch.cuda.get_device_name())
    assert not (imitation.gpu() and gpu_facts()["has_hopper_kernels"])


@pytest.mark.gpu
def test_an_unknown_name_is_an_error():
    source = "import warpsmith as ws; print(ws.status()['error'])"
    assert "wanted one of t4, a100" in run_python(source, WARPSMITH_IMITATE="t5").stdout
