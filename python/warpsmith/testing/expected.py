"""What a user's function should give on some inputs, and how closely."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..ops._checks import EPS32
from .compare import assert_right
from .layouts import seeded

_PERTURBATIONS = 3
_LEAST_ROUNDINGS = 8


class NoGradientError(Exception):
    """The function's result is not connected to its inputs."""


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def results_of(
    function: Callable[..., Any], inputs: Sequence[Any], grads: Sequence[Tensor] = ()
) -> list[Tensor]:
    """The outputs and, given a gradient for each floating-point one, each input's gradient."""
    inputs = [
        value.detach().requires_grad_() if grads and _is_float(value) else value for value in inputs
    ]
    with torch.set_grad_enabled(bool(grads)):
        outputs = tree_leaves(function(*inputs))
    if not outputs or not all(isinstance(output, Tensor) for output in outputs):
        raise AssertionError(f"it returns {outputs!r}; wanted one or more tensors")
    if not grads:
        return outputs
    pairs = [
        pair
        for pair in zip(filter(_is_float, outputs), grads, strict=False)
        if pair[0].requires_grad
    ]
    if not pairs:
        raise NoGradientError("the result has no gradient; jit.op would give it one")
    leaves = list(filter(_is_float, inputs))
    roots, root_grads = zip(*pairs, strict=True)
    found = torch.autograd.grad(roots, leaves, root_grads, allow_unused=True)
    filled = (
        torch.zeros_like(leaf) if g is None else g for leaf, g in zip(leaves, found, strict=True)
    )
    return [*(output.detach() for output in outputs), *filled]


class Expected:
    """The rule of `assert_right`, with an absolute tolerance that is measured.

    A right kernel that adds in another order than PyTorch's differs by float32's roundings. The
    tolerance is one rounding of the result and of each input, times the square root of the longest
    sum that there may be. A 16-bit accumulator's roundings are 8,000 times as large.
    """

    def __init__(
        self,
        reference: Callable[..., Any],
        inputs: Sequence[Any],
        grads: Sequence[Tensor],
        rtol: float,
        atol: float,
    ) -> None:
        seeds = itertools.count()

        def widened(values: Sequence[Any], noise: float) -> list[Any]:
            def moved(value: Tensor) -> Tensor:
                generator = seeded(value.device, next(seeds))
                draws = torch.randn(value.shape, generator=generator, device=value.device)
                return value.double() * (1 + noise * draws.double())

            return [moved(value) if _is_float(value) else value for value in values]

        def in_float64(noise: float) -> list[Tensor]:
            return results_of(reference, widened(inputs, noise), widened(grads, noise))

        self.peers = results_of(reference, inputs, grads)
        self.oracles = in_float64(0)
        nearby = [in_float64(EPS32) for _ in range(_PERTURBATIONS)]
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        self.tolerances: list[Tensor | float] = []
        for oracle, *others in zip(self.oracles, *nearby, strict=True):
            if not oracle.is_floating_point() or oracle.numel() == 0:
                self.tolerances.append(0.0)
                continue
            lengths = (max((*t.shape, t.numel() // oracle.numel())) for t in tensors)
            roundings = max(_LEAST_ROUNDINGS, math.sqrt(max(lengths)))
            changes = (torch.stack(others) - oracle).abs().nan_to_num(0.0, 0.0).amax(0)
            # Three draws may all happen to be small, so no element gets less than the median.
            rounding = changes.clamp(min=float(changes.median())) + EPS32 * oracle.abs()
            self.tolerances.append(roundings * rounding + atol + rtol * oracle.abs())

        gradients = [
            f"the gradient of input {i}" for i, v in enumerate(inputs) if grads and _is_float(v)
        ]
        outputs = len(self.peers) - len(gradients)
        self.names = [
            *(["the output"] if outputs == 1 else (f"output {i}" for i in range(outputs))),
            *gradients,
        ]

    def assert_matches(self, results: Sequence[Tensor]) -> None:
        if len(results) != len(self.peers):
            raise AssertionError(f"it gives {len(results)} results, not {len(self.peers)}")
        for what, result, peer, oracle, atol in zip(
            self.names, results, self.peers, self.oracles, self.tolerances, strict=True
        ):
            if (result.dtype, result.device) != (peer.dtype, peer.device):
                raise AssertionError(
                    f"{what} is {result.dtype} on {result.device}, "
                    f"not {peer.dtype} on {peer.device}"
                )
            assert_right(result, oracle, peer=peer, atol=atol, what=what)
