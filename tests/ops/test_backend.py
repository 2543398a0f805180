"""Choosing what runs, and seeing it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import warpsmith as ws
from support import Example, each_op, run_python
from warpsmith import _backend


def test_blocks_nest_and_end():
    with ws.backend("native"):
        with pytest.raises(KeyError), ws.backend("reference"):
            raise KeyError(_backend.current())
        assert _backend.current() == "native"
    assert _backend.current() == "auto"


def test_a_block_holds_for_its_own_thread():
    with ws.backend("native"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(ws.silu, torch.zeros(1)).result() == 0


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="'fast'; wanted 'auto', 'native' or 'reference'"):
        ws.backend("fast")


@pytest.mark.parametrize(
    ("value", "error"), [("native", "UnsupportedError"), ("fast", "WARPSMITH_BACKEND is 'fast'")]
)
def test_the_default_comes_from_the_environment(value, error):
    script = "import torch, warpsmith as ws; ws.silu(torch.ones(1))"
    assert error in run_python(script, WARPSMITH_BACKEND=value, code=1).stderr


@each_op
def test_native_never_falls_back(spec):
    example = Example(spec, "cpu")
    with ws.backend("native"), pytest.raises(ws.UnsupportedError, match=f"{spec.name}.* on cpu"):
        example.ours(*example.inputs)


@pytest.mark.gpu
def test_native_refuses_other_dtypes():
    with ws.backend("native"), pytest.raises(ws.UnsupportedError, match="dtype is not float32"):
        ws.silu(torch.ones(3, dtype=torch.float64, device="cuda"))


@each_op
def test_reference_is_pytorch_to_the_bit(spec, any_device):
    example = Example(spec, any_device, torch.bfloat16)
    with ws.backend("reference"), ws.record() as calls:
        assert torch.equal(example.ours(*example.inputs), example.reference(*example.inputs))
    assert calls == [(spec.name, None, "the backend is 'reference'")]


@pytest.mark.gpu
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(
    ("forward", "backward"), [("native", "reference"), ("reference", "native")]
)
def test_backward_follows_its_forward(forward, backward, reentrant):
    def block(x):
        return ws.softmax(ws.silu(x))

    x = torch.randn(4, 8, device="cuda", requires_grad=True)
    with ws.record() as calls:
        with ws.backend(forward):
            y = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
        with ws.backend(backward):
            y.square().sum().backward()
    assert [call.op for call in calls].count("silu") == (1 if reentrant is None else 2)
    assert {call.variant is None for call in calls} == {forward == "reference"}


@pytest.mark.gpu
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_inside_a_checkpoint(reentrant):
    def block(x):
        with ws.backend("reference"):
            x = ws.silu(x)
        return ws.gelu(x)

    x = torch.randn(4, 8, device="cuda", requires_grad=True)
    with ws.record() as calls:
        checkpoint(block, x, use_reentrant=reentrant).sum().backward()
    forward = {call[:2] for call in calls if not call.op.startswith("_")}
    assert forward == {("silu", None), ("gelu", "vectorized")}


@pytest.mark.gpu
def test_an_unusable_build_warns_once_and_gives_the_answer():
    script = """
        import torch, warpsmith as ws
        from warpsmith._native import loader
        loader.find_library = lambda: None
        x = torch.ones(5, device="cuda")
        print(ws.sum(x).item(), ws.amax(x).item(), ws.status()["native"])
    """
    finished = run_python(script, PYTHONWARNINGS="always")
    assert finished.stdout.split() == ["5.0", "1.0", "False"]
    assert finished.stderr.count("FallbackWarning: ") == 1
    assert "warpsmith build" in finished.stderr
