"""Times the gated delta rule, and Qwen3.5-2B's training and decoding, and prints JSON."""

import argparse
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import warpsmith as ws
from models import Bench, passes
from reporting import collect, print_results, require_kernels
from warpsmith.bench.runner import OURS, Row
from warpsmith.bench.timer import measure

_FLA = "flash-linear-attention"
_MOST_FORWARD_PASSES = 4


def _flas_rule(*tokens: Tensor) -> Any:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule(*tokens, output_final_state=True, use_qk_l2norm_in_kernel=True)


def _row(case: str, contenders: dict[str, Any], bar: float, bench: Bench) -> Row:
    timings = measure(contenders, rounds=max(bench.rounds, 2))
    times = {who: round(x.microseconds / 1e3, 4) for who, x in timings.items()}
    ratio = round(min(x for who, x in times.items() if who != OURS) / times[OURS], 3)
    return {"case": case, "milliseconds": times, "ratio": ratio, "bar": bar}


def rule(bench: Bench, *, with_fla: bool) -> Iterator[Row]:
    """With the norm of the queries and keys. Some Tritons deny the peer its backward pass."""
    shape = (1, 70, 2, 16) if bench.is_rehearsal else (2, 8192, 32, 128)
    *heads, grad = torch.randn(4, *shape, dtype=torch.bfloat16, device=bench.device)
    a, b = torch.randn(2, *shape[:3], device=bench.device)
    tokens = [*heads, F.logsigmoid(a + 3), b.sigmoid().bfloat16()]
    ours = partial(ws.gated_delta_rule, use_qk_l2norm=True)

    def both(function: Callable[..., Any]) -> tuple[Tensor, ...]:
        leaves = [x.detach().requires_grad_() for x in tokens]
        return torch.autograd.grad(function(*leaves)[0], leaves, grad)

    with ws.backend("reference"):
        expected = [*ours(*tokens), *both(ours)]
    name = "`gated_delta_rule` " + "×".join(map(str, shape))
    with ws.backend("auto" if bench.is_rehearsal else "native"):
        for found, wanted in zip([*ours(*tokens), *both(ours)], expected, strict=True):
            if not (found - wanted).float().norm() <= 0.01 * wanted.float().norm():
                raise RuntimeError("a result is not the reference's")
        forward = partial(ours, *tokens)
        if with_fla:
            yield _row(name, {OURS: forward, _FLA: partial(_flas_rule, *tokens)}, 1.3, bench)
        name += " and its gradients"
        contenders: dict[str, Any] = {OURS: partial(both, ours)}
        try:
            has_backward = with_fla and bool(both(_flas_rule))
        except RuntimeError as refusal:
            has_backward = False
            print(f"{_FLA}: {refusal}", file=sys.stderr)
        if has_backward:
            yield _row(name, contenders | {_FLA: partial(both, _flas_rule)}, 1.15, bench)
        else:
            contenders["our forward pass"] = forward
            yield _row(name, contenders, 1 / _MOST_FORWARD_PASSES, bench)


def training(bench: Bench) -> Iterator[Row]:
    row = bench.training("Qwen3.5-2B, 8 layers", 4, 2048, 4.0, 12)
    yield {"case": "Qwen3.5-2B cut to 8 layers, training 4×2048", **row}


def decoding(bench: Bench) -> Iterator[Row]:
    row = bench.decoding("Qwen3.5-2B", 0.65, share=True)
    yield {"case": "Qwen3.5-2B decoding, as a share of the weight-reading limit", **row}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fla", action="store_true", help=f"time {_FLA} too, with `--only rule`")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, which need no GPU")
    kinds = ["rule", "training", "decoding"]
    parser.add_argument("--only", nargs="+", choices=kinds, default=kinds)
    options = parser.parse_args()
    if not options.rehearse:
        require_kernels(parser)
    if options.fla and options.only != ["rule"]:
        parser.error("transformers would use that package too; time the models where it is absent")
    bench = Bench(
        compiles=False, is_rehearsal=options.rehearse, rounds=1 if options.rehearse else 5
    )
    cases: dict[str, Callable[[Bench], Iterator[Row]]] = {
        "rule": partial(rule, with_fla=options.fla),
        "training": training,
        "decoding": decoding,
    }
    rows = collect(cases[name](bench) for name in options.only)
    print_results(rows)
    return int(not options.rehearse and not all(map(passes, rows)))


if __name__ == "__main__":
    sys.exit(main())
