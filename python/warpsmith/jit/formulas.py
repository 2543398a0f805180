"""`elementwise`: an expression, made a full op."""

import ctypes
import math
import struct
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..ops import _checks
from ..ops._checks import FLOAT_DTYPES, BadArgument
from ..ops._op import is_plain
from ..ops._outputs import Output, layout_like
from . import _gpu
from ._codegen import THREADS, Specialisation, kernel_source
from ._custom_op import CustomOp, is_observed
from ._expression import Node, gradients, in_order, number, parse
from ._functions import FUNCTIONS
from ._layouts import C_TYPES, NUMBER, VECTOR_BYTES, Reader, reader_for, with_few_axes
from ._source import tidied
from .kernels import Kernel, kernel

Found = TypeVar("Found")

_GRAD = Node("input", value="the gradient")
_CONCRETE_TYPES = (Tensor, torch.nn.Parameter, int, float)
_MOST_REMEMBERED = 1024
_WORD = struct.Struct("Q")
_SHORT_POSITIONS = 2**31  # as in core/indexer.h


def _result_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    """As in PyTorch, a tensor of no dimensions widens no other, and integers give floats."""
    floating = [tensor for tensor in tensors if tensor.is_floating_point()]
    deciding = [tensor for tensor in floating if tensor.dim() > 0] or floating
    return reduce(torch.promote_types, [t.dtype for t in deciding] or [torch.get_default_dtype()])


def _leading(tensors: Sequence[Tensor]) -> Tensor:
    """The one whose device the result has."""
    return ([t for t in tensors if t.dim() > 0 or t.device.type != "cpu"] or tensors)[0]


def _form_of(argument: Any) -> Hashable:
    """All of an argument that a plan depends on."""
    if not isinstance(argument, Tensor):
        return None
    misalignment = argument.data_ptr() % VECTOR_BYTES
    return argument.shape, argument.stride(), argument.dtype, argument.device, misalignment


def _value_of(argument: Any, reader: Reader) -> bytes:
    if reader is not NUMBER:
        return _WORD.pack(argument.data_ptr()) + reader.rest
    # Unlike struct, ctypes rounds what is too large to infinity, as PyTorch does.
    return bytes(ctypes.c_float(argument.item() if isinstance(argument, Tensor) else argument))


def _remembered(memory: dict[Hashable, Found], key: Hashable, find: Callable[[], Found]) -> Found:
    if (found := memory.get(key)) is None:
        if len(memory) >= _MOST_REMEMBERED:
            memory.clear()
        found = memory[key] = find()
    return found


class _Plan(NamedTuple):
    """A launch, less the addresses and numbers."""

    function: _gpu.Function
    device: torch.device
    readers: list[Reader]
    outputs: list[Output]
    elements: int
    blocks: int


