"""Times one case: checks it, then sets our kernel against PyTorch eager and `torch.compile`."""

import collections
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.cuda.nvtx import range as nvtx_range

from .._backend import backend
from ..introspection import Explanation, explain
from ..specs import SPECS
from ..specs.spec import Case, Spec
from ..testing.harness import as_list, check_tensors
from ..testing.layouts import random_tensor
from .timer import Contender, measure

Row = dict[str, Any]

OURS = "warpsmith"
# Between two uses of a tensor, this many times the L2 cache passes through it.
_CACHE_FLUSHES = 4
_MOST_ROTATIONS = 16
_MOST_COMPILED_TENSORS = 8


class Workload:
    """A case's tensors, in enough copies that none is still in the cache at its next turn."""

    def __init__(self, case: Case, device: str) -> None:
        self.case = case
        self.spec = SPECS[case.op]
        self.device = device
        self.inputs = [self._draw()]
        self.keywords = self.spec.keywords(case.sample, self.inputs[0])
        arguments = self.spec.arguments(**self.keywords)
        self.bytes, self.flops = self.spec.cost(arguments)
        if device == "cuda":
            wanted = _CACHE_FLUSHES * torch.cuda.get_device_properties().L2_cache_size
            copies = min(_MOST_ROTATIONS, math.ceil(wanted / max(self.bytes, 1)))
            self.inputs += [self._draw() for _ in range(max(copies, case.calls) - 1)]
        outputs = self.spec.op.outputs(arguments) if case.backward else []
        self.grads = [random_tensor(output.shape, output.dtype, device) for output in outputs]

    def _draw(self) -> list[Tensor]:
        case = self.case
        layouts = itertools.cycle(case.layout.split(","))
        drawn = [
            random_tensor(shape, case.dtype, self.device, layout)
            for shape, layout in zip(case.sample.shapes, layouts, strict=False)
        ]
        return case.sample.suited(self.spec.suited(drawn))

    def ours(self, variant: str | None = None) -> Callable[..., Tensor]:
        return self.spec.ours(self.case.sample, variant)

    def eager(self) -> Callable[..., Tensor]:
        return self.spec.reference(self.case.sample, as_peer=True)

    def compiled(self) -> Callable[..., Tensor]:
        torch.compiler.reset()
        # A cached choice of configuration may have been timed on a busy GPU.
        options: dict[str, Any] = {"autotune_local_cache": False}
        return torch.compile(self.eager(), dynamic=False, fullgraph=True, options=options)

    def contender(self, function: Callable[..., Tensor]) -> Contender:
        turns = itertools.cycle(self.inputs)
        # Holding the latest outputs makes the allocator rotate those too.
        outputs: collections.deque[object] = collections.deque(maxlen=len(self.inputs) - 1)
        return lambda: outputs.extend(
            self._run(function, next(turns)) for _ in range(self.case.calls)
        )

    def _run(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> object:
        if not self.grads:
            return function(*inputs)
        leaves = self.spec.tracked(inputs)
        return torch.autograd.grad(
            as_list(function(*leaves)), self.spec.variables(leaves), self.grads
        )

    def peak_megabytes(self, function: Callable[..., Tensor]) -> float:
        """Of one call, beyond its inputs."""
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        self._run(function, self.inputs[0])
        return round((torch.cuda.max_memory_allocated() - before) / 1e6, 1)

    def check(self, variant: str | None = None) -> None:
        grad_layout = "contiguous" if self.case.backward else None
        check_tensors(
            self.spec, self.case.sample, self.inputs[0], variant=variant, grad_layout=grad_layout
        )

    def explain(self, variant: str | None = None) -> Explanation:
        return explain(self.spec.name, **self.keywords, variant=variant)

    def chosen_variant(self) -> str | None:
        return self.explain().variant

    def variants_that_fit(self) -> list[str]:
        return [variant for variant in self.spec.op.variants if self.explain(variant).native]


def _row(workload: Workload, contenders: dict[str, Contender], **options: Any) -> Row:
    case = workload.case
    timings = measure(contenders, **options)
    times = {name: round(timing.microseconds, 2) for name, timing in timings.items()}
    # A spec counts the forward pass's traffic only.
    size = None if case.backward else workload.bytes * case.calls
    row: Row = {"case": str(case), "op": case.op, "bytes": size, "microseconds": times}
    if workload.spec.count_flops:
        flops = None if case.backward else workload.flops * case.calls
        row |= {"flops": flops, "bits": 8 * case.dtype.itemsize}
    return row


def _against_peers(workload: Workload, contenders: dict[str, Contender], **options: Any) -> Row:
    row = _row(workload, contenders, **options)
    times = row["microseconds"]
    best_peer = min(time for name, time in times.items() if name != OURS)
    ratio = round(best_peer / times[OURS], 3)
    return {**row, "variant": workload.chosen_variant(), "ratio": ratio, "bar": workload.case.bar}


def _has_rivals(case: Case) -> bool:
    return type(SPECS[case.op]).rivals is not Spec.rivals


def is_worth_compiling(case: Case) -> bool:
    """Users do not compile for a list of images, whose sizes change with every call."""
    return (
        not _has_rivals(case)
        and case.separate is None
        and len(case.sample.shapes) <= _MOST_COMPILED_TENSORS
    )


def time_case(case: Case, *, compile_peer: bool = True) -> Row:
    workload = Workload(case, "cuda")
    functions = {OURS: workload.ours(), "eager": case.separate or workload.eager()}
    functions |= workload.spec.rivals(case.sample, workload.inputs)
    if compile_peer and is_worth_compiling(case):
        functions["compile"] = workload.compiled()
    with backend(case.backend):
        workload.check()
        with nvtx_range(str(case)):
            row = _against_peers(workload, {k: workload.contender(f) for k, f in functions.items()})
        row["peak_megabytes"] = {k: workload.peak_megabytes(f) for k, f in functions.items()}
    return row | ({"memory_bar": round(case.memory_bar, 4)} if case.memory_bar else {})


def time_host(case: Case) -> Row:
    """The time that the caller waits for, with nothing between the timer and either function."""
    workload = Workload(case, "cuda")
    arguments = (*workload.inputs[0], *case.sample.options.values())
    contenders: dict[str, Contender] = {
        OURS: partial(workload.spec.function, *arguments),
        "eager": partial(workload.spec.op.reference, *arguments),
    }
    with backend("native"), nvtx_range(f"{case} on the host"):
        workload.check()
        row = _against_peers(workload, contenders, clock="host", rounds=101)
    return {**row, "case": f"{case}, host time", "bytes": None}


def time_ladder(case: Case) -> Row:
    workload = Workload(case, "cuda")
    with backend("native"):
        functions = {variant: workload.ours(variant) for variant in workload.variants_that_fit()}
        for variant in functions:
            workload.check(variant)
        functions["eager"] = workload.eager()
        with nvtx_range(str(case)):
            row = _row(workload, {k: workload.contender(f) for k, f in functions.items()}, rounds=5)
        return {**row, "variant": workload.chosen_variant()}


def time_reference(case: Case) -> Row:
    workload = Workload(case, "cpu")
    return _row(
        workload, {"reference": workload.contender(workload.eager())}, clock="host", rounds=3
    )


def launch_once(case: Case, *, ladder: bool) -> Row:
    """For a profiler: each kernel one time, in an NVTX range of its own."""
    workload = Workload(dataclasses.replace(case, calls=1), "cuda")
    with backend("native"):
        launched = workload.variants_that_fit() if ladder else [workload.chosen_variant()]
        for variant in launched:
            with nvtx_range(f"{case} [{variant}]"):
                workload.contender(workload.ours(variant))()
                torch.cuda.synchronize()
        kernels = {
            variant: [*map(dataclasses.asdict, workload.explain(variant).kernels)]
            for variant in launched
        }
    return {"case": str(case), "op": case.op, "launched": kernels}


def compile_ahead(cases: Sequence[Case]) -> None:
    """Fills Inductor's cache on disk. Several processes can do this at once; timing cannot."""
    for case in cases:
        # The case then fails again when it is timed, where that is reported.
        with contextlib.suppress(RuntimeError):
            workload = Workload(case, "cuda")
            workload.contender(workload.compiled())()
            del workload
        torch.cuda.empty_cache()


def memory_ceiling() -> float:
    """GB/s, counting both directions, of a copy far larger than the caches."""
    words = min(2**28, torch.cuda.mem_get_info()[0] // 16)
    source = torch.randint(2**31 - 1, (words,), dtype=torch.int32, device="cuda")
    target = torch.empty_like(source)
    # The copy engine is the faster on some GPUs, and a kernel on others.
    copies: dict[str, Contender] = {
        "memcpy": partial(target.copy_, source),
        "kernel": partial(torch.bitwise_not, source, out=target),
    }
    fastest = min(timing.microseconds for timing in measure(copies).values())
    return round(2 * source.nbytes / fastest / 1e3)


def product_ceilings() -> dict[str, float]:
    """cuBLAS's TFLOP/s on a large product, by the bits of its operands."""
    size = 4096
    factors = {"32": torch.randn(size, size, device="cuda")}
    factors["16"] = factors["32"].bfloat16()
    products: dict[str, Contender] = {
        bits: partial(torch.mm, x, x.T) for bits, x in factors.items()
    }
    timings = measure(products, flops=2 * size**3, rounds=5)
    return {bits: round(timing.teraflops or 0, 1) for bits, timing in timings.items()}


def shrunk(case: Case, elements: int) -> Case:
    """The case at a size that has about `elements`."""
    sample = case.sample.smaller(elements, is_product=bool(SPECS[case.op].count_flops))
    return dataclasses.replace(case, sample=sample, bar=None, separate=None)
