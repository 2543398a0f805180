"""Rotary embedding, beyond what every op is held to."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import warpsmith as ws
from support import assert_close, drawing, strided
from warpsmith.specs import SPECS
from warpsmith.specs.rope import Rotated
from warpsmith.testing import LAYOUTS, assert_right, check_sample
from warpsmith.testing.harness import check_tensors

SPEC = SPECS["rope"]


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("rotated", [64, 16])
def test_it_is_a_product_of_complex_numbers(device, interleaved, rotated):
    """Each sample has its own positions, and the rest of a head is left alone."""
    q, k = (torch.randn(2, heads, 5, 64, device=device) for heads in (6, 2))
    positions = torch.tensor([[0, 1, 2, 3, 4], [90, 91, 0, 1, 2]], device=device)
    angles = positions[..., None] * 0.7 ** torch.arange(rotated // 2, device=device)
    twice = angles.repeat_interleave(2, -1) if interleaved else angles.repeat(1, 1, 2)
    real = slice(0, rotated, 2) if interleaved else slice(rotated // 2)
    imaginary = slice(1, rotated, 2) if interleaved else slice(rotated // 2, rotated)

    results = ws.rope(q, k, twice.cos(), twice.sin(), interleaved=interleaved)
    for x, found in zip((q, k), results, strict=True):
        expected = torch.complex(x[..., real], x[..., imaginary]) * (1j * angles[:, None]).exp()
        assert_close(torch.complex(found[..., real], found[..., imaginary]), expected)
        assert torch.equal(found[..., rotated:], x[..., rotated:])


def test_float32_tables_keep_a_bfloat16_models_angles(device):
    angles = torch.full((1, 16), 257.0, device=device)
    q = torch.zeros(1, 1, 1, 16, device=device, dtype=torch.bfloat16)
    q[..., 0] = 1
    found, _ = ws.rope(q, q, angles.cos(), angles.sin())
    assert found.dtype == torch.bfloat16
    assert found[0, 0, 0, 0].item() == pytest.approx(0.819, abs=2e-3)


@pytest.mark.parametrize("rotated", [64, 24, 6])
def test_float32_tables_beside_16_bits(device, rotated):
    sample = Rotated((2, 5, 9, 64), 2, rotated)
    dtypes = [torch.bfloat16] * 2 + [torch.float32] * 2
    tensors = [
        torch.randn(s, device=device).to(d) for s, d in zip(sample.shapes, dtypes, strict=True)
    ]
    check_tensors(SPEC, sample, tensors)


def test_views_of_a_fused_projection_keep_their_order(device):
    q, k, _ = torch.randn(2, 7, 12, 32, device=device).transpose(1, 2).split([8, 2, 2], 1)
    cos, sin = torch.randn(2, 7, 32, device=device)
    found = ws.rope(q, k, cos, sin)
    assert all(x.transpose(1, 2).is_contiguous() for x in found)
    assert_close(found, ws.rope(q.contiguous(), k.contiguous(), cos, sin))
    if device == "cuda":
        assert [kernel.name for kernel in ws.explain("rope", q, k, cos, sin).kernels] == [
            "rope::rotate"
        ]


def test_tables_that_are_learned_get_gradients(any_device):
    q = torch.randn(1, 2, 3, 4, device=any_device)
    cos, sin = (torch.randn(3, 4, device=any_device, requires_grad=True) for _ in range(2))
    ws.rope(q, q, cos, sin)[0].sum().backward()
    assert_close(cos.grad, q.sum((0, 1)))


def test_drawn_shapes_and_strides(device):
    @drawing(device)
    @given(st.data())
    def check(data):
        torch.manual_seed(0)
        batch, heads, key_heads, tokens = (data.draw(st.integers(0, 6)) for _ in range(4))
        width = data.draw(st.sampled_from([2, 5, 8, 16, 24, 64, 80, 128]))
        sample = Rotated(
            (batch, heads, tokens, width),
            key_heads,
            width // data.draw(st.sampled_from([2, 2, 4, 8])) * 2,
            batch=data.draw(st.sampled_from([(), (1,), (batch,)])),
            interleaved=data.draw(st.booleans()),
        )
        dtype = data.draw(st.sampled_from(SPEC.dtypes))
        tensors = [data.draw(strided(shape, dtype, device)) for shape in sample.shapes]
        check_tensors(SPEC, sample, tensors, grad_layout=data.draw(st.sampled_from(list(LAYOUTS))))

    check()


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
class TestOnAGpu:
    def test_explain_sees_tables_that_need_gradients(self):
        q, table = torch.ones(1, 2, 3, 8, device="cuda"), torch.ones(3, 8, device="cuda")
        assert (
            "tables' gradients" in ws.explain(ws.rope, q, q, table, table.requires_grad_()).reason
        )

    @pytest.mark.parametrize("shape", [(70_000, 2, 1, 16), (1, 70_000, 2, 16), (1, 2, 70_000, 16)])
    def test_sizes(self, shape):
        check_sample(SPEC, Rotated(shape, 1), torch.bfloat16, "cuda")

    @pytest.mark.large
    @pytest.mark.xdist_group("large")
    def test_the_last_sample_past_2_to_31_elements(self):
        q = torch.randn(524_289, 32, 1, 128, device="cuda", dtype=torch.bfloat16)
        tensors = [q, q[:, :1], *torch.randn(2, 1, 128, device="cuda")]
        oracles = SPEC.op.reference(*(x[-1:].double() for x in tensors), False)
        for found, oracle in zip(ws.rope(*tensors), oracles, strict=True):
            assert_right(found[-1:], oracle, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": (3, 5, 8)}, RuntimeError, r"rope: `q` has shape \(3, 5, 8\); wanted \[batch"),
        ({"k": (2, 1, 4, 8)}, RuntimeError, r"`k` has shape \(2, 1, 4, 8\)"),
        ({"cos": (6, 8)}, RuntimeError, r"`cos` has shape \(6, 8\); wanted \(5, R\) or \(2, 5, R"),
        ({"cos": (5, 7), "sin": (5, 7)}, RuntimeError, "wanted an even last size"),
        ({"cos": (5, 10), "sin": (5, 10)}, RuntimeError, "at most the head's 8"),
        ({"sin": (5, 4)}, RuntimeError, r"`sin` has shape \(5, 4\); wanted that of `cos`"),
        ({"sin": None}, TypeError, "`sin` is of type NoneType"),
    ],
)
def test_bad_calls(device, change, error, message):
    shapes = {"q": (2, 3, 5, 8), "k": (2, 1, 5, 8), "cos": (5, 8), "sin": (5, 8)} | change
    with pytest.raises(error, match=message):
        ws.rope(
            **{name: shape and torch.ones(shape, device=device) for name, shape in shapes.items()}
        )
