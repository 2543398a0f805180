"""What only the matrix products promise. The tests of every op cover them too."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import warpsmith as ws
from support import assert_close, drawing, each_float, gradients, has_mma, strided
from warpsmith.ops._gated_mlp import gated_mlp
from warpsmith.ops.elementwise import ACTIVATIONS
from warpsmith.specs import SPECS
from warpsmith.specs.spec import Sample
from warpsmith.testing import check_sample
from warpsmith.testing.harness import check_tensors, poisoned_allocations

SIDES = st.one_of(st.integers(0, 17), st.sampled_from([24, 63, 64, 72, 129, 200, 264, 520, 1032]))


def whole_numbers(*shape, dtype=torch.bfloat16, transposed=False):
    """Their products' sums are exact in float32, in any order."""
    values = torch.randint(-2, 3, shape, device="cuda", dtype=torch.int8).to(dtype)
    return values.mT.contiguous().mT if transposed else values


def exact_product(a, b):
    return (a.float() @ b.float()).to(a.dtype)


def draw_sample(draw, name):
    m, n, k = (draw(SIDES) for _ in range(3))
    batch = draw(st.lists(st.integers(1, 3), max_size=3 if m * n * k < 2**20 else 1))
    if name == "matmul":
        kept = [[draw(st.sampled_from([size, size, 1])) for size in batch] for _ in range(2)]
        return Sample((*kept[0], m, k), (*kept[1][draw(st.integers(0, 2)) :], k, n))
    activation = draw(st.sampled_from([*ACTIVATIONS, *[None] * (name == "linear")]))
    if name == "gated_linear":
        return Sample((*batch, m, k), (n, k), (n, k), activation=activation)
    extras = [(n,), draw(st.sampled_from([(*batch, m, n), (m, 1)]))][: draw(st.integers(0, 2))]
    return Sample((*batch, m, k), (n, k), *extras, activation=activation)


