"""jit.op, and what it shares with jit.elementwise: being a good PyTorch citizen."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad

import warpsmith as ws
from support import assert_close, gradients
from warpsmith import jit
from warpsmith.testing import check

SOURCE = """
__global__ void cube(const float4* x, const float* y, float* out, float scale, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  const float* single = reinterpret_cast<const float*>(x);
  if (i < n) out[i] = scale * single[i] * single[i] * y[i];
}
"""


def reference(x, y, scale):
    return scale * x * x * y


def forward(x, y, scale):
    out = torch.empty_like(x)
    jit.kernel(SOURCE, "cube")(x, y, out, scale, x.numel(), grid=-(-x.numel() // 64), block=64)
    return out


def backward(grad, output, x, y, scale):
    assert output.shape == x.shape
    return 2 * scale * grad * x * y, forward(x, grad, scale)


OPS = {
    "backward": jit.op(
        "cube", forward, reference=reference, backward=backward, dtypes=[torch.float32]
    ),
    "no_backward": jit.op("cube", forward, reference=reference, dtypes=[torch.float32]),
    "elementwise": jit.elementwise("s * x * x * y", ("x", "y", "s")),
}
each_jit_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


@pytest.fixture
def inputs(kernel_device):
    return [torch.randn(5, 12, device=kernel_device, requires_grad=True) for _ in range(2)]


def with_gradients(function, inputs, scale=0.5):
    output = function(*inputs, scale)
    return [output, *gradients(output, inputs)]


@pytest.mark.parametrize("kind", ["backward", "no_backward"])
def test_a_launcher_for_plain_tensors_takes_any(kind, inputs):
    with ws.record() as calls:
        check(OPS[kind], reference, *inputs, 0.5, strict=True, dtypes=[])
    assert ("cube", "jit", None) in calls and all(call.variant for call in calls)
    assert (("_cube_backward", "jit", None) in calls) == (kind == "backward")


@each_jit_op
def test_second_derivatives_and_transforms(op, inputs):
    def curvature(function):
        (slope, _) = gradients(function(*inputs, 0.5), inputs, create_graph=True)
        return gradients(slope, inputs)

    def twice_the_same(function):
        return [
            gradients(function(inputs[0], inputs[0], 2), inputs[:1], create_graph=g)
            for g in (False, True)
        ]

    def transformed(function):
        return torch.vmap(torch.func.grad(lambda x, y: function(x, y, 2).sum()))(*inputs)

    def tangent(function):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(inputs[0].detach(), inputs[1].detach())
            return forward_ad.unpack_dual(function(dual, inputs[1], 2)).tangent

    def in_inference(function):
        with torch.inference_mode(), torch.autocast(inputs[0].device.type):
            return function(*inputs, 2)

    for use in (curvature, twice_the_same, transformed, tangent, in_inference):
        assert_close(use(op), use(reference))


@each_jit_op
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_it_compiles_whole_with_dynamic_shapes(op, backend, inputs):
    torch._dynamo.reset()
    compiled = torch.compile(
        lambda *a: op(*a).sin(), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for given in (inputs, [tensor[1:].T for tensor in inputs]):
        with ws.backend(backend), ws.record() as calls:
            found = with_gradients(compiled, given)
        assert_close(found, with_gradients(lambda *a: reference(*a).sin(), given))
        assert calls[0].variant == ("jit" if backend == "native" else None)


@each_jit_op
def test_the_fallback_compiles_whole(op):
    inputs = [torch.randn(7, requires_grad=True) for _ in range(2)]
    torch._dynamo.reset()
    compiled = torch.compile(lambda *a: op(*a), fullgraph=True, backend="aot_eager")
    assert_close(with_gradients(compiled, inputs), with_gradients(reference, inputs))


@each_jit_op
def test_opcheck_and_export(op, inputs):
    torch.library.opcheck(op.torch_op, (inputs, [0.5], "TTn"))

    class Model(torch.nn.Module):
        def forward(self, x, y):
            return op(x, y, 3)

    exported = torch.export.export(Model(), tuple(inputs))
    assert "warpsmith_jit" in str(exported.graph)
    assert_close(exported.module()(*inputs), reference(*inputs, 3))


@each_jit_op
def test_the_profiler_shows_it_by_name(op, inputs):
    with torch.profiler.profile() as profile:
        op(*inputs, 2).sum().backward()
    name = op.torch_op.name()
    assert {name, f"{name}_backward"} <= {event.name for event in profile.events()}


def test_a_dtype_that_the_kernel_lacks(inputs):
    halves = [tensor.detach().half() for tensor in inputs]
    with ws.record() as calls:
        assert torch.equal(OPS["backward"](*halves, 2), reference(*halves, 2))
    assert calls == [("cube", None, "it has no kernel for torch.float16")]
    with pytest.warns(ws.FallbackWarning, match="List the kernel's dtypes"):
        result = jit.op("unlisted", forward, reference=reference)(*halves, 2)
    assert torch.equal(result, reference(*halves, 2))


def test_arguments_that_the_reference_rejects_reach_no_launcher(inputs):
    op = jit.op("never", lambda *_: pytest.fail("launched"), reference=reference)
    with pytest.raises(RuntimeError, match=r"broadcast|size"):
        op(inputs[0], inputs[1][:, :5], 1)
    with pytest.raises(RuntimeError, match="`argument 1` is on meta"):
        op(inputs[0], inputs[1].to("meta"), 1)
    assert op(inputs[0][:0], inputs[1][:0], 1).shape == (0, 12)


@pytest.mark.parametrize(
    ("launchers", "message"),
    [
        ((lambda x: None, None), "`forward` returned None; wanted torch.float32 of shape"),
        ((lambda x: x[0], None), r"`forward` returned torch.float32 of shape \(12,\)"),
        ((torch.neg, lambda g, out, x: (g, g)), "`backward` returned 2 gradients"),
        ((torch.neg, lambda g, out, x: g.double()), "`backward` returned torch.float64"),
    ],
)
def test_a_launcher_that_disagrees_with_the_reference(launchers, message, inputs):
    op = jit.op("wrong", launchers[0], reference=torch.neg, backward=launchers[1])
    with pytest.raises(RuntimeError, match=message):
        op(inputs[0]).sum().backward()


def test_several_outputs_indices_and_a_result_that_is_an_input(inputs):
    def pick(x, index, bias):
        assert bias is None
        return x, x[index], index + 1

    index = torch.tensor([3, 0], device=inputs[0].device)
    with ws.backend("native"):
        same, rows, following = jit.op("pick", pick, reference=pick)(inputs[0], index, None)
    assert same.data_ptr() != inputs[0].data_ptr() and following.tolist() == [4, 1]
    assert torch.autograd.grad(rows.sum(), inputs[0])[0][:, 0].tolist() == [1, 0, 0, 1, 0]


def test_a_weight_that_is_no_argument_does_not_go_untrained(inputs):
    op = jit.op("closed", lambda x: x * inputs[1].detach(), reference=lambda x: x * inputs[1])
    with pytest.raises(ValueError, match="is not among its arguments"):
        op(inputs[0])


def test_autocast_reaches_no_launcher(inputs):
    def gram(x):
        return x @ x.T

    with torch.autocast(inputs[0].device.type):
        assert jit.op("gram", gram, reference=gram)(inputs[0]).dtype == torch.float32


def test_a_kernel_itself_is_no_launcher(nvrtc):
    with pytest.raises(TypeError, match="`forward` is <kernel cube"):
        jit.op("cube", jit.kernel(SOURCE, "cube"), reference=reference)
