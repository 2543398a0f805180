"""Follows a `forward` into its helpers and its children, and decides what each call means."""

import inspect
import math
import operator
import sys
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_arg

from ... import nn as ours
from .. import _lora
from .._fp8 import trains_in_fp8
from .._linear_attention import stand_in_for
from .._patching import has_global_hooks, is_bare
from .._quantized_linear import QuantizedLinear
from . import facts
from ._bytecode import scan
from ._guards import Unrecognized
from ._symbols import Symbol, Tape
from ._views import ModuleView, Scope, View, is_constant, is_view, sandboxed, wrap

# Other modules add to these two. A handler gets the recorder, and the call's arguments.
HANDLERS: dict[Any, Callable[..., Any]] = {}
# For a class of arguments, by the name of a method. The first argument is the object.
METHOD_HANDLERS: dict[tuple[type, str], Callable[..., Any]] = {}
TENSOR_TYPES: set[type] = {Tensor, nn.Parameter}

_FUNCTIONAL = ("torch.nn.functional", "torch.functional")
_FACTORIES = ("arange", "empty", "full", "ones", "rand", "randn", "tensor", "zeros")
# No pattern is about these, and their own `forward` is ours already.
_CALLED = (nn.Softmax, nn.LogSoftmax, nn.CrossEntropyLoss)
_OUR_LAYERS = (ours.Linear, ours.LayerNorm, ours.RMSNorm)


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _package_of(value: Any) -> str:
    home = getattr(value, "__globals__", {}).get("__name__") or getattr(value, "__module__", "")
    return str(home).partition(".")[0]


def _is_layer(module: nn.Module) -> bool:
    """Such as a `Linear` with a hook or an adapter: from one tensor to one of the same rank."""
    return isinstance(module, nn.Linear) or hasattr(module, "base_layer")


def _repeats_blocks(module: nn.Module) -> bool:
    """A stack of layers is recorded layer by layer, so that they share one recording."""
    if hasattr(type(module), "base_model_prefix"):
        return True
    for holder in (module, *module.children()):
        if isinstance(holder, nn.Sequential | nn.ModuleList):
            kinds = [type(block) for block in holder if block._modules]
            if len(set(kinds)) < len(kinds):
                return True
    return False


def _has_container(value: Any) -> bool:
    is_tuple = type(value) is tuple
    return any(map(_has_container, value)) if is_tuple else issubclass(type(value), list | dict)


