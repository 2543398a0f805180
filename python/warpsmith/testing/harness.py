"""Checks one call of an op against its spec."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..specs.spec import Evidence, Sample, Spec
from .compare import assert_right
from .layouts import random_tensor, seeded


@contextlib.contextmanager
def poisoned_allocations() -> Iterator[None]:
    """New tensors start as NaN, or as the largest integer, so that an unwritten element shows."""
    before = torch.get_deterministic_debug_mode()
    # PyTorch's deterministic mode fills them.
    torch.set_deterministic_debug_mode("warn")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*does not have a deterministic implementation")
            yield
    finally:
        torch.set_deterministic_debug_mode(before)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def same_bits(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    return all(map(torch.equal, map(_bits, tensors), map(_bits, others)))


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)


def _significant_strides(tensor: Tensor) -> list[int]:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride for size, stride in pairs if size > 1 and tensor.numel() > 0]


def as_list(result: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def _results(
    spec: Spec, function: Callable[..., Any], inputs: Sequence[Tensor], grads: Sequence[Tensor]
) -> list[Tensor]:
    """The outputs, and then each variable's gradient if `grads` are given."""
    if not grads:
        return as_list(function(*inputs))
    leaves = spec.tracked(inputs)
    outputs = as_list(function(*leaves))
    gradients = torch.autograd.grad(outputs[: len(grads)], spec.variables(leaves), grads)
    return [*(output.detach() for output in outputs), *gradients]


def _holds_numbers(tensor: Tensor) -> bool:
    """fp8 is codes, which the oracle takes as they are."""
    return tensor.is_floating_point() and tensor.dtype.itemsize > 1


def _widened(tensor: Tensor) -> Tensor:
    return tensor.double() if _holds_numbers(tensor) else tensor


def check_tensors(
    spec: Spec,
    sample: Sample,
    inputs: Sequence[Tensor],
    *,
    variant: str | None = None,
    grad_layout: str | None = "contiguous",
    generator: torch.Generator | None = None,
) -> float:
    """Checks values, gradients, dtype, strides, repeatability, and that no input is overwritten.

    It runs under the caller's backend. With `grad_layout=None` gradients are left out. Returns the
    largest share of a tolerance that was used.
    """
    described = spec.op.outputs(spec.arguments(**spec.keywords(sample, inputs)))
    device = inputs[0].device
    grads = []
    if grad_layout is not None and spec.differentiable and described[0].dtype.is_floating_point:
        grads = [
            random_tensor(output.shape, output.dtype, device, grad_layout, generator=generator)
            for output in described
            if output.dtype.is_floating_point
        ]
    given = [*inputs, *grads]
    bits_before = [_bits(tensor) for tensor in given]

    ours = spec.ours(sample, variant)
    with poisoned_allocations():
        results = _results(spec, ours, inputs, grads)
    _require(all(map(torch.equal, map(_bits, given), bits_before)), "an input was overwritten")
    for result, output in zip(results, described, strict=False):
        _require(
            _significant_strides(result)
            == _significant_strides(output.empty(torch.device("meta"))),
            f"the output's strides, {result.stride()}, are not the fake kernel's",
        )
    # Poisoning is PyTorch's deterministic mode. An op with atomics has another path without it.
    paths = [results]
    if variant not in spec.unrepeatable:
        with poisoned_allocations() if spec.has_atomics else contextlib.nullcontext():
            _require(
                same_bits(results, _results(spec, ours, inputs, grads)), "a second run differs"
            )
    if spec.has_atomics and grads:
        paths.append(_results(spec, ours, inputs, grads))

    peers = _results(spec, spec.reference(sample), inputs, grads)
    # The oracle stays in float64, whatever dtype the sample asks for.
    exact = copy.copy(sample)
    exact.options = {k: v for k, v in sample.options.items() if k != "dtype"}
    wide_inputs = [_widened(tensor) for tensor in inputs]
    wide_grads = [grad.double() for grad in grads]
    oracles = _results(spec, spec.reference(exact), wide_inputs, wide_grads)

    floats = [tensor.dtype for tensor in (*inputs, results[0]) if _holds_numbers(tensor)]
    eps = max((torch.finfo(dtype).eps for dtype in floats), default=0.0)
    first_grad = wide_grads[0] if grads else oracles[0]
    evidence = Evidence(
        wide_inputs,
        sample.options,
        oracles[0],
        first_grad,
        eps,
        wide_grads,
        oracles[len(described) :],
    )
    atols = atol if isinstance(atol := spec.atol(evidence), list) else [atol]
    if variant is not None and variant in spec.variant_atols:
        atols[0] = atols[0] + spec.variant_atols[variant](evidence)
    if grads:
        atols += spec.grad_atols(evidence) if spec.grad_atols else [0.0] * len(inputs)
    outputs = len(described) if grads else len(results)
    names = ["the output"] if outputs == 1 else [f"output {i}" for i in range(outputs)]
    names += [f"the gradient of input {i}" for i in range(len(results) - outputs)]

    worst = 0.0
    row_dim = spec.row_dim(sample.options)
    for what, peer, oracle, atol, *found in zip(names, peers, oracles, atols, *paths, strict=True):
        for result in found:
            _require(
                result.dtype == peer.dtype, f"{what} has dtype {result.dtype}, not {peer.dtype}"
            )
            share = assert_right(result, oracle, peer=peer, atol=atol, row_dim=row_dim, what=what)
            worst = max(worst, share)
    return worst


def check_sample(
    spec: Spec,
    sample: Sample,
    dtype: torch.dtype,
    device: torch.device | str,
    *,
    layout: str = "contiguous",
    variant: str | None = None,
) -> float:
    """`check_tensors` on seeded random tensors. The output's gradient has the same layout."""
    generator = seeded(device)
    inputs = [
        random_tensor(shape, dtype, device, layout, scale=spec.input_scale, generator=generator)
        for shape in sample.shapes
    ]
    try:
        return check_tensors(
            spec,
            sample,
            sample.suited(spec.suited(inputs)),
            variant=variant,
            grad_layout=layout,
            generator=generator,
        )
    except AssertionError as failure:
        call = f"{spec.name}({sample}), {dtype}, {layout}, variant {variant}"
        raise AssertionError(f"{call}: {failure}") from None
