"""The samples and error bounds of the private ops that `generate` decodes with.

They have no benchmark cases: what they gain is in how they overlap, so whole models time them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops import decoding, drafting, sampling
from ..ops._op import Op
from ..ops.decoding import Epilogue, HeadNorms, Norm, Rotation, Scoring, Weights
from ..ops.quantized import quantize, stored_shapes
from .spec import Evidence, Sample, Spec

_GROUP_SIZE = 64
_PAGE_SIZE = 16
_EPS = 1e-5


class _Call(Sample):
    def arguments(self, tensors: Sequence[Tensor]) -> list[Any]:
        """The op's, by position and without `variant`."""
        raise NotImplementedError


class _Projected(_Call):
    """An input, a skip, two norms' weights and a residual; then each matrix's tensors."""

    def __init__(self, rows: int, depth: int, columns: Sequence[int], **options: Any) -> None:
        bits = options.setdefault("bits", 16)
        width = columns[0] if options.get("gated") else sum(columns)
        shapes: list[Any] = [(rows, depth), (rows, depth), (depth,), (depth,), (rows, width)]
        for count in columns:
            stored: Any = (count, depth), ()
            if bits < 16:
                stored = stored_shapes(count, depth, bits, _GROUP_SIZE)
            shapes += [*stored, (count,)]
        super().__init__(*shapes, **options)

    def suited(self, tensors: list[Tensor]) -> list[Tensor]:
        input, bits = tensors[0], self.options["bits"]
        generator = torch.Generator(input.device).manual_seed(0)
        for place in range(5, len(tensors), 3):
            shape = len(tensors[place]), input.shape[1]
            weight = torch.randn(shape, generator=generator, device=input.device) * shape[1] ** -0.5
            if bits == 16:
                tensors[place] = weight.to(input.dtype)
            else:
                packed = quantize(weight, bits, _GROUP_SIZE)
                tensors[place : place + 2] = packed.codes, packed.groups
        return tensors

    def arguments(self, tensors: Sequence[Tensor]) -> list[Any]:
        input, skip, weight, post_weight, residual = tensors[:5]
        values, groups, biases = (list(tensors[first::3]) for first in (5, 6, 7))
        option = self.options.get
        weights = Weights(values, [], biases)
        if self.options["bits"] < 16:
            weights = Weights(values, groups, biases, self.options["bits"], _GROUP_SIZE)
        norm = Norm(weight, 1.0, _EPS) if option("norm") else Norm()
        before = (*Norm(post_weight, 0.0, _EPS), skip) if option("skip") else (*Norm(), None)
        after = Epilogue(
            option("activation"), option("gated", False), residual if option("residual") else None
        )
        return [input, *weights, *norm, *before, *after]


class _Attended(_Call):
    """The newest heads, the norms' weights, the angles, the sinks, and a layer's caches."""

    def __init__(
        self, lengths: Sequence[int], heads: tuple[int, int], width: int, **options: Any
    ) -> None:
        self._lengths = lengths
        count, entries = len(lengths), math.ceil(max(lengths) / _PAGE_SIZE)
        q, k = ((count, number, width) for number in heads)
        table = count, options.get("rotated", width)
        cache = count * entries, _PAGE_SIZE, heads[1], width
        shapes = q, k, k, (width,), (width,), table, table, heads[:1], cache, cache
        super().__init__(*shapes, (count, entries), (count,), k[:2], **options)

    def suited(self, tensors: list[Tensor]) -> list[Tensor]:
        angles, pages = tensors[5].float()[:, ::2], tensors[10]
        is_interleaved = self.options.get("interleaved")
        angles = angles.repeat_interleave(2, 1) if is_interleaved else angles.repeat(1, 2)
        tensors[5:8] = angles.cos(), angles.sin(), tensors[7].float()
        numbers = torch.arange(pages.numel(), dtype=torch.int32, device=pages.device).flip(0)
        tensors[10:12] = numbers.view(pages.shape), numbers.new_tensor(self._lengths)
        tensors[12] = numbers.new_zeros(tensors[12].shape)
        return tensors

    def arguments(self, tensors: Sequence[Tensor]) -> list[Any]:
        option = self.options.get
        norms = HeadNorms(list(tensors[3:5]), 0.0, _EPS) if option("norms") else HeadNorms([])
        rotation = Rotation(tensors[5], tensors[6], option("interleaved", False))
        scale, sinks = tensors[0].shape[2] ** -0.5, tensors[7] if option("sinks") else None
        scoring = Scoring(scale, option("window"), option("softcap"), sinks)
        q, gate = tensors[0], None
        if option("gated"):  # each head's gate lies beside its query
            q, gate = torch.cat([q, q.flip(2)], 2).chunk(2, 2)
        return [q, *tensors[1:3], *norms, *rotation, *tensors[8:], *scoring, None, gate]


