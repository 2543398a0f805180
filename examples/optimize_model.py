"""A small Llama, optimised beside a plain copy: what changed, and how fast each is."""

import copy
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import warpsmith as ws

NATIVE = ws.status()["native"]
DEVICE = "cuda" if NATIVE else "cpu"


def milliseconds(work: Callable[[Any], torch.Tensor], model: Any) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        work(model).cpu()
        times.append(time.perf_counter() - start)
    return min(times) * 1e3


def main() -> int:
    width, length = (1024, 512) if NATIVE else (128, 32)
    config = transformers.LlamaConfig(
        vocab_size=32 * width,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=width // 128,
        num_attention_heads=width // 64,
        num_key_value_heads=2,
        eos_token_id=None,
    )
    dtype = torch.bfloat16 if NATIVE and torch.cuda.is_bf16_supported(False) else torch.float32
    plain = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(DEVICE)
    fast = ws.optimize(copy.deepcopy(plain))
    kinds = dict.fromkeys(entry.type for entry in ws.explain(fast).replaced.values())
    print(f"\nws.optimize on a small Llama replaced:\n  {', '.join(kinds)}\n")
    ids = torch.randint(config.vocab_size, (8, length), device=DEVICE)

    def train(model: Any) -> torch.Tensor:
        loss = model(ids, labels=ids).loss
        loss.backward()
        model.zero_grad()
        return loss.detach()

    def decode(model: Any) -> torch.Tensor:
        if model is plain:
            return model.generate(ids[:1, :16], max_new_tokens=length // 8)
        return ws.generate(model, ids[:1, :16], max_new_tokens=length // 8)

    ours, theirs = train(fast).item(), train(plain).item()
    print(f"{'':<26}{'optimised':>10}{'plain':>10}\n{'Loss':<26}{ours:>10.4f}{theirs:>10.4f}")
    timed = {"Forward and backward": train, f"{length // 8} new tokens": decode} if NATIVE else {}
    for label, work in timed.items():
        times = "".join(f"{milliseconds(work, model):>10.1f}" for model in (fast, plain))
        print(f"{label + ', ms':<26}{times}")
    return int(not abs(ours - theirs) < 0.01)


if __name__ == "__main__":
    sys.exit(main())
