"""Stand-ins for tensors and their sizes. What is done to them becomes a `torch.fx` graph."""

import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from . import facts
from ._bytecode import unpacked_length
from ._guards import Guards, Unrecognized
from .forms import FORMS, activate, cast

_MOST_NODES = 4000
_METADATA = ("device", "is_cuda", "is_meta", "requires_grad", "is_nested")
_OF_TENSORS = ("T", "mT", "real", "imag", "values", "indices", *_METADATA)
_PURE = ("max", "amax", "floordiv", "exp", "softplus", "repeat_interleave", "tensor_split")
_SPLITS = ("chunk", "split", "unbind")
_FRESH = ("linear", "conv2d", "add", "mul", "layer_norm")


def _is_in_place(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if inspect.isfunction(function):
        kwargs = inspect.signature(function).bind(*args, **kwargs).arguments
    return name.endswith("_") or kwargs.get("out") is not None or bool(kwargs.get("inplace"))


class Tape:
    """The graph, and the guards under which it is what the code computes.

    A node's `meta` may hold its `rank` and `dtype`, its Python `kind`, the `name` of its form, and
    its `epoch`, which counts the earlier nodes that may have written to a tensor. Only a `pure`
    node may be dropped. An input has its `source` among the guards, and an `example`.
    """

    def __init__(self) -> None:
        self.graph, self.guards = Graph(), Guards()
        self.guards.require(f"not {self.guards.constant(torch._C._get_tracing_state)}()")
        self.autocasts = self.ask(torch._C._is_any_autocast_enabled)
        self._epoch = 0
        self._inputs: dict[str, Node] = {}
        self._rebound: list[tuple[Symbol, Node]] = []

    def release(self) -> None:
        for node in self._inputs.values():
            del node.meta["example"]

    def ask(self, question: Callable[[], Any]) -> Any:
        """Its answer, which then has to stay the same."""
        self.guards.expect(f"{self.guards.constant(question)}()", answer := question())
        return answer

    def input(self, source: str, example: Any) -> Node:
        if source not in self._inputs:
            with self.graph.inserting_before(None):
                node = self._inputs[source] = self.graph.placeholder(f"input{len(self._inputs)}")
            node.meta.update(source=source, example=example, kind=type(example), epoch=0)
            if isinstance(example, Tensor):
                self.guards.expect(f"{source}.dtype", example.dtype)
                self.guards.expect(f"{source}.ndim", example.ndim)
                node.meta.update(rank=example.ndim, dtype=example.dtype)
        return self._inputs[source]

    def argument(self, value: Any) -> Any:
        """As a node takes it."""
        kind = type(value)
        if kind is Symbol:
            return value._node
        if hasattr(kind, "_view_node"):
            return value._view_node()
        if isinstance(value, tuple | list) and not hasattr(value, "_fields"):
            return (list if isinstance(value, list) else tuple)(map(self.argument, value))
        if isinstance(value, dict):
            return {self.argument(key): self.argument(x) for key, x in value.items()}
        if kind is slice:
            return slice(*map(self.argument, (value.start, value.stop, value.step)))
        if value is None or value is ... or kind in (bool, int, float, str, torch.dtype):
            return value
        raise Unrecognized(f"hands on a {kind.__name__}")

    def add(self, target: Any, args: Any, kwargs: Any = None, **meta: Any) -> Node:
        """From a function, or a method's name, and arguments as nodes take them."""
        if len(self.graph.nodes) > _MOST_NODES:
            raise Unrecognized("is too long")
        op = "call_method" if isinstance(target, str) else "call_function"
        node = self.graph.create_node(op, target, tuple(args), kwargs)
        self._epoch += meta.get("mutates", False)
        node.meta.update(meta, epoch=self._epoch)
        return node

    def finish(self, result: Any) -> None:
        self.graph.output(self.argument(result)).meta["epoch"] = self._epoch

    def add_form(self, target: Any, *args: Any) -> Node:
        name = target if isinstance(target, str) else target.__name__
        node = self.add(target, args, name=name, pure=target is not F.dropout)
        if all(map(facts.is_number, args)):
            is_whole = name != "truediv" and not any(map(self._is_float, args))
            node.meta["kind"] = int if is_whole else float
            return node
        node.meta.update(rank=facts.rank_after(node), dtype=facts.dtype_after(node, self.autocasts))
        if name in _SPLITS:
            node.meta["kind"] = tuple
        elif node.meta["rank"] is not None:
            node.meta["kind"] = Tensor
        return node

    @staticmethod
    def _is_float(value: Any) -> bool:
        return (value.meta["kind"] if isinstance(value, Node) else type(value)) is float

    def call(self, name: str, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Of one of PyTorch's functions or methods, or of an operator."""
        given, keywords = self.argument(args), self.argument(kwargs)
        if name in ("relu", "silu") and keywords.get("inplace") and self._is_unshared(given[0]):
            self._rebound.append((args[0], given[0]))
            args[0]._node = self.add_form(activate, given[0], name)
            return args[0]
        try:
            form = FORMS[name](*given, **keywords)
        except (KeyError, TypeError):
            mutates = _is_in_place(name, target, given, keywords)
            is_pure = name in _PURE and not mutates
            return Symbol(self, self.add(target, given, keywords, mutates=mutates, pure=is_pure))
        is_idle_dropout = form[0] is F.dropout and (form[2] == 0 or form[3] is False)
        if is_idle_dropout or (form[0] is cast and form[2] == facts.dtype_of(form[1])):
            return args[0] if args else kwargs["input"]
        if form[0] is torch.softmax and form[3] is not None:
            form = (torch.softmax, self.add_form(cast, form[1], form[3]), form[2], None)
        return Symbol(self, self.add_form(*form))

    @staticmethod
    def _is_unshared(node: Node) -> bool:
        return facts.name_of(node) in _FRESH and not node.users

    def size(self, tensor: Node, dim: Any) -> "Symbol":
        """Counted from the end where possible, so that equal sizes look alike."""
        if (rank := facts.rank_of(tensor)) and type(dim) is int and 0 <= dim < rank:
            dim -= rank
        return Symbol(self, self.add("size", (tensor, dim), name="size", kind=int, pure=True))

    def _known(self, value: Any) -> tuple[str, Any]:
        """The expression and the value of something that the guards can work out by themselves."""
        if not isinstance(value, Node):
            return self.guards.constant(value), value
        if value.op == "placeholder" and facts.is_number(value):
            return value.meta["source"], value.meta["example"]
        owner: Any = value.args[0] if value.args else None
        is_input = isinstance(owner, Node) and owner.op == "placeholder"
        if facts.name_of(value) in ("size", "metadata") and is_input:
            function: Any = Tensor.size if value.target == "size" else getattr
            operands = [(owner.meta["source"], owner.meta["example"]), self._known(value.args[1])]
        elif getattr(value.target, "__module__", None) == "_operator" or value.target is getattr:
            function, operands = value.target, list(map(self._known, value.args))
        else:
            raise Unrecognized("branches on something that it has computed")
        sources, examples = zip(*operands, strict=True)
        return f"{self.guards.constant(function)}({', '.join(sources)})", function(*examples)

    def method_call(self, owner: Node, name: str, args: Any, kwargs: Any) -> tuple[str, Any]:
        """The expression and the result of a method of an input. It must change nothing."""
        given = [self._known(x) for x in self.argument(args)]
        named = {key: self._known(x) for key, x in self.argument(kwargs).items()}
        sources = [*(x for x, _ in given), *(f"{key}={x}" for key, (x, _) in named.items())]
        method = getattr(owner.meta["example"], name)
        result = method(*(x for _, x in given), **{key: x for key, (_, x) in named.items()})
        return f"{owner.meta['source']}.{name}({', '.join(sources)})", result

    def decide(self, node: Node, convert: Callable[[Any], Any]) -> Any:
        """`convert` of the node's value, which then has to stay the same."""
        source, value = self._known(node)
        self.guards.expect(f"{self.guards.constant(convert)}({source})", result := convert(value))
        return result

    def attempt(self, work: Callable[[], Any]) -> tuple[bool, Any]:
        """Whether the work could be recorded, and its result. If not, it leaves no node behind."""
        before, epoch, rebound = set(self.graph.nodes), self._epoch, len(self._rebound)
        try:
            return True, work()
        except Exception:
            self._epoch = epoch
            while len(self._rebound) > rebound:
                symbol, node = self._rebound.pop()
                symbol._node = node
            for node in reversed(self.graph.nodes):
                if node not in before and node.op != "placeholder":
                    self.graph.erase_node(node)
            return False, None


class Symbol:
    """A value that is known only when the graph runs."""

    __slots__ = ("_node", "_tape")

    def __init__(self, tape: Tape, node: Node) -> None:
        self._tape, self._node = tape, node

    def _rank(self) -> int:
        if (rank := facts.rank_of(self._node)) is None:
            raise Unrecognized("needs the rank of a tensor from code that is not recorded")
        return rank

    def _shape(self) -> Any:
        if facts.rank_of(self._node) is None:
            return _Shape(self)
        return tuple(self._tape.size(self._node, dim) for dim in range(self._rank()))

    def _dtype(self) -> Any:
        if dtype := facts.dtype_of(self._node):
            return dtype
        node = self._tape.add(getattr, (self._node, "dtype"), kind=torch.dtype, pure=True)
        return Symbol(self._tape, node)

    def __getattr__(self, name: str) -> Any:
        tape, node = self._tape, self._node
        if (read := node.meta.get("read_attribute")) is not None:
            return read(self, name)
        special: dict[str, Callable[[], Any]] = {
            "shape": self._shape,
            "dtype": self._dtype,
            "ndim": self._rank,
            "dim": lambda: self._rank,
            "size": lambda: lambda dim=None: self._shape() if dim is None else self._shape()[dim],
            "type_as": lambda: lambda other: self.to(other.dtype),
        }
        if name in special:
            return special[name]()
        if node.meta.get("name") == "metadata" or name in _OF_TENSORS:
            form = "metadata" if name in _METADATA else ""
            return Symbol(tape, tape.add(getattr, (node, name), name=form, pure=True))
        if not inspect.isroutine(getattr(Tensor, name, None)):
            raise Unrecognized(f"reads a tensor's `{name}`")
        return lambda *args, **kwargs: tape.call(name, name, (self, *args), kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (call := self._node.meta.get("call")) is None:
            raise Unrecognized("calls something that it has computed")
        return call(self, args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        if (length := unpacked_length(sys._getframe(1))) is None:
            raise Unrecognized("loops over something that it has computed")
        return iter([self[i] for i in range(length)])

    def __getitem__(self, index: Any) -> Any:
        if (read := self._node.meta.get("read_item")) is not None:
            return read(self, index)
        return self._tape.call("getitem", operator.getitem, (self, index), {})

    def __setitem__(self, index: Any, value: Any) -> None:
        self._tape.call("setitem_", operator.setitem, (self, index, value), {})

    def __len__(self) -> int:
        return self._tape.size(self._node, 0).__index__()

    def __bool__(self) -> bool:
        return self._tape.decide(self._node, bool)

    def __index__(self) -> int:
        return self._tape.decide(self._node, operator.index)

    def __int__(self) -> int:
        return self._tape.decide(self._node, int)

    def __float__(self) -> float:
        return self._tape.decide(self._node, float)

    def __hash__(self) -> int:
        return self._tape.decide(self._node, hash)

    def __repr__(self) -> str:
        return self._tape.decide(self._node, repr)

    def __format__(self, specification: str) -> str:
        return format(self._tape.decide(self._node, operator.pos), specification)


class _Shape:
    """Of a tensor whose rank is not known."""

    def __init__(self, tensor: Symbol) -> None:
        self._tensor = tensor

    def __getitem__(self, dim: Any) -> Any:
        if type(dim) is not int:
            self._tensor._rank()
        return self._tensor._tape.size(self._tensor._node, dim)

    def _needs_rank(self, *_: Any) -> Any:
        return self._tensor._rank()

    __iter__ = __len__ = __eq__ = __ne__ = __hash__ = __repr__ = _needs_rank


def _operator(name: str, *, reflected: bool = False, in_place: bool = False) -> Any:
    def method(self: Symbol, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        writes = in_place and not facts.is_number(self._node)
        target = getattr(operator, f"__{'i' * writes}{name}__")
        result = self._tape.call(name + "_" * writes, target, operands, {})
        node = result._node
        if writes:
            node.meta.update({x: self._node.meta.get(x) for x in ("kind", "rank", "dtype")})
        elif "kind" not in node.meta and all(map(facts.is_number, node.args)):
            is_whole = name in ("floordiv", "mod") and not any(map(Tape._is_float, node.args))
            node.meta.update(pure=True, **({"kind": int} if is_whole else {}))
        return result

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"):
    setattr(Symbol, f"__{_name}__", _operator(_name))
    setattr(Symbol, f"__r{_name}__", _operator(_name, reflected=True))
    setattr(Symbol, f"__i{_name}__", _operator(_name, in_place=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "invert", "abs"):
    setattr(Symbol, f"__{_name}__", _operator(_name))
