"""Bad input: PyTorch's exception type, and a message that names the op and the argument."""

import pytest
import torch

import warpsmith as ws
from support import Example, each_op, run_python

BAD_CALLS = [
    (lambda x: ws.silu([1.0]), TypeError, "silu: `input` is of type list; wanted a tensor"),
    (lambda x: ws.silu(x.long()), NotImplementedError, "silu: `input` has dtype torch.int64"),
    (
        lambda x: ws.gelu(x, "fast"),
        RuntimeError,
        "`approximate` is 'fast'; wanted 'none' or 'tanh'",
    ),
    (lambda x: ws.gelu(x, True), TypeError, "gelu: `approximate` is of type bool"),
    (lambda x: ws.add(x, "1"), TypeError, "add: `other` is of type str"),
    (lambda x: ws.add(x, x, alpha=None), TypeError, "add: `alpha` is of type NoneType"),
    (lambda x: ws.add(x, x.T), RuntimeError, r"`other` has shape \(4, 3\).*`input`, \(3, 4\)"),
    (lambda x: ws.add(x.int(), x.int(), alpha=0.5), RuntimeError, "add: `alpha` is 0.5"),
    (lambda x: ws.add(x, x.to("meta")), RuntimeError, "add: `other` is on meta"),
    (lambda x: ws.silu_mul(x, None), TypeError, "silu_mul: `up` is of type NoneType"),
    (lambda x: ws.gelu_mul(x, x[:2]), RuntimeError, r"gelu_mul: `up` has shape \(2, 4\)"),
    (lambda x: ws.sum(x, 2), IndexError, r"sum: `dim` is 2.*\(3, 4\); wanted -2 to 1"),
    (lambda x: ws.sum(x, 2**70), IndexError, "sum: `dim` is 1180591620717411303424"),
    (lambda x: ws.sum(x, (1, -1)), RuntimeError, "each dimension at most once"),
    (lambda x: ws.sum(x, 1.0), TypeError, "sum: `dim` is of type float"),
    (lambda x: ws.sum(x, 1, 1), TypeError, "sum: `keepdim` is of type int"),
    (lambda x: ws.sum(x, dtype="float32"), TypeError, "sum: `dtype` is of type str"),
    (lambda x: ws.mean(x.int()), NotImplementedError, "mean: `input` has dtype torch.int32"),
    (lambda x: ws.amax(x[:, :0], 1), IndexError, r"amax: `input` has shape \(3, 0\)"),
    (lambda x: ws.amax(x[:, :0]), RuntimeError, r"amax: `input` has shape \(3, 0\)"),
    (lambda x: ws.argmax(x[:0]), IndexError, r"argmax: `input` has shape \(0, 4\)"),
    (lambda x: ws.argmax(x, (0, 1)), TypeError, "argmax: `dim` is of type tuple"),
    (lambda x: ws.softmax(x, -3), IndexError, "softmax: `dim` is -3"),
    (lambda x: ws.softmax(x, 1.0), TypeError, "softmax: `dim` is of type float"),
    (lambda x: ws.log_softmax(x, 0, torch.int32), NotImplementedError, "log_softmax: `dtype`"),
    (lambda x: ws.transpose(x[0]), IndexError, r"transpose: `dim0` is -2.*\(4,\)"),
    (
        lambda x: ws.matmul(x, x),
        RuntimeError,
        r"matmul: `other` has shape \(3, 4\).*4 rows.*\(3, 4\)",
    ),
    (lambda x: ws.matmul(x, x.T.half()), RuntimeError, "`other` has dtype torch.float16.*float32"),
    (lambda x: ws.matmul(x, x.T.to("meta")), RuntimeError, "`other` is on meta.*`input`, c"),
    (lambda x: ws.matmul(x[0, 0], x), RuntimeError, r"matmul: `input` has shape \(\).*\(3, 4\)"),
    (lambda x: ws.matmul(x, 2), TypeError, "matmul: `other` is of type int"),
    (
        lambda x: ws.matmul(x.expand(2, 3, 4), x.T.expand(3, 4, 3)),
        RuntimeError,
        r"\(3, 4, 3\).*broadcast.*\(2, 3, 4\)",
    ),
    (lambda x: ws.linear(x, x.T), RuntimeError, r"linear: `weight` has shape \(4, 3\).*4 columns"),
    (lambda x: ws.linear(x, x[None]), RuntimeError, r"`weight` has shape \(1, 3, 4\).*a matrix"),
    (lambda x: ws.linear(x, x, x[0]), RuntimeError, r"`bias` has shape \(4,\).*\(3, 3\)"),
    (lambda x: ws.linear(x, x, x[0], activation="gelu"), RuntimeError, "linear: `bias` has shape"),
    (lambda x: ws.linear(x, x, 1.0), TypeError, "linear: `bias` is of type float"),
    (lambda x: ws.linear(x, x, residual=x), RuntimeError, r"`residual` has shape \(3, 4\)"),
    (lambda x: ws.linear(x, x, residual=x[:, :3].half()), RuntimeError, "`residual` has dtype"),
    (lambda x: ws.linear(x, x, activation="tanh"), ValueError, "`activation` is 'tanh'.*'relu'"),
    (
        lambda x: ws.gated_linear(x, x, x[:2]),
        RuntimeError,
        r"`up_weight` has shape \(2, 4\).*\(3, 4\)",
    ),
    (lambda x: ws.gated_linear(x, x, x, activation=None), TypeError, "gated_linear: `activation`"),
    (lambda x: torch.ops.warpsmith.softmax(x, 5), IndexError, "softmax: `dim` is 5"),
]


@pytest.mark.parametrize(("call", "kind", "message"), BAD_CALLS, ids=[row[2] for row in BAD_CALLS])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_bad_call(device, call, kind, message, requires_grad):
    x = torch.ones(3, 4, device=device, requires_grad=requires_grad)
    with pytest.raises(kind, match=message) as caught:
        call(x)
    assert caught.type is kind
    assert str(caught.value).startswith("warpsmith.")
    assert ws.sum(x).item() == 12


@each_op
def test_unknown_variant(spec, device):
    example = Example(spec, device)
    first = next(iter(spec.op.variants))
    with pytest.raises(ValueError, match=f"{spec.name}: `variant` is 'best'; wanted.*{first}"):
        example.ours(*example.inputs, variant="best")


@pytest.mark.gpu
def test_a_variant_that_does_not_fit_says_why():
    with pytest.raises(ws.UnsupportedError, match=r"'swizzled' does not fit: .*16-byte"):
        ws.transpose(torch.ones(3, 5, device="cuda"), variant="swizzled")


@pytest.mark.gpu
def test_mixed_devices_raise():
    with pytest.raises(RuntimeError, match="`other` is on cpu; wanted the same device"):
        ws.add(torch.ones(3, device="cuda"), torch.ones(3))


@pytest.mark.gpu
def test_debug_mode_waits_for_each_launch():
    script = """
        import torch, warpsmith as ws
        x = torch.ones(8, device="cuda")
        ws.silu(x)
        torch.cuda._sleep(10**9)
        ws.silu(x)
        print(torch.cuda.current_stream().query())
    """
    assert run_python(script, WARPSMITH_DEBUG="1").stdout.strip() == "True"