class Recorder:
    """`is_lenient` is for a made-up call, whose recording is never run."""

    def __init__(self, *, is_lenient: bool) -> None:
        self.tape, self.is_lenient = Tape(), is_lenient
        self.views: list[View] = []
        self.has_layers = False  # whether any of `torch.nn`'s was recorded within the module
        self.has_global_hooks = self.tape.ask(has_global_hooks)

    def release(self) -> None:
        """The graph's reference cycles would keep the module and the call's tensors alive."""
        for view in self.views:
            view._view_value = None
        self.tape.release()

    def takes(self, tensor: Tensor) -> bool:
        return self.is_lenient or type(tensor) in TENSOR_TYPES

    def wrap_argument(self, value: Any, expression: str) -> Any:
        """Numbers stay variables, and other objects stay closed: a cache changes as it is used."""
        guards = self.tape.guards
        if type(value) is tuple:
            source = guards.read(expression)
            guards.require(f"type({source}) is tuple and len({source}) == {len(value)}")
            return tuple(self.wrap_argument(x, f"{source}[{i}]") for i, x in enumerate(value))
        if isinstance(value, Tensor):
            guards.expect(f"getattr({guards.read(expression)}, 'is_nested', None)", value.is_nested)
            if value.is_nested:
                raise Unrecognized("is given a nested tensor")
        if isinstance(value, Tensor) or (is_constant(value) and type(value) not in (int, float)):
            return wrap(self, value, expression)
        source = guards.read(expression)
        guards.expect(f"type({source})", type(value))
        node = self.tape.input(source, value)
        return Symbol(self.tape, node) if facts.is_number(node) else self._closed(node)

    def _closed(self, node: Node) -> Symbol:
        node.meta.update(
            read_attribute=self._attribute, read_item=self._item, call=self.call_unrecorded
        )
        return Symbol(self.tape, node)

    def _anything(self, node: Node) -> Symbol:
        """A value that might be None, which the code could test for unseen."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if type(frame.f_globals) is Scope and scan(frame.f_code).tests_results:
                raise Unrecognized("tests a result of code that is not recorded")
            frame = frame.f_back
        node.meta["may_be_none"] = True
        return self._closed(node)

    def _attribute(self, owner: Symbol, name: str) -> Any:
        kind: Any = owner._node.meta.get("kind")
        if handler := METHOD_HANDLERS.get((kind, name)):
            return lambda *args, **kwargs: handler(self, owner, *args, **kwargs)
        raise Unrecognized(f"reads `{name}` from an argument, or from code that is not recorded")

    def _item(self, owner: Symbol, index: Any) -> Symbol:
        return self._anything(self.tape.add(operator.getitem, self.tape.argument((owner, index))))

    def _output(self, result: Symbol, index: Any) -> Symbol:
        """A module returns a tensor, or a tuple that begins with one."""
        is_number = type(index) is int
        node = self.tape.add(operator.getitem, self.tape.argument((result, index)), pure=is_number)
        return self._anything(node) if is_number and index != 0 else Symbol(self.tape, node)

    def call_unrecorded(self, function: Any, args: Any, kwargs: Any) -> Symbol:
        """Of code that is not recorded. It runs in its turn, and may write to what it is given."""
        if _has_container((*args, *kwargs.values())):
            raise Unrecognized("gives a list or a dict to code that is not recorded")
        given = self.tape.argument((function, *args))
        node = self.tape.add(_call, given, self.tape.argument(kwargs), mutates=True)
        node.meta["read_item"] = self._output
        return Symbol(self.tape, node)

    def run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if scan(function.__code__).tests_arguments:
            for value in (*args, *kwargs.values()):
                if type(value) is Symbol and value._node.meta.get("may_be_none"):
                    raise Unrecognized("tests a result of code that is not recorded")
        return sandboxed(self, function)(*args, **kwargs)

    def evaluate(self, function: Any, *args: Any) -> Any:
        """Calls a function that changes nothing. The guards call it again."""
        guards = self.tape.guards
        sources = (x._view_source if is_view(x) else guards.constant(x) for x in args)
        result = function(*(x._view_value if is_view(x) else x for x in args))
        return wrap(self, result, f"{guards.constant(function)}({', '.join(sources)})")

    def _is_operation(self, function: Any, args: Any, kwargs: Any) -> bool:
        if inspect.isfunction(function):
            return function.__globals__["__name__"] in _FUNCTIONAL
        nodes: list[Node] = []
        map_arg(self.tape.argument((args, kwargs)), nodes.append)
        return type(function) is BuiltinFunctionType and (
            bool(nodes) or function.__name__ in _FACTORIES
        )

    def call(self, view: View, args: Any, kwargs: Any) -> Any:
        function: Any = view._view_value
        name = getattr(function, "__name__", type(function).__name__)
        if not (inspect.isroutine(function) or function is torch.finfo):
            raise Unrecognized(f"calls `{name}`")
        if handler := HANDLERS.get(function):
            return handler(self, *args, **kwargs)
        function = stand_in_for(function) or function
        if function is vars(math).get(name, ...):
            return function(*args, **kwargs)
        package = _package_of(function)
        if package == "torch" and self._is_operation(function, args, kwargs):
            if name == "dropout" and function is not F.dropout:  # whose arguments differ
                name = "torch.dropout"
            return self.tape.call(name, function, args, kwargs)
        is_method = package == "torch" and bool(args) and type(args[0]) is ModuleView
        if not inspect.isfunction(function) or (package == "torch" and not is_method):
            raise Unrecognized(f"calls `{name}`")
        return self.run(function, args, kwargs)

    def forward(self, view: ModuleView, function: Any, args: Any, kwargs: Any) -> Any:
        """`function` is the module's own `forward`."""
        module = view._view_value
        if _repeats_blocks(module):
            guards = self.tape.guards
            guards.require(f"{guards.constant(_repeats_blocks)}({view._view_source})")
            raise Unrecognized("runs a stack of layers, each of which is recorded by itself")
        is_whole = function is QuantizedLinear.forward
        if function is nn.Linear.forward:
            is_whole, guards = trains_in_fp8(module), self.tape.guards
            guards.expect(f"{guards.constant(trains_in_fp8)}({view._view_source})", is_whole)
        if is_whole:
            (input,) = self.tape.argument((*args, *kwargs.values()))
            return Symbol(self.tape, self.tape.add_form(F.linear, input, view._view_node(), None))
        if type(module) in _OUR_LAYERS and function is vars(type(module))["forward"]:
            function = type(module).__base__.forward  # type: ignore[union-attr]
        return wrap(self, function, self.tape.guards.constant(function))(view, *args, **kwargs)

    def _adapted(self, view: ModuleView, input: Symbol) -> Any:
        """The result of a LoRA layer, or None if it has to run its own `forward`."""
        guards, adapts = self.tape.guards, _lora.is_adapting(view._view_value)
        guards.expect(f"{guards.constant(_lora.is_adapting)}({view._view_source})", adapts)
        if not adapts:
            return None if adapts is None else view.base_layer(input)
        node = self.tape.add(_lora.adapted, self.tape.argument((input, view)))
        node.meta.update(rank=facts.rank_of(input._node), kind=Tensor, is_layer=True)
        if not self.tape.autocasts:
            node.meta["dtype"] = facts.dtype_of(input._node)
        return Symbol(self.tape, node)

    def call_module(self, view: ModuleView, args: Any, kwargs: Any) -> Any:
        """A child is recorded with its parent, unless it has a hook or cannot be recorded."""
        module, guards, source = view._view_value, self.tape.guards, view._view_source
        kind = type(module)
        self.has_layers |= _package_of(kind) in ("torch", "warpsmith")
        guards.expect(f"{guards.constant(is_bare)}({source})", bare := is_bare(module))
        is_single = len(args) == 1 and type(args[0]) is Symbol and not kwargs
        if _lora.is_lora(module) and is_single and not self.has_global_hooks:
            if (result := self._adapted(view, args[0])) is not None:
                return result
        elif (
            bare
            and not self.has_global_hooks
            and kind not in _CALLED
            and kind.__call__ is nn.Module.__call__
        ):
            guards.expect(f"{guards.constant(kind)}.forward", kind.forward)
            guards.expect(f"{guards.constant(kind)}.__call__", kind.__call__)
            is_whole, result = self.tape.attempt(
                lambda: self.forward(view, kind.forward, args, kwargs)
            )
            if is_whole:
                return result
        result = self.call_unrecorded(view, args, kwargs)
        if _is_layer(module) and args and type(args[0]) is Symbol:
            rank = facts.rank_of(args[0]._node)
            result._node.meta.update(rank=rank, kind=Tensor, read_item=None, is_layer=True)
        return result


def _assert(recorder: Recorder, condition: Any, _message: str) -> None:
    if not (recorder.is_lenient or condition):
        raise Unrecognized("refuses its input")


def evaluated(function: Any) -> None:
    """Declares that the function changes nothing, and takes no tensor."""
    HANDLERS[function] = lambda recorder, *args: recorder.evaluate(function, *args)


HANDLERS[torch._assert] = _assert
HANDLERS[inspect.signature] = lambda _, method: method.__signature__
HANDLERS[torch.finfo] = lambda _, dtype: torch.finfo(dtype)
for _question in (
    *(torch.is_grad_enabled, torch.is_autocast_enabled, torch.get_autocast_dtype),
    *(torch.jit.is_scripting, torch.jit.is_tracing),  # type: ignore[attr-defined]
    torch.compiler.is_compiling,
):
    evaluated(_question)
