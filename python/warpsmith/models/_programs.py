"""A module's recorded and fused `forward`, for each kind of call that its class has had."""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.compiler import is_compiling

from ..ops._op import constant_when_compiled, is_exporting_onnx
from . import patterns
from ._linear_attention import with_stand_ins
from ._patching import as_forward, own_tensors
from .recording import Guard, Recorder, Unrecognized, record

_MOST_KEPT = 64  # for a class
# Past this many recordings of one module, something that it reads keeps changing.
_MOST_RECORDINGS = 48
_LIBRARIES = ("transformers", "timm")
# The layers of `torch.nn` give these by themselves.
_OF_LAYERS = {"linear", "layer_norm", "rms_norm", "gelu", "silu", "conv2d"}


class Program(NamedTuple):
    """`run` takes what `guard` gives. Without it the module's own code runs, for `reason`."""

    guard: Guard
    run: Callable[..., Any] | None = None
    gives: tuple[str, ...] = ()
    reason: str = ""


def _compiled(
    module: nn.Module,
    forward: Any,
    call: tuple[Any, Any],
    passes: patterns.Passes,
    *,
    is_real: bool,
) -> Program:
    recorder = Recorder(is_lenient=not is_real)
    try:
        return _program_of(recorder, module, forward, call, passes)
    finally:
        recorder.release()


def _program_of(
    recorder: Recorder, module: nn.Module, forward: Any, call: Any, passes: patterns.Passes
) -> Program:
    tape = recorder.tape
    try:
        record(recorder, module, forward, *call)
    except Unrecognized as unrecognized:
        return Program(tape.guards.compiled([]), reason=f"its `forward` {unrecognized}")
    rewriting = patterns.Rewriting(tape, type(module).__module__.partition(".")[0] in _LIBRARIES)
    for rewrite in passes:
        rewrite(rewriting)
    parts = (node.target for node in tape.graph.nodes if isinstance(node.target, patterns.Part))
    gives = tuple(dict.fromkeys(part.gives() for part in parts))
    if not set(gives) - (_OF_LAYERS if recorder.has_layers else set()):
        reason = "its `forward` computes nothing that there is a pattern for"
        return Program(tape.guards.compiled([]), reason=reason)
    for node in tape.graph.find_nodes(op="placeholder"):
        if not node.users:
            tape.graph.erase_node(node)
    code = tape.graph.python_code("self")
    scope = dict(code.globals)
    exec(code.src, scope)
    sources = [node.meta["source"] for node in tape.graph.find_nodes(op="placeholder")]
    return Program(tape.guards.compiled(["None", *sources]), scope.pop("forward"), gives)


class Programs:
    """For one set of passes."""

    def __init__(self, passes: patterns.Passes) -> None:
        self._passes = passes
        self._known: dict[tuple[type, Any], list[Program]] = {}
        self._forwards: dict[Any, Callable[..., Any]] = {}
        self._recordings: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()

    def _record(self, module: nn.Module, forward: Any, call: tuple[Any, Any]) -> Program | None:
        with self._lock:
            count = self._recordings[module] = self._recordings.get(module, 0) + 1
            if count > _MOST_RECORDINGS:
                return None
            program = _compiled(module, forward, call, self._passes, is_real=True)
            key = type(module), forward
            self._known[key] = [program, *self._known.get(key, ())][:_MOST_KEPT]
        return program

    def _run(self, forward: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        program: Program | None
        for program in self._known.get((type(module), forward), ()):
            if (inputs := program.guard(module, args, kwargs)) is not None:
                break
        else:
            program = self._record(module, forward, (args, kwargs))
            inputs = program and program.guard(module, args, kwargs)
        if program is None or program.run is None or inputs is None:
            return with_stand_ins(forward)(module, *args, **kwargs)
        return program.run(*inputs)

    def _in_place_of(self, forward: Any) -> Callable[..., Any]:
        if (inner := _checkpointed(forward)) is None:
            return functools.partial(self._run, forward)
        cells = tuple(
            CellType(self._in_place_of(inner)) if cell.cell_contents is inner else cell
            for cell in forward.__closure__
        )
        return FunctionType(forward.__code__, forward.__globals__, None, None, cells)

    def forward(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        own = type(module).forward
        if own not in self._forwards:
            self._forwards[own] = self._in_place_of(own)
        return self._forwards[own](module, *args, **kwargs)


def _checkpointed(forward: Any) -> Any:
    """What transformers' wrapper for gradient checkpointing wraps. The wrapper runs as it is."""
    name = getattr(getattr(forward, "__code__", None), "co_name", None)
    return getattr(forward, "__wrapped__", None) if name == "forward_with_checkpointing" else None


EAGER = Programs(patterns.EVERYTHING)


@as_forward
def recorded_forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    # A compiler fuses these parts itself, and could not follow a recording.
    if is_compiling():
        return type(self).forward(self, *args, **kwargs)
    return EAGER.forward(self, args, kwargs)


@functools.cache
def linear_attention_forward(kind: Any) -> Callable[..., Any]:
    """Under a compiler too it has our kernels, since the layer's own loop would be unrolled."""
    traced = SimpleNamespace()

    @constant_when_compiled
    def choose() -> None:
        # ONNX has no triangular solver, which transformers' own code then does without.
        traced.forward = kind.forward if is_exporting_onnx() else with_stand_ins(kind.forward)

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            return EAGER.forward(self, args, kwargs)
        choose()
        return traced.forward(self, *args, **kwargs)

    return as_forward(forward)


def _made_up_call(module: nn.Module, forward: Any, rank: int) -> tuple[Any, Any]:
    """A tensor for each argument that needs one. transformers' rotary tables are a pair."""
    tensors = (x for part in module.modules() for x in own_tensors(part) if x.is_floating_point())
    dtype = next((x.dtype for x in tensors), torch.float32)
    tensor = torch.empty([2] * rank, dtype=dtype, device="meta")
    _, _, *others = inspect.signature(forward).parameters.values()
    keywords: dict[str, Any] = {
        x.name: None if "mask" in x.name else tensor
        for x in others
        if x.default is x.empty and x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)
    }
    keywords |= {x.name: (tensor, tensor) for x in others if x.name == "position_embeddings"}
    return (tensor,), keywords


_typical: dict[tuple[type, Any], list[Program]] = {}


def typical_program(module: nn.Module) -> Program:
    """For a call that is made up. It tells whether recording pays, before there is a real one."""
    forward = type(module).forward
    while inner := _checkpointed(forward):
        forward = inner
    is_spatial = any(isinstance(part, nn.Conv2d) for part in module.modules())
    found = []
    for rank in (4, 3) if is_spatial else (3, 4):
        call, key = _made_up_call(module, forward, rank), (type(module), forward)
        fitting = (x for x in _typical.get(key, ()) if x.guard(module, *call) is not None)
        if (program := next(fitting, None)) is None:
            program = _compiled(module, forward, call, patterns.EVERYTHING, is_real=False)
            _typical[key] = [program, *_typical.get(key, ())][:_MOST_KEPT]
        if program.run is not None:
            return program
        found.append(program)
    return found[0]


@functools.cache
def is_recordable(kind: Any) -> bool:
    """Whether the class has a `forward` of its own that takes something."""
    package = kind.__module__.partition(".")[0]
    if package in ("torch", "warpsmith", "peft") and kind is not nn.Sequential:
        return False
    forward = inspect.unwrap(kind.forward)
    is_own = inspect.isfunction(forward) and kind.forward is not nn.Module.forward
    return is_own and forward.__code__.co_argcount > 1 and not hasattr(kind, "base_model_prefix")
