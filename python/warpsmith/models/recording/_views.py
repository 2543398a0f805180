"""Stand-ins for modules, configs and functions. Each read through one leaves a guard."""

import builtins
import enum
import inspect
from collections.abc import Iterator
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.immutable_collections import immutable_dict, immutable_list

from .._patching import behind_hub
from . import facts
from ._bytecode import scan
from ._guards import Unrecognized
from ._symbols import Symbol

if TYPE_CHECKING:
    from ._recorder import Recorder

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype)
_PURE_BUILTINS = (
    "abs all any bool dict enumerate float getattr hasattr int len list max range reversed"
    " round slice str sum tuple zip"
)
_MISSING = object()


def is_constant(value: object) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(is_constant, value))  # type: ignore[call-overload]
    return type(value) in _CONSTANTS or issubclass(type(value), enum.Enum)


def is_view(value: object) -> bool:
    return issubclass(type(value), View)


def wrap(recorder: "Recorder", value: Any, expression: str, name: str = "") -> Any:
    """What the recorded code gets in place of `value`, which the guards reach by `expression`."""
    guards = recorder.tape.guards
    # A layer's number stays a variable, so that all layers share one recording.
    if is_constant(value) and not (type(value) is int and name.endswith("idx")):
        guards.expect(expression, value)
        return value
    if type(value) is list and all(map(is_constant, value)):
        guards.expect(expression, list(value))
        return immutable_list(value)
    if type(value) is dict and all(map(is_constant, value.values())):
        guards.expect(expression, dict(value))
        return immutable_dict(value)
    if (function := behind_hub(value)) is not value:  # ours take the place of the hub's kernels
        guards.expect(expression, value)
        return View(recorder, function, guards.constant(function))
    if inspect.isroutine(value) and not isinstance(value, MethodType):
        guards.expect(expression, value)
        return View(recorder, value, guards.constant(value))
    if inspect.ismodule(value) or isinstance(value, type):
        guards.expect(expression, value)
        return View(recorder, value, guards.constant(value))
    source = guards.read(expression)
    guards.expect(f"type({source})", type(value))
    if isinstance(value, Tensor) and not recorder.takes(value):
        raise Unrecognized(f"uses a {type(value).__name__}")
    if isinstance(value, Tensor | int):
        node = recorder.tape.input(source, value)
        node.meta["is_own"] = bool(name)
        return Symbol(recorder.tape, node)
    return (ModuleView if isinstance(value, nn.Module) else View)(recorder, value, source)


