"""torch.compile, torch.export, fake tensors and opcheck."""

from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import warpsmith as ws
from support import (
    Example,
    assert_close,
    each_differentiable_op,
    each_op,
    gradients,
    joined,
    run_python,
    typical_sample,
)
from warpsmith.ops import _grouped
from warpsmith.testing import LAYOUTS, random_tensor
from warpsmith.testing.harness import as_list


class EveryOp(torch.nn.Module):
    def forward(self, x, bias):
        gate, up = ws.add(x, bias, alpha=2).chunk(2, -1)
        hidden = ws.silu_mul(gate, up) + ws.gelu_mul(up, gate, "tanh") + ws.silu(ws.gelu(gate))
        scores = ws.softmax(ws.transpose(hidden), 0) * ws.log_softmax(hidden, 1).T
        total = ws.sum(scores, 0) + ws.mean(hidden, [1]) + ws.amax(hidden, -1)
        return ws.add(total, 1.5), ws.argmax(hidden, 1)


def inputs_for(rows, width, device):
    return [
        torch.randn(shape, device=device, requires_grad=True) for shape in [(rows, width), (width,)]
    ]


def assert_like_reference(model, inputs):
    with ws.backend("reference"):
        expected, expected_index = EveryOp()(*inputs)
    found, index = model(*inputs)
    assert_close((found, index), (expected, expected_index))
    torch.testing.assert_close(
        gradients(found, inputs), gradients(expected, inputs), rtol=1e-3, atol=1e-4
    )


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@each_op
def test_opcheck(spec, device):
    example = Example(spec, device, requires_grad=True)
    arguments = spec.arguments(**example.keywords)
    names = [parameter.name for parameter in spec.op.torch_op._schema.arguments]
    report = torch.library.opcheck(spec.op.torch_op, (), dict(zip(names, arguments, strict=True)))
    assert set(report.values()) == {"SUCCESS"}


@each_op
def test_a_reference_is_one_graph(spec):
    """Without a build it is what `torch.compile` sees, and the benchmark compiles it as a peer."""
    for sample in (typical_sample(spec), max(spec.samples, key=lambda s: len(s.shapes))):
        tensors = spec.suited([random_tensor(s, torch.float16, "cpu") for s in sample.shapes])
        tensors = sample.suited(tensors)
        for function in (spec.reference(sample), spec.reference(sample, as_peer=True)):
            torch.compiler.reset()
            compiled = torch.compile(function, fullgraph=True, backend="eager")
            found = compiled(*tensors)
            # The loop over groups, which cannot be traced, rounds differently.
            with mock.patch.object(_grouped, "_may_wait_for", return_value=False):
                assert_close(found, function(*tensors))


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_graph_serves_every_size(device, compiler):
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(EveryOp(), backend=counter, fullgraph=True, dynamic=True)
    for rows, width in [(5, 24), (70, 256), (3, 30)]:
        assert_like_reference(compiled, inputs_for(rows, width, device))
    assert counter.frame_count == 1


@pytest.mark.gpu
def test_a_compiled_graph_runs_our_kernels_and_follows_the_backend():
    compiled = torch.compile(EveryOp(), backend="aot_eager", fullgraph=True)
    inputs = inputs_for(5, 24, "cuda")
    gradients(compiled(*inputs)[0], inputs)
    for backend in ("native", "reference"):
        with ws.record() as calls:
            with ws.backend(backend):
                output = compiled(*inputs)[0]
            gradients(output, inputs)
        assert {"silu_mul", "_gate_backward", "_softmax_backward"} <= {call.op for call in calls}
        assert {call.variant is None for call in calls} == {backend == "reference"}


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict, tmp_path):
    rows = torch.export.Dim("rows", min=2)
    inputs = tuple(x.detach() for x in inputs_for(5, 24, device))
    program = torch.export.export(
        EveryOp(), inputs, dynamic_shapes=({0: rows}, None), strict=strict
    )
    assert torch.ops.warpsmith.silu_mul.default in [node.target for node in program.graph.nodes]
    torch.export.save(program, tmp_path / "model.pt2")
    assert_like_reference(
        torch.export.load(tmp_path / "model.pt2").module(), inputs_for(9, 24, device)
    )


def test_the_first_call_of_a_process_is_compiled(any_device):
    script = f"""
        import torch, warpsmith as ws
        x = torch.zeros(4, 8, device="{any_device}", requires_grad=True)
        compiled = torch.compile(lambda x: ws.silu(x).sum(), fullgraph=True, backend="aot_eager")
        with ws.record() as calls:
            compiled(x).backward()
        print(x.grad.unique().item(), calls[-1].variant)
    """
    variant = "vectorized" if any_device == "cuda" else "None"
    assert run_python(script).stdout.split() == ["0.5", variant]


@each_op
def test_meta_tensors_get_the_real_layout(spec):
    for sample in spec.samples:
        for layout in LAYOUTS:
            real = spec.suited(
                [random_tensor(shape, torch.float16, "cpu", layout) for shape in sample.shapes]
            )
            real = sample.suited(real)
            meta = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in real
            ]
            results = (as_list(spec.ours(sample)(*x)) for x in (meta, real))
            for found, expected in zip(*results, strict=True):
                assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
                assert found.is_contiguous() == expected.is_contiguous()


@pytest.mark.binding
@each_op
def test_fake_cuda_tensors_pass_through_the_binding(spec):
    example = Example(spec, "cpu")
    expected = example.reference(*example.inputs)
    with FakeTensorMode(), ws.record() as calls:
        fakes = (torch.empty(x.shape, dtype=x.dtype, device="cuda") for x in example.tensors)
        found = joined(spec.ours(example.sample)(*fakes))
    assert (found.shape, found.dtype, found.device.type) == (expected.shape, expected.dtype, "cuda")
    assert calls == []


@pytest.mark.gpu
@each_differentiable_op
def test_traced_gradients_use_symbolic_sizes(spec):
    example = Example(spec, "cuda", requires_grad=True)

    def backward(function):
        return lambda *tensors: torch.autograd.grad(
            joined(function(*tensors)).square().sum(), spec.variables(tensors)
        )

    def doubled(name, x):
        repeats = [2] * x.dim()
        if spec.name == "conv2d":  # its groups fix the channels
            repeats = [2, 1, 2, 2] if name == "input" else [1] * x.dim()
        elif spec.name == "causal_conv1d" and name in ("weight", "initial_state"):
            repeats[1] = 1  # the taps
        elif "normalized_shape" in example.keywords or (
            spec.name == "quantized_linear" and name != "bias"
        ):
            repeats[-1] = 1
        elif name.startswith("cu_seqlens"):
            return 2 * x
        return x.detach().repeat(repeats)

    # `auto` would leave float32 attention to PyTorch.
    with ws.backend("native" if "attention" in spec.name else "auto"):
        trace = make_fx(backward(spec.ours(example.sample)), tracing_mode="symbolic")
        graph = trace(*example.tensors)
    larger = spec.tracked([*map(doubled, spec.op.tensor_names, example.tensors)])
    assert_close(graph(*larger), backward(spec.reference(example.sample))(*larger))
