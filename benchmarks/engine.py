"""Times `Engine` and `generate` by the wall clock against the hardware's limit, and prints JSON.

The limit is the time to read the weights once a step and each live key and value once a token, at
the measured bandwidth, plus the prompts' products at 700 TFLOP/s.
"""

import argparse
import inspect
import random
import statistics
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
import transformers

import warpsmith as ws
from models import Bench, elements_read
from reporting import collect, print_results, require_kernels
from warpsmith.bench.runner import Row, memory_ceiling
from warpsmith.engine import _drafts

_FLOPS = 700e12
_ENDLESS: dict[str, Any] = {"eos_token_id": None}
_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _seconds(work: Callable[[], object]) -> float:
    """Our calls return once their tokens are on the host."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _medians(bench: Bench, *works: Callable[[], object], repeats: int = 1) -> list[float]:
    """They take turns. Graphs are captured in the second of two rounds that do not count."""
    rounds = [[_seconds(work) for work in works] for _ in range(2 + repeats * bench.rounds)]
    return [statistics.median(times) for times in zip(*rounds[2:], strict=True)]


@cache
def _bandwidth(device: str) -> float:
    """Of a copy, in bytes a second, as for every kernel that memory bounds."""
    return 1e9 * (memory_ceiling() if device == "cuda" else 1)


def _limit(model: Any, prompts: list[int], outputs: list[int]) -> float:
    """In seconds, for sequences of those lengths that all start together."""
    weights = elements_read(model, 0)
    a_token = elements_read(model, 1) - weights
    live = sum(p * (n - 1) + n * (n - 1) // 2 for p, n in zip(prompts, outputs, strict=True))
    reading = 2 * (weights * max(outputs) + a_token * live) / _bandwidth(model.device.type)
    return reading + 2 * (weights - model.lm_head.weight.numel()) * sum(prompts) / _FLOPS


def _prompts(model: Any, lengths: list[int]) -> list[list[int]]:
    return [torch.randint(model.config.vocab_size, (n,)).tolist() for n in lengths]


def _row(case: str, figure: float, bar: float, *, at_most: bool = False, **more: Any) -> Row:
    return {"case": case, "figure": round(figure, 3), "bar": bar, "at_most": at_most, **more}


def _generate_batch(model: Any, prompts: list[list[int]], outputs: list[int]) -> None:
    """`generate_batch` has one length for all, so this is its manager, with each request's own."""
    config = transformers.GenerationConfig(do_sample=True, temperature=0.6, eos_token_id=-1)
    with model.continuous_batching_context_manager(generation_config=config) as manager:
        for prompt, count in zip(prompts, outputs, strict=True):
            manager.add_request(prompt, max_new_tokens=count)
        ended = 0
        while ended < len(prompts):
            if (result := manager.get_result(timeout=120)) is None or result.error:
                raise RuntimeError(f"transformers' continuous batching failed: {result}")
            ended += result.is_finished()


def _uneven_job(bench: Bench, count: int, sizes: tuple[int, int]) -> tuple[Any, ...]:
    """The model, the lengths in and out, and the seconds of our first call and of our best."""
    model, rng = bench.build("Qwen3-0.6B").eval(), random.Random(0)
    count, sizes = (3, (2, 9)) if bench.is_rehearsal else (count, sizes)
    lengths, outputs = ([rng.randint(*sizes) for _ in range(count)] for _ in range(2))
    options = [{"max_new_tokens": n} for n in outputs]
    sampled = {"do_sample": True, "temperature": 0.6, **_ENDLESS}
    with ws.Engine(model) as engine:
        # New prompts each time, which the prefix cache has not met.
        times = [
            _seconds(partial(engine.generate, _prompts(model, lengths), options, **sampled))
            for _ in range(1 + min(bench.rounds, 2))
        ]
    return model, lengths, outputs, {"first call": times[0], "warpsmith": min(times[1:])}


def _rates(outputs: list[int], seconds: dict[str, float]) -> dict[str, int]:
    return {who: round(sum(outputs) / x) for who, x in seconds.items()}


