"""Attention's specs, and the benchmark's cases and peers."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..ops import attention, paged_attention
from ..ops._attention_call import Attention
from ._attention_tolerances import atols
from .attention_samples import Attended, Packed, Paged, appended, distinct_slots
from .spec import Case, Cost, Evidence, Family, Sample, SizeOption, Spec

Rivals = dict[str, Callable[..., Any]]
Inputs = Sequence[Sequence[Tensor]]

_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
}


_LONGEST_UNFUSED = 8192


class _Plotted(Attended):
    """In the plots against length, which also show PyTorch with the scores in memory."""


def _options(options: Any) -> tuple[Any, ...]:
    return options.get("is_causal", False), *map(options.get, ("scale", "window", "softcap"))


def _dense(tensors: Sequence[Tensor], options: Any) -> Attention:
    mask = tensors[3] if len(tensors) > 3 else None
    return Attention(tensors[0], tensors[1], tensors[2], mask, None, None, 0, *_options(options))


def _packed(tensors: Sequence[Tensor], options: Any) -> Attention:
    q, k, v, query_starts, key_starts = tensors
    return Attention(q, k, v, None, query_starts, key_starts, 0, *_options(options))


def _paged(tensors: Sequence[Tensor], options: Any) -> Attention:
    q, k_cache, v_cache, table, lengths = tensors
    keys, values, seen = paged_attention.unpaged(
        k_cache, v_cache, table, lengths, options.get("window")
    )
    # A head's queries as its tokens, so that no key is repeated.
    groups = q.unflatten(1, (keys.shape[1], q.shape[1] // keys.shape[1]))
    return Attention(
        groups, keys, values, seen, scale=options.get("scale"), softcap=options.get("softcap")
    )


def _atol(call_of: Callable[..., Attention], evidence: Evidence) -> Tensor:
    atol = atols(call_of(evidence.inputs, evidence.options), evidence.eps)[0]
    return atol.reshape(evidence.output.shape)


def _grad_atols(call_of: Callable[..., Attention], evidence: Evidence) -> list[Tensor]:
    return atols(call_of(evidence.inputs, evidence.options), evidence.eps, evidence.grad)


def _pairs(queries: int, keys: int, causal: bool, window: int | None) -> int:
    """That a query and a key make, a mask aside."""
    if not causal:
        return queries * keys

    def triangle(side: int) -> int:
        side = max(side, 0)
        return side * (side + 1) // 2 - max(side - keys, 0) * (side - keys + 1) // 2

    return triangle(queries) - (triangle(queries - window) if window else 0)


def _dense_flops(arguments: Sequence[Any], shape: Sequence[int]) -> int:
    query, key = arguments[:2]
    pairs = _pairs(query.shape[-2], key.shape[-2], arguments[5], arguments[8])
    return 2 * math.prod(shape[:-2]) * pairs * (query.shape[-1] + shape[-1])


def _packed_flops(arguments: Sequence[Any], shape: Sequence[int]) -> int:
    """It reads the lengths."""
    lengths = zip(*(starts.diff().tolist() for starts in arguments[3:5]), strict=True)
    causal, window = arguments[7], arguments[9]
    pairs = sum(
        _pairs(k, k, True, window) - _pairs(max(k - q, 0), k, True, window) if causal else q * k
        for q, k in lengths
    )
    return 2 * shape[1] * pairs * (arguments[0].shape[2] + shape[2])


def _under(backend: SDPBackend, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return function(*tensors)


def _each_backend(function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Rivals:
    """PyTorch's own choice, and those of its fused kernels that take the call."""
    rivals = {"eager": function}
    for name, backend in _BACKENDS.items():
        try:
            _under(backend, function, *tensors)
        except RuntimeError:
            continue
        rivals[name] = partial(_under, backend, function)
    return rivals


