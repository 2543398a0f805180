"""What every op promises, for the image ops."""

import contextlib
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import warpsmith as ws
from image_support import CAMERA, FILTERS, MATRIX, assert_within, noise
from support import IMAGE_SPECS, assert_close, drawing, strided, where_it_fits
from warpsmith import image
from warpsmith.specs.spec import Sample
from warpsmith.testing import LAYOUTS, check_sample, random_tensor
from warpsmith.testing.harness import check_tensors

each_op = pytest.mark.parametrize("spec", IMAGE_SPECS.values(), ids=IMAGE_SPECS)


def typed_samples(spec):
    return [(sample, dtype) for sample in spec.samples for dtype in spec.dtypes_of(sample)]


def example(spec, device, dtype=torch.float32):
    """The op, its reference, and their tensors."""
    sample = spec.samples[0]
    tensors = spec.suited([random_tensor(shape, dtype, device) for shape in sample.shapes])
    return spec.ours(sample), spec.reference(sample), tensors


@each_op
def test_samples(spec, device):
    for (sample, dtype), layout in itertools.product(typed_samples(spec), LAYOUTS):
        check_sample(spec, sample, dtype, device, layout=layout)


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
@each_op
def test_variants(spec):
    for variant in spec.op.variants:
        checked = 0
        for sample, dtype in typed_samples(spec):
            with contextlib.suppress(ws.UnsupportedError), ws.record() as calls:
                check_sample(spec, sample, dtype, "cuda", variant=variant)
                assert calls[0] == (spec.name, variant, None)
                checked += 1
        assert checked > 0, variant


SIDES = st.sampled_from([1, 2, 3, 8, 15, 16, 17, 33, 64, 100, 257, 700])


@pytest.mark.parametrize("name", ["resize", "preprocess", "undistort"])
def test_drawn_sizes_and_strides(name, device):
    @drawing(device)
    @given(st.data())
    def check(data):
        torch.manual_seed(0)
        draw, spec = data.draw, IMAGE_SPECS[name]
        shape = (
            draw(st.sampled_from([1, 1, 4, 9])),
            draw(SIDES),
            draw(SIDES),
            draw(st.sampled_from([1, 3, 3, 4])),
        )
        dtype = draw(st.sampled_from([torch.uint8, *spec.dtypes]))
        pixels = draw(strided(shape, dtype, device, scale=100 if dtype == torch.uint8 else 1))
        lens = {"camera": image.Camera(MATRIX, CAMERA.distortion, size=(500, 500))}
        options = lens if name == "undistort" else {"size": (draw(SIDES), draw(SIDES))}
        if name != "undistort":
            options |= {
                "mode": draw(st.sampled_from(list(FILTERS))),
                "antialias": draw(st.integers(0, 3)) > 0,
            }
        if name == "preprocess":
            options |= draw(st.sampled_from([{}, lens]))
            options |= draw(st.sampled_from([{}, {"crop": 20}, {"letterbox": 1}]))
        check_tensors(spec, Sample(shape, **options), [pixels])
        for variant in spec.op.variants if device == "cuda" else ():
            with contextlib.suppress(ws.UnsupportedError):
                check_tensors(spec, Sample(shape, **options), [pixels], variant=variant)

    check()


@each_op
def test_a_gradient_comes_from_the_reference(spec, any_device):
    ours, reference, tensors = example(spec, any_device)
    tensors[0].requires_grad_()
    with ws.record() as calls:
        found = ours(*tensors)
    assert calls[0].variant is None
    assert_close(
        *(torch.autograd.grad(y.square().sum(), tensors[0]) for y in (found, reference(*tensors)))
    )


@each_op
def test_opcheck(spec, device):
    sample = spec.samples[0]
    *arguments, _ = spec.arguments(**spec.keywords(sample, example(spec, device)[2]))
    assert set(torch.library.opcheck(spec.op.torch_op, tuple(arguments)).values()) == {"SUCCESS"}


@each_op
def test_autocast_inference_mode_and_vmap(spec, any_device):
    ours, _, (images, *maps) = example(spec, any_device)
    expected = ours(images, *maps)
    with torch.autocast(any_device, torch.bfloat16), torch.inference_mode():
        assert torch.equal(ours(images, *maps), expected)
    mapped = torch.vmap(lambda each: ours(each, *maps))(torch.stack([images, images]))
    assert_within(mapped[1], expected, 1e-3)


class EveryOp(torch.nn.Module):
    def forward(self, frames, other):
        rgb = image.undistort(image.convert(frames, "bgr", "rgb"), CAMERA)
        listed = [image.resize(rgb, 20, "bicubic")[0], other]
        return image.preprocess(
            listed, 16, crop=12, mean=(0.5, 0.4, 0.3), std=0.5, return_transform=True
        )


def test_one_graph_serves_every_size(device):
    torch.compiler.reset()
    # On the CPU, Inductor would spend a minute on the references.
    compiler = "inductor" if device == "cuda" else "eager"
    compiled = torch.compile(EveryOp(), backend=compiler, fullgraph=True, dynamic=True)
    for count, height, width, stance in [(2, 40, 64, "default"), (5, 33, 90, "fail_on_recompile")]:
        given = (
            noise(count, height, width, 3, device=device),
            noise(height + 1, width + 2, 3, device=device),
        )
        with torch.compiler.set_stance(stance):
            found = compiled(*given)
        assert_close(found, EveryOp()(*given))


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict):
    given = noise(2, 40, 64, 3, device=device), noise(30, 30, 3, device=device)
    program = torch.export.export(EveryOp(), given, strict=strict)
    assert torch.ops.warpsmith.resize.default in [node.target for node in program.graph.nodes]
    assert torch.equal(program.module()(*given)[0], EveryOp()(*given)[0])


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
@each_op
def test_a_replayed_graph_sees_new_pixels(spec):
    """A capture also fails if the op synchronises, or leaves the current stream."""
    _, _, tensors = example(spec, "cuda", torch.uint8)
    for variant in spec.op.variants:
        ours = spec.ours(spec.samples[0], variant)
        with where_it_fits():
            ours(*tensors)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                captured = ours(*tensors)
            tensors[0].random_(256)
            graph.replay()
            assert torch.equal(captured, ours(*tensors))


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
def test_a_list_and_its_transform_in_a_graph():
    given = noise(2, 40, 64, 3, device="cuda"), noise(30, 30, 3, device="cuda")
    expected = EveryOp()(*given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = EveryOp()(*given)
    graph.replay()
    assert_close(captured, expected)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.usefixtures("native")
@pytest.mark.xdist_group("large")
def test_70000_images_past_two_to_the_31_bytes():
    frames = torch.zeros(70_000, 96, 128, 3, dtype=torch.uint8, device="cuda")
    frames[-8:].random_(256)
    for op, options in [
        (image.resize, {"size": 24}),
        (image.preprocess, {"size": 24, "camera": CAMERA}),
        (image.undistort, {"camera": CAMERA}),
        (image.convert, {"source": "rgb", "target": "bgr"}),
    ]:
        for variant in ws.variants(op).keys() - {"texture"}:
            with where_it_fits():
                found, expected = (
                    op(x, **options, variant=variant)[-8:] for x in (frames, frames[-8:])
                )
                assert torch.equal(found, expected) and found.any()
