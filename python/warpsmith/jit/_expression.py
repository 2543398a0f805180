"""The expressions of `jit.elementwise`, as trees: what they may hold, and their parser."""

import contextlib
import difflib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import torch

from ._functions import ALIASES, FUNCTIONS

CONSTANTS = {"pi": math.pi, "M_PI": math.pi, "inf": math.inf, "INFINITY": math.inf}

_TOKEN = re.compile(
    r"(?P<space>\s+|#.*|/\*[\s\S]*?\*/)"
    r"|(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?[fF]?)"
    r"|(?P<name>[^\W\d]\w*)|(?P<symbol>\*\*|//|[<>=!]=|&&|\|\||[-+*/%<>!?:(),])|(?P<other>.)"
)
_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_TESTS = (*_COMPARISONS, "&&", "||", "!")
# From the loosest binding to the tightest.
_BINARY = (("||",), ("&&",), _COMPARISONS, ("+", "-"), ("*", "/", "//", "%"))
# Given booleans, these give a boolean in PyTorch.
_KEEP_BOOLEAN = ("*", "max", "min", "fmax", "fmin", "where", "sign", "abs")
_DEEPEST = 40
_MOST_TOKENS = 1000


class ExpressionError(ValueError):
    """The expression cannot be read. The message points at the place."""


@dataclass(frozen=True, eq=False)
class Node:
    """A function of FUNCTIONS; or "input" or "number", with its `value`."""

    function: str
    operands: tuple["Node", ...] = ()
    value: str | float | None = None
    # Equal for equal trees, and found without walking them.
    identity: int = field(init=False)
    # Whether PyTorch's result would have dtype bool.
    is_boolean: bool = field(init=False)

    def __post_init__(self) -> None:
        key = (self.function, repr(self.value), *(operand.identity for operand in self.operands))
        object.__setattr__(self, "identity", _identities.setdefault(key, next(_counter)))
        values = self.operands[self.function == "where" :]
        keeps = self.function in _KEEP_BOOLEAN and all(value.is_boolean for value in values)
        object.__setattr__(self, "is_boolean", self.function in _TESTS or keeps)


_identities: dict[tuple[object, ...], int] = {}
_counter = itertools.count()


def number(value: float) -> Node:
    return Node("number", value=float(value))


def apply(function: str, *operands: Node) -> Node:
    if function not in _TESTS and all(operand.function == "number" for operand in operands):
        # Python works these out in float64 before PyTorch sees them: 1 - 0.99999999 is not 0.
        values = [torch.tensor(x.value, dtype=torch.float64, device="cpu") for x in operands]
        return number(FUNCTIONS[function].torch(*values).item())
    if function == "pow" and operands[1].value in (0.5, -0.5):  # as PyTorch, at -inf too
        return Node("sqrt" if operands[1].value == 0.5 else "rsqrt", operands[:1])
    if function == "pow" and operands[1].value in (2.0, 3.0):  # powf is a long routine
        square = Node("*", (operands[0], operands[0]))
        return square if operands[1].value == 2 else Node("*", (square, operands[0]))
    return Node(function, operands)


def in_order(roots: Sequence[Node]) -> list[Node]:
    """Each distinct node once, after its operands, in an order that depends on the trees alone."""
    found: dict[int, Node] = {}
    waiting = list(roots)
    while waiting:
        missing = [operand for operand in waiting[-1].operands if operand.identity not in found]
        if missing:
            waiting += missing
        else:
            found.setdefault(waiting[-1].identity, waiting.pop())
    return list(found.values())


class _Token(NamedTuple):
    kind: str
    text: str
    start: int