class _DenseSpec(Spec):
    def rivals(self, sample: Sample, inputs: Inputs) -> Rivals:
        """A window or a boolean mask is made additive beforehand."""
        causal, scale, window, _ = _options(sample.options)
        masks = {}
        for tensors in inputs if window or len(sample.shapes) > 3 else ():
            query, mask = (
                tensors[0],
                _dense(tensors, sample.options).whole_mask(0, sample.shapes[0][2]),
            )
            assert mask is not None
            if mask.dtype == torch.bool:
                mask = query.new_zeros(mask.shape).masked_fill(~mask, -math.inf)
            masks[query.data_ptr()] = mask[(None,) * (4 - mask.dim())]

        def pytorch(q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> Tensor:
            mask, grouped = masks.get(q.data_ptr()), k.shape[1] != q.shape[1]
            return F.scaled_dot_product_attention(
                q, k, v, mask, is_causal=causal and not masks, scale=scale, enable_gqa=grouped
            )

        rivals = _each_backend(pytorch, inputs[0])
        if isinstance(sample, _Plotted) and sample.shapes[0][2] <= _LONGEST_UNFUSED:
            rivals["unfused"] = partial(_under, SDPBackend.MATH, pytorch)
        return rivals


class _PackedSpec(Spec):
    def suited(self, tensors: list[Tensor]) -> list[Tensor]:
        """Sequences of about one length."""
        starts = (
            torch.linspace(0, len(tokens), len(tensors[3]), device=tokens.device).int()
            for tokens in tensors[:2]
        )
        return [*tensors[:3], *starts]

    def rivals(self, sample: Sample, inputs: Inputs) -> Rivals:
        most = sample.options["max_seqlen_q"], sample.options["max_seqlen_k"]
        causal = sample.options.get("is_causal", False)

        def flash(*tensors: Tensor) -> Tensor:
            return torch.ops.aten._flash_attention_forward(*tensors, *most, 0.0, causal, False)[0]

        return {"eager": flash, "flash": flash}


class _PagedSpec(Spec):
    def suited(self, tensors: list[Tensor]) -> list[Tensor]:
        """Every sequence but a token full, in the same pages."""
        q, cache, _, table, lengths = tensors
        pages = torch.arange(table.shape[1], device=q.device) % cache.shape[0]
        length = max(table.shape[1] * cache.shape[1] - 1, 0)
        lengths = torch.full_like(lengths, length, dtype=torch.int32)
        return [*tensors[:3], pages.int().repeat(len(q), 1), lengths]

    def rivals(self, sample: Sample, inputs: Inputs) -> Rivals:
        """On as many keys, unpaged, in sequences of one length."""
        unpaged = {
            q.data_ptr(): [
                cache.flatten(0, 1)[: cache.shape[0] * cache.shape[1] // len(q) * len(q)]
                .unflatten(0, (len(q), -1))
                .transpose(1, 2)
                .contiguous()
                for cache in caches[:2]
            ]
            for q, *caches in inputs
        }

        def pytorch(q: Tensor, *_: Tensor) -> Tensor:
            keys, values = unpaged[q.data_ptr()]
            return F.scaled_dot_product_attention(q[:, :, None], keys, values, enable_gqa=True)

        return _each_backend(pytorch, inputs[0])


class _AppendSpec(Spec):
    """Its results are copies of the caches, which it has then written to."""

    def suited(self, tensors: list[Tensor]) -> list[Tensor]:
        return [*tensors[:4], distinct_slots(len(tensors[0]), tensors[2])]

    @staticmethod
    def _on_copies(append: Callable[..., None]) -> Callable[..., Any]:
        def run(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> Any:
            caches = k_cache.clone(), v_cache.clone()
            append(k, v, *caches, slots)
            return caches

        return run

    def ours(self, sample: Sample, variant: str | None = None) -> Callable[..., Any]:
        return self._on_copies(super().ours(sample, variant))

    def reference(self, sample: Sample, *, as_peer: bool = False) -> Callable[..., Any]:
        return self._on_copies(super().reference(sample))

    def cost(self, arguments: Sequence[Any]) -> Cost:
        self.op.outputs(arguments)
        return Cost(2 * (arguments[0].nbytes + arguments[1].nbytes) + arguments[4].nbytes, 0)


_CAUSAL: dict[str, Any] = {"is_causal": True}
_DENSE_SAMPLES = [
    Attended((0, 2, 3, 8)),
    Attended((2, 2, 0, 8), keys=5),
    Attended((2, 2, 20, 8), keys=0),
    Attended((5, 6, 19, 16), 3, 21),
    Attended((1, 2, 2, 64), 1, 5, **_CAUSAL),
    Attended((2, 3, 33, 5), value_width=7, **_CAUSAL),
    Attended((2, 2, 197, 64)),
    Attended((1, 4, 300, 128), 2, 170, scale=0.05, **_CAUSAL),
    Attended((1, 2, 410, 40), keys=430, window=70, **_CAUSAL),
    Attended((1, 2, 130, 80), keys=330),
    Attended((1, 2, 70, 256), 1, 150, value_width=136, **_CAUSAL),
    Attended((2, 2, 140, 128), keys=400, mask=(2, 1, 1, 400), kind="padding"),
    Attended((2, 2, 150, 64), 1, 131, mask=(1, 2, 150, 131), kind="random", **_CAUSAL),
    Attended((1, 2, 130, 128), keys=700, mask=(130, 700), kind="holes"),
    Attended((2, 1, 65, 192), keys=67, mask=(2, 1, 65, 67)),
    Attended((2, 2, 200, 64), 1, 264, mask=(1, 2, 200, 264)),
    Attended((1, 1, 140, 256), keys=200, mask=(140, 200), **_CAUSAL),
    Attended((2, 2, 30, 96), 1, 1700),
    Attended((1, 2, 20, 128), keys=2400, mask=(20, 2400), kind="holes"),
    Attended((1, 1, 100, 184), keys=120),
    Attended((2, 8, 1, 128), 2, 1000, mask=(2, 1, 1, 1000), kind="padding"),
    Attended((1, 6, 9, 72), 2, 333, mask=(1, 6, 9, 333)),
    Attended((1, 4, 150, 128), 2, 200, window=90, softcap=4.0, **_CAUSAL),
    Attended((2, 2, 70, 64), keys=90, mask=(70, 90), softcap=3.0),
    Attended((3, 2, 16, 256), 1, 40, window=4, **_CAUSAL),
    Attended((1, 2, 450, 256), 1, 390, **_CAUSAL),
    Attended((2, 2, 420, 32), 1, 300, **_CAUSAL),
]
_PACKED_SAMPLES = [
    Packed([], (2, 2), 8),
    Packed([3, 0], (2, 1), 8, keys=[0, 0]),
    Packed([7, 12, 5], (6, 6), 16),
    Packed([2], (1, 1), 64, keys=[5], **_CAUSAL),
    Packed([5, 9], (2, 2), 7, spare=3),
    Packed([130, 0, 1, 300, 64], (4, 2), 128, spare=70, **_CAUSAL),
    Packed([200, 17, 0, 140], (2, 2), 64, keys=[90, 260, 9, 0], **_CAUSAL),
    Packed([33, 290], (3, 1), 40, keys=[300, 310], window=50, **_CAUSAL),
    Packed([70, 131], (2, 1), 72, softcap=4.0, **_CAUSAL),
    Packed([70, 3, 66], (1, 1), 256, keys=[65, 130, 1]),
]
_PAGED_SAMPLES = [
    Paged([], (2, 2), 8, 4),
    Paged([9, 40, 3, 16, 17], (6, 2), 16, 4),
    Paged([0, 1, 2000, 5], (8, 2), 128, 16),
    Paged([300, 77], (40, 2), 64, 1, pages=100, scale=0.1),
    Paged([700, 255, 256, 257], (3, 3), 256, 256),
    Paged([500, 30, 101], (7, 1), 80, 7, window=100),
    Paged([200, 9], (4, 2), 256, 16, softcap=4.0),
    Paged([513], (8, 2), 64, 16),
    Paged([n % 50 for n in range(70)], (2, 1), 10, 8),
    Paged([600, *(n * 37 % 90 for n in range(34))], (30, 10), 64, 16),
]
_APPEND_SAMPLES = [
    appended(0, (2, 4, 2, 8)),
    appended(3, (0, 4, 2, 8)),
    appended(9, (5, 3, 5, 16)),
    appended(70, (4, 16, 2, 128), 64),
    appended(5, (7, 1, 1, 5)),
]

_SDPA = "scaled_dot_product_attention"
_LARGE = (4, 16, 4096, 128)
_VIEWS = "middle_swapped"
_UNEVEN = [8192, 4096, 2048, *[512] * 3, *[64] * 8]
_ANY_SHAPE = 0.9


def _case(
    shape: tuple[int, ...], *sizes: int, bar: float | None = _ANY_SHAPE, **options: Any
) -> Case:
    fields = {k: options.pop(k) for k in ("backward", "layout", "dtype") if k in options}
    return Case(_SDPA, Attended(shape, *sizes, **options), bar=bar, **fields)


def _decoding(
    lengths: Sequence[int],
    bar: float | None,
    heads: tuple[int, int] = (32, 8),
    width: int = 128,
    page_size: int = 16,
) -> Case:
    return Case("paged_attention", Paged(lengths, heads, width, page_size), bar=bar)


LENGTHS = [
    Case(_SDPA, _Plotted((1, 16, 2**n, 128), **_CAUSAL), bar=_ANY_SHAPE)
    for n in (10, 11, 12, 13, 15)
]

FAMILY = Family(
    "attention",
    specs=[
        _DenseSpec(
            attention.DENSE,
            attention.scaled_dot_product_attention,
            _DENSE_SAMPLES,
            flops_per_element=0,
            atol=partial(_atol, _dense),
            grad_atols=partial(_grad_atols, _dense),
            has_atomics=True,
            count_flops=_dense_flops,
            input_scale=2.0,
            constants=frozenset(["attn_mask"]),
            routes_by_gradients=True,
        ),
        _PackedSpec(
            attention.PACKED,
            attention.varlen_attention,
            _PACKED_SAMPLES,
            flops_per_element=0,
            atol=partial(_atol, _packed),
            grad_atols=partial(_grad_atols, _packed),
            has_atomics=True,
            count_flops=_packed_flops,
            input_scale=2.0,
            constants=frozenset(["cu_seqlens_q", "cu_seqlens_k"]),
        ),
        _PagedSpec(
            paged_attention.PAGED,
            paged_attention.paged_attention,
            _PAGED_SAMPLES,
            flops_per_element=0,
            atol=partial(_atol, _paged),
            differentiable=False,
            count_flops=lambda arguments, shape: (
                2 * int(arguments[4].sum()) * shape[1] * (arguments[0].shape[2] + shape[2])
            ),
            input_scale=2.0,
            constants=frozenset(["block_table", "seq_lens"]),
            routes_by_gradients=True,
        ),
        _AppendSpec(
            paged_attention.APPEND,
            paged_attention.append_kv,
            _APPEND_SAMPLES,
            flops_per_element=0,
            atol=lambda _: [0.0, 0.0],
            differentiable=False,
            constants=frozenset(["slots"]),
        ),
    ],
    cases=[
        *(
            _case(shape, bar=0.92, **options)
            for shape in (_LARGE, (1, 16, 16384, 128), (16, 32, 1024, 64))
            for options in ({}, _CAUSAL)
        ),
        _case((256, 12, 197, 64), bar=1.15),
        _case(_LARGE, bar=0.8, backward=True, **_CAUSAL),
        _case(_LARGE, bar=2.2, mask=(4, 1, 1, 4096), kind="padding"),
        _case(_LARGE, bar=4.5, window=1024, **_CAUSAL),
        _decoding([4096] * 32, 0.95),
        _decoding([32768], 0.9),
    ],
    sweep=[
        *LENGTHS,
        _case((4, 32, 2048, 64), 8, layout=_VIEWS, **_CAUSAL),
        _case((2, 32, 3000, 128), 8, layout=_VIEWS, dtype=torch.float16, **_CAUSAL),
        _case((2, 16, 8192, 64)),
        _case((32, 12, 512, 64), layout=_VIEWS),
        _case((64, 16, 257, 64)),
        _case((512, 12, 50, 64)),
        _case((64, 16, 128, 128), **_CAUSAL),
        _case((16, 16, 577, 128)),
        _case((1, 12, 384, 64)),
        _case((8, 10, 4096, 64), 10, 77),
        _case((1, 32, 64, 128), 8, 8192),
        _case((16, 32, 1, 128), 8, 2048),
        *(_case((4, 16, 2048, width), bar=None) for width in (32, 96, 192, 256)),
        _case((4, 16, 2048, 128), mask=(4, 1, 2048, 2048), kind="random"),
        _case((4, 16, 2048, 64), mask=(1, 16, 2048, 2048)),
        _case((2, 8, 2048, 64), bar=None, dtype=torch.float32),
        _case(_LARGE, bar=None, backward=True),
        _case((4, 32, 2048, 64), 8, bar=None, backward=True, layout=_VIEWS, **_CAUSAL),
        _case((16, 12, 1024, 64), bar=None, backward=True, layout=_VIEWS, **_CAUSAL),
        _case((128, 12, 197, 64), bar=None, backward=True),
        _case((2, 8, 2048, 256), bar=None, backward=True, **_CAUSAL),
        *(
            Case(
                "varlen_attention",
                Packed([n // 2 for n in _UNEVEN], (16, 4), 128, **_CAUSAL),
                backward=backward,
            )
            for backward in (False, True)
        ),
        _decoding(_UNEVEN, None),
        _decoding([512], None, width=64),
        _decoding([1024] * 64, None, (16, 16), page_size=1),
    ],
    ladder=[_case((1, 16, 2048, 128), bar=None)],
    size_option=SizeOption(
        "--attention",
        ["B", "H", "S", "D"],
        lambda *shape: [_case(shape, bar=None), _case(shape, bar=None, **_CAUSAL)],
    ),
)
