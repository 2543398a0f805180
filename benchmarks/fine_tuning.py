"""Times `linear_log_probs` and `optim.AdamW` against PyTorch, by the wall clock. It prints JSON."""

import argparse
import copy
import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import warpsmith as ws
from models import Bench
from warpsmith._native import sources
from warpsmith.bench.runner import OURS, Row


def _require_near(found: Tensor, expected: Tensor, share: float) -> None:
    if not (found - expected).float().norm() <= share * expected.float().norm():
        raise RuntimeError("a result is not PyTorch's")


def _plain_log_probs(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return -F.cross_entropy(F.linear(input, weight).float(), target, reduction="none")


def _trls_log_probs(input: Tensor, weight: Tensor, target: Tensor) -> Any:
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction

    as_its_trainers = 1.0, 32768, None, 1.0, ("log_probs",), None, None, None
    return ChunkedLogProbFunction.apply(input, weight, None, target, *as_its_trainers)[0]


def log_probs(bench: Bench, *, is_frozen: bool, with_trl: bool) -> Row:
    rows, hidden, classes = (16, 8, 50) if bench.is_rehearsal else (8192, 2048, 128256)
    with torch.device(bench.device):
        input = torch.randn(rows, hidden, dtype=torch.bfloat16, requires_grad=True)
        weight = (torch.randn(classes, hidden) / hidden**0.5).bfloat16()
        target, grad = torch.randint(classes, (rows,)), torch.randn(rows)
    leaves = [input] if is_frozen else [input, weight.requires_grad_()]
    functions: dict[str, Callable[..., Any]] = {
        OURS: ws.linear_log_probs,
        "eager": _plain_log_probs,
    }
    functions |= {"compile": torch.compile(_plain_log_probs)} if bench.compiles else {}
    functions |= {"TRL": _trls_log_probs} if with_trl else {}

    def work(function: Callable[..., Any]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(function(input, weight, target), leaves, grad)

    def check() -> None:
        for pair in zip(work(functions[OURS]), work(_plain_log_probs), strict=True):
            _require_near(*pair, 0.01)

    row = bench.compare({who: partial(work, x) for who, x in functions.items()}, 1.0, check)
    head = "a frozen head" if is_frozen else "a head that trains"
    return {
        "case": f"`linear_log_probs` {rows}×{hidden}×{classes} and its gradients, {head}",
        **row,
    }


def adamw(bench: Bench, bits: int | None) -> Row:
    """With the parameters of Qwen3-0.6B and a head of its own, which are 0.75 billion."""
    model = bench.build("Qwen3-0.6B")
    ours = [*model.parameters(), nn.Parameter(model.lm_head.weight.detach().clone())]
    theirs = copy.deepcopy(ours)
    for own, other in zip(ours, theirs, strict=True):
        own.grad = torch.randn_like(own) / 1000
        other.grad = own.grad.clone()
    optimizer = ws.optim.AdamW(ours, max_grad_norm=1.0, state_bits=bits)
    plain = torch.optim.AdamW(theirs, fused=True)

    def clip_and_step() -> None:
        nn.utils.clip_grad_norm_(theirs, 1.0)
        plain.step()

    def check() -> None:
        clip_and_step()  # ours has taken a step to warm up
        _require_near(ours[0], theirs[0], 0.01)

    row = bench.compare({OURS: optimizer.step, "eager": clip_and_step}, 1.25, check)
    del row["peak_gigabytes"]
    size = f"{sum(x.numel() for x in ours) / 1e9:.2f} billion bfloat16 weights"
    return {"case": f"AdamW with clipping, {size}" + ", 8-bit moments" * (bits == 8), **row}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl", action="store_true", help="time TRL's fused head too")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, which need no GPU")
    options = parser.parse_args()
    if not (options.rehearse or ws.status()["native"]):
        parser.error("the kernels cannot run here; `warpsmith status` says why")
    bench = Bench(compiles=not options.rehearse, is_rehearsal=options.rehearse, rounds=7)
    rows = [log_probs(bench, is_frozen=x, with_trl=options.trl) for x in (False, True)]
    rows += [adamw(bench, bits) for bits in (None, 8)]
    about = {
        "gpu": torch.cuda.get_device_name() if bench.device == "cuda" else None,
        "torch": torch.__version__,
        "csrc_hash": sources.csrc_hash(),
    }
    print(json.dumps({**about, "rows": rows}, indent=1))
    return int(not options.rehearse and any(row["ratio"] < row["bar"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
