"""A call of dense or packed attention: its checks, and its meaning in plain PyTorch."""

import itertools
import math
import numbers
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from . import _checks
from ._attention_dropout import dropout_factors
from ._checks import BadArgument
from ._op import is_plain
from ._outputs import Output

# The formula makes about this many scores at a time.
_MOST_SCORES = 2**27
# Where a causal call needs a mask, the fallback takes some queries at a time, with about this many
# entries in their mask.
_MOST_MASKED = 2**22
_FEWEST_QUERIES, _MOST_QUERIES = 64, 1024


def laid_out_as(model: Tensor, shape: Any) -> Output:
    """With the tokens outside the heads if `model` has them so, as the binding's `empty_heads`."""
    is_swapped = (
        model.dim() == 4
        and model.shape[1] > 1
        and model.shape[2] > 1
        and 0 < model.stride(1) < model.stride(2)
    )
    return Output(tuple(shape), _checks.product_dtype(model), (0, 2, 1, 3) if is_swapped else None)


def check_indices(first: str, beside: Tensor, name: str, indices: Tensor) -> None:
    _checks.beside(beside, name, indices, promotes=True, first=first)
    if indices.dtype not in (torch.int32, torch.int64):
        raise BadArgument(RuntimeError, name, f"has dtype {indices.dtype}", "int32 or int64")


def check_options(scale: Any, window: Any) -> None:
    if scale is not None:
        _checks.number("scale", scale)
    if window is not None:
        _checks.instance("window", window, (numbers.Integral, torch.SymInt), "an integer or None")
        if window < 1:
            raise BadArgument(ValueError, "window", f"is {window}", "at least 1")


def check_scores(first: str, query: Tensor, heads: int, softcap: Any, sinks: Any) -> None:
    if softcap is not None:
        _checks.number("softcap", softcap)
        if not 0 < softcap < math.inf:
            raise BadArgument(ValueError, "softcap", f"is {softcap}", "a finite number above 0")
    if sinks is not None:
        _checks.beside(query, "sinks", sinks, promotes=True, first=first)
        _checks.floating("sinks", sinks.dtype)
        if tuple(sinks.shape) != (heads,):
            raise _checks.bad_shape("sinks", sinks, f"one for each of the {heads} heads")


def check_groups(name: str, keys: Tensor, key_heads: int, heads: int) -> None:
    if key_heads != heads and (key_heads == 0 or heads % key_heads):
        raise _checks.bad_shape(name, keys, f"a number of heads that divides the queries' {heads}")


def default_scale(query: Tensor) -> float:
    return 1 / math.sqrt(max(query.shape[-1], 1))


def capped(scores: Tensor, softcap: float | None) -> Tensor:
    return scores if softcap is None else (scores / softcap).tanh() * softcap


def with_sinks(scores: Tensor, sinks: Tensor) -> Tensor:
    """`sinks` broadcast to a last column."""
    return torch.cat([scores, sinks.to(scores.dtype).expand(*scores.shape[:-1], 1)], -1)


def weights_of(scores: Tensor, sinks: Tensor | None = None) -> Tensor:
    """A softmax that gives zeros where nothing is visible."""
    if sinks is not None:
        return weights_of(with_sinks(scores, sinks))[..., :-1]
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)


def _is_eager_on_gpu(tensor: Tensor) -> bool:
    return not torch.compiler.is_compiling() and tensor.is_cuda


def _aligned(tensor: Tensor) -> Tensor:
    """PyTorch's fused kernels fault on some views whose rows begin between two vectors."""
    if not _is_eager_on_gpu(tensor) or not is_plain(tensor):
        return tensor
    starts = (tensor.storage_offset(), *tensor.stride()[:-1])
    is_aligned = tensor.stride(-1) == 1 and all(start % 8 == 0 for start in starts)
    return tensor if is_aligned else tensor.clone(memory_format=torch.contiguous_format)


def _unrepeated(tensor: Tensor) -> Tensor:
    """On the CPU, PyTorch's backward pass takes minutes over tokens that share their memory."""
    return tensor.contiguous() if tensor.stride(-2) == 0 else tensor