class View:
    """Its own names begin with `_view`, and so hide none of the object's."""

    __slots__ = ("_view_recorder", "_view_source", "_view_value")

    def __init__(self, recorder: "Recorder", value: Any, source: str) -> None:
        self._view_recorder, self._view_value, self._view_source = recorder, value, source
        recorder.views.append(self)

    def _view_node(self) -> Node:
        return self._view_recorder.tape.input(self._view_source, self._view_value)

    def _view_attribute(self, name: str) -> Any:
        recorder, source = self._view_recorder, self._view_source
        if (value := getattr(self._view_value, name, _MISSING)) is _MISSING:
            recorder.tape.guards.require(f"not hasattr({source}, {name!r})")
            raise AttributeError(name)
        expression = f"{source}.{name}" if name.isidentifier() else f"getattr({source}, {name!r})"
        if isinstance(value, MethodType) and value.__self__ is self._view_value:
            return _bound(self, wrap(recorder, value.__func__, f"{expression}.__func__"))
        return wrap(recorder, value, expression, name)

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_view"):
            return object.__getattribute__(self, name)
        return self._view_attribute(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_view"):
            raise Unrecognized(f"sets `{name}`")
        object.__setattr__(self, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if type(self._view_value) is partial:
            return self.func(*self.args, *args, **{**self.keywords, **kwargs})
        return self._view_recorder.call(self, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self._view_attribute("__getitem__")(key)

    def _view_refuse(self, *_: Any) -> Any:
        raise Unrecognized(f"looks into a {type(self._view_value).__name__}")

    __eq__ = __ne__ = __hash__ = __bool__ = __repr__ = _view_refuse
    __iter__ = __len__ = __contains__ = _view_refuse


def _bound(owner: View, function: View) -> Any:
    method = partial(function, owner)
    if inspect.isfunction(real := function._view_value):  # some helpers count its arguments
        method.__signature__ = inspect.signature(MethodType(real, owner))  # type: ignore[attr-defined]
    return method


class ModuleView(View):
    __slots__ = ()

    def _view_state(self) -> str:
        return self._view_recorder.tape.guards.read(f"{self._view_source}.__dict__")

    def _view_attribute(self, name: str) -> Any:
        module, recorder, state = self._view_value, self._view_recorder, self._view_state()
        if name == "__class__":
            return wrap(recorder, type(module), recorder.tape.guards.constant(type(module)))
        if isinstance(inspect.getattr_static(type(module), name, None), property):
            raise Unrecognized(f"reads the property `{name}`")
        # Straight from the dictionaries, since `nn.Module.__getattr__` takes ten times as long.
        if name in vars(module) and not isinstance(vars(module)[name], MethodType):
            return wrap(recorder, vars(module)[name], f"{state}[{name!r}]", name)
        for group in ("_parameters", "_buffers", "_modules"):
            if name in (members := vars(module)[group]):
                source = recorder.tape.guards.read(f"{state}[{group!r}]")
                return wrap(recorder, members[name], f"{source}[{name!r}]", name)
        return View._view_attribute(self, name)

    def _view_members(self) -> list[Any]:
        module = self._view_value
        if type(module) not in (nn.Sequential, nn.ModuleList):
            self._view_refuse()
        names = list(module._modules)
        self._view_recorder.tape.guards.expect(f"list({self._view_state()}['_modules'])", names)
        return [self._view_attribute(name) for name in names]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._view_recorder.call_module(self, args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._view_members())

    def __len__(self) -> int:
        return len(self._view_members())

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            self._view_refuse()
        return self._view_members()[index]


def _isinstance(value: Any, kinds: Any) -> bool:
    real = tuple(
        x._view_value if is_view(x) else x for x in (kinds if type(kinds) is tuple else (kinds,))
    )
    if type(value) is not Symbol:
        return isinstance(value._view_value if is_view(value) else value, real)
    if (kind := value._node.meta.get("kind")) is None:
        raise Unrecognized("asks for the type of something that it has computed")
    return issubclass(kind, real)


def _min(*args: Any, **kwargs: Any) -> Any:
    """No size is below 0, which spares a branch on it."""
    sizes = [x for x in args if type(x) is Symbol and facts.name_of(x._node) == "size"]
    if len(args) == 2 and len(sizes) == 1 and any(type(x) is int and x == 0 for x in args):
        return 0
    return min(*args, **kwargs)


class Scope(dict[str, Any]):
    """A function's globals. Python asks a subclass of `dict` for each name as it is used."""

    def __init__(self, recorder: "Recorder", names: dict[str, Any]) -> None:
        super().__init__()
        self._recorder, self._names = recorder, names

    def __missing__(self, name: str) -> Any:
        if name in self._names:
            source = f"{self._recorder.tape.guards.constant(self._names)}[{name!r}]"
            return wrap(self._recorder, self._names[name], source)
        if name in ("isinstance", "min"):
            return _isinstance if name == "isinstance" else _min
        if name not in _PURE_BUILTINS.split():
            raise Unrecognized(f"uses `{name}`")
        return getattr(builtins, name)


def sandboxed(recorder: "Recorder", function: FunctionType) -> FunctionType:
    """The same code, with nothing but stand-ins within its reach."""
    if refusal := scan(function.__code__).refusal:
        raise Unrecognized(refusal)
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    if not is_constant(defaults):
        raise Unrecognized("has a default argument that can change")
    constant = recorder.tape.guards.constant
    cells = tuple(
        CellType(wrap(recorder, cell.cell_contents, f"{constant(cell)}.cell_contents"))
        for cell in function.__closure__ or ()
    )
    scope = Scope(recorder, function.__globals__)
    twin = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
