"""Times `moe` against transformers' own implementations of a module of experts. It prints JSON.

Routing is uneven, and each result is checked before it is timed. With a few tokens, the calls take
different experts in turn, so that none finds its weights in L2. With `--liger`, Liger is timed
too. It first tunes itself for minutes.
"""

import argparse
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.utils.benchmark import Timer
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import warpsmith as ws
from reporting import collect, print_results, require_kernels
from warpsmith.bench import measure
from warpsmith.bench.runner import OURS, Row
from warpsmith.specs.experts_samples import uneven_choices

# The batched path copies an expert for each slot.
_MOST_BATCHED_SLOTS = 512
_FEW_TOKENS, _TURNS = 64, 8


class Case(NamedTuple):
    tokens: int
    experts: int
    top_k: int
    hidden: int
    inner: int
    bar: float
    backward: bool = False

    def __str__(self) -> str:
        layer = f"{self.experts} experts of {self.inner}, top {self.top_k}, hidden {self.hidden}"
        tokens = f"{self.tokens:,} token" + "s" * (self.tokens > 1)
        return f"{layer}, {tokens}" + ", forward and backward" * self.backward


CASES = [
    Case(16384, 128, 8, 2048, 768, 1.35),
    Case(16384, 128, 8, 2048, 768, 1.35, backward=True),
    Case(1, 128, 8, 2048, 768, 1.5),
    Case(64, 128, 8, 2048, 768, 1.15),
    Case(8192, 8, 2, 4096, 14336, 1.1),
]


def _module(case: Case) -> Any:
    sizes = {"hidden_size": case.hidden, "moe_intermediate_size": case.inner}
    module = Qwen3MoeExperts(transformers.Qwen3MoeConfig(num_experts=case.experts, **sizes))
    for weight in module.bfloat16().parameters():
        weight.data.normal_(std=weight.shape[-1] ** -0.5)
    return module


def _contenders(case: Case, module: Any, *, with_liger: bool) -> dict[str, Callable[..., Tensor]]:
    stacks = module.gate_up_proj, module.down_proj
    found: dict[str, Callable[..., Tensor]] = {OURS: lambda x, *rest: ws.moe(x, *stacks, *rest)}
    is_few = case.tokens * case.top_k <= _MOST_BATCHED_SLOTS
    for name in ("grouped", "batched")[: 1 + is_few]:
        function = ALL_EXPERTS_FUNCTIONS[f"{name}_mm"]
        found[name] = partial(function, module)
        found[f"{name}, compiled"] = partial(torch.compile(function, dynamic=False), module)
    if with_liger:
        from liger_kernel.ops import LigerFusedMoEFunction

        found["Liger"] = lambda x, experts, weights: LigerFusedMoEFunction.apply(
            x, *stacks, experts.int(), weights
        )
    return found


def _microseconds(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Liger reads a count back from the GPU, so no CUDA graph can hold it."""
    graphed = {name: call for name, call in calls.items() if name != "Liger"}
    times = {name: timing.microseconds for name, timing in measure(graphed, rounds=7).items()}
    if "Liger" in calls:
        timer = Timer("call()", globals={"call": calls["Liger"]})
        times["Liger"] = 1e6 * timer.blocked_autorange().median
    return times


def run_case(case: Case, *, with_liger: bool, is_timed: bool) -> Row:
    with torch.device("cuda"):
        module = _module(case)
        x, grad = torch.randn(2, case.tokens, case.hidden, dtype=torch.bfloat16)
        weights = torch.randn(case.tokens, case.top_k).softmax(1).bfloat16()
    first = uneven_choices(case.tokens, case.experts, case.top_k, x.device)
    turns = _TURNS if case.tokens <= _FEW_TOKENS else 1
    choices = [(first + i * case.experts // turns) % case.experts for i in range(turns)]
    leaves = [x.clone().requires_grad_(), weights.requires_grad_(), *module.parameters()]

    def work(layer: Callable[..., Tensor]) -> Any:
        with torch.set_grad_enabled(case.backward):
            outputs = [layer(leaves[0], experts, weights) for experts in choices]
        return torch.autograd.grad(outputs[0], leaves, grad) if case.backward else outputs

    layers = _contenders(case, module, with_liger=with_liger)
    calls = {name: partial(work, layer) for name, layer in layers.items()}
    expected = calls["grouped"]()
    for name, call in calls.items():
        for found, wanted in zip(call(), expected, strict=True):
            if not (found - wanted).norm() <= 0.02 * wanted.norm():
                raise RuntimeError(f"{name} does not give transformers' result")
    if not is_timed:
        return {"case": str(case)}
    times = {name: round(time / turns, 1) for name, time in _microseconds(calls).items()}
    peer = min((name for name in times if name != OURS), key=times.__getitem__)
    flops = 6 * case.tokens * case.top_k * case.hidden * case.inner * (3 if case.backward else 1)
    return {
        "case": str(case),
        "microseconds": times,
        "teraflops": round(flops / times[OURS] / 1e6, 1),
        "peer": peer,
        "ratio": round(times[peer] / times[OURS], 3),
        "bar": case.bar,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("places", nargs="*", type=int, help="of the cases to time, from 0")
    parser.add_argument("--liger", action="store_true", help="time Liger too")
    parser.add_argument("--check", action="store_true", help="compile and check, but time nothing")
    options = parser.parse_args()
    require_kernels(parser)
    rows = collect(
        [run_case(CASES[place], with_liger=options.liger, is_timed=not options.check)]
        for place in options.places or range(len(CASES))
    )
    print_results(rows, transformers=transformers.__version__)
    return int(any(row["ratio"] < row["bar"] for row in rows if "bar" in row))


if __name__ == "__main__":
    sys.exit(main())
