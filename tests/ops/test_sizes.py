"""Sizes past the limits of grids and of 32-bit indices."""

import pytest
import torch

import warpsmith as ws
from support import each_op_of_any_shape, typical_sample
from warpsmith.specs import SPECS
from warpsmith.specs.spec import Sample
from warpsmith.testing import assert_right, check_sample

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("native")]


@each_op_of_any_shape
def test_a_batch_of_70000(spec):
    like = typical_sample(spec)
    options = {"dim": -1} if "dim" in like.options else {}
    sample = Sample(*[(70_000, 3, 8)] * len(like.shapes), **options)
    for variant in (None, *list(spec.op.variants)[:3]):
        check_sample(spec, sample, torch.bfloat16, "cuda", variant=variant)


@each_op_of_any_shape
def test_more_axes_than_an_indexer_has(spec):
    like = typical_sample(spec)
    options = {"dim": 4} if "dim" in like.options else {}
    sample = Sample(*[(2,) * 12] * len(like.shapes), **options)
    check_sample(spec, sample, torch.float32, "cuda", layout="reversed_dims")
    x = torch.randn((3,) * 11, device="cuda")[(slice(2),) * 11]
    inputs = [x] * len(like.shapes)
    torch.testing.assert_close(spec.function(*inputs, **options), spec.reference(sample)(*inputs))


@each_op_of_any_shape
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "reversed_dims"])
@pytest.mark.parametrize("dim", [1, -1])
def test_sizes_that_fill_the_gpu(spec, layout, dim):
    like = typical_sample(spec)
    options = {"dim": dim} if "dim" in like.options or "softmax" in spec.name else {}
    sample = Sample(*[(6, 72, 45, 200)] * len(like.shapes), **options)
    check_sample(spec, sample, torch.bfloat16, "cuda", layout=layout)


@pytest.mark.parametrize("width", [20_001, 131_072, 300_007, 2**21 + 3])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_very_wide_rows(name, width):
    for dtype in (torch.float32, torch.bfloat16):
        check_sample(SPECS[name], Sample((3, width)), dtype, "cuda")


@pytest.fixture(scope="module")
def huge():
    yield torch.randn(524289, 4096, dtype=torch.bfloat16, device="cuda")
    torch.cuda.empty_cache()


def ends(x):
    return torch.cat([x[:2], x[-2:]])


@pytest.mark.large
@pytest.mark.xdist_group("large")
class TestPast2To31Elements:
    @each_op_of_any_shape
    def test_the_last_row_is_right(self, spec, huge):
        like = typical_sample(spec)
        options = {"dim": 1} if "dim" in like.options else {}
        reference = spec.reference(Sample(*like.shapes, **options))
        for x in (huge, huge[:, 1:-2]):
            inputs = [x] * len(like.shapes)
            oracle = reference(*(ends(x).double() for x in inputs))
            fitting = [
                v
                for v in spec.op.variants
                if ws.explain(spec.name, *inputs, **options, variant=v).native
            ]
            for variant in (None, *fitting):
                result = spec.function(*inputs, **options, variant=variant)
                found = ends(result.T).T if spec.name == "transpose" else ends(result)
                assert_right(found, oracle, atol=1e-4, what=str(variant))
                del result

    def test_down_columns(self, huge):
        for x in (huge, huge[:, 1:]):
            last = x[:, -3:].double()
            assert_right(ws.sum(x, 0)[-3:], last.sum(0), atol=0.05)
            assert_right(ws.softmax(x, 0)[:, -3:], last.softmax(0))

    def test_one_row_of_everything(self, huge):
        x = torch.zeros_like(huge).flatten()
        x[-2] = 64
        assert ws.argmax(x).item() == x.numel() - 2
        assert ws.sum(x).item() == 64
        assert ws.softmax(x, 0)[-2].item() == 1

    def test_the_last_gradient_is_right(self, huge):
        x = huge.detach().requires_grad_()
        for op in (ws.silu, ws.log_softmax):
            small = ends(huge).requires_grad_()
            (expected,) = torch.autograd.grad(op(small), small, small.detach())
            (found,) = torch.autograd.grad(op(x), x, huge)
            torch.testing.assert_close(ends(found), expected)
            del found
