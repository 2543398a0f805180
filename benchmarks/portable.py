"""Times the portable kernels on a Hopper GPU that imitates an RTX 4090, and prints JSON.

Build them first, with `WARPSMITH_IMITATE=rtx4090 warpsmith build`. The peers of attention are
PyTorch's kernels that use the same instructions. The results are checked against theirs first.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import warpsmith as ws
from reporting import print_results
from warpsmith.bench import measure
from warpsmith.bench.runner import OURS, Row

IMITATED = "rtx4090"
_BATCH, _HEADS, _TOKENS = 4, 16, 4096
_GEMM_SIZE = 4096
_GEMM_BAR_TERAFLOPS = 420
# A GEMM has no peer here to share the GPU's heat with, so each starts from the same state.
_SECONDS_TO_COOL = 0.5
# One measurement still moves by about 8% with the GPU's clock.
_GEMM_TURNS = 5


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _check(found: Tensor, expected: Tensor) -> None:
    if not (found.float() - expected).norm() <= 0.02 * expected.float().norm():
        raise RuntimeError("our result is not PyTorch's")


def _attention(size: int, hidden: str, *, trains: bool) -> Row:
    q, k, v = (_random(_BATCH, _HEADS, _TOKENS, size).requires_grad_(trains) for _ in range(3))
    upstream, mask, is_causal = torch.randn_like(q), None, hidden == "causal"
    if hidden == "padding mask":
        lengths = torch.linspace(_TOKENS, _TOKENS // 2, _BATCH, device="cuda")
        mask = torch.arange(_TOKENS, device="cuda") < lengths.view(-1, 1, 1, 1)

    def run(attention: Callable[..., Tensor]) -> Tensor:
        output = attention(q, k, v, mask, is_causal=is_causal)
        return torch.autograd.grad(output, (q, k, v), upstream)[0] if trains else output

    # FlashAttention-2 takes no mask.
    peer = "FlashAttention-2" if mask is None else "memory-efficient attention"
    calls = {
        OURS: partial(run, ws.scaled_dot_product_attention),
        peer: partial(run, F.scaled_dot_product_attention),
    }
    flops = 4 * q.numel() * _TOKENS * (3.5 if trains else 1) / (1 + is_causal)
    kernel = SDPBackend.FLASH_ATTENTION if mask is None else SDPBackend.EFFICIENT_ATTENTION
    with sdpa_kernel(kernel):
        _check(*(call() for call in calls.values()))
        ours, theirs = measure(calls, flops=int(flops)).values()
    passes = "forward and backward" if trains else "forward"
    return {
        "case": ", ".join(filter(None, [f"Attention {passes}", f"heads of {size}", hidden])),
        "teraflops": round(ours.teraflops or 0),
        "peer": peer,
        "ratio": round(theirs.microseconds / ours.microseconds, 3),
        "bar": 1.5 if mask is not None else 0.95 if trains else 1.0,
    }


def _gemms() -> Iterator[Row]:
    x, residual = (_random(_GEMM_SIZE, _GEMM_SIZE) for _ in range(2))
    weight, bias = _random(_GEMM_SIZE, _GEMM_SIZE) / _GEMM_SIZE**0.5, _random(_GEMM_SIZE)
    linear = partial(ws.linear, x, weight)
    calls = {
        "plain": linear,
        "with a bias": partial(linear, bias),
        "with a bias and GELU": partial(linear, bias, activation="gelu"),
        "with a bias and a residual": partial(linear, bias, residual=residual),
        "with a bias, GELU and a residual": partial(
            linear, bias, activation="gelu", residual=residual
        ),
        "gated": partial(ws.gated_linear, x, *weight.chunk(2)),
    }
    for call in calls.values():
        with ws.backend("reference"):
            expected = call()
        _check(call(), expected)

    def rate_of(call: Callable[[], Tensor]) -> float:
        time.sleep(_SECONDS_TO_COOL)
        return measure({OURS: call}, flops=2 * _GEMM_SIZE**3)[OURS].teraflops or 0

    turns = [{name: rate_of(call) for name, call in calls.items()} for _ in range(_GEMM_TURNS)]
    for epilogue in calls:
        rate = round(statistics.median(turn[epilogue] for turn in turns))
        case = f"GEMM {_GEMM_SIZE}³, {epilogue}"
        yield {"case": case, "teraflops": rate, "bar": _GEMM_BAR_TERAFLOPS}


def _kernels() -> list[Row]:
    cases = itertools.product((False, True), (64, 128), ("", "causal", "padding mask"))
    with ws.backend("native"):
        rows = [_attention(size, hidden, trains=trains) for trains, size, hidden in cases]
        return [*rows, *_gemms()]


def _decoding_milliseconds() -> float:
    from models import Bench

    bench = Bench(compiles=False, is_rehearsal=False, rounds=5)
    return float(bench.decoding("Llama-3.2-1B", 0, share=True)["milliseconds"][OURS])


def _imitate(gpu: str) -> None:
    os.environ["WARPSMITH_IMITATE"] = gpu


def _process_as(gpu: str) -> ProcessPoolExecutor:
    """A process loads one library."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _imitate, (gpu,))


def passes(row: Row) -> bool:
    return bool(row.get("ratio", row.get("teraflops")) >= row["bar"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        parser.error("it needs a Hopper GPU")
    with _process_as(IMITATED) as imitating, _process_as("") as hopper:
        rows = imitating.submit(_kernels).result()
        ours, theirs = (x.submit(_decoding_milliseconds).result() for x in (imitating, hopper))
    case = "Llama-3.2-1B decoding"
    rows += [
        {"case": case, "peer": "our Hopper path", "ratio": round(theirs / ours, 3), "bar": 0.8}
    ]
    print_results(rows, imitated=IMITATED)
    return int(not all(map(passes, rows)))


if __name__ == "__main__":
    sys.exit(main())