def uneven(bench: Bench) -> Iterator[Row]:
    model, lengths, outputs, seconds = _uneven_job(bench, 256, (100, 1024))
    case = "Qwen3-0.6B, 256 requests of 100 to 1,024 tokens in and out: share of the limit"
    share = _limit(model, lengths, outputs) / seconds["warpsmith"]
    yield _row(case, share, 0.72, tokens_per_second=_rates(outputs, seconds))


def beside_transformers(bench: Bench) -> Iterator[Row]:
    """The job is a small one, since the peer takes minutes for `uneven`. Both start cold."""
    model, lengths, outputs, seconds = _uneven_job(bench, 64, (32, 128))
    prompts = _prompts(model, lengths)
    theirs = _seconds(partial(_generate_batch, model, prompts, outputs))
    cold = {"warpsmith": seconds["first call"], "generate_batch": theirs}
    case = "Qwen3-0.6B, 64 requests of 32 to 128 tokens: first call, speed-up over `generate_batch`"
    yield _row(case, theirs / cold["warpsmith"], 1, tokens_per_second=_rates(outputs, cold))


def large(bench: Bench) -> Iterator[Row]:
    """A step's time is the difference between two calls that differ only in their lengths. Both
    find their prompts in the prefix cache, since a prefill's time varies by more than a step's.
    """
    model = bench.build("Llama-3-8B").eval()
    length, short, long = (4, 2, 4) if bench.is_rehearsal else (512, 12, 76)
    first = _seconds(lambda: ws.Engine(model).generate(_prompts(model, [length]), max_new_tokens=1))
    yield _row(
        "Llama-3-8B, from `Engine(model)` to the first token: seconds", first, 5, at_most=True
    )

    def step_seconds(
        batch: int, lengths: tuple[int, int], *, samples: bool = False, **options: Any
    ) -> float:
        prompts = _prompts(model, [length] * batch)
        sampled: dict[str, Any] = {"do_sample": samples, "top_k": 0}
        with ws.Engine(model, **options) as engine:
            works = (
                partial(engine.generate, prompts, max_new_tokens=n, **sampled, **_ENDLESS)
                for n in lengths
            )
            times = _medians(bench, *works)
        if engine.stats().drafts_accepted > engine.stats().tokens / 100 and not bench.is_rehearsal:
            raise RuntimeError("drafts were right, so the steps cannot be counted by the tokens")
        return (times[1] - times[0]) / (lengths[1] - lengths[0])

    for batch, bar in ((1, 0.92), (32, 0.85), (128, 0.78)):
        count = min(batch, 2) if bench.is_rehearsal else batch
        seconds = step_seconds(count, (short, long))
        least, most = (_limit(model, [length] * count, [n] * count) for n in (short, long))
        rate = {"warpsmith": round(batch / seconds)}
        case = f"Llama-3-8B decoding after 512 tokens, batch {batch}: share of the limit"
        yield _row(case, (most - least) / (long - short) / seconds, bar, tokens_per_second=rate)

    # Every step verifies four drafts, which are wrong. The shorter call has the first short bursts.
    # Both sides sample, since a greedy text of random weights soon repeats itself.
    plain = step_seconds(1, (short, long), samples=True)
    with (
        mock.patch.object(_drafts, "continuation", lambda _, count: [1] * count),
        mock.patch.object(
            _drafts.Drafter, "length_for", lambda _, x: 4 * bool(x.scheduler.running)
        ),
    ):
        verifying = step_seconds(1, (long + short, 2 * long), samples=True, draft="ngram")
    case = "Llama-3-8B verifying 4 drafts: times a plain step"
    yield _row(case, verifying / plain, 1.15, at_most=True)


def single(bench: Bench) -> Iterator[Row]:
    model = bench.build("Llama-3.2-1B").eval()
    ids, new = bench.tokens(model, 1, 128), 3 if bench.is_rehearsal else 256

    def call(ids: torch.Tensor, count: int) -> Callable[[], object]:
        return lambda: ws.generate(model, ids, max_new_tokens=count, **_ENDLESS).cpu()

    (whole,) = _medians(bench, call(ids, new))
    case = "Llama-3.2-1B, one call of `generate` with 128 + 256 tokens: share of the limit"
    share = _limit(model, [ids.shape[1]], [new]) / whole
    yield _row(case, share, 0.78, tokens_per_second={"warpsmith": round(new / whole)})
    # After a prompt of one token, all steps are alike.
    one, nine = _medians(bench, call(ids[:, :1], 1), call(ids[:, :1], 9), repeats=6)
    case = "Llama-3.2-1B, a warm call of `generate` beyond its steps: milliseconds"
    yield _row(case, 1e3 * (one - (nine - one) / 8), 1, at_most=True)


