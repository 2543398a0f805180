"""An op that is named like PyTorch's takes all that PyTorch's takes."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import warpsmith as ws
from support import assert_close
from warpsmith.specs import SPECS

NAMESAKES = [
    name for name in SPECS if hasattr(ws, name) and (hasattr(F, name) or hasattr(torch, name))
]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
DTYPES += [torch.int64, torch.bool, torch.complex64]
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.xdist_group("OpInfo")]


@functools.cache
def op_infos():
    """Importing them freezes flags that other tests set."""
    pytest.importorskip("expecttest")
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def outcome(function, sample):
    torch.manual_seed(42)  # as OpInfo does for ops that draw
    try:
        return function(sample.input, *sample.args, **sample.kwargs)
    except Exception as error:
        return error


@pytest.mark.parametrize("name", NAMESAKES)
def test_pytorchs_own_samples_and_error_inputs(name, any_device):
    infos = [info for info in op_infos() if info.name in (name, f"nn.functional.{name}")]
    assert infos
    for info in infos:
        dtypes = [dtype for dtype in DTYPES if dtype in info.supported_dtypes(any_device)]
        samples = [x for dtype in dtypes for x in info.sample_inputs(any_device, dtype)]
        errors = info.error_inputs(any_device) if info.error_inputs_func else []
        for sample in (*samples, *(error.sample_input for error in errors)):
            expected, found = outcome(info.op, sample), outcome(getattr(ws, name), sample)
            if isinstance(expected, Exception):
                assert isinstance(found, type(expected)), (sample, expected, found)
                continue
            assert not isinstance(found, Exception), (sample, found)
            if sample.kwargs.get("dropout_p") and any_device == "cuda":
                assert found.shape == expected.shape
                continue
            # The numbers are the harness's business. These only rule out another meaning.
            is_inexact = expected.is_floating_point() or expected.is_complex()
            share = is_inexact * (0.03 if expected.itemsize == 2 else 1e-4)
            largest = expected.nan_to_num(0, 0, 0).abs().max() if share and expected.numel() else 0
            torch.testing.assert_close(
                found, expected, rtol=share, atol=share * (1 + float(largest)), equal_nan=True
            )


def two():
    return torch.tensor(2)


CALLS = [
    ("add", lambda f, x: f(2, x)),
    ("add", lambda f, x: f(2.5, x, alpha=two())),
    ("add", lambda f, x: f(2, 3)),
    ("add", lambda f, x: f(x, 2, x)),
    ("add", lambda f, x: f(x1=x, x2=np.float32(2), out=None)),
    ("add", lambda f, x: f(x, x, out=x)),
    ("sum", lambda f, x: f(x, axis=(0, two()), keepdims=True)),
    ("sum", lambda f, x: f(a=x, dim=np.int64(1), dtype=float)),
    ("sum", lambda f, x: f(x, 1, out=x.new_empty(0, dtype=torch.float64))),
    ("mean", lambda f, x: f(x, axis=two())),
    ("amax", lambda f, x: f(x, axis=[np.int32(0)], out=x.new_empty(0))),
    ("argmax", lambda f, x: f(x, axis=two())),
    ("transpose", lambda f, x: f(x, two(), 0)),
    ("matmul", lambda f, x: f(x, x.mT, out=x.new_empty(0))),
    ("softmax", lambda f, x: f(x, axis=two())),
    ("F.softmax", lambda f, x: f(x, 1, 3, torch.float64)),
    ("F.log_softmax", lambda f, x: f(x, None, _stacklevel=5)),
    ("F.silu", lambda f, x: f(x, False)),
    ("F.silu", lambda f, x: f(x, inplace=True) + x),
    ("F.gelu", lambda f, x: f(x, approximate="tanh", out=x.new_empty(0))),
    ("F.linear", lambda f, x: f(x=x, weight=x[0], out=None)),
    ("F.rms_norm", lambda f, x: f(x * 1j, (8,), x[0, 0] + 1j, torch.tensor(0.5))),
    ("F.layer_norm", lambda f, x: f(x, [torch.tensor(8)], eps=np.float32(0.5))),
    (
        "F.conv2d",
        lambda f, x: f(x, x[:, None, :2, :2], None, two(), [np.int64(1)], groups=two() + 1),
    ),
    ("F.cross_entropy", lambda f, x: f(x[0], x[0].argmax(1), None, None, 1, None, "sum", 0.1)),
    ("F.cross_entropy", lambda f, x: f(x[0], x[0].argmax(1), reduce=False, ignore_index=two())),
    ("F.scaled_dot_product_attention", lambda f, x: f(x, x, x, scale=torch.tensor(0.3))),
]


@pytest.mark.parametrize(("name", "call"), CALLS, ids=[name for name, _ in CALLS])
def test_other_ways_to_call(name, call, any_device):
    x, short = torch.randn(3, 4, 8, device=any_device), name.removeprefix("F.")
    expected = call(getattr(torch if name == short else F, short), x.clone())
    assert_close(call(getattr(ws, short), x.clone()), expected)


def test_only_what_needs_pytorchs_op_goes_there(device):
    x = torch.randn(3, 8, device=device)
    assert_close(ws.sum(ws.add(2, ws.silu(x, False)), axis=two() - 1), (2 + F.silu(x)).sum(1))
    with ws.backend("native"), pytest.raises(ws.UnsupportedError, match="`out`"):
        ws.add(x, x, out=x)
    with pytest.raises(TypeError, match="has no argument `axes`"):
        ws.sum(x, axes=1)


@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize("queries", [2, 40, 70])
def test_a_causal_bias(bias, queries, device):
    q, k, v = (torch.randn(2, 2, n, 16, device=device) for n in (queries, 70, 70))
    mask = bias(queries, 70)
    expected = F.scaled_dot_product_attention(q, k, v, mask)
    assert_close(ws.scaled_dot_product_attention(q, k, v, mask), expected)
