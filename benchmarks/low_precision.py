"""Times int4 and fp8: products, decoding and training, with random weights. It prints JSON.

Each result is checked before it is timed. Humming and torchao are timed beside our int4 products if
they are installed and `--peers` is given.
"""

import argparse
import copy
import dataclasses
import itertools
import statistics
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import warpsmith as ws
from models import LLAMA_3_8B, Bench, sharing_weights
from reporting import collect, print_results, require_kernels
from warpsmith.bench import measure
from warpsmith.bench.runner import OURS, Row

FP8 = torch.float8_e4m3fn
_OUTPUTS, _DEPTH = 14336, 4096
# Of a weight, so that each has left L2 before its next turn.
_COPIES = 8
_INT4_BARS = {1: 2.7, 16: 2.4, 32: 2.1, 64: 1.6, 128: 1.05, 512: 0.85}
_SMALL_LLAMA = {
    "vocab_size": 256,
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_attention_heads": 8,
}
_PROMPT_TOKENS, _NEW_TOKENS = 128, 128
_CURVE_STEPS, _CURVE_WINDOW = 300, 10


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _check(found: Tensor, expected: Tensor, share: float) -> None:
    if not (found.float() - expected).norm() <= share * expected.float().norm():
        raise RuntimeError("a result is not near that of the plain product")


def _quantized_copies(weight: Tensor, **format: Any) -> list[ws.QuantizedWeight]:
    first = ws.quantize(weight, **format)
    return [
        dataclasses.replace(first, codes=first.codes.clone(), groups=first.groups.clone())
        for _ in range(_COPIES)
    ]


def _microseconds(
    x: Tensor, layers: dict[str, Sequence[Any]], expected: Tensor
) -> dict[str, float]:
    """Of one call. Each contender has a function of the input for each copy of its weight."""
    for copies in layers.values():
        _check(copies[0](x), expected, 0.15)
    calls = {name: lambda own=own: [layer(x) for layer in own] for name, own in layers.items()}
    return {
        name: round(timing.microseconds / len(layers[name]), 2)
        for name, timing in measure(calls, rounds=7).items()  # type: ignore[arg-type]
    }


def _humming(weight: Tensor) -> Any:
    from humming.layer import HummingLayer

    format = {"dtype": "uint4", "group_size": 128, "has_zero_point": True}
    layer = HummingLayer(
        shape_n=_OUTPUTS, shape_k=_DEPTH, weight_config=format, torch_dtype=weight.dtype
    ).cuda()
    layer.load_from_unquantized(weight)
    layer.transform()
    return layer


