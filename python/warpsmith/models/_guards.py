"""What a recorded `forward` depends on, found in its bytecode and checked again at every call."""

import builtins
import dis
import functools
import math
from collections.abc import Iterator, Sequence
from operator import attrgetter
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype)
_PURE_BUILTINS = ("abs", "float", "int", "len", "max", "min", "range", "tuple")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
# Instructions that reach state which no guard watches, or that could swallow our exception.
_UNWATCHED = (
    *("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "STORE_DEREF", "DELETE_"),
    *("LOAD_DEREF", "LOAD_CLOSURE", "IMPORT_", "PUSH_EXC_INFO", "SETUP_"),
)
_MISSING = object()


class Unrecognized(Exception):  # noqa: N818 (it is no error: the module just stays as it is)
    """Its text completes the sentence "its `forward` …"."""


class _Globals:
    """Lets `attrgetter` read a function's globals."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


def is_in_torch(scope: dict[str, Any]) -> bool:
    return str(scope.get("__name__")).partition(".")[0] == "torch"


@functools.cache
def _recordable() -> frozenset[Any]:
    """The functions that a torch function mode sees."""
    by_namespace = torch.overrides.get_overridable_functions().values()
    return frozenset(function for functions in by_namespace for function in functions)


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return type(value) in _CONSTANTS


def _is_watched_function(value: object) -> bool:
    """Whether calling it is pure, is recorded, or runs Python code that gets guards of its own."""
    if isinstance(value, FunctionType) and not is_in_torch(value.__globals__):
        return True
    if isinstance(value, FunctionType | BuiltinFunctionType):
        return value in _recordable() or getattr(math, value.__name__, None) is value
    return False


def _follow(value: Any, path: Sequence[str]) -> Any:
    for name in path:
        value = getattr(value, name, _MISSING)
    return value


def _reads_of(code: CodeType) -> Iterator[tuple[bool, list[str]]]:
    """Each dotted name, such as `self.config.eps`, and whether it begins with a global."""
    is_global = False
    path: list[str] = []
    for instruction in dis.get_instructions(code):
        opname = instruction.opname
        if opname.startswith(_UNWATCHED):
            raise Unrecognized("keeps or reaches state outside the module's attributes")
        if opname == "EXTENDED_ARG":
            continue
        # After a jump the value may come from either branch, as in `(a if b else c).eps`.
        if path and opname in _ATTRIBUTE_LOADS and not instruction.is_jump_target:
            path.append(instruction.argval)
            continue
        if path:
            yield is_global, path
        is_global, path = opname == "LOAD_GLOBAL", []
        if is_global or "LOAD_FAST" in opname:
            # From Python 3.13 on, one instruction may name two variables.
            names = instruction.argval
            *others, last = names if isinstance(names, tuple) else (names,)
            yield from ((False, [name]) for name in others)
            path = [last]


class Guards:
    """They name attributes by their path from the module, so they serve its whole class."""

    def __init__(self) -> None:
        self._own: dict[str, Any] = {}
        self._missing: set[str] = set()
        self._children: set[str] = set()
        self._globals: dict[int, tuple[_Globals, dict[str, Any]]] = {}
        self._compile()

    def watch(self, frame: FrameType, stand_in: nn.Module, module: nn.Module) -> None:
        """Adds all that the frame's code can read. In it, `stand_in` has the module's place."""
        selves = [
            name for name, value in frame.f_locals.items() if value is stand_in or value is module
        ]
        try:
            for is_global, (root, *path) in _reads_of(frame.f_code):
                if is_global:
                    self._watch_global(frame.f_globals, root, path)
                elif root in selves:
                    self._watch_attribute(module, path)
        finally:
            self._compile()

    def _watch_global(self, scope: dict[str, Any], root: str, path: Sequence[str]) -> None:
        if root not in scope:
            value = getattr(builtins, root, None)
            if root in _PURE_BUILTINS or (isinstance(value, type) and issubclass(value, Exception)):
                return
        name = ".".join([root, *path])
        holder, expected = self._globals.setdefault(id(scope), (_Globals(scope), {}))
        value = _follow(holder, [root, *path])
        if not (_is_constant(value) or _is_watched_function(value)):
            raise Unrecognized(f"uses `{name}`")
        expected[name] = value

    def _watch_attribute(self, module: nn.Module, path: Sequence[str]) -> None:
        if not path:
            raise Unrecognized("hands the module itself on")
        first, name = _follow(module, path[:1]), ".".join(path)
        if first is _MISSING:
            self._missing.add(path[0])
        elif first is None:
            self._own[path[0]] = None
        elif path[0] in module._parameters or path[0] in module._buffers:
            self._own |= {f"{path[0]}.dtype": first.dtype, f"{path[0]}.shape": first.shape}
        elif isinstance(first, nn.Module) and len(path) == 1:
            self._children.add(name)
        else:
            value = _follow(first, path[1:])
            if isinstance(value, MethodType) and value.__self__ is module:
                name, value = f"{name}.__func__", value.__func__
            is_known = _is_constant(value) or _is_watched_function(value)
            if not is_known or isinstance(first, nn.Module | Tensor):
                raise Unrecognized(f"reads `{name}`")
            self._own[name] = value

    def _compile(self) -> None:
        def comparison(expected: dict[str, Any]) -> tuple[Any, tuple[Any, ...]]:
            # The first name is repeated, since `attrgetter` gives a tuple only for two or more.
            names = [next(iter(expected)), *expected]
            return attrgetter(*names), tuple(expected[name] for name in names)

        self._of_module = [comparison(self._own)] if self._own else []
        self._of_globals = [(x, *comparison(names)) for x, names in self._globals.values() if names]

    def hold(self, module: nn.Module) -> bool:
        try:
            for read, expected in self._of_module:
                if read(module) != expected:
                    return False
            for scope, read, expected in self._of_globals:
                if read(scope) != expected:
                    return False
        except (AttributeError, RuntimeError, ValueError):  # gone, or now an array
            return False
        for name in self._children:
            if module._modules.get(name) is None:
                return False
        return not (self._missing and any(hasattr(module, name) for name in self._missing))
