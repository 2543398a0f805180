"""Times LoRA, attention, `linear_log_probs` and `optim.AdamW`, and prints JSON."""

import argparse
import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import peft
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.llama import modeling_llama

import warpsmith as ws
from models import Bench, passes, sharing_weights
from reporting import collect, print_results, require_kernels
from warpsmith.bench.runner import OURS, Row
from warpsmith.bench.timer import measure

_FUSED = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION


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


def attention(bench: Bench, shape: tuple[int, ...], *, causal: bool, dropout: float = 0.0) -> Row:
    """As CUDA graphs. The peers are PyTorch's own choice of kernel, and each of its fused ones."""
    shape = (1, 2, 8, shape[3]) if bench.is_rehearsal else shape
    *leaves, grad = torch.randn(4, *shape, dtype=torch.bfloat16, device=bench.device)
    leaves = [x.detach().requires_grad_() for x in leaves]

    def work(function: Any, dropout: float = dropout) -> tuple[Tensor, ...]:
        return torch.autograd.grad(function(*leaves, None, dropout, causal), leaves, grad)

    def ours() -> None:
        with ws.backend("auto" if bench.is_rehearsal else "native"):
            work(ws.scaled_dot_product_attention)

    def check() -> None:
        found, expected = (work(x.scaled_dot_product_attention, 0.0) for x in (ws, F))
        _require_near(torch.stack(found), torch.stack(expected), 0.01)

    plain = partial(work, F.scaled_dot_product_attention)
    contenders: dict[str, Any] = {OURS: ours, "eager": plain}
    for backend in () if bench.is_rehearsal else _FUSED:
        contenders[backend.name] = sdpa_kernel(backend)(plain)
    check()
    timings = measure(contenders, rounds=max(bench.rounds, 2))
    times = {who: round(x.microseconds / 1e3, 4) for who, x in timings.items()}
    ratio = min(x for who, x in times.items() if who != OURS) / times[OURS]
    row = {"milliseconds": times, "ratio": round(ratio, 3), "bar": 1.0}
    sizes = "causal " * causal + "×".join(map(str, shape)) + " with dropout" * (dropout > 0)
    return {"case": f"Attention and its gradients, {sizes}", **row}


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


def _with_lora(model: Any) -> Any:
    """B is drawn too, so that A has a gradient to compare."""
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=1e-3)
    return model


def _gradient(model: Any, ids: Tensor) -> Tensor:
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    gradient = next(x.grad for x in model.parameters() if x.requires_grad)
    model.zero_grad()
    return gradient  # type: ignore[no-any-return]


def _ligers_step(plain: Any, ids: Tensor) -> Callable[[], Tensor]:
    """Liger also patches Llama's module, which only its own steps may see."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    model = sharing_weights(plain)
    with mock.patch.dict(vars(modeling_llama)):
        apply_liger_kernel_to_llama(model=model.get_base_model())
        patched = dict(vars(modeling_llama))

    return mock.patch.dict(vars(modeling_llama), patched)(lambda: _gradient(model, ids))


def lora(bench: Bench, *, with_liger: bool) -> Row:
    plain = _with_lora(bench.build("Llama-3.2-1B"))
    ids = bench.tokens(plain, 4, 2048)
    models = {OURS: ws.optimize(sharing_weights(plain)), "eager": plain}
    models |= {"compile": torch.compile(plain, dynamic=False)} if bench.compiles else {}
    steps: dict[str, Any] = {who: partial(_gradient, model, ids) for who, model in models.items()}
    steps |= {"Liger": _ligers_step(plain, ids)} if with_liger else {}
    row = bench.compare(steps, 1.4, lambda: _require_near(steps[OURS](), steps["eager"](), 0.1))
    return {"case": "Llama-3.2-1B with LoRA, 4×2048", **row, "most_gigabytes": 11}


def qlora(bench: Bench) -> Row:
    """The peaks include both models."""
    bases = {OURS: ws.quantize_model(bench.build("Llama-3.2-1B"))}
    bases["our bfloat16"] = bench.build("Llama-3.2-1B")
    ids = bench.tokens(bases[OURS], 4, 2048)
    steps = {who: partial(_gradient, _with_lora(ws.optimize(x)), ids) for who, x in bases.items()}
    return {"case": "The same on an int4 base", **bench.compare(steps, 0.85, lambda: None)}


def long_qlora(bench: Bench) -> Row:
    model = _with_lora(ws.optimize(ws.quantize_model(bench.build("Llama-3-8B"))))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    ids = bench.tokens(model, 1, 8192)
    optimizer = ws.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-4)

    def step() -> None:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    case = "Llama-3-8B with QLoRA, 1×8192, checkpointing and AdamW"
    return {"case": case, **bench.compare({OURS: step}, 1.0, lambda: None), "most_gigabytes": 11}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl", action="store_true", help="time TRL's fused head too")
    parser.add_argument("--liger", action="store_true", help="time Liger's LoRA step too")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, which need no GPU")
    kinds = ["lora", "attention", "log_probs", "adamw"]
    parser.add_argument("--only", nargs="+", choices=kinds, default=kinds)
    options = parser.parse_args()
    if not options.rehearse:
        require_kernels(parser)
    bench = Bench(
        compiles=not options.rehearse,
        is_rehearsal=options.rehearse,
        rounds=1 if options.rehearse else 7,
    )
    cases: dict[str, list[Callable[[Bench], Row]]] = {
        "lora": [partial(lora, with_liger=options.liger), qlora, long_qlora],
        "attention": [
            partial(attention, shape=(4, 8, 4096, 256), causal=True),
            partial(attention, shape=(32, 12, 512, 64), causal=False, dropout=0.1),
            partial(attention, shape=(32, 12, 512, 32), causal=False),
        ],
        "log_probs": [partial(log_probs, is_frozen=x, with_trl=options.trl) for x in (False, True)],
        "adamw": [partial(adamw, bits=bits) for bits in (None, 8)],
    }
    rows = collect([case(bench)] for name in options.only for case in cases[name])
    print_results(rows)
    return int(not options.rehearse and not all(map(passes, rows)))


if __name__ == "__main__":
    sys.exit(main())
