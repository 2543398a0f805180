"""What the tests of attention against a formula share."""

import pytest
import torch

from support import has_mma, on_hopper


def assert_as_formula(ours, exact, tensors, *, backward=True):
    """Each result is within a few roundings, as a whole."""
    eps = torch.finfo(tensors[0].dtype).eps
    found = []
    for function, inputs in ((ours, tensors), (exact, [x.double() for x in tensors])):
        inputs = [x.detach().requires_grad_(backward) for x in inputs]
        output = function(*inputs)
        grad = (
            torch.linspace(-9, 9, output.numel(), device=output.device).sin().to(tensors[0].dtype)
        )
        gradients = backward and torch.autograd.grad(
            output, inputs, grad.view(output.shape).to(output)
        )
        found.append([output, *(gradients or ())])
    for own, wanted, like in zip(*found, [tensors[0], *tensors], strict=False):
        assert own.dtype == like.dtype and own.shape == wanted.shape
        assert (own - wanted).norm() <= (2 * eps + 1e-5) * wanted.norm()


def heads(device, dtype, queries, keys, width, batch=2):
    shapes = (batch, 4, queries, width), *[(batch, 2, keys, width)] * 2
    return [(1.5 * torch.randn(shape, device=device)).to(dtype) for shape in shapes]


def skip_unless_it_fits(variant, device, dtype):
    if device == "cpu" and variant not in (None, "tiled"):
        pytest.skip("the fallback has no variants")
    if device == "cuda" and variant in ("mma", "wgmma", "block_decoding"):
        lacks_unit = not on_hopper() if variant == "wgmma" else not has_mma(dtype)
        if dtype == torch.float32 or lacks_unit:
            pytest.skip("the tensor cores do not take it")