class _Stored(_Attended):
    """As many tokens as there are lengths, each with that slot."""

    def arguments(self, tensors: Sequence[Tensor]) -> list[Any]:
        return [*super().arguments(tensors)[:11], tensors[11] - 2]


def _draws(rule: sampling.Rule, slots: Tensor) -> Tensor:
    rows = (rule.packed(7 * i, i, log_probs=i % 2 == 0) for i in range(len(slots)))
    words = torch.frombuffer(bytearray(b"".join(rows)), dtype=torch.int32)
    draws = words.view(len(slots), -1).to(slots.device)
    draws[:, sampling.SLOT] = slots
    return draws


class _Sampled(_Call):
    def __init__(self, rows: int, vocabulary: int, **rule: Any) -> None:
        logits = rows, vocabulary
        super().__init__(logits, (rows, sampling.DRAW_WORDS), logits, **rule)

    def suited(self, tensors: list[Tensor]) -> list[Tensor]:
        logits, _, seen = tensors
        slots = torch.arange(len(logits), device=logits.device).flip(0)
        return [3 * logits, _draws(sampling.Rule(**self.options), slots), seen > 0.5]

    def arguments(self, tensors: Sequence[Tensor]) -> list[Any]:
        return [*tensors]


class _Advanced(_Call):
    def __init__(self, rows: int) -> None:
        state = (rows,), (rows, 5), (3, rows + 1, 2), ()
        super().__init__(
            (rows,), (rows,), (rows, sampling.DRAW_WORDS), *state, (2, rows), (3, rows)
        )

    def suited(self, tensors: list[Tensor]) -> list[Tensor]:
        """Small numbers, some of them past the end of what they index. The first row is padding."""
        chosen, _, _, latest, seen, mailbox, turn, inputs, places = (
            (3 * x).abs().long() for x in tensors
        )
        draws = _draws(sampling.Rule(), torch.arange(len(chosen), device=chosen.device) - 1)
        state = latest, seen > 2, mailbox.int(), turn.int() % 3
        return [chosen, tensors[1].float(), draws, *state, inputs, places.int()]

    def arguments(self, tensors: Sequence[Tensor]) -> list[Any]:
        return [*tensors]


