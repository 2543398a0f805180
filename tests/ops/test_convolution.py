"""conv2d, beyond what every op is tested for."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

import warpsmith as ws
from support import assert_close, drawing, gradients, strided, where_it_fits
from warpsmith.specs import SPECS
from warpsmith.specs.spec import Sample
from warpsmith.testing import LAYOUTS, check_sample
from warpsmith.testing.harness import check_tensors

SPEC = SPECS["conv2d"]


def pairs(*values):
    return st.tuples(*[st.sampled_from(values)] * 2)


def draw_sample(draw):
    if draw(st.integers(0, 2)) > 0:
        groups, inputs, outputs = draw(st.sampled_from([1, 8, 24, 32, 33, 72])), 1, 1
        taps, stride = [(draw(st.sampled_from(values)),) * 2 for values in ([3, 5, 7], [1, 2])]
        dilation = (1, 1)
    else:
        groups, inputs, outputs = (draw(st.integers(1, 3)) for _ in range(3))
        taps, stride, dilation = draw(pairs(1, 2, 3, 6)), draw(pairs(1, 2, 5)), draw(pairs(1, 3))
    padding = draw(pairs(0, 1, 2, 3, 8))
    sides = [
        max(draw(st.sampled_from([1, 4, 7, 15, 16, 17, 37])), (size - 1) * step + 1 - 2 * added)
        for size, step, added in zip(taps, dilation, padding, strict=True)
    ]
    batch = draw(st.sampled_from([(), (1,), (3,)]))
    shapes = [
        (*batch, groups * inputs, *sides),
        (groups * outputs, inputs, *taps),
        (groups * outputs,),
    ]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return Sample(*shapes[: draw(st.integers(2, 3))], **options)


def test_drawn_shapes_and_strides(device):
    @drawing(device)
    @given(st.data())
    def check(data):
        torch.manual_seed(0)
        sample, dtype = draw_sample(data.draw), data.draw(st.sampled_from(SPEC.dtypes))
        inputs = [data.draw(strided(shape, dtype, device, scale=1)) for shape in sample.shapes]
        check_tensors(SPEC, sample, inputs, grad_layout=data.draw(st.sampled_from(list(LAYOUTS))))

    check()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_named_padding_with_an_even_filter(padding, device):
    x, weight = torch.randn(2, 3, 9, 8, device=device), torch.randn(4, 3, 2, 4, device=device)
    for dilation in (1, (3, 2)):
        options = {"padding": padding, "dilation": dilation}
        assert_close(ws.conv2d(x, weight, **options), F.conv2d(x, weight, **options))


def test_lists_of_one_number_as_the_binding_passes_them(any_device):
    x, weight, bias = (
        torch.randn(2, *shape, device=any_device) for shape in [(3, 4, 9, 8), (6, 4, 3, 3), (6,)]
    )
    found = torch.vmap(lambda *tensors: ws.conv2d(*tensors, [2], [1], [1]))(x, weight, bias)
    assert_close(found[1], F.conv2d(x[1], weight[1], bias[1], 2, 1))
    with pytest.raises(RuntimeError, match="`stride` is 0;"):
        ws.conv2d(x[0], weight[0], stride=[0])


def test_channels_last_stays_so(device):
    x = torch.randn(2, 16, 6, 6, device=device).contiguous(memory_format=torch.channels_last)
    result = ws.conv2d(x.requires_grad_(), torch.randn(16, 1, 3, 3, device=device), groups=16)
    for tensor in (result, *gradients(result, [x])):
        assert tensor.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["naive", "shared", "constant", "depthwise"])
@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (5, 2), (7, 1)])
@pytest.mark.parametrize("infinite", ["input", "weight", "gradient"])
def test_an_infinity_never_meets_the_padding(variant, taps, stride, infinite):
    x, weight = torch.rand(2, 40, 21, 19) + 1, torch.rand(40, 1, taps, taps) + 1
    options = {"stride": stride, "padding": taps // 2, "groups": 40}
    grad = torch.rand_like(F.conv2d(x, weight, **options)) + 1
    chosen = {"input": x, "weight": weight, "gradient": grad}[infinite]
    chosen[0, 0, 0, 0] = chosen[-1, -1, -1, -1] = torch.inf

    def results(convolve, dtype):
        inputs = [tensor.to("cuda", dtype).requires_grad_() for tensor in (x, weight)]
        output = convolve(*inputs, **options)
        return [y.float() for y in (output, *torch.autograd.grad(output, inputs, grad.to(output)))]

    # Without cuDNN, PyTorch leaves the padding out in every layout.
    with torch.backends.cudnn.flags(enabled=False):
        expected = results(F.conv2d, torch.float64)
    with where_it_fits():
        found = results(lambda *a, **k: ws.conv2d(*a, **k, variant=variant), torch.float32)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_nan_spoils_only_the_results_that_read_it(device):
    x = torch.ones(1, 40, 20, 20, device=device)
    x[0, 33, 16, 0] = torch.nan
    spoiled = ws.conv2d(x, torch.ones(40, 1, 5, 5, device=device), padding=2, groups=40).isnan()
    assert spoiled[0, 33, 14:19, :3].all() and spoiled.sum() == 15


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": (4, 8)}, RuntimeError, r"`input` has shape \(4, 8\); wanted \[N, C, H, W\]"),
        ({"input": (1, 5, 8, 8)}, RuntimeError, "wanted 4 channels"),
        ({"input": (1, 4, 2, 8)}, RuntimeError, "wanted images that hold `weight`"),
        ({"input": (1, 4, 0, 8), "padding": 2}, RuntimeError, "wanted images that hold"),
        ({"weight": (6, 4, 3)}, RuntimeError, r"`weight` has shape \(6, 4, 3\)"),
        ({"weight": (6, 4, 0, 3)}, RuntimeError, r"`weight` has shape \(6, 4, 0, 3\)"),
        ({"bias": (4,)}, RuntimeError, r"`bias` has shape \(4,\); wanted \(6,\)"),
        ({"groups": 4}, RuntimeError, "`groups` is 4; wanted a divisor of `weight`'s 6 outputs"),
        ({"groups": 0}, RuntimeError, "`groups` is 0"),
        ({"stride": 0}, RuntimeError, "`stride` is 0; wanted one or two integers of 1 or more"),
        ({"stride": 1.5}, TypeError, "`stride` is of type float"),
        ({"dilation": [1, 1, 1]}, RuntimeError, r"`dilation` is \[1, 1, 1\]"),
        ({"padding": -1}, RuntimeError, "`padding` is -1"),
        ({"padding": "full"}, RuntimeError, "`padding` is 'full'"),
        ({"padding": "same", "stride": 2}, RuntimeError, "with a stride of 1 'same'"),
    ],
)
def test_bad_calls(changes, error, message, any_device):
    given = {"input": (1, 4, 8, 8), "weight": (6, 4, 3, 3), **changes}
    for name in {"input", "weight", "bias"} & set(given):
        given[name] = torch.ones(given[name], device=any_device)
    with pytest.raises(error, match=f"warpsmith.conv2d: .*{message}"):
        ws.conv2d(**given)


@pytest.mark.parametrize("place", ["input", "weight"])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_the_gradient_ops_references(place, batch):
    x, weight = (
        torch.randn(shape, requires_grad=True) for shape in [(*batch, 4, 9, 8), (6, 2, 3, 2)]
    )
    geometry = ([2], [1, 0], [1, 2], 2)
    result = F.conv2d(x, weight, None, *geometry)
    grad = torch.randn_like(result)
    (expected,) = torch.autograd.grad(result, x if place == "input" else weight, grad)
    op = getattr(torch.ops.warpsmith, f"_conv2d_{place}_backward")
    assert_close(op(grad, x, weight, *geometry), expected)


def test_one_compiled_graph_serves_every_size(device):
    counter = CompileCounterWithBackend("aot_eager")
    weight = torch.randn(16, 1, 3, 3, device=device, requires_grad=True)

    def layer(x):
        return ws.conv2d(x, weight, padding="same", groups=16)

    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for shape in [(2, 16, 9, 7), (3, 16, 12, 20)]:
        x = torch.randn(shape, device=device, requires_grad=True)
        found, expected = compiled(x), F.conv2d(x, weight, padding=1, groups=16)
        assert_close(found, expected)
        torch.testing.assert_close(
            gradients(found, [x, weight]), gradients(expected, [x, weight]), rtol=1e-3, atol=1e-3
        )
    assert counter.frame_count == 1


@pytest.mark.gpu
def test_auto_leaves_dense_convolutions_to_cudnn():
    x = torch.ones(2, 32, 8, 8, device="cuda")
    dense = ws.explain(ws.conv2d, x, x.new_ones(32, 32, 3, 3))
    assert not dense.native and "cuDNN" in dense.reason
    assert ws.explain(ws.conv2d, x, x.new_ones(32, 1, 3, 3), groups=32).variant == "depthwise"


@pytest.mark.gpu
def test_two_streams_with_filters_of_their_own_in_constant_memory():
    x = torch.ones(8, 16, 256, 256, device="cuda")
    weights = [x.new_full((16, 1, 7, 7), level) for level in (1, 2)]
    streams, results = [torch.cuda.Stream() for _ in weights], []
    torch.cuda.synchronize()
    for turn in range(16):
        with torch.cuda.stream(streams[turn % 2]):
            results.append(ws.conv2d(x, weights[turn % 2], groups=16, variant="constant"))
    torch.cuda.synchronize()
    assert [result.unique().tolist() for result in results] == [[49], [98]] * 8

    graphs, results = [torch.cuda.CUDAGraph() for _ in weights], []
    for graph, weight in zip(graphs, weights, strict=True):
        with torch.cuda.graph(graph):
            results.append([ws.conv2d(x, weight, groups=16, variant="constant") for _ in range(3)])
    for turn in range(8):
        with torch.cuda.stream(streams[turn % 2]):
            graphs[turn % 2].replay()
    torch.cuda.synchronize()
    assert [torch.stack(three).unique().tolist() for three in results] == [[49], [98]]


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
def test_a_batch_of_70000():
    sample = Sample((70_000, 2, 3, 4), (2, 1, 3, 3), padding=1, groups=2)
    for variant in ws.variants("conv2d"):
        check_sample(SPEC, sample, torch.bfloat16, "cuda", variant=variant)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.usefixtures("native")
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_past_two_to_the_31_elements(layout):
    options = {"dtype": torch.bfloat16, "device": "cuda"}
    x = torch.empty(2050, 64, 128, 128, **options, memory_format=layout).zero_()
    x[-1].random_(4)
    weight = torch.randint(3, (64, 1, 3, 3), **options).requires_grad_()
    last = x[-1:].float().requires_grad_()
    exact = F.conv2d(last, weight.float(), padding=1, groups=64)
    result = ws.conv2d(x.requires_grad_(), weight, padding=1, groups=64)
    assert torch.equal(result[-1:].float(), exact)
    of_input, of_weight = torch.autograd.grad(result, [x, weight], x.detach())
    expected = torch.autograd.grad(exact, [last, weight], last.detach())
    assert torch.equal(of_input[-1:].float(), expected[0]) and torch.equal(of_weight, expected[1])
