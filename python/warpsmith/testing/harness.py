"""Checks one call of an op against its spec."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..ops.spec import Evidence, Sample, Spec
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


def _results(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor | None
) -> list[Tensor]:
    """The output, and then each input's gradient if `grad` is given."""
    if grad is None:
        return [function(*inputs)]
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, grad)]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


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
    described = spec.op.outputs(spec.arguments(**spec.keywords(sample, inputs)))[0]
    device = inputs[0].device
    grad = None
    if grad_layout is not None and spec.differentiable and described.dtype.is_floating_point:
        grad = random_tensor(
            described.shape, described.dtype, device, grad_layout, generator=generator
        )
    given = [*inputs] if grad is None else [*inputs, grad]
    bits_before = [_bits(tensor) for tensor in given]

    ours = spec.ours(sample, variant)
    with poisoned_allocations():
        results = _results(ours, inputs, grad)
    _require(all(map(torch.equal, map(_bits, given), bits_before)), "an input was overwritten")
    _require(
        _significant_strides(results[0])
        == _significant_strides(described.empty(torch.device("meta"))),
        f"the output's strides, {results[0].stride()}, are not the fake kernel's",
    )
    if variant not in spec.unrepeatable:
        again = _results(ours, inputs, grad)
        _require(same_bits(results, again), "a second run differs")

    peers = _results(spec.reference(sample), inputs, grad)
    # The oracle stays in float64, whatever dtype the sample asks for.
    exact = Sample(*sample.shapes, **{k: v for k, v in sample.options.items() if k != "dtype"})
    wide_inputs = [_widened(tensor) for tensor in inputs]
    wide_grad = None if grad is None else grad.double()
    oracles = _results(spec.reference(exact), wide_inputs, wide_grad)

    floats = [tensor.dtype for tensor in (*inputs, results[0]) if tensor.is_floating_point()]
    eps = max((torch.finfo(dtype).eps for dtype in floats), default=0.0)
    evidence = Evidence(
        wide_inputs, sample.options, oracles[0], oracles[0] if wide_grad is None else wide_grad, eps
    )
    floors = [spec.floor(evidence)]
    if variant is not None and variant in spec.variant_floors:
        floors[0] = floors[0] + spec.variant_floors[variant](evidence)
    if grad is not None:
        floors += spec.grad_floors(evidence) if spec.grad_floors else [0.0] * len(inputs)

    worst = 0.0
    for i, (result, peer, oracle, floor) in enumerate(
        zip(results, peers, oracles, floors, strict=True)
    ):
        what = "the output" if i == 0 else f"the gradient of input {i - 1}"
        _require(result.dtype == peer.dtype, f"{what} has dtype {result.dtype}, not {peer.dtype}")
        row_dim = spec.row_dim(sample.options)
        share = assert_right(result, oracle, peer=peer, floor=floor, row_dim=row_dim, what=what)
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
            spec.suited(inputs),
            variant=variant,
            grad_layout=layout,
            generator=generator,
        )
    except AssertionError as failure:
        call = f"{spec.name}({sample}), {dtype}, {layout}, variant {variant}"
        raise AssertionError(f"{call}: {failure}") from None