@pytest.mark.parametrize("name", ["matmul", "linear", "gated_linear"])
def test_drawn_shapes_and_strides(name, device):
    @drawing(device)
    @given(st.data())
    def check(data):
        torch.manual_seed(0)
        spec, sample = SPECS[name], draw_sample(data.draw, name)
        dtype = data.draw(st.sampled_from(spec.dtypes))
        inputs = [data.draw(strided(shape, dtype, device, scale=0.25)) for shape in sample.shapes]
        check_tensors(spec, sample, inputs)

    check()


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
@each_float
@pytest.mark.parametrize("layouts", list(itertools.product([False, True], repeat=2)))
def test_every_layout_is_read_in_place(dtype, layouts):
    a, b = (
        whole_numbers(2, 3, *shape, dtype=dtype, transposed=transposed).transpose(0, 1)
        for shape, transposed in zip([(264, 136), (136, 392)], layouts, strict=True)
    )
    assert "matmul::repack" not in [kernel.name for kernel in ws.explain(ws.matmul, a, b).kernels]
    assert torch.equal(ws.matmul(a, b), exact_product(a, b))


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("layouts", list(itertools.product([False, True], repeat=2)))
def test_sizes_that_reach_every_tile_and_schedule(layouts):
    sizes = itertools.product(
        [24, 136, 384, 788, 1504, 3152], [264, 771, 1280, 2048, 3584], [72, 1024, 3080]
    )
    for m, n, k in sizes:
        a, b = (
            whole_numbers(m, k, transposed=layouts[0]),
            whole_numbers(k, n, transposed=layouts[1]),
        )
        bias, residual = whole_numbers(n), whole_numbers(m, n)
        with poisoned_allocations():
            fused = ws.linear(a, b.T, bias, activation="relu", residual=residual)
            # Only these two may have their operands swapped.
            biased, plain = ws.linear(a, b.T, bias), ws.matmul(a, b)
            gated = ws.gated_linear(a, b.T, b.T, activation="relu")
        sums = a.float() @ b.float()
        assert torch.equal(fused, (F.relu(sums + bias) + residual).to(a.dtype)), (m, n, k)
        assert torch.equal(biased, (sums + bias).to(a.dtype)), (m, n, k)
        assert torch.equal(plain, sums.to(a.dtype)), (m, n, k)
        assert torch.equal(gated, (F.relu(sums) * sums).to(a.dtype)), (m, n, k)


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_batches_whose_rows_fill_the_tiles_badly(dtype):
    for batches, m, n, k in [(4, 197, 3072, 520), (12, 77, 1000, 77), (3, 577, 1024, 1024)]:
        a, b = whole_numbers(batches, m, k, dtype=dtype), whole_numbers(batches, k, n, dtype=dtype)
        with poisoned_allocations():
            assert torch.equal(ws.matmul(a, b), exact_product(a, b)), (batches, m, n, k)


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
@each_float
def test_few_rows_through_weights_of_any_size(dtype):
    for m, n, k in itertools.product([1, 5, 16], [9, 2048, 5000, 14336, 40000], [64, 1000, 8200]):
        x, gate, up = (whole_numbers(rows, k, dtype=dtype) for rows in (m, n, n))
        gated = F.relu(x.float() @ gate.float().T) * (x.float() @ up.float().T)
        for variant in (None, "streaming"):
            found = ws.linear(x, gate, variant=variant)
            assert torch.equal(found, exact_product(x, gate.T)), (m, n, k, variant)
            found = ws.gated_linear(x, gate, up, activation="relu", variant=variant)
            assert torch.equal(found, gated.to(dtype)), (m, n, k, variant)


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
def test_products_that_share_their_tiles_may_overlap_and_be_replayed():
    """Blocks that wait for each other's sums, on two streams that compete for the SMs."""
    operands = [(whole_numbers(792, 8192), whole_numbers(8192, 3584)) for _ in range(2)]
    streams = [torch.cuda.Stream() for _ in operands]
    graphs, results = [torch.cuda.CUDAGraph() for _ in operands], []
    for graph, (a, b) in zip(graphs, operands, strict=True):
        ws.matmul(a, b)
        with torch.cuda.graph(graph):
            results.append([ws.matmul(a, b) for _ in range(4)])
    for _ in range(5):
        for a, _ in operands:
            a.copy_(whole_numbers(*a.shape))
        torch.cuda.synchronize()
        for stream, graph in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for (a, b), found in zip(operands, results, strict=True):
            assert all(torch.equal(result, exact_product(a, b)) for result in found)


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("rows", [4, 300])
def test_weights_written_by_the_kernel_before(rows):
    """They are prefetched before that kernel has ended."""
    x, weight = whole_numbers(rows, 2048), whole_numbers(2048, 2048)
    torch.cuda._sleep(10**8)
    found = [ws.linear(x, ws.add(weight, step)) for step in range(8)]
    for step, result in enumerate(found):
        assert torch.equal(result, exact_product(x, weight.T + step))


@each_float
def test_no_k_gives_zeros_plus_the_bias(device, dtype):
    x, weight = (torch.empty(rows, 0, dtype=dtype, device=device) for rows in (40, 3))
    bias = torch.tensor([1, -2, 3], dtype=dtype, device=device)
    with poisoned_allocations():
        assert torch.equal(ws.linear(x, weight, bias), bias.expand(40, 3))
        assert torch.equal(ws.matmul(x, weight.T), x.new_zeros(40, 3))


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("rows", [1, 64])
def test_sums_are_float32(rows):
    """Summed in float16 they would pass 65,504 on the way, and then lose the ones."""
    x = torch.ones(rows, 3 * 4096, dtype=torch.float16, device="cuda")
    weight = torch.tensor([32, 1, -32]).repeat_interleave(4096).to(x).expand(64, -1).contiguous()
    assert ws.linear(x, weight).unique().tolist() == [4096]


