"""What an expression of `jit.elementwise` may call, each in CUDA, in PyTorch, and its slopes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Function(NamedTuple):
    """`slopes` has each operand's gradient, or None for 0, as PyTorch's autograd defines it.

    They are expressions of the operands `a`, `b` and `c`, the result `r` and its gradient `g`.
    """

    cuda: str
    torch: Callable[..., Tensor]
    slopes: tuple[str | None, ...]


def _test(operator: str, test: Callable[[Tensor, Tensor], Tensor]) -> Function:
    """Truth is 1 or 0, so that it can be multiplied by."""
    return Function(
        f"float({{0}} {operator} {{1}})", lambda a, b: test(a, b).to(a.dtype), (None, None)
    )


def _plain(name: str, slope: str | None) -> Function:
    return Function(f"{name}f({{0}})", getattr(torch, name), (slope,))


def _choosing(name: str, loses: str, choose: Callable[..., Tensor]) -> Function:
    """Equal operands share the gradient."""
    slopes = (f"a {loses} b ? 0 : a == b ? g / 2 : g", f"b {loses} a ? 0 : a == b ? g / 2 : g")
    return Function(f"{name}({{0}}, {{1}})", choose, slopes)


def _clamp(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    raised = b.where((a < b) | b.isnan(), a)
    return c.where((raised > c) | c.isnan(), raised)


_GELU_TANH_GATE = "sigmoid(1.5957691216057308 * a + 0.07135481627260025 * a ** 3)"

FUNCTIONS = {
    "+": Function("{0} + {1}", torch.add, ("g", "g")),
    "-": Function("{0} - {1}", torch.sub, ("g", "-g")),
    "*": Function("{0} * {1}", torch.mul, ("g * b", "g * a")),
    "/": Function("{0} / {1}", torch.div, ("g / b", "-g * (r / b)")),
    "//": Function(
        "floor_divide({0}, {1})", lambda a, b: torch.div(a, b, rounding_mode="floor"), (None, None)
    ),
    "%": Function("floor_remainder({0}, {1})", torch.remainder, ("g", "-g * (a // b)")),
    "neg": Function("-{0}", torch.neg, ("-g",)),
    "<": _test("<", torch.lt),
    "<=": _test("<=", torch.le),
    ">": _test(">", torch.gt),
    ">=": _test(">=", torch.ge),
    "==": _test("==", torch.eq),
    "!=": _test("!=", torch.ne),
    "&&": _test("&&", torch.logical_and),
    "||": _test("||", torch.logical_or),
    "!": Function("float(!{0})", lambda a: (a == 0).to(a.dtype), (None,)),
    "where": Function(
        "{0} ? {1} : {2}",
        lambda a, b, c: torch.where(a != 0, b, c),
        (None, "a ? g : 0", "a ? 0 : g"),
    ),
    "max": _choosing("ptx::max_or_nan", "<", torch.maximum),
    "min": _choosing("min_or_nan", ">", torch.minimum),
    # These two pass over a NaN, as in C. They and clamp are spelt out, since PyTorch's own have
    # another gradient at a tie in each release.
    "fmax": Function(
        "fmaxf({0}, {1})",
        lambda a, b: a.where((a >= b) | b.isnan(), b),
        ("a >= b || b != b ? g : 0", "a >= b || b != b ? 0 : g"),
    ),
    "fmin": Function(
        "fminf({0}, {1})",
        lambda a, b: a.where((a <= b) | b.isnan(), b),
        ("a <= b || b != b ? g : 0", "a <= b || b != b ? 0 : g"),
    ),
    "clamp": Function(
        "min_or_nan(ptx::max_or_nan({0}, {1}), {2})",
        _clamp,
        ("a >= b && a <= c ? g : 0", "a < b && b <= c ? g : 0", "a > c || b > c ? g : 0"),
    ),
    "pow": Function(
        "powf({0}, {1})",
        torch.pow,
        ("b == 0 ? 0 : g * (b * pow(a, b - 1))", "g * (a == 0 && b >= 0 ? 0 : r * log(a))"),
    ),
    "fma": Function("fmaf({0}, {1}, {2})", lambda a, b, c: a * b + c, ("g * b", "g * a", "g")),
    "abs": Function("fabsf({0})", torch.abs, ("g * sign(a)",)),
    "sign": Function("float(({0} > 0) - ({0} < 0))", torch.sign, (None,)),
    "round": Function("rintf({0})", torch.round, (None,)),
    "floor": _plain("floor", None),
    "ceil": _plain("ceil", None),
    "trunc": _plain("trunc", None),
    "exp": _plain("exp", "g * r"),
    "exp2": _plain("exp2", "g * r * 0.6931471805599453"),
    "expm1": _plain("expm1", "g * exp(a)"),
    "log": _plain("log", "g / a"),
    "log2": _plain("log2", "g / (a * 0.6931471805599453)"),
    "log1p": _plain("log1p", "g / (a + 1)"),
    "sqrt": _plain("sqrt", "g / (2 * r)"),
    "rsqrt": _plain("rsqrt", "-0.5 * g * r ** 3"),
    "sin": _plain("sin", "g * cos(a)"),
    "cos": _plain("cos", "-g * sin(a)"),
    "tan": _plain("tan", "g * (1 + r * r)"),
    "atan": _plain("atan", "g / (1 + a * a)"),
    "sinh": _plain("sinh", "g * cosh(a)"),
    "cosh": _plain("cosh", "g * sinh(a)"),
    "tanh": _plain("tanh", "g * (1 - r * r)"),
    "erf": _plain("erf", "g * 1.1283791670955126 * exp(-a * a)"),
    "sigmoid": Function("sigmoid<Result>({0})", torch.sigmoid, ("g * (1 - r) * r",)),
    "relu": Function("Relu::value({0})", torch.relu, ("a <= 0 ? 0 : g",)),
    "silu": Function(
        "Silu<Result>::value({0})", F.silu, ("g * sigmoid(a) * (1 + a * (1 - sigmoid(a)))",)
    ),
    "softplus": Function(
        "{0} > 20 ? {0} : log1pf(expf({0}))", F.softplus, ("a > 20 ? g : g * sigmoid(a)",)
    ),
    # The 16-bit form is too coarse to be an operand: gelu(x) - x would magnify its error.
    "gelu": Function(
        "Gelu<float>::value({0})",
        F.gelu,
        (
            "g * (0.5 + 0.5 * erf(a * 0.7071067811865476)"
            " + a * 0.3989422804014327 * exp(-0.5 * a * a))",
        ),
    ),
    "gelu_tanh": Function(
        "GeluTanh<Result>::value({0})",
        lambda a: F.gelu(a, approximate="tanh"),
        (
            f"g * {_GELU_TANH_GATE} * (1 + a * (1 - {_GELU_TANH_GATE})"
            " * (1.5957691216057308 + 0.21406444881780073 * a * a))",
        ),
    ),
}

# C's names for float, and PyTorch's. roundf is not here, since it does not round ties to even.
ALIASES = {
    **{f"{name}f": name for name, f in FUNCTIONS.items() if f.cuda.startswith(f"{name}f(")},
    "fabs": "abs",
    "fabsf": "abs",
    "rintf": "round",
    "maximum": "max",
    "minimum": "min",
}
