"""What the tools know about an op. One spec drives its tests, `verify`, `bench` and the docs."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..ops._checks import FLOAT_DTYPES
from ..ops._op import Op

Shape = tuple[int, ...]


class Sample:
    """The shapes of a call's tensors, and its other arguments."""

    def __init__(self, *shapes: Shape, **options: Any) -> None:
        self.shapes = shapes
        self.options = options

    def suited(self, tensors: list[Tensor]) -> list[Tensor]:
        """As `Spec.suited`, and after it, for what only this sample asks of its tensors."""
        return tensors

    def smaller(self, elements: int, *, is_product: bool) -> "Sample":
        sample = copy.copy(self)
        sample.shapes = self.shrunk(elements, is_product=is_product)
        return sample

    def shrunk(self, elements: int, *, is_product: bool) -> tuple[Shape, ...]:
        """Shapes of about that many elements, by fewer leading rows."""
        if is_product:
            # A matrix product's work grows with every size, so all are cut.
            most = round(elements ** (1 / 3))
            return tuple(tuple(min(size, most) for size in shape) for shape in self.shapes)
        first = self.shapes[0]
        rows = self._rows_within(elements)
        return tuple(
            (rows, *s[1:]) if len(s) == len(first) and s[0] == first[0] else s for s in self.shapes
        )

    def _rows_within(self, elements: int) -> int:
        first = self.shapes[0]
        return max(1, min(first[0], first[0] * elements // math.prod(first)))

    def _sizes(self) -> str:
        shapes = ("x".join(map(str, shape)) or "scalar" for shape in self.shapes)
        return ", ".join(dict.fromkeys(shapes))

    def __repr__(self) -> str:
        options = (f"{key}={value}".replace("torch.", "") for key, value in self.options.items())
        return " ".join([self._sizes(), *options])


class Evidence(NamedTuple):
    """A call in float64, from which a spec derives the error that float32 arithmetic may add."""

    inputs: Sequence[Tensor]
    options: Mapping[str, Any]
    output: Tensor
    grad: Tensor  # of the output
    eps: float  # of the coarser of the input's and the output's dtype
    grads: Sequence[Tensor] = ()  # of every output
    gradients: Sequence[Tensor] = ()  # of every variable


class Cost(NamedTuple):
    bytes: int
    flops: int


@dataclass(frozen=True)
class _Slot:
    """Stands for a sample's tensor among an op's arguments."""

    place: int


def distinct_bytes(tensor: Tensor) -> int:
    sizes = (
        size
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        if stride or not size
    )
    return math.prod(sizes) * tensor.element_size()


@dataclass(frozen=True)
class Spec:
    op: Op
    function: Callable[..., Any]
    samples: Sequence[Sample]
    # For each element of the largest tensor; an exponential counts as one.
    flops_per_element: int
    # The absolute tolerance, beyond that of rounding. One, or a list with one for each output.
    atol: Callable[[Evidence], Any] = lambda _: 0.0
    grad_atols: Callable[[Evidence], Sequence[Tensor]] | None = None
    # The dimension along which results share their rounding errors, or None.
    row_dim: Callable[[Mapping[str, Any]], int | None] = lambda _: -1
    differentiable: bool = True
    dtypes: Sequence[torch.dtype] = FLOAT_DTYPES
    # Of testing.layouts.LAYOUTS, those that `verify` tries.
    layouts: Sequence[str] = ("contiguous", "sliced")
    # Variants whose bits may differ from run to run. `auto` never picks them.
    unrepeatable: frozenset[str] = frozenset()
    # Its gradients are repeatable only under `torch.use_deterministic_algorithms`.
    has_atomics: bool = False
    # Which tensors need gradients can send a call to PyTorch, so `explain` must see that.
    routes_by_gradients: bool = False
    # For an op that arithmetic bounds, in place of flops_per_element: from the arguments and the
    # output's shape. Its speed is then given in TFLOP/s.
    count_flops: Callable[[Sequence[Any], Sequence[int]], int] | None = None
    # Of the samples' random values: wide enough to reach an op's tails, but not float16's end.
    input_scale: float = 3.0
    # Added to the `atol` of a variant that is less exact by design. `auto` never picks those.
    variant_atols: Mapping[str, Callable[[Evidence], float]] = field(default_factory=dict)
    # The tensor arguments that have no gradient.
    constants: frozenset[str] = frozenset()
    # What benchmarks time in place of a reference that does more than PyTorch's users would.
    peer: Callable[..., Any] | None = None

    @property
    def name(self) -> str:
        return self.op.name

    def arguments(self, *args: Any, **kwargs: Any) -> list[Any]:
        """A call of `function` as the op takes it: everything by position, `variant` last."""
        bound = inspect.signature(self.function).bind(*args, **kwargs)
        bound.apply_defaults()
        return list(bound.arguments.values())

    def keywords(self, sample: Sample, tensors: Sequence[Any]) -> dict[str, Any]:
        """The sample's call, with `tensors` for the op's tensor arguments in turn."""
        return dict(zip(self.op.tensor_names, tensors, strict=False)) | sample.options

    def variables(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Those of a sample's tensors that have gradients."""
        names = self.op.tensor_names
        return [x for name, x in zip(names, tensors, strict=False) if name not in self.constants]

    def tracked(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The same tensors, with the variables as new leaves."""
        detached = [tensor.detach() for tensor in tensors]
        for variable in self.variables(detached):
            variable.requires_grad_()
        return detached

    def suited(self, tensors: list[Tensor]) -> list[Tensor]:
        """A sample's random tensors, with any that the op cannot use as they are replaced."""
        return tensors

    def dtypes_of(self, sample: Sample) -> Sequence[torch.dtype]:
        return self.dtypes

    def ours(self, sample: Sample, variant: str | None = None) -> Callable[..., Any]:
        """The op, as a function of the sample's tensors."""
        return lambda *tensors: self.function(**self.keywords(sample, tensors), variant=variant)

    def reference(self, sample: Sample, *, as_peer: bool = False) -> Callable[..., Any]:
        """Plain PyTorch, as a function of the sample's tensors."""
        slots = [_Slot(index) for index in range(len(sample.shapes))]
        arguments = self.arguments(**self.keywords(sample, slots))[:-1]
        reference = self.peer if as_peer and self.peer else self.op.reference
        return lambda *tensors: reference(
            *(tensors[value.place] if isinstance(value, _Slot) else value for value in arguments)
        )

    def rivals(
        self, sample: Sample, inputs: Sequence[Sequence[Tensor]]
    ) -> dict[str, Callable[..., Any]]:
        """PyTorch's kernels by name, if they and not `torch.compile` are the peers.

        They will be called on each of `inputs`, and may prepare for that here, untimed.
        """
        return {}

    def cost(self, arguments: Sequence[Any]) -> Cost:
        outputs = self.op.outputs(arguments)
        inputs = [value for value in tree_leaves(arguments) if isinstance(value, Tensor)]
        written = sum(math.prod(output.shape) * output.dtype.itemsize for output in outputs)
        elements = max(math.prod(part.shape) for part in (*inputs, *outputs))  # type: ignore[attr-defined]
        count = self.count_flops
        flops = count(arguments, outputs[0].shape) if count else elements * self.flops_per_element
        return Cost(written + sum(map(distinct_bytes, inputs)), flops)


@dataclass(frozen=True)
class Case:
    """A call to time. `bar` is the least that the best peer's time over ours should be."""

    op: str
    sample: Sample
    dtype: torch.dtype = torch.bfloat16
    bar: float | None = None
    # One of testing.layouts.LAYOUTS for every input, or one for each, with commas between.
    layout: str = "contiguous"
    backward: bool = False
    # Timed together, each on tensors of its own, as a model's layers are.
    calls: int = 1
    # The same work as several of our own calls, which are then the only peer.
    separate: Callable[..., Tensor] | None = None
    backend: Literal["native", "auto"] = "native"
    # The most that our peak memory should be, as a share of eager's.
    memory_bar: float | None = None

    def __str__(self) -> str:
        words = [self.op, str(self.sample), str(self.dtype).removeprefix("torch.")]
        words += [self.layout] if self.layout != "contiguous" else []
        words += [f"{self.calls} in a row"] if self.calls > 1 else []
        words += ["against separate calls"] if self.separate else []
        return " ".join([*words, "with backward"] if self.backward else words)


@dataclass(frozen=True)
class SizeOption:
    """The flag that times a family at a size of the user's choice."""

    flag: str
    sizes: Sequence[str]
    cases: Callable[..., Sequence[Case]]
    ladder: bool = False  # it times every variant, with or without --ladder


@dataclass(frozen=True)
class Family:
    name: str
    specs: Sequence[Spec]
    # The headline cases, a sweep of other shapes that looks for cliffs, and those for the ladder.
    cases: Sequence[Case]
    sweep: Sequence[Case]
    ladder: Sequence[Case]
    size_option: SizeOption
    # Cases so small that the host's time is what counts.
    host_cases: Sequence[Case] = field(default=())


# A case with the bar of every shape that has none of its own.
any_shape = partial(Case, bar=0.97)


def rows_of(width: int, elements: int = 2**27) -> Shape:
    return (elements // width, width)