@each_float
def test_a_nan_spoils_only_its_row_and_column(device, dtype):
    x, weight = (torch.ones(rows, 72, dtype=dtype, device=device) for rows in (70, 136))
    x[3, 71] = weight[135, 0] = torch.nan
    spoiled = ws.linear(x, weight, activation="relu").isnan()
    assert spoiled[3].all()
    assert spoiled[:, 135].all()
    assert spoiled.sum() == 70 + 136 - 1


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
def test_float32_follows_the_precision_setting(monkeypatch):
    if not has_mma(torch.float32):
        pytest.skip("needs TF32")
    a, b = torch.full((64, 64), 1 + 2**-12, device="cuda"), torch.eye(64, device="cuda")
    assert torch.equal(ws.matmul(a, b), a)
    with pytest.raises(ws.UnsupportedError, match="TF32 is not allowed"):
        ws.matmul(a, b, variant="mma")
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert ws.explain(ws.matmul, a, b).variant == "mma"
    assert ws.matmul(a, b).unique().tolist() == [1]
    for layouts in itertools.product([False, True], repeat=2):
        a, b = (whole_numbers(200, 200, dtype=torch.float32, transposed=t) for t in layouts)
        assert torch.equal(ws.matmul(a, b).double(), a.double() @ b.double())


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("activation", ["relu", "silu", "gelu", "gelu_tanh"])
def test_what_auto_leaves_to_cublas_keeps_its_epilogue(activation):
    def results():
        outputs = (
            ws.linear(x, gate, up[0], activation=activation, residual=x[0]),
            ws.gated_linear(x, gate, up, activation=activation),
        )
        return outputs, [gradients(output, (x, gate, up)) for output in outputs]

    x, gate, up = (torch.randn(256, 256, device="cuda").div(16).requires_grad_() for _ in range(3))
    assert "cuBLAS" in ws.explain(ws.gated_linear, x, gate, up).reason
    found = results()
    with ws.backend("reference"):
        assert_close(found, results())


@pytest.mark.gpu
@pytest.mark.hopper
def test_auto_leaves_to_cublas_what_it_does_faster():
    x = torch.ones(4096, 4096, device="cuda")
    found = ws.explain(ws.linear, x, x)
    assert not found.native
    assert "cuBLAS" in found.reason
    with ws.record() as calls:
        assert ws.linear(x, x).unique().tolist() == [4096]
    assert calls == [("linear", None, found.reason)]
    # Unwatched, a plain product goes there without passing through Python.
    leaves = [
        torch.randn(shape, device="cuda", requires_grad=True)
        for shape in [(2, 1024, 2048), (2048, 2048), (2048,)]
    ]
    ours, expected = ws.linear(*leaves), F.linear(*leaves)
    assert torch.equal(ours, expected)
    torch.testing.assert_close(
        gradients(ours, leaves), gradients(expected, leaves), rtol=1e-3, atol=1e-2
    )
    with ws.backend("native"):
        assert ws.explain(ws.linear, x, x).variant == "pipelined"
    assert ws.explain(ws.linear, x.half(), x.half(), activation="gelu").variant == "wgmma"


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
def test_without_gradients_nothing_but_the_output_is_allocated():
    x, weight, bias = whole_numbers(8192, 512), whole_numbers(8192, 512), whole_numbers(8192)
    residual = whole_numbers(8192, 1)
    for call in (
        lambda: ws.linear(x, weight.requires_grad_(), bias, activation="gelu", residual=residual),
        lambda: ws.gated_linear(x, weight, weight),
    ):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with torch.no_grad():
            size = call().nbytes
        assert torch.cuda.max_memory_allocated() - before < 1.2 * size


def test_a_residual_without_a_bias(device):
    inputs = [
        torch.randn(shape, device=device, requires_grad=True)
        for shape in [(40, 24), (32, 24), (40, 32)]
    ]
    x, weight, residual = inputs
    found, expected = ws.linear(x, weight, residual=residual), x @ weight.T + residual
    assert_close((found, *gradients(found, inputs)), (expected, *gradients(expected, inputs)))


@pytest.mark.parametrize("name", ["matmul", "linear", "gated_linear"])
def test_each_operand_alone_gets_its_gradient(device, name):
    shapes = {"matmul": [(2, 40, 24), (24, 32)], "linear": [(2, 40, 24), (32, 24), (32,), (40, 32)]}
    sample = Sample(*shapes.get(name, [(2, 40, 24), (32, 24), (32, 24)]))
    ours = SPECS[name].ours(sample)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in sample.shapes]
    for wanted, expected in zip(inputs, gradients(ours(*inputs), inputs), strict=True):
        output = ours(*(x if x is wanted else x.detach() for x in inputs))
        assert torch.equal(gradients(output, wanted)[0], expected)


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
def test_a_frozen_weight_keeps_no_input():
    saved = []
    x, weight = (
        torch.ones(40, 24, device="cuda", requires_grad=True),
        torch.ones(32, 24, device="cuda"),
    )
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.shape) or t, lambda t: t
    ):
        ws.linear(x, weight)
    assert saved == [weight.shape]