class Attention(NamedTuple):
    """Packed sequences have their starts, and tensors `[tokens, H, D]`."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    query_starts: Tensor | None = None
    key_starts: Tensor | None = None
    most_keys: int = 0
    causal: bool = False
    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    dropout: float = 0.0
    # With it, dropout draws as the kernels do. Without it, PyTorch draws.
    seed: Tensor | None = None

    def name(self) -> str:
        return "scaled_dot_product_attention" if self.query_starts is None else "varlen_attention"

    def heads_first(self, tensor: Tensor) -> Tensor:
        """`[..., H, tokens, D]`, or back."""
        return tensor if self.query_starts is None else tensor.transpose(0, 1)

    def factor(self) -> float:
        return default_scale(self.query) if self.scale is None else self.scale

    def widened(self, tensor: Tensor) -> Tensor:
        """Heads first, in at least float32, and with a head for each of the queries'."""
        wide = self.heads_first(tensor).to(torch.promote_types(tensor.dtype, torch.float32))
        if wide.dim() < 3 or self.query.dim() < 3:
            return wide
        heads = self.heads_first(self.query).shape[-3]
        is_grouped = 1 < wide.shape[-3] < heads
        return wide.repeat_interleave(heads // wide.shape[-3], -3) if is_grouped else wide

    def _places(self, starts: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's sequence, whether it is in any, and its place from that one's end."""
        starts = starts.long().contiguous()
        sequence = torch.searchsorted(starts, tokens, right=True)
        is_inside = (sequence > 0) & (sequence < len(starts))
        return sequence, is_inside, tokens - starts[sequence.clamp(max=len(starts) - 1)]

    def visible(self, first: int, count: int) -> Tensor | None:
        """`[count, keys]`, for the queries from `first` on, by all but the mask."""
        device = self.query.device
        queries = torch.arange(first, first + count, device=device)
        keys = torch.arange(self.heads_first(self.key).shape[-2], device=device)
        shown = None
        if self.query_starts is not None and self.key_starts is not None:
            of_query, is_inside, queries = self._places(self.query_starts, queries)
            of_key, _, keys = self._places(self.key_starts, keys)
            shown = (of_query[:, None] == of_key) & is_inside[:, None]
        if not self.causal:
            return shown
        band = keys <= queries[:, None]
        if self.window is not None:
            band = band & (keys > queries[:, None] - self.window)
        return band if shown is None else shown & band

    def whole_mask(self, first: int, count: int) -> Tensor | None:
        mask, shown = self.mask, self.visible(first, count)
        if mask is None:
            return shown
        if mask.dim() > 1 and mask.shape[-2] != 1:
            mask = mask.narrow(-2, first, count)
        if shown is None:
            return mask
        return mask & shown if mask.dtype == torch.bool else mask.where(shown, -math.inf)

    def chunks(self, most_scores: int = _MOST_SCORES) -> Iterator[tuple[int, int]]:
        """Runs of queries, each by its first and its length."""
        *matrices, queries, _ = self.heads_first(self.query).shape
        scores = math.prod(matrices) * self.heads_first(self.key).shape[-2]
        if torch.compiler.is_compiling() or not isinstance(scores * queries, int):
            yield 0, queries
            return
        step = max(1, most_scores // max(scores, 1))
        for first in range(0, max(queries, 1), step):
            yield first, min(step, queries - first)

    def unmasked_scores(self, first: int, count: int) -> Tensor:
        queries = self.widened(self.query).narrow(-2, first, count)
        return capped(queries @ self.widened(self.key).mT * self.factor(), self.softcap)

    def sink_column(self) -> Tensor | None:
        """As it broadcasts with the scores."""
        if self.sinks is None:
            return None
        return self.sinks[:, None, None] if self.query.dim() > 2 else self.sinks

    def weights(self, first: int, count: int) -> Tensor:
        return weights_of(self.scores(first, count), self.sink_column())

    def dropped(self, weights: Tensor, first: int) -> Tensor:
        if self.seed is None:
            return F.dropout(weights, self.dropout)
        return weights * dropout_factors(self.seed, self.dropout, weights.shape, first)

    def scores(self, first: int, count: int) -> Tensor:
        scores, mask = self.unmasked_scores(first, count), self.whole_mask(first, count)
        if mask is None:
            return scores
        return scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask

    def _spoiled_if_unsound(self, output: Tensor) -> Tensor:
        for starts, tokens in ((self.query_starts, self.query), (self.key_starts, self.key)):
            if starts is not None:
                ends = F.pad(F.pad(starts, (1, 0)), (0, 1)).diff()[:-1]
                is_sound = (ends >= 0).all() & (starts[-1] <= tokens.shape[0])
                output = output.where(is_sound, math.nan)
        return output

    def _is_differentiated(self) -> bool:
        tensors = (*self[:4], self.sinks)
        return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)

    def by_formula(self, *, recomputes: bool = False) -> Tensor:
        """It has every derivative, which PyTorch's fused kernels lack."""
        values = self.widened(self.value)

        def attend(first: int, count: int, values: Tensor) -> Tensor:
            return self.dropped(self.weights(first, count), first) @ values

        run = partial(checkpoint, attend, use_reentrant=False) if recomputes else attend
        most = _MOST_MASKED if recomputes else _MOST_SCORES
        parts = [run(*chunk, values) for chunk in self.chunks(most)]
        output = self.heads_first(torch.cat(parts, -2)).to(_checks.product_dtype(self.query))
        return self._spoiled_if_unsound(output)

    def _is_beyond_pytorch(self) -> bool:
        return any(x is not None for x in (self.softcap, self.sinks, self.seed))

    def _needs_formula(self) -> bool:
        tensors = (self.query, self.key, self.value)
        if self.query.dtype == torch.float64 or any(x.numel() == 0 for x in tensors):
            return True
        if self.scale is not None and self.scale <= 0:
            return True
        return not torch.compiler.is_compiling() and _checks.is_transformed()

    def reference(self) -> Tensor:
        if self._is_beyond_pytorch() or (self.dropout == 0 and self._needs_formula()):
            return self.by_formula()
        q, k, v = (
            _aligned(_unrepeated(self.heads_first(x))) for x in (self.query, self.key, self.value)
        )
        is_packed = self.query_starts is not None
        is_plain = self.mask is None and self.window is None and not is_packed
        mask = None if is_plain else self.whole_mask(0, q.shape[-2])
        is_blind = None
        if mask is not None and mask.dtype == torch.bool:
            # Not every one of PyTorch's kernels gives zeros for a query that sees nothing.
            is_blind = ~mask.any(-1, keepdim=True) if mask.dim() > 0 else ~mask
            mask = mask | is_blind
        if mask is not None:
            # Its fused kernels take a mask of the queries' rank and dtype, with every key.
            mask = mask[(None,) * (max(q.dim(), k.dim()) - mask.dim())]
            if _is_eager_on_gpu(mask) and mask.storage_offset() % 8:  # it pads the rows itself
                mask = mask.clone()
            if mask.dtype != torch.bool and mask.dtype != q.dtype:
                q, k, v = q.to(mask.dtype), k.to(mask.dtype), v.to(mask.dtype)
            if mask.shape[-1] != k.shape[-2] or mask.stride(-1) != 1:
                mask = mask.expand(*mask.shape[:-1], k.shape[-2]).contiguous()
        has_heads = min(q.dim(), k.dim(), v.dim()) > 2
        is_grouped = has_heads and min(k.shape[-3], v.shape[-3]) < q.shape[-3]
        if is_grouped and q.is_cuda and (mask is not None or q.dtype == torch.float32):
            # The one fused kernel that takes these on every GPU takes no groups.
            k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
            is_grouped = False
        if is_packed:
            q, k, v, mask = q[None], k[None], v[None], None if mask is None else mask[None]
        output = F.scaled_dot_product_attention(
            q,
            k,
            v,
            mask,
            self.dropout,
            self.causal and is_plain,
            scale=self.scale,
            enable_gqa=bool(is_grouped),
        )
        if output.requires_grad and _is_eager_on_gpu(output):
            output.register_hook(lambda grad: grad if grad is None else _aligned(grad))
        if is_blind is not None:
            output = output.masked_fill(is_blind, 0)
        output = output[0].transpose(0, 1) if is_packed else output
        return self._spoiled_if_unsound(output.to(_checks.product_dtype(self.query)))

    def low_memory(self) -> Tensor:
        """The reference, with no mask or scores of all queries by all keys."""
        if self.query_starts is not None:
            is_captured = self.query.is_cuda and torch.cuda.is_current_stream_capturing()
            return self.reference() if is_captured or self.query.is_meta else self._by_sequence()
        if self._is_beyond_pytorch():
            return self.by_formula(recomputes=self._is_differentiated())
        is_masked = self.causal and (self.window is not None or self.mask is not None)
        if not is_masked or self.query.shape[-2] <= self._queries_at_once():
            return self.reference()
        return self._in_blocks(0)

    def _queries_at_once(self) -> int:
        masks = 1 if self.mask is None else math.prod(self.mask.shape[:-2])
        keys = self.key.shape[-2]
        keys = keys if self.window is None else min(keys, self.window + _MOST_QUERIES)
        return min(max(_MOST_MASKED // max(masks * keys, 1), _FEWEST_QUERIES), _MOST_QUERIES)

    def _in_blocks(self, ahead: int) -> Tensor:
        """The first query stands beside key `ahead`."""
        count = self._queries_at_once()

        def attend(first: int, _: Tensor) -> Tensor:
            return self._block(first, count, first + ahead).reference()

        # Kept for the backward pass, the blocks' masks would add up to a whole one. The tensor
        # tells `checkpoint` whose generator to restore.
        is_kept = self._is_differentiated()
        run = partial(checkpoint, attend, use_reentrant=False) if is_kept else attend
        firsts = range(0, max(self.query.shape[-2], 1), count)
        # The largest first, so that each block's temporaries fit where malloc put the last one's.
        return torch.cat([run(first, self.query) for first in reversed(firsts)][::-1], -2)

    def _block(self, first: int, count: int, place: int) -> "Attention":
        """Some queries of a causal call, the first of them beside key `place`, and their keys."""
        query = self.query[..., first : first + count, :]
        begin = 0 if self.window is None else max(0, place - self.window + 1)
        seen = slice(begin, max(0, place + query.shape[-2]))
        key, value = self.key[..., seen, :], self.value[..., seen, :]
        shown = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device)
        mask = shown.tril(place - begin)
        if self.window is not None:
            mask = mask.triu(place - begin - self.window + 1)
        if self.mask is not None:
            whole = self.mask.expand(
                *self.mask.shape[:-2], self.query.shape[-2], self.key.shape[-2]
            )
            own = whole[..., first : first + count, seen]
            mask = own & mask if own.dtype == torch.bool else own.where(mask, -math.inf)
        return self._replace(
            query=query, key=key, value=value, mask=mask, causal=False, window=None
        )

    def _by_sequence(self) -> Tensor:
        """It reads the starts, and so waits for the GPU."""
        assert self.query_starts is not None and self.key_starts is not None
        query_starts, key_starts = self.query_starts.tolist(), self.key_starts.tolist()
        bounds = [0, *query_starts, len(self.query)], [0, *key_starts, len(self.key)]
        if any(ends != sorted(ends) for ends in bounds):
            blind = Attention(self.query, self.key[:0], self.value[:0], None, *self[4:7])
            return blind.by_formula() * math.nan
        parts = []
        for index, (queries, keys) in enumerate(zip(*map(itertools.pairwise, bounds), strict=True)):
            keys = keys if 0 < index < len(key_starts) else (0, 0)
            q, k, v = (
                x[slice(*span)].transpose(0, 1)[None]
                for x, span in ((self.query, queries), (self.key, keys), (self.value, keys))
            )
            one = self._replace(query=q, key=k, value=v, query_starts=None, key_starts=None)
            ahead = k.shape[2] - q.shape[2]
            if self.causal and ahead != 0:
                parts.append(one._in_blocks(ahead))
            else:
                parts.append(one.low_memory())
        return torch.cat(parts, 2)[0].transpose(0, 1)
