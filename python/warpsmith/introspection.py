"""Which kernels an op has, and which one a call would run."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, overload

import torch
from torch.utils._pytree import tree_leaves

from . import _observe
from ._native import loader
from .models import ModelReport, explain_model
from .ops._checks import BadArgument

if TYPE_CHECKING:
    from .specs.spec import Spec


def _find_spec(op: str | Callable[..., Any]) -> "Spec":
    from .specs import find_spec

    return find_spec(op)


class Variants(dict[str, str]):
    """Kernel names, simplest first, each with what it adds."""

    def __repr__(self) -> str:
        width = max(map(len, self))
        return "\n".join(f"{name:<{width}}  {adds}" for name, adds in self.items())


def variants(op: str | Callable[..., Any]) -> Variants:
    """The kernels of `op` (a function or its name). `variant="name"` forces one."""
    return Variants(_find_spec(op).op.variants)


@dataclass(frozen=True)
class Launch:
    """One kernel launch. Memory is in bytes, and occupancy is the share of an SM's warps."""

    name: str
    grid: int
    block: int
    cluster: int
    registers: int
    shared_memory: int
    local_memory: int
    blocks_per_sm: int
    occupancy: float
    limited_by: str

    def __str__(self) -> str:
        clusters = f", in clusters of {self.cluster}" if self.cluster > 1 else ""
        return (
            f"{self.name}: grid {self.grid}, block {self.block}{clusters}\n"
            f"    {self.registers} registers, {self.shared_memory} bytes of shared memory\n"
            f"    occupancy {self.occupancy:.0%} ({self.blocks_per_sm} blocks an SM), "
            f"limited by {self.limited_by}"
        )


@dataclass(frozen=True, repr=False)
class Explanation:
    """What a call would run. It indexes like a dict, and has its main kernel's fields too.

    `bytes` is the least traffic to memory: each input read once and the output written once.
    """

    op: str
    variant: str | None
    reason: str
    bytes: int
    flops: int
    workspace: int = 0
    kernels: tuple[Launch, ...] = ()

    @property
    def native(self) -> bool:
        return self.variant is not None

    def __getattr__(self, name: str) -> Any:
        if name not in {field.name for field in fields(Launch)}:
            raise AttributeError(name)
        named = [kernel for kernel in self.kernels if kernel.name.endswith(f"::{self.variant}")]
        main = max(
            named or self.kernels, key=lambda kernel: kernel.grid * kernel.block, default=None
        )
        return getattr(main, name, None)

    def __getitem__(self, name: str) -> Any:
        try:
            return getattr(self, name)
        except AttributeError:
            raise KeyError(name) from None

    def __repr__(self) -> str:
        runs = f"the kernel {self.variant!r}" if self.native else "PyTorch's op (the fallback)"
        workspace = f", {self.workspace:,} bytes of workspace" if self.workspace else ""
        return "\n".join(
            [
                f"{self.op} would run {runs}: {self.reason}",
                *(f"  {kernel}" for kernel in self.kernels),
                f"  {self.bytes:,} bytes, {self.flops:,} FLOPs{workspace}",
            ]
        )


@overload
def explain(op: torch.nn.Module, /) -> ModelReport: ...  # type: ignore[overload-overlap]
@overload
def explain(op: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation: ...
def explain(
    op: str | Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Explanation | ModelReport:
    """What `op(*args, **kwargs)` would run under the current backend, and why.

    It follows the real call up to the launch, so the output is allocated for a moment.
    Given a model, it says what `optimize` replaced, what it left, and why.
    """
    if isinstance(op, torch.nn.Module):
        if args or kwargs:
            raise TypeError("warpsmith.explain takes a model alone; `record` follows a call of it")
        return explain_model(op)
    spec = _find_spec(op)
    try:
        arguments = spec.arguments(*args, **kwargs)
    except BadArgument as bad:
        raise bad.kind(f"warpsmith.{spec.name}: {bad}") from None
    cost = spec.cost(arguments)
    on_gpu = any(
        isinstance(value, torch.Tensor) and value.is_cuda for value in tree_leaves(arguments)
    )
    binding = loader.load() if on_gpu else None

    if binding is not None:
        binding.start_description()
    _observe.thread.explaining = True
    try:
        with torch.set_grad_enabled(spec.routes_by_gradients and torch.is_grad_enabled()):
            spec.function(*args, **kwargs)
    except _observe.WouldFallBack as fallback:
        return Explanation(spec.name, None, str(fallback), *cost)
    finally:
        _observe.thread.explaining = False
        found = binding.finish_description() if binding is not None else {}

    variant = found["variant"]
    if not variant:
        return Explanation(spec.name, None, "the tensors hold no data", *cost)
    why = "forced" if kwargs.get("variant") else "chosen for this shape, layout and GPU"
    kernels = tuple(Launch(**kernel) for kernel in found["kernels"])
    reason = f"{why} ({spec.op.variants[variant]})"
    return Explanation(spec.name, variant, reason, *cost, found["workspace"], kernels)
