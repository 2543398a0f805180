"""jit.elementwise: the parser, the derived gradients, and the generated kernels."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import warpsmith as ws
from support import assert_close, drawing, each_float, gradients
from warpsmith import jit
from warpsmith.jit import _layouts, _nvrtc
from warpsmith.jit._functions import FUNCTIONS
from warpsmith.testing import LAYOUTS, assert_right, check, random_tensor

FUSED = jit.elementwise("x * sigmoid(x) * y + 0.5f * x", inputs=("x", "y"), name="fused")
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 21.0, -30.0, math.inf, -math.inf, math.nan]


def fused(x, y):
    return F.silu(x) * y + 0.5 * x


def call_of(function):
    arity = len(FUNCTIONS[function].slopes)
    if function.isidentifier():
        return f"{function}({', '.join('abc'[:arity])})"
    return f"{function}a" if arity == 1 else f"a {function} b"


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("x - 2 - 3 * x / 4", -1.25),
        ("-x ** 2 + 2 ** -1 + 2 ** x ** 0", -6.5),
        ("1 / 2 * x", 1.5),
        ("x > 2 && !(x == 4) || 0 ? .5e1f : 1 ? 7 : 8", 5),
        ("(x < 2) + (x >= 3) * 2 - -x", 5),
        ("x // 2 + -x // 2 * 10", -19),
        ("-x % 2 + x % -2 * 10", -9),
        ("(1e8 + 1 - 1e8) * x", 3),
        ("1 * (x > 0) + (x > 1)", 2),
        ("\ufefffmaxf(x, 4) # café\r\n + /* two */ fabsf(-2)", 6),
        ("x * 0 + cos(pi)", -1),
        ("x", 3),
        ("7", 7),
    ],
)
def test_what_an_expression_means(expression, value):
    x = torch.full((2,), 3.0)
    result = jit.elementwise(expression)(x)
    assert result.tolist() == [value] * 2 and result.data_ptr() != x.data_ptr()


@pytest.mark.parametrize(
    ("expression", "problem", "culprit"),
    [
        ("x * sigmod(x)", "unknown function `sigmod`; did you mean `sigmoid`", "sigmod"),
        ("x +\n 2 * why", "unknown name `why`; wanted one of x", "why"),
        ("__import__('os')", "unknown function `__import__`", "__import__"),
        ("x); asm(", r"found `\)`", ")"),
        ("x; x", "found `;`", ";"),
        ("x.real", r"found `\.`", "."),
        ("x ^ 2", "for a power", "^"),
        ("2x", "wanted an operator", "x"),
        ("pow(x)", "has 1 arguments; wanted 2", "pow"),
        ("0 < x <= 1", "join with &&", "<="),
        ("x == 1 < 2", "join with &&", "<"),
        ("x != 1 == 1", "join with &&", "=="),
        ("(x > 0) + (x > 1) * (x < 5)", "adds two tests", "+"),
        ("x * 010", "octal", "010"),
        ("x // a comment", "unknown name `a`", "a"),
        ("(x", r"found the end; wanted `\)`", ""),
        ("", "found the end", ""),
        ("(" * 400 + "x", "nested too deeply", "("),
        ("x+" * 600 + "x", "too long", "x"),
    ],
    ids=lambda value: value[:12],
)
def test_an_error_points_at_its_cause(expression, problem, culprit):
    with pytest.raises(jit.ExpressionError, match=problem) as caught:
        jit.elementwise(expression)
    _, line, pointer = str(caught.value).split("\n")
    assert line[pointer.index("^") : len(pointer)] == culprit


def formulas():
    """Text that Python reads too, with brackets only here and there."""
    operators = ["+", "-", "*", "/", "//", "%", "**", "<", "<=", ">", "==", "!="]
    leaves = st.sampled_from(["x", "y", "x", "y", "2", "3", "0.5", "1e-3", "1."])
    return st.recursive(
        leaves,
        lambda inner: st.one_of(
            st.tuples(inner, st.sampled_from(operators), inner).map(" ".join),
            st.builds("({} {} {})".format, inner, st.sampled_from(operators), inner),
            st.builds("{}({})".format, st.sampled_from(["-", "abs", "floor", "tanh"]), inner),
            st.builds("-{}".format, inner),
        ),
        max_leaves=7,
    )


@settings(drawing("cpu"), max_examples=600)
@given(formulas())
def test_a_drawn_formula_means_what_it_does_in_pytorch_or_is_refused(formula):
    values = torch.tensor([-7.0, -2.0, -0.75, 0.25, 1.0, 2.0, 3.5], dtype=torch.float64)
    x, y = torch.cartesian_prod(values, values).T
    names = {"x": x, "y": y, "abs": abs, "floor": torch.floor, "tanh": torch.tanh}
    torch.set_default_dtype(torch.float64)
    try:
        expected = eval(formula, names)
    except (ArithmeticError, RuntimeError, TypeError):
        expected = None
    finally:
        torch.set_default_dtype(torch.float32)
    assume(isinstance(expected, torch.Tensor) and not expected.is_complex())
    try:
        found = jit.elementwise(formula, ("x", "y"))(x, y)
    except jit.ExpressionError as refusal:
        assert "join with" in str(refusal) or "two tests" in str(refusal)  # noqa: PT017
        return
    finite = expected.isfinite()
    assert_close(found[finite], expected[finite].double())


def test_bad_arguments():
    x = torch.ones(2, 3)
    for call, error, message in [
        (lambda: jit.elementwise("x", ("x", "x")), ValueError, "distinct names"),
        (lambda: jit.elementwise("x", name="a b"), ValueError, "an identifier"),
        (lambda: FUSED(x), TypeError, "fused takes x, y; got 1 by position"),
        (lambda: FUSED(x, z=x), TypeError, "got 1 by position, z"),
        (lambda: FUSED(x, "2"), TypeError, "argument 1 is of type str"),
        (lambda: FUSED(x, None), TypeError, "`y` is None"),
        (lambda: FUSED(1, 2), TypeError, "no argument is a tensor"),
        (lambda: FUSED(x, torch.ones(2)), RuntimeError, r"`y` has shape \(2,\)"),
        (lambda: FUSED(x, x.to("meta")), RuntimeError, "`y` is on meta"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("function", FUNCTIONS)
def test_each_function_and_its_slopes_are_pytorchs(function, kernel_device):
    op = jit.elementwise(call_of(function), list("abc"[: len(FUNCTIONS[function].slopes)]))
    edges = torch.tensor(EDGES, device=kernel_device)
    grid = torch.cartesian_prod(*[edges] * len(op.inputs)).view(-1, len(op.inputs))
    rows = torch.cat([grid, 2 * torch.randn(300, len(op.inputs), device=kernel_device)])
    inputs = [column.contiguous().requires_grad_() for column in rows.T]
    with ws.backend("native"):
        ours = op(*inputs)
        our_grads = gradients(ours, inputs)
    theirs = FUNCTIONS[function].torch(*inputs)
    # On some CPUs PyTorch's gelu of infinity is NaN.
    is_infinite = (rows[:, 0] == torch.inf) & (function == "gelu")
    assert_close(ours, theirs.masked_fill(is_infinite, torch.inf))
    zeros = [torch.zeros_like(ours)] * len(inputs)
    their_grads = (
        gradients(theirs, inputs, materialize_grads=True) if theirs.requires_grad else zeros
    )
    finite = rows.isfinite().all(1)
    for our_grad, their_grad in zip(our_grads, their_grads, strict=True):
        assert_close(our_grad[finite], their_grad[finite])


@pytest.mark.parametrize("function", ["fmax", "fmin", "clamp"])
def test_the_functions_that_are_spelt_out_have_pytorchs_values(function):
    operands = torch.cartesian_prod(*[torch.tensor(EDGES)] * len(FUNCTIONS[function].slopes)).T
    assert_close(FUNCTIONS[function].torch(*operands), getattr(torch, function)(*operands))


def test_it_passes_the_checks_of_any_op(kernel_device):
    x, y = torch.randn(2, 6, 40, device=kernel_device)
    with ws.backend("native"):
        report = check(FUSED, fused, x, y, strict=True, skip=["compile"] * (kernel_device == "cpu"))
    assert min(report.passed.values()) > 0 and report.passed["strides"] > 20


@pytest.mark.parametrize(
    ("shape", "layout", "fit"),
    [
        ((4, 3, 16), "contiguous", "Dense<BFloat16>"),
        ((4, 3, 16), "half", "kAligned"),
        ((16,), "contiguous", "kAligned"),
        ((4, 3, 1), "contiguous", "kRepeated"),
        ((), "contiguous", "kRepeated"),
        ((4, 3, 16), "offset", "kNone"),
        ((4, 3, 16), "reversed_dims", "kNone"),
    ],
)
def test_each_way_to_read_an_input(shape, layout, fit, kernel_device):
    x = random_tensor((4, 3, 16), torch.bfloat16, kernel_device).requires_grad_()
    y = random_tensor(shape, torch.bfloat16, kernel_device, layout).requires_grad_()
    assert fit in _layouts.reader_for(y, FUSED.describe([x, y])[0], 8).type
    wide = [t.detach().double().requires_grad_() for t in (x, y)]
    grad = torch.randn_like(x)
    with ws.backend("native"):
        result = FUSED(x, y)
        found = [result, *torch.autograd.grad(result, [x, y], grad)]
    oracles = [fused(*wide), *torch.autograd.grad(fused(*wide), wide, grad.double())]
    for ours, oracle in zip(found, oracles, strict=True):
        assert ours.dtype == torch.bfloat16
        assert_right(ours.detach(), oracle.detach(), atol=1e-5)


def test_numbers_mixed_dtypes_and_many_axes(kernel_device):
    x = torch.randn(3, 11, device=kernel_device)
    many = torch.randn([2] * 10, device=kernel_device)
    reversed_many = many.permute(*range(10)[::-1])
    with ws.backend("native"):
        assert_close(FUSED(x, 3), fused(x, 3))
        assert_close(FUSED(y=x, x=torch.tensor(0.7)), fused(torch.tensor(0.7), x))
        assert_close(FUSED(x.half(), x.bfloat16()), fused(x.half().float(), x.bfloat16().float()))
        assert FUSED(x.half(), x[0, 0]).dtype == torch.float16
        assert_close(FUSED(many, reversed_many), fused(many, reversed_many))
        assert_close(FUSED(x, x._neg_view()), fused(x, -x))
        assert FUSED(LAYOUTS["reversed_dims"](x), 1.0).stride() == (1, 3)


def test_the_indexer_is_exact_past_32_bits(kernel_device):
    source = """#include "core/indexer.h"
    __global__ void at(warpsmith::Indexer index, long long position, long long* offset) {
      *offset = index(position);
    }"""
    at, offset = jit.kernel(source, "at"), torch.zeros(1, dtype=torch.int64, device=kernel_device)
    axes = [_layouts.Axis(50257, 3), _layouts.Axis(2**33 + 1, 200_000), _layouts.Axis(9, 1)]
    for indices in ((0, 0, 0), (50256, 2**33, 8), (7, 2**31, 1)):
        position = indices[0] + 50257 * (indices[1] + (2**33 + 1) * indices[2])
        at(_layouts.indexer(axes), position, offset, grid=1, block=1)
        assert offset.item() == 3 * indices[0] + 200_000 * indices[1] + indices[2]


@pytest.mark.gpu
@pytest.mark.large
def test_past_two_to_the_31_elements():
    x = torch.zeros(524289, 4096, dtype=torch.bfloat16, device="cuda")
    x[-1], y = 2, torch.randn(4096, device="cuda").bfloat16()
    with ws.backend("native"):
        assert_right(FUSED(x, y)[-1], fused(x[-1].double(), y.double()), atol=1e-5)


@each_float
def test_the_fallback_rounds_once(dtype):
    x, y = torch.randn(2, 999).to(dtype)
    with ws.record() as calls:
        assert_right(FUSED(x, y), fused(x.double(), y.double()), atol=1e-6)
    assert calls == [("fused", None, "the tensor is on cpu, not a CUDA GPU")]


def test_other_dtypes_fall_back(kernel_device):
    x = torch.arange(5, device=kernel_device)
    assert_close(FUSED(x, x), fused(x.float(), x.float()))
    assert_close(FUSED(x.double(), x), fused(x.double(), x))
    with (
        ws.backend("native"),
        pytest.raises(ws.UnsupportedError, match=r"no kernel for torch\.int64"),
    ):
        FUSED(x, x)


def test_without_nvrtc_it_falls_back_and_says_so_once(emulated, monkeypatch):
    def missing():
        raise _nvrtc.UnavailableError("NVRTC does not load.")

    monkeypatch.setattr(_nvrtc, "_nvrtc", missing)
    op, x = jit.elementwise("x * x"), torch.arange(3.0, requires_grad=True)
    with pytest.warns(ws.FallbackWarning, match="NVRTC does not load") as warned:
        op(op(x)).sum().backward()
    assert len(warned) == 1 and x.grad.tolist() == [0, 4, 32]


def test_an_unused_input_lends_its_shape_and_gets_zeros(kernel_device):
    op = jit.elementwise("2 * x", "x y")
    for backend in ("native", "reference"):
        x, y = (
            torch.ones(shape, device=kernel_device, requires_grad=True) for shape in (3, (2, 1))
        )
        with ws.backend(backend):
            op(x, y).sum().backward()
        assert x.grad.tolist() == [4] * 3 and y.grad.tolist() == [[0], [0]]


def test_it_survives_pickle_and_deepcopy():
    x = torch.randn(5)
    for twin in (pickle.loads(pickle.dumps(FUSED)), copy.deepcopy(FUSED)):
        assert_close(twin(x, x), fused(x, x))