class FormulaOp(CustomOp):
    saves_outputs = False
    makes_own_outputs = True

    def __init__(self, expression: str, inputs: Sequence[str], name: str) -> None:
        self.expression, self.inputs = expression, tuple(inputs)
        self._nodes = [Node("input", value=name) for name in inputs]
        self._root = parse(expression, dict(zip(inputs, self._nodes, strict=True)))
        self._gradients = gradients(self._root, self._nodes, _GRAD)
        self._kernels: dict[str, Kernel] = {}
        self._plans: dict[Hashable, _Plan] = {}
        self._described: dict[Hashable, list[Output]] = {}

        # The reference's steps, as plain values that torch.compile can follow.
        places = {node.identity: place for place, node in enumerate(self._nodes)}
        self._steps: list[tuple[str, Any]] = []
        for node in in_order([self._root]):
            if node.identity not in places:
                operands = tuple(places[operand.identity] for operand in node.operands)
                self._steps.append((node.function, operands or node.value))
                places[node.identity] = len(places)
        self._result_place = places[self._root.identity]
        zero = number(0).identity
        self._idle_places = [i for i, grad in enumerate(self._gradients) if grad.identity == zero]
        super().__init__(name, FLOAT_DTYPES)

    def __repr__(self) -> str:
        return f"<op {self.name}({', '.join(self.inputs)}) = {self.expression.strip()}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return FormulaOp, (self.expression, self.inputs, self.name)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        rest = self.inputs[len(arguments) :]
        if len(arguments) + len(named) != len(self.inputs) or any(n not in named for n in rest):
            came = ", ".join([f"{len(arguments)} by position", *named])
            raise TypeError(f"{self.name} takes {', '.join(self.inputs)}; got {came}")
        return super().__call__(*arguments, *[named[name] for name in rest])

    def describe(self, arguments: Sequence[Any]) -> list[Output]:
        if not all(type(argument) in _CONCRETE_TYPES for argument in arguments) or is_observed():
            return self._describe(arguments)
        key = tuple(map(_form_of, arguments))
        return _remembered(self._described, key, lambda: self._describe(arguments))

    def _describe(self, arguments: Sequence[Any]) -> list[Output]:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        leading = _leading(tensors)
        shape: Sequence[int] = ()
        for name, argument in zip(self.inputs, arguments, strict=True):
            if argument is None or (isinstance(argument, Tensor) and argument.is_complex()):
                came = "is None" if argument is None else "is complex"
                raise BadArgument(TypeError, name, came, "a real tensor or number")
            if isinstance(argument, Tensor):
                if argument.device != leading.device and (argument.dim() or not argument.is_cpu):
                    wanted = f"the same device as the others, {leading.device}"
                    raise BadArgument(RuntimeError, name, f"is on {argument.device}", wanted)
                try:
                    shape = _checks.broadcast_shapes(torch.Size(shape), argument.shape)
                except RuntimeError:
                    came, wanted = (
                        f"has shape {tuple(argument.shape)}",
                        f"one that broadcasts with {shape}",
                    )
                    raise BadArgument(RuntimeError, name, came, wanted) from None
        return [layout_like(tensors, shape, _result_dtype(tensors))]

    def reference(self, *arguments: Any) -> Tensor:
        """In float32 and rounded once, as the kernel is."""
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if not is_compiling() and all(map(is_plain, tensors)):
            self._outputs(arguments)
        dtype, leading = _result_dtype(tensors), _leading(tensors)
        working = torch.promote_types(dtype, torch.float32)
        one = leading.new_ones((), dtype=working)
        values = [
            a.to(leading.device, working) if isinstance(a, Tensor) else one * a for a in arguments
        ]
        for function, operands in self._steps:
            if function == "number":
                values.append(one * operands)
            else:
                values.append(FUNCTIONS[function].torch(*[values[place] for place in operands]))
        result = values[self._result_place]
        # An input that no slope leads to still lends its shape, and gets a gradient of zeros.
        for place in self._idle_places:
            result = torch.where(one > 0, result, values[place])
        return result.to(dtype, copy=not self._steps)

    def _plan(
        self,
        roots: Sequence[Node],
        arguments: Sequence[Any],
        like: Output,
        dtypes: Sequence[torch.dtype],
    ) -> _Plan:
        leading = _leading([argument for argument in arguments if isinstance(argument, Tensor)])
        count, width = math.prod(like.shape), VECTOR_BYTES // like.dtype.itemsize
        readers = [
            reader_for(a, like, width)
            if isinstance(a, Tensor) and a.device == leading.device
            else NUMBER
            for a in arguments
        ]
        types = Specialisation(
            tuple(reader.type for reader in readers),
            tuple(C_TYPES[dtype] for dtype in dtypes),
            C_TYPES[like.dtype],
            "uint32_t" if count < _SHORT_POSITIONS else "int64_t",
            width,
        )
        is_gradient = len(arguments) > len(self.inputs)
        name = f"{self.name}_{'backward' if is_gradient else 'forward'}"
        source = kernel_source(name, [*self._nodes, *[_GRAD] * is_gradient], roots, types)
        if source not in self._kernels:
            with torch.cuda.device(leading.get_device()):
                self._kernels[source] = kernel(source, f"warpsmith::jit::{name}")
        function = self._kernels[source].loaded_on(_gpu.index_of(leading))
        outputs = [like._replace(dtype=dtype) for dtype in dtypes]
        return _Plan(
            function, leading.device, readers, outputs, count, -(-count // (THREADS * width))
        )

    def _run(
        self,
        roots: Sequence[Node],
        arguments: Sequence[Any],
        like: Output,
        dtypes: Sequence[torch.dtype],
    ) -> list[Tensor]:
        """`arguments` has the gradient last, if the roots are gradients."""
        arguments = [
            with_few_axes(a.resolve_neg(), like) if isinstance(a, Tensor) else a for a in arguments
        ]
        key = (*roots, *dtypes, *map(_form_of, arguments))
        plan = _remembered(self._plans, key, lambda: self._plan(roots, arguments, like, dtypes))
        results = [output.empty(plan.device) for output in plan.outputs]
        values = [_WORD.pack(plan.elements)]
        values += map(_value_of, arguments, plan.readers)
        values += [_WORD.pack(result.data_ptr()) for result in results]
        plan.function.launch((plan.blocks, 1, 1), (THREADS, 1, 1), 0, values)
        return results

    def launch(self, arguments: Sequence[Any], outputs: Sequence[Output]) -> list[Tensor]:
        return self._run([self._root], arguments, outputs[0], [outputs[0].dtype])

    def launch_backward(
        self,
        grads: Sequence[Tensor],
        outputs: Sequence[Tensor],
        arguments: Sequence[Any],
        wanted: Sequence[bool],
    ) -> list[Tensor]:
        is_tensor = [isinstance(argument, Tensor) for argument in arguments]
        tensors = list(compress(compress(arguments, is_tensor), wanted))
        roots = list(compress(compress(self._gradients, is_tensor), wanted))
        (like,) = self.describe(arguments)
        # What will be summed over a broadcast stays in float32 until then.
        dtypes = [t.dtype if t.shape == like.shape else torch.float32 for t in tensors]
        full = self._run(roots, [*arguments, *grads], like, dtypes)
        return [grad.sum_to_size(tensor.shape) for grad, tensor in zip(full, tensors, strict=True)]


def elementwise(
    expression: str, inputs: Sequence[str] = ("x",), *, name: str = "elementwise"
) -> FormulaOp:
    """An op that computes `expression` of `inputs`: tensors that broadcast, or numbers.

    The expression means what it does in PyTorch, computed in float32. Gradients are derived from
    it. A kernel is compiled at the first call with each combination of dtypes and layouts.
    """
    if not isinstance(expression, str):
        raise TypeError("warpsmith.jit.elementwise: `expression` is not a string")
    names = inputs.replace(",", " ").split() if isinstance(inputs, str) else list(inputs)
    are_names = all(isinstance(given, str) and given.isidentifier() for given in names)
    if not names or not are_names or len(set(names)) != len(names):
        raise ValueError(
            f"warpsmith.jit.elementwise: `inputs` is {inputs!r}; wanted distinct names"
        )
    return FormulaOp(tidied(expression), names, name)