def _torchao(weight: Tensor) -> Any:
    from torchao.quantization import Int4WeightOnlyConfig, quantize_

    layer = torch.nn.Linear(_DEPTH, _OUTPUTS, bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    options = {"int4_packing_format": "tile_packed_to_4d", "set_inductor_config": False}
    quantize_(layer, Int4WeightOnlyConfig(**options))
    return layer


@torch.no_grad()
def int4(*, with_peers: bool = False) -> Iterator[Row]:
    weight = _random(_OUTPUTS, _DEPTH) / _DEPTH**0.5
    plain = [weight.clone() for _ in range(_COPIES // 2)]
    layers: dict[str, Sequence[Any]] = {
        OURS: [partial(ws.quantized_linear, weight=x) for x in _quantized_copies(weight)],
        "cuBLAS": [partial(F.linear, weight=x) for x in plain],
        "ws.linear": [partial(ws.linear, weight=x) for x in plain],
    }
    for name, build in (("Humming", _humming), ("torchao", _torchao)) if with_peers else ():
        try:
            copies = [build(weight) for _ in range(_COPIES)]
            copies[0](_random(1, _DEPTH))
            layers[name] = copies
        except Exception as error:  # whatever keeps another library from running here
            print(f"{name} does not run: {error!r}", file=sys.stderr)
    for rows, bar in _INT4_BARS.items():
        x = _random(rows, _DEPTH)
        times = _microseconds(x, layers, F.linear(x, weight))
        ratio = round(min(times["cuBLAS"], times["ws.linear"]) / times[OURS], 3)
        case = f"int4 {rows}×{_OUTPUTS}×{_DEPTH}"
        yield {"case": case, "microseconds": times, "peer": "bfloat16", "ratio": ratio, "bar": bar}


def _scaled_mm(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """PyTorch's fp8 product from a 16-bit input, with the scales in the layouts that it wants."""
    by_row = scales.shape[0] == 1
    runs = x.unflatten(1, (1 if by_row else x.shape[1] // 128, -1)).float()
    own = (runs.abs().amax(2) / 448).clamp(min=1e-30)
    rounded = (runs / own[..., None]).to(FP8).flatten(1)
    own = own if by_row else own.T.contiguous().T
    return torch._scaled_mm(rounded, codes.T, own, scales, out_dtype=x.dtype)


@torch.no_grad()
def fp8() -> Iterator[Row]:
    weight = _random(_OUTPUTS, _DEPTH) / _DEPTH**0.5
    compiled = torch.compile(_scaled_mm, dynamic=False)
    for (rows, bar), scheme in itertools.product(((8192, 1.0), (16, 1.15)), ("fp8", "fp8_block")):
        copies = _quantized_copies(weight, scheme=scheme)[: _COPIES // (4 if rows > 16 else 1)]
        scales = copies[0].groups.view(torch.float32)
        scales = (scales if scheme == "fp8" else scales[::128].contiguous()).T
        layers: dict[str, Sequence[Any]] = {
            OURS: [partial(ws.quantized_linear, weight=x) for x in copies],
            "compile": [partial(compiled, codes=x.codes, scales=scales) for x in copies],
        }
        x = _random(rows, _DEPTH)
        times = _microseconds(x, layers, F.linear(x, weight))
        yield {
            "case": f"{scheme} {rows}×{_OUTPUTS}×{_DEPTH}",
            "microseconds": times,
            "peer": "compiled `torch._scaled_mm`",
            "ratio": round(times["compile"] / times[OURS], 3),
            "bar": bar,
        }


@torch.no_grad()
def kv_cache() -> Iterator[Row]:
    sequences, length, page = 32, 4096, 16
    pages = sequences * length // page
    q, (keys, values) = _random(sequences, 32, 128), _random(2, pages, page, 8, 128)
    table = torch.randperm(pages, device="cuda").view(sequences, -1).int()
    lengths = table.new_full((sequences,), length)
    calls = {
        name: partial(ws.paged_attention, q, keys.to(dtype), values.to(dtype), table, lengths)
        for name, dtype in ((OURS, FP8), ("bfloat16", q.dtype))
    }
    _check(calls[OURS](), calls["bfloat16"](), 0.1)
    times = {name: round(x.microseconds, 2) for name, x in measure(calls).items()}
    ratio = round(times["bfloat16"] / times[OURS], 3)
    case = f"`paged_attention` with an fp8 cache, {sequences} sequences of {length}"
    yield {"case": case, "microseconds": times, "peer": "our bfloat16", "ratio": ratio}


def _llama(layers: int, **options: Any) -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(num_hidden_layers=layers, **options)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _tokens_per_second(model: Any, ids: Tensor) -> int:
    """Of the decode steps alone: a long call's time, less that of a call for one token."""
    calls = [partial(ws.generate, model, ids, max_new_tokens=n) for n in (1, 1 + _NEW_TOKENS)]
    with ws.record() as recorded:
        for call in calls[::-1] * 2:
            call()
    if ("generate", "graph", None) not in recorded:
        raise RuntimeError("generate fell back to the model's own loop")
    short, long = (statistics.median(_seconds(call) for _ in range(3)) for call in calls)
    return round(len(ids) * _NEW_TOKENS / (long - short))


def decoding() -> Iterator[Row]:
    plain = _llama(32, **LLAMA_3_8B).eval()
    models = {
        "bfloat16": plain,
        "int4": ws.quantize_model(sharing_weights(plain)),
        "fp8": ws.quantize_model(sharing_weights(plain), scheme="fp8"),
    }
    for batch, bar in ((1, 2.4), (32, 1.6)):
        ids = torch.randint(1, plain.config.vocab_size, (batch, _PROMPT_TOKENS), device="cuda")
        rates = {name: _tokens_per_second(model, ids) for name, model in models.items()}
        for name in ("int4", "fp8"):
            yield {
                "case": f"Llama-3-8B decoding in {name}, batch {batch}",
                "tokens_per_second": {OURS: rates[name], "bfloat16": rates["bfloat16"]},
                "peer": "our bfloat16",
                "ratio": round(rates[name] / rates["bfloat16"], 3),
            } | ({"bar": bar} if name == "int4" else {})


def training() -> Iterator[Row]:
    plain = _llama(8, **LLAMA_3_8B).train()
    ids = torch.randint(plain.config.vocab_size, (4, 2048), device="cuda")

    def step(model: Any) -> Tensor:
        model(ids, labels=ids, use_cache=False).loss.backward()
        gradient = plain.model.layers[0].mlp.up_proj.weight.grad[:64].clone()
        plain.zero_grad()
        return gradient

    steps = {
        name: partial(step, ws.optimize(sharing_weights(plain), fp8=name == OURS))
        for name in (OURS, "bfloat16")
    }
    bench = Bench(compiles=False, is_rehearsal=False, rounds=5)
    row = bench.compare(steps, 1.25, lambda: _check(steps[OURS](), steps["bfloat16"](), 0.5))
    yield {"case": "Llama-3-8B (8 layers) training in fp8, 4×2048", "peer": "our bfloat16", **row}


def loss_curve() -> Iterator[Row]:
    """A Llama of 8 layers learns the bytes of Python's standard library, from the same start."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, files))), dtype=torch.uint8)
    windows = text.cuda().unfold(0, 512, 512).long()
    untrained = _llama(8, **_SMALL_LLAMA).train()
    batches = torch.randint(len(windows), (_CURVE_STEPS, 16), device="cuda")
    curves = {}
    for name in ("bfloat16", "fp8"):
        model = ws.optimize(copy.deepcopy(untrained), fp8=name == "fp8")
        optimizer = torch.optim.AdamW(model.parameters(), 5e-4, (0.9, 0.95), fused=True)
        schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 30, _CURVE_STEPS)
        losses = []
        for batch in batches:
            loss = model(windows[batch], labels=windows[batch], use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        means = torch.stack(losses).view(-1, _CURVE_WINDOW).mean(1)
        curves[name] = [round(x, 4) for x in means.tolist()]
    yield {"case": "loss curve", "steps_a_point": _CURVE_WINDOW, "losses": curves}


def main() -> int:
    parts: dict[str, Callable[[], Iterator[Row]]] = {
        part.__name__: part for part in (int4, fp8, kv_cache, decoding, training, loss_curve)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; all by default")
    parser.add_argument("--peers", action="store_true", help="time Humming and torchao too")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part named {unknown.pop()}")
    require_kernels(parser)
    parts["int4"] = partial(int4, with_peers=options.peers)
    rows = collect(parts[name]() for name in options.parts or parts)
    print_results(rows)
    return int(any(row["ratio"] < row["bar"] for row in rows if "bar" in row))


if __name__ == "__main__":
    sys.exit(main())