def test_autocast_keeps_a_float32_residual_and_float32_weight_gradients(device):
    x = torch.randn(40, 24, device=device, dtype=torch.bfloat16)
    weight, residual = (
        torch.randn(shape, device=device, requires_grad=True) for shape in [(32, 24), (40, 32)]
    )
    with torch.autocast(device, torch.bfloat16):
        found, expected = ws.linear(x, weight, residual=residual), F.linear(x, weight) + residual
        assert ws.linear(x, weight).dtype == torch.bfloat16
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-2)
    assert gradients(found, weight)[0].dtype == torch.float32


class Block(torch.nn.Module):
    def forward(self, x, weight, bias):
        hidden = ws.gated_linear(x, weight, weight.flip(0))
        hidden = ws.linear(hidden, weight, bias, activation="gelu", residual=x)
        return ws.matmul(ws.linear(hidden, weight), x.mT)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_compiled_graph_serves_every_size(device, compiler):
    torch.compiler.reset()
    compiled = torch.compile(Block(), backend=compiler, fullgraph=True, dynamic=True)
    for turn, (batch, rows, width) in enumerate([(2, 5, 24), (3, 70, 136)]):
        shapes = [(batch, rows, width), (width, width), (width,)]
        inputs = [
            (torch.randn(shape, device=device) / width**0.5).requires_grad_() for shape in shapes
        ]
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            found = compiled(*inputs)
        with ws.backend("reference"):
            expected = Block()(*inputs)
        torch.testing.assert_close(
            (found, *gradients(found, inputs)),
            (expected, *gradients(expected, inputs)),
            rtol=1e-3,
            atol=1e-4,
        )


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("side", [4, 24])
def test_more_batches_than_a_grid_axis_holds(side):
    check_sample(SPECS["matmul"], Sample(*[(70_000, side, side)] * 2), torch.bfloat16, "cuda")


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.xdist_group("large")
@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("variant", [None, "mma"])
@pytest.mark.parametrize(("n", "k"), [(4096, 64), (4099, 64), (64, 4096), (64, 4099)])
def test_past_two_to_the_31_elements(n, k, variant):
    x, weight = (whole_numbers(rows, k, dtype=torch.float16) for rows in (524289, n))
    ends = [0, 262144, 524288]
    assert torch.equal(
        ws.linear(x, weight, variant=variant)[ends], exact_product(x[ends], weight.T)
    )
    assert torch.equal(ws.linear(weight[:2], x)[:, ends], exact_product(weight[:2], x[ends].T))


@pytest.mark.parametrize("frozen", [None, 0, 1, 3])
def test_a_gated_mlp_has_the_gradients_of_its_steps_and_keeps_less(device, frozen):
    shapes = (2, 5, 16), (40, 16), (40, 16), (16, 40), (2, 5, 16)
    tensors = [
        torch.randn(s, device=device).requires_grad_(i != frozen) for i, s in enumerate(shapes)
    ]
    input, gate, up, down, residual = tensors
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        found = gated_mlp(*tensors, "gelu_tanh")
    assert (2, 5, 40) not in kept or frozen == 3
    expected = (F.gelu(input @ gate.T, approximate="tanh") * (input @ up.T)) @ down.T + residual
    leaves, grad = [x for x in tensors if x.requires_grad], torch.randn_like(found)
    for order in (1, 2):
        results = [
            torch.autograd.grad(x, leaves, grad, True, create_graph=order == 2)
            for x in (found, expected)
        ]
        if order == 2:
            totals = (sum(x.square().sum() for x in first[:-1]) for first in results)
            results = [torch.autograd.grad(x, leaves[:-1]) for x in totals]
        for ours, theirs in zip(*results, strict=True):
            assert (ours - theirs).norm() <= 1e-5 * theirs.norm()