class _Redrafted(_Call):
    def __init__(self, counts: Sequence[int], capacity: int) -> None:
        self.counts, rows, tokens = counts, len(counts), sum(counts) + 1
        given = (tokens,), (rows, capacity), (2, rows + 1, capacity // 4), (2, tokens)
        super().__init__(*given, (rows,), (2, tokens), (3, tokens))

    def suited(self, tensors: list[Tensor]) -> list[Tensor]:
        """So few different tokens that drafts and long n-grams match. Some rows have no room."""
        chosen, history, pages, inputs, *rest = (x.abs().long() for x in tensors)
        places = torch.arange(len(chosen), device=chosen.device)
        inputs[1] = (history.shape[1] - 2 - 3 * places) % history.shape[1]
        starts = places.new_tensor([0, *self.counts]).cumsum(0).int()
        state = inputs, _draws(sampling.Rule(), places), *(x.int() for x in rest)
        return [chosen, starts, history.int(), pages.int(), *state, starts[1].clone()]

    def arguments(self, tensors: Sequence[Tensor]) -> list[Any]:
        return [*tensors[:4], 4, *tensors[4:]]


class _DecodingSpec(Spec):
    """Its results are the op's, and then copies of the tensors that the op writes to."""

    def arguments(self, *args: Any, **kwargs: Any) -> list[Any]:
        return [*kwargs["arguments"], None]

    def keywords(self, sample: Sample, tensors: Sequence[Any]) -> dict[str, Any]:
        assert isinstance(sample, _Call)
        return {"arguments": sample.arguments(tensors)}

    def _on_copies(self, function: Callable[..., Any], sample: Sample) -> Callable[..., Any]:
        schema = self.op.torch_op._schema.arguments
        places = [i for i, parameter in enumerate(schema) if parameter.is_write]

        def run(*tensors: Tensor) -> list[Tensor]:
            arguments = self.keywords(sample, tensors)["arguments"]
            for place in places:
                arguments[place] = arguments[place].clone()
            if tensors[0].is_cuda:  # the kernels read their weights and caches early
                torch.cuda.synchronize()
            results = function(*arguments)
            results = (results,) if isinstance(results, Tensor) else results or ()
            return [*results, *(arguments[place] for place in places)]

        return run

    def ours(self, sample: Sample, variant: str | None = None) -> Callable[..., Any]:
        return self._on_copies(lambda *arguments: self.op.call(*arguments, variant), sample)

    def reference(self, sample: Sample, *, as_peer: bool = False) -> Callable[..., Any]:
        return self._on_copies(self.op.reference, sample)


def _projection_atols(call: Evidence) -> list[Any]:
    """Each element of the normed input is rounded, and so is the post-norm's result."""
    typical = call.output.square().mean(1, keepdim=True).sqrt()
    return [2 * call.eps * (typical + call.output.abs()), 0.0]


def _attention_atols(call: Evidence) -> list[Any]:
    """The weights are rounded for the tensor cores. A rotation's two terms may cancel."""
    return [call.eps * call.inputs[9].abs().amax() / 2, 1e-5, 0.0, 0.0]


def _spec(op: Op, samples: Sequence[Sample], atol: Callable[[Evidence], Any]) -> Spec:
    return _DecodingSpec(
        op,
        op.call,
        samples,
        flops_per_element=0,
        atol=atol,
        differentiable=False,
        dtypes=(torch.float16, torch.bfloat16),
        layouts=("contiguous",),
        input_scale=1.0,
    )


_PROJECTED = [
    _Projected(1, 2048, (301, 16, 16), norm=True),
    _Projected(8, 72, (40,), residual=True),
    _Projected(3, 1152, (200, 200), norm=True, skip=True, activation="gelu_tanh", gated=True),
    _Projected(5, 8448, (72,), residual=True),
    _Projected(2, 576, (75,), activation="relu", bits=8),
    _Projected(7, 4160, (130, 130), norm=True, activation="silu", gated=True, bits=4),
]
_ATTENDED = [
    _Attended([1, 2, 48, 385], (8, 2), 64),
    _Attended([700, 5], (14, 2), 80, rotated=20, interleaved=True, window=450),
    _Attended([97, 600], (4, 1), 256, norms=True, softcap=3.0),
    _Attended([30, 900, 16], (4, 4), 128, sinks=True),
    _Attended([1, 513, 514, 40], (8, 2), 128),
    _Attended([9, 300], (8, 2), 256, rotated=64, norms=True, gated=True),
]
_STORED = [
    _Stored(range(1, 70), (32, 8), 128, norms=True),
    _Stored([700, 5], (14, 2), 80, rotated=20, interleaved=True),
    _Stored([97, 1, 600], (3, 1), 256, norms=True, gated=True),
    _Stored(range(40, 0, -1), (9, 3), 64),
]
_SAMPLED = [
    _Sampled(3, 50257),
    _Sampled(5, 999, repetition_penalty=1.3, end_tokens=(0, 7), least_steps=2),
    _Sampled(4, 32000, temperature=0.7, top_k=40, top_p=0.9),
    _Sampled(64, 300, temperature=1.5, min_p=0.1),
]

SPECS = [
    _spec(decoding.PROJECT, _PROJECTED, _projection_atols),
    _spec(decoding.ATTEND, _ATTENDED, _attention_atols),
    _spec(decoding.STORE, _STORED, lambda _: [1e-5, 1e-5, 0.0]),
    _spec(sampling.SAMPLE, _SAMPLED, lambda _: [0.0, 1e-4]),
    _spec(sampling.ADVANCE, [_Advanced(1), _Advanced(300)], lambda _: [0.0] * 7),
    _spec(
        drafting.REDRAFT,
        [_Redrafted([5, 1, 0, 8, 2], 40), _Redrafted([16] * 9 + [3] * 30, 1500)],
        lambda _: [0.0] * 6,
    ),
]