class _Parser:
    """Recursive descent, with Python's precedence, and C's for what only C has."""

    def __init__(self, text: str, names: Mapping[str, Node]) -> None:
        self.text, self.names, self.depth = text, names, 0
        tokens = (_Token(str(m.lastgroup), m[0], m.start()) for m in _TOKEN.finditer(text))
        self.tokens = [token for token in tokens if token.kind != "space"]
        self.tokens.append(_Token("end", "", len(text.rstrip())))
        if len(self.tokens) > _MOST_TOKENS:
            self.fail(self.tokens[_MOST_TOKENS], "the expression is too long; use jit.kernel")
        self.tokens.reverse()

    def fail(self, token: _Token, problem: str) -> NoReturn:
        begin = self.text.rfind("\n", 0, token.start) + 1
        line = self.text[begin:].partition("\n")[0].replace("\t", " ")
        pointer = " " * (token.start - begin) + "^" * max(len(token.text), 1)
        raise ExpressionError(f"warpsmith.jit.elementwise: {problem}\n    {line}\n    {pointer}")

    def take(self, *texts: str) -> str | None:
        return self.tokens.pop().text if self.tokens[-1].text in texts else None

    def unexpected(self, wanted: str) -> NoReturn:
        token = self.tokens[-1]
        hint = "; for a power, write pow(x, y) or x ** y" if token.text == "^" else ""
        found = f"`{token.text}`" if token.text else "the end"
        self.fail(token, f"found {found}; wanted {wanted}{hint}")

    def expect(self, text: str) -> None:
        if self.take(text) is None:
            self.unexpected(f"`{text}`" if text else "an operator")

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        self.depth += 1
        if self.depth > _DEEPEST:
            self.fail(self.tokens[-1], "the expression is nested too deeply")
        yield
        self.depth -= 1

    def choice(self) -> Node:
        with self.nested():
            condition = self.binary(0)
            if not self.take("?"):
                return condition
            if_true = self.choice()
            self.expect(":")
            return apply("where", condition, if_true, self.choice())

    def binary(self, level: int) -> Node:
        if level == len(_BINARY):
            return self.unary()
        left = self.binary(level + 1)
        while self.tokens[-1].text in _BINARY[level]:
            operator, right = self.tokens.pop(), self.binary(level + 1)
            if operator.text == "+" and left.is_boolean and right.is_boolean:
                self.fail(operator, "PyTorch adds two tests as ||; to count, write 1 * (a) + (b)")
            left = apply(operator.text, left, right)
            if operator.text in _COMPARISONS and self.tokens[-1].text in _COMPARISONS:
                self.fail(self.tokens[-1], "C and Python read a chain differently; join with &&")
        return left

    def unary(self) -> Node:
        if sign := self.take("-", "+", "!"):
            with self.nested():
                operand = self.unary()
            return operand if sign == "+" else apply("neg" if sign == "-" else "!", operand)
        base = self.atom()
        if not self.take("**"):
            return base
        with self.nested():
            return apply("pow", base, self.unary())

    def atom(self) -> Node:
        token = self.tokens[-1]
        if self.take("("):
            inner = self.choice()
            self.expect(")")
            return inner
        if token.kind not in ("number", "name"):
            self.unexpected("a number, a name or `(`")
        self.tokens.pop()
        if token.kind == "number":
            if re.fullmatch(r"0+[1-9]\d*", token.text):
                self.fail(token, "C reads a leading 0 as octal; leave it out")
            return number(float(token.text.rstrip("fF")))
        if self.take("("):
            return self.call(token)
        if token.text in self.names:
            return self.names[token.text]
        if token.text not in CONSTANTS:
            self.unknown(token, "name", list(self.names))
        return number(CONSTANTS[token.text])

    def call(self, token: _Token) -> Node:
        name = ALIASES.get(token.text, token.text)
        if name not in FUNCTIONS:
            self.unknown(token, "function", [known for known in FUNCTIONS if known.isidentifier()])
        operands = [self.choice()]
        while self.take(","):
            operands.append(self.choice())
        self.expect(")")
        if len(operands) != (arity := len(FUNCTIONS[name].slopes)):
            self.fail(token, f"`{token.text}` has {len(operands)} arguments; wanted {arity}")
        return apply(name, *operands)

    def unknown(self, token: _Token, what: str, known: Sequence[str]) -> NoReturn:
        close = difflib.get_close_matches(token.text, known, 1)
        wanted = f"did you mean `{close[0]}`?" if close else f"wanted one of {', '.join(known)}"
        self.fail(token, f"unknown {what} `{token.text}`; {wanted}")


def parse(text: str, names: Mapping[str, Node]) -> Node:
    """`names` has what each name stands for."""
    parser = _Parser(text, names)
    tree = parser.choice()
    parser.expect("")
    return tree


def gradients(root: Node, inputs: Sequence[Node], grad: Node) -> list[Node]:
    """Each input's gradient, given the result's, by the chain rule from the result backwards."""
    found = {root.identity: grad}
    for node in reversed(in_order([root])):
        if not node.operands or node.identity not in found:
            continue
        names = {
            **dict(zip("abc", node.operands, strict=False)),
            "r": node,
            "g": found[node.identity],
        }
        for operand, slope in zip(node.operands, FUNCTIONS[node.function].slopes, strict=True):
            if slope is not None:
                share, earlier = parse(slope, names), found.get(operand.identity)
                found[operand.identity] = share if earlier is None else apply("+", earlier, share)
    return [found.get(node.identity, number(0)) for node in inputs]
