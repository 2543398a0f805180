"""Every op against its spec: all samples, dtypes, layouts and variants, forward and backward."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import warpsmith as ws
from support import (
    TENSOR_SPECS,
    drawing,
    each_op,
    each_op_of_any_shape,
    gpu_facts,
    on_hopper,
    strided,
    variants_may_not_fit,
)
from warpsmith.specs import SPECS
from warpsmith.specs.spec import Sample
from warpsmith.testing import LAYOUTS, check_sample
from warpsmith.testing.harness import check_tensors


@each_op
@pytest.mark.parametrize("layout", LAYOUTS)
def test_samples(spec, layout, device):
    calls = itertools.product(spec.samples, spec.dtypes)
    if device == "cpu" and layout != "contiguous":  # the fallback treats the dtypes alike
        calls = zip(spec.samples, itertools.cycle(spec.dtypes))
    for sample, dtype in calls:
        check_sample(spec, sample, dtype, device, layout=layout)


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
@pytest.mark.parametrize(
    ("name", "variant"),
    [(name, v) for name, spec in TENSOR_SPECS.items() for v in spec.op.variants],
)
def test_variants(name, variant):
    spec = SPECS[name]
    if variant in ("cluster", "wgmma", "fp8_wgmma") and not on_hopper():
        pytest.skip("needs Hopper")
    if variant == "fp8_mma" and not gpu_facts()["has_fp8_mma"]:
        pytest.skip("needs fp8 products")
    checked = 0
    for sample, dtype, layout in itertools.product(
        spec.samples, spec.dtypes, ["contiguous", "sliced"]
    ):
        try:
            with ws.record() as calls:
                check_sample(spec, sample, dtype, "cuda", layout=layout, variant=variant)
        except ws.UnsupportedError:
            continue
        assert calls[0] == (name, variant, None)
        checked += 1
    assert checked >= (2 if variants_may_not_fit() else 4) * len(spec.dtypes)


SIZES = st.one_of(
    st.integers(0, 9), st.sampled_from([15, 16, 17, 32, 33, 64, 127, 200, 1031, 4104])
)


@st.composite
def shapes(draw):
    shape, room = [], 2**19
    for size in draw(st.lists(SIZES, min_size=1, max_size=5)):
        shape.append(min(size, room))
        room //= max(shape[-1], 1)
    return tuple(draw(st.permutations(shape)))


def options_for(draw, spec, shape):
    dim = st.integers(-len(shape), len(shape) - 1)
    if spec.name == "transpose":
        return {"dim0": draw(dim), "dim1": draw(dim)}
    if "softmax" in spec.name:
        return {"dim": draw(dim)}
    if spec.name in ("sum", "mean", "amax", "argmax"):
        several = st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True)
        dims = st.one_of(dim, st.none() if spec.name == "argmax" else several)
        return {"dim": draw(dims), "keepdim": draw(st.booleans())}
    return {}


def check_drawn_call(spec, device, data):
    torch.manual_seed(0)
    shape = data.draw(shapes())
    if "max" in spec.name:
        shape = tuple(max(size, 1) for size in shape)
    operands = [shape]
    for _ in spec.samples[0].shapes[1:]:
        kept = shape[data.draw(st.sampled_from([0, 0, 1])) :]
        operands.append(tuple(data.draw(st.sampled_from([size, size, 1])) for size in kept))
    dtype = data.draw(st.sampled_from(spec.dtypes))
    inputs = [data.draw(strided(operand, dtype, device)) for operand in operands]
    sample = Sample(*operands, **options_for(data.draw, spec, shape))
    check_tensors(spec, sample, inputs, grad_layout=data.draw(st.sampled_from(list(LAYOUTS))))


@each_op_of_any_shape
def test_drawn_shapes_and_strides(spec, device):
    @drawing(device)
    @given(st.data())
    def check(data):
        check_drawn_call(spec, device, data)

    check()
