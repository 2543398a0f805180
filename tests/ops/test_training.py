"""The ops together, in the example's transformer."""

import runpy
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import warpsmith as ws
from support import ROOT, run

EXAMPLE = ROOT / "examples" / "train_transformer.py"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
def test_the_loss_follows_pytorchs_as_its_bfloat16_follows_its_float32(example):
    found = example["compare"](example["pythons_reference_manual"](), 300, "cuda")
    ours, theirs = (
        (found[name] - found["float32"]).abs().mean() for name in ("warpsmith", "bfloat16")
    )
    print(f"mean distance from float32: ours {ours:.5f}, PyTorch's {theirs:.5f}")
    assert found["warpsmith"][-10:].mean() < found["warpsmith"][0] / 3
    # Either distance is a sum of chance roundings.
    assert 0 < ours < 1.5 * theirs


def test_one_graph_trains_on_every_length(example, device):
    torch.compiler.reset()
    model = example["Model"]().to(device)
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    # The first call may count twice: Dynamo starts again once it finds a float to be a constant.
    counts = []
    for shape in [(3, 20), (5, 41)]:
        text = torch.randint(256, shape, device=device)
        found = torch.autograd.grad(compiled(text), model.parameters())
        with ws.backend("reference"):
            expected = torch.autograd.grad(model(text), model.parameters())
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)
        counts.append(counter.frame_count)
    assert counts[0] == counts[1] > 0


def test_the_example_reports_three_runs():
    lines = run(sys.executable, EXAMPLE, "--steps", 3).stdout.splitlines()[1:]
    runs = {name: [*map(float, figures)] for name, *figures in map(str.split, lines)}
    assert list(runs) == ["warpsmith", "bfloat16", "float32"]
    assert all(last < first for first, last, _ in runs.values())
