"""One gradient for a table that is both a model's embedding and its output head.

Autograd would give the embedding a gradient as large as the table, nearly all zeros, and add that
to the head's. Here the head takes the table from the lookup's autograd node. So the head's gradient
passes through that node, which adds the few rows that were looked up.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..ops import _checks
from ._patching import as_forward
from ._rules import NO_WORK, Rule

# An attribute of an embedding whose table is the head's of a model that fuses its loss.
IS_TIED = "_warpsmith_is_tied"
_NO_ROW = -1


def _row_sums(grad: Tensor, ids: Tensor, rows: int, padding: int) -> Tensor:
    return torch.ops.aten.embedding_dense_backward(grad, ids, rows, padding, False)  # type: ignore[no-any-return]


def _add_rows(total: Tensor, grad: Tensor, ids: Tensor, padding: int) -> Tensor:
    """One token of each kind gets the sum of them all. The others add zeros, in any order."""
    ids, count = ids.flatten(), ids.numel()
    chosen = torch.empty(len(total), dtype=torch.int32, device=ids.device)
    chosen[ids] = torch.arange(count, dtype=torch.int32, device=ids.device)
    places = chosen[ids].masked_fill_(ids == padding, count)
    return total.index_add_(0, ids, _row_sums(grad, places, count + 1, count)[:count])


class _LookUp(torch.autograd.Function):
    """Gives the rows, and the table again."""

    @staticmethod
    def forward(context: Any, table: Tensor, ids: Tensor, padding: int) -> tuple[Tensor, Tensor]:
        context.set_materialize_grads(False)
        context.save_for_backward(ids)
        context.rows, context.padding = len(table), padding
        return F.embedding(ids, table).detach(), table.detach()

    @staticmethod
    def backward(context: Any, grad: Any, of_table: Any) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (ids,), padding = context.saved_tensors, context.padding
        if grad is None:
            return of_table, None, None
        if of_table is None or torch.is_grad_enabled() or ids.numel() >= context.rows:
            sums = _row_sums(grad, ids, context.rows, padding)
            return sums if of_table is None else of_table + sums, None, None
        # Only the fused loss has the table from here, so nothing else holds this gradient.
        return _add_rows(of_table, grad, ids, padding), None, None


class Tie(TorchFunctionMode):
    """Of one forward pass. As a mode, it takes over the plain lookups in the table."""

    def __init__(self, table: Tensor | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._table = self._latest = table

    def for_head(self, weight: Tensor) -> Any:
        return self._latest if weight is self._table else weight

    def _takes(self, table: Tensor, options: dict[str, Any]) -> bool:
        is_plain = options["max_norm"] is None and not options["scale_grad_by_freq"]
        is_plain = is_plain and not options["sparse"] and type(table) in (Tensor, nn.Parameter)
        trains = table.requires_grad and torch.is_grad_enabled() and not _checks.is_transformed()
        return table is self._table and is_plain and trains

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.embedding or not self._takes(args[1], kwargs):
            return func(*args, **(kwargs or {}))
        ids, table = args
        padding = _NO_ROW if (index := kwargs["padding_idx"]) is None else index % len(table)
        rows, self._latest = _LookUp.apply(self._latest, ids, padding)
        return rows


_current: ContextVar[Tie | None] = ContextVar("tie", default=None)


@contextlib.contextmanager
def tying(head: nn.Module) -> Iterator[Tie]:
    """For a forward pass of the model that has this head."""
    tie = Tie(head.weight if type(head) is nn.Linear else None)
    token = _current.set(tie)
    try:
        yield tie
    finally:
        _current.reset(token)


def tied_embeddings(model: Any) -> set[nn.Module]:
    table = getattr(model.get_output_embeddings(), "_parameters", {}).get("weight")
    embeddings = (x for x in model.modules() if isinstance(x, nn.Embedding))
    return {x for x in embeddings if x._parameters.get("weight") is table is not None}


@as_forward
def _forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or (tie := _current.get()) is None:
        return type(self).forward(self, *args, **kwargs)
    with tie:  # a subclass may scale the rows
        return type(self).forward(self, *args, **kwargs)


RULE = Rule(
    _forward,
    lambda _: "its gradient is added to the output head's, with the fused loss",
    lambda embedding: None if IS_TIED in vars(embedding) else NO_WORK,
    is_recorded=True,
)
