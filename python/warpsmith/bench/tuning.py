"""Times our kernels against PyTorch's over a range of sizes, to find where the lead changes."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backend import backend
from .._native import loader
from .._native.crossovers import Crossovers
from ..errors import UnsupportedError
from ..ops.attention import scaled_dot_product_attention
from ..ops.convolution import conv2d
from ..ops.matmul import linear
from .timer import measure

Call = Callable[[], object]
# Given a function like torch.randn and a size, it makes the inputs of a call.
Maker = Callable[[Callable[..., Tensor], Any], Call]

# Within this, noise would decide. We take such a call, since our host time is the shorter.
_TIE = 0.98
# A larger size would take too long, on a small GPU.
_MOST_MICROSECONDS = 10_000
_ROUNDS = 5
_NARROW = (torch.float16, torch.bfloat16)


class Series(NamedTuple):
    """Calls of one kind, from small to large."""

    make: Maker
    sizes: Sequence[Any]
    dtypes: Sequence[torch.dtype] = _NARROW
    in_tf32: bool = False


class Point(NamedTuple):
    kind: str
    flops: float
    ratio: float  # PyTorch's time over ours


def _gemm(random: Callable[..., Tensor], size: Any, *, fused: bool = False) -> Call:
    rows, columns, depth = size
    # A few rows read their weight from memory, so one that stayed in L2 would mislead.
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    copies = min(48, math.ceil(2 * l2_bytes / (2 * columns * depth))) if rows <= 16 else 1
    weights = itertools.cycle(random(copies, columns, depth))
    x, bias = random(rows, depth), random(columns)
    return lambda: linear(x, next(weights), bias, activation="gelu" if fused else None)


def _attention(
    random: Callable[..., Tensor], size: Any, *, masked: bool = False, trains: bool = False
) -> Call:
    batch, queries, keys, width = size
    q, k, v = (random(batch, 16, n, width).requires_grad_(trains) for n in (queries, keys, keys))
    # Sequences are from half the length to all of it.
    lengths = torch.linspace(keys, keys // 2, batch, device=q.device)
    mask = torch.arange(keys, device=q.device) < lengths.view(-1, 1, 1, 1) if masked else None

    def call() -> object:
        causal = not masked and queries == keys
        output = scaled_dot_product_attention(q, k, v, mask, is_causal=causal)
        return torch.autograd.grad(output, (q, k, v), output.detach()) if trains else output

    return call


def _depthwise(random: Callable[..., Tensor], batch: int, *, taps: int) -> Call:
    images = random(batch, 64, 64, 128).permute(0, 3, 1, 2)
    return partial(conv2d, images, random(128, 1, taps, taps), padding=taps // 2, groups=128)


_GEMMS = [
    (128, 768, 768),
    (512, 1024, 1024),
    (2048, 2048, 1024),
    (4096, 4096, 2048),
    (8192, 4096, 4096),
]
_FEW_ROWS = [(4, 1024, 1024), (4, 4096, 2048), (4, 14336, 4096)]
_ATTENTION = [(2, 128, 128, 64), (4, 512, 512, 64), (2, 2048, 2048, 128), (2, 4096, 4096, 128)]
_EVERY = (*_NARROW, torch.float32)
FAMILIES = {
    "matmul": [
        *(
            Series(partial(_gemm, fused=fused), sizes, _EVERY)
            for fused, sizes in itertools.product((False, True), (_GEMMS, _FEW_ROWS))
        ),
        Series(_gemm, _GEMMS, [torch.float32], in_tf32=True),
    ],
    "attention": [
        *(
            Series(partial(_attention, masked=masked, trains=trains), _ATTENTION)
            for masked, trains in itertools.product((False, True), repeat=2)
        ),
        Series(_attention, [(1, 1, 1024, 64), (8, 1, 2048, 128)]),
    ],
    "convolution": [Series(partial(_depthwise, taps=taps), [1, 8, 32], _EVERY) for taps in (3, 7)],
}


@contextlib.contextmanager
def _precision(in_tf32: bool) -> Iterator[None]:
    setting = torch.backends.cuda.matmul
    before, setting.fp32_precision = setting.fp32_precision, "tf32" if in_tf32 else "ieee"
    try:
        yield
    finally:
        setting.fp32_precision = before


def _under(name: Any, call: Call) -> object:
    with backend(name):
        return call()


def _point(call: Call) -> tuple[Point | None, float]:
    """And the slower side's time. There is no point where `auto` has no choice to make."""
    assert loader.module is not None
    loader.module.take_contest()
    _under("auto", call)
    kind, flops = loader.module.take_contest()
    if kind is None:
        return None, 0
    contenders = {name: partial(_under, name, call) for name in ("native", "reference")}
    ours, theirs = (timing.microseconds for timing in measure(contenders, rounds=_ROUNDS).values())
    return Point(kind, flops, theirs / ours), max(ours, theirs)


def points_of(series: Series, dtype: torch.dtype) -> list[Point]:
    """They end early where the GPU is too small or too slow for the rest."""
    random = partial(torch.randn, device="cuda", dtype=dtype)
    points = []
    with _precision(series.in_tf32), contextlib.suppress(torch.OutOfMemoryError, UnsupportedError):
        for size in series.sizes:
            point, microseconds = _point(series.make(random, size))
            points += [point] if point else []
            if microseconds > _MOST_MICROSECONDS:
                break
    torch.cuda.empty_cache()
    return points


def crossovers_of(gpu: str, family: str, dtype: str, points: Sequence[Point]) -> list[Crossovers]:
    """Where two neighbouring sizes have different winners, the lead changes half way between."""
    found = []
    for kind, group in itertools.groupby(sorted(points), key=lambda point: point.kind):
        wins = [(point.flops, point.ratio >= _TIE) for point in group]
        changes = [
            math.sqrt(smaller * larger)
            for (smaller, won), (larger, wins_next) in itertools.pairwise(wins)
            if won != wins_next
        ]
        found.append(Crossovers(gpu, family, kind, dtype, wins[0][1], changes))
    return found