def prefix(bench: Bench) -> Iterator[Row]:
    """Each request has 8 tokens of its own after the shared ones, which no earlier call had."""
    count, shared, new = (3, 32, 2) if bench.is_rehearsal else (256, 2048, 32)
    for name in ("Llama-3.2-1B", "Qwen3-0.6B"):
        model, times = bench.build(name).eval(), []
        for has_cache in (False, True):
            with ws.Engine(model, prefix_cache=has_cache) as engine:
                calls = []
                for _ in range(3 if has_cache else 2):
                    stem, *rest = _prompts(model, [shared, *[8] * count])
                    work = partial(
                        engine.generate, [stem + x for x in rest], max_new_tokens=new, **_ENDLESS
                    )
                    calls.append(_seconds(work))
            times.append(calls[-1])
        case = f"{name}, 256 requests that share 2,048 tokens: speed-up from the prefix cache"
        yield _row(case, times[0] / times[1], 5, seconds=[round(x, 3) for x in times])


def speculative(bench: Bench, name: str) -> Iterator[Row]:
    """The edited copy is of a function of Python's own. Drafts fail on a story that is sampled."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokenizer, new = (
        transformers.AutoTokenizer.from_pretrained(name),
        8 if bench.is_rehearsal else 256,
    )
    code = textwrap.dedent(inspect.getsource(textwrap.TextWrapper._handle_long_word))  # type: ignore[attr-defined]
    edited = code.replace("reversed_chunks", "pieces")
    copying = f"# Before\n{code}\n# After renaming reversed_chunks to pieces\n{edited[:120]}"
    story: dict[str, Any] = {"do_sample": True, "temperature": 1.0, "top_k": 0, "seed": 0}
    for kind, prompt, options, bar in (
        ("copying a text with small edits", copying, {}, 2.0),
        ("on text where drafts fail", "Once upon a time", story, 0.95),
    ):
        engines = [
            ws.Engine(model.to(bench.device), tokenizer, prefix_cache=False, draft=x)
            for x in (None, "ngram")
        ]
        works = [
            partial(x.generate, [prompt], max_new_tokens=new, **options, **_ENDLESS)
            for x in engines
        ]
        plain, drafted = _medians(bench, *works)
        stats = engines[1].stats()
        case = f"SmolLM2-135M {kind}: speed-up from n-gram drafts"
        rates = {"warpsmith": round(new / drafted), "without drafts": round(new / plain)}
        yield _row(
            case,
            plain / drafted,
            bar,
            tokens_per_second=rates,
            accepted=round(stats.drafts_accepted / stats.tokens, 2),
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smollm2", default=_SMOLLM2, help="that model's name or folder")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, which need no GPU")
    kinds = ["large", "uneven", "single", "prefix", "speculative", "transformers"]
    parser.add_argument("--only", nargs="+", choices=kinds, default=kinds)
    options = parser.parse_args()
    if not options.rehearse:
        require_kernels(parser)
    bench = Bench(
        compiles=False, is_rehearsal=options.rehearse, rounds=1 if options.rehearse else 5
    )
    cases: dict[str, Callable[[Bench], Iterator[Row]]] = {
        "large": large,
        "uneven": uneven,
        "single": single,
        "prefix": prefix,
        "speculative": partial(speculative, name=options.smollm2),
        "transformers": beside_transformers,
    }
    rows = collect(cases[name](bench) for name in options.only)
    print_results(rows, gigabytes_per_second=round(_bandwidth(bench.device) / 1e9))
    passes = (x["figure"] <= x["bar"] if x["at_most"] else x["figure"] >= x["bar"] for x in rows)
    return int(not options.rehearse and not all(passes))


if __name__ == "__main__":
    sys.exit(main())
