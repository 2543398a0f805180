"""Autograd, autocast and torch.func, as PyTorch's own ops have them."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import warpsmith as ws
from support import Example, assert_close, each_differentiable_op, each_op, gradients


@each_differentiable_op
def test_a_gradient_of_stride_zero(spec, device):
    example = Example(spec, device, requires_grad=True)
    example.assert_matches(lambda f: torch.autograd.grad(f(*example.inputs).sum(), example.inputs))


@each_differentiable_op
def test_backward_twice_gives_the_same(spec, device):
    example = Example(spec, device, requires_grad=True)
    output = example.ours(*example.inputs)
    before = output.detach().clone()
    first, second = (gradients(output, example.inputs, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert torch.equal(output, before)


@each_differentiable_op
def test_second_derivatives(spec, device):
    example = Example(spec, device, requires_grad=True)

    def second(function):
        first = gradients(function(*example.inputs).sin(), example.inputs, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), example.inputs)

    # PyTorch's other attention kernels have no second derivative.
    with sdpa_kernel(SDPBackend.MATH):
        found, expected = second(example.ours), second(example.reference)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("op", [ws.add, ws.silu_mul, ws.gelu_mul])
@pytest.mark.parametrize("frozen", [0, 1])
def test_one_frozen_operand(device, op, frozen):
    both = [torch.randn(shape, device=device, requires_grad=True) for shape in [(4, 8), (8,)]]
    expected = gradients(op(*both), both)[1 - frozen]
    both[frozen] = both[frozen].detach()
    assert torch.equal(gradients(op(*both), both[1 - frozen])[0], expected)


def test_changing_a_saved_input_is_caught(device):
    x = torch.randn(8, device=device, requires_grad=True).clone()
    y = ws.silu(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@each_op
def test_inference_mode(spec, device):
    with torch.inference_mode():
        example = Example(spec, device)
        example.assert_matches(lambda function: function(*example.inputs))


@each_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_pytorchs_dtypes(spec, device, dtype):
    example = Example(spec, device, dtype, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        ours, expected = example.ours(*example.inputs), example.reference(*example.inputs)
    assert ours.dtype == expected.dtype
    # These round their terms, which may then cancel.
    cancels = spec.name in ("rope", "quantized_linear") or "attention" in spec.name
    torch.testing.assert_close(ours, expected, rtol=2e-2, atol=3e-2 if cancels else 1e-4)
    if spec.differentiable:
        assert {grad.dtype for grad in gradients(ours, example.inputs)} == {dtype}


def test_func_grad_of_silu_at_zero(any_device):
    assert torch.func.grad(ws.silu)(torch.zeros((), device=any_device)) == 0.5


@each_op
def test_vmap(spec, any_device):
    example = Example(spec, any_device)
    batches = [torch.stack([x, x.flip(0)]) for x in example.inputs]
    example.assert_matches(lambda function: torch.vmap(function)(*batches))


@each_differentiable_op
def test_func_grad_and_jvp(spec, any_device):
    example = Example(spec, any_device)
    inputs = tuple(example.inputs)
    example.assert_matches(lambda f: torch.func.grad(lambda *x: f(*x).square().mean())(*inputs))
    example.assert_matches(lambda f: torch.func.jvp(f, inputs, inputs))


@each_differentiable_op
def test_dual_tensors(spec, any_device):
    example = Example(spec, any_device)
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, x.cos()) for x in example.inputs]
        example.assert_matches(lambda f: forward_ad.unpack_dual(f(*duals)).tangent)


@pytest.mark.parametrize("op", [ws.silu, ws.softmax, ws.transpose])
def test_batched_gradients(any_device, op):
    x = torch.randn(2, 3, device=any_device)
    jacobian = torch.autograd.functional.jacobian
    assert_close(jacobian(op, x, vectorize=True), jacobian(op, x))


def test_a_tensor_subclass_keeps_its_own_meaning(any_device):
    class Marked(torch.Tensor):
        pass

    x = torch.randn(4, 8, device=any_device)
    with ws.record() as calls:
        result = ws.silu(x.as_subclass(Marked))
    assert type(result) is Marked
    assert calls[0].variant is None
    assert torch.equal(result, torch.nn.functional.silu(x))
