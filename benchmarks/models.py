"""Times whole models, with random weights of the real shapes, and prints JSON.

Times are the wall clock's, so the host counts. The contenders share their weights and take turns.
"""

import argparse
import contextlib
import copy
import gc
import itertools
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import timm
import torch
import transformers
from torch import Tensor

import warpsmith as ws
from reporting import print_results, require_kernels
from warpsmith.bench.runner import OURS, Row

Contenders = Mapping[str, Callable[[], object]]
PROMPT_TOKENS = 128
NEW_TOKENS = 256

_LLAMA_3_2_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "max_position_embeddings": 131072,
    "eos_token_id": None,
}
_QWEN3_0_6B = _LLAMA_3_2_1B | {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "head_dim": 128,
}
_GEMMA_3_1B = {
    "vocab_size": 262144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
    "eos_token_id": None,
}
_LANGUAGE_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama-3.2-1B": ("llama", _LLAMA_3_2_1B),
    "Qwen3-0.6B": ("qwen3", _QWEN3_0_6B),
    "GPT-2": ("gpt2", {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
    "BERT-base": ("bert", {}),
    "Gemma-3-1B": ("gemma3_text", _GEMMA_3_1B),
}
LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "eos_token_id": None,
    "pad_token_id": 0,
}
_WHISPER_SMALL = {
    "d_model": 768,
    **{f"{half}_layers": 12 for half in ("encoder", "decoder")},
    **{f"{half}_attention_heads": 12 for half in ("encoder", "decoder")},
    **{f"{half}_ffn_dim": 3072 for half in ("encoder", "decoder")},
}
_T5_BASE = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}
_QWEN3_30B_A3B = {
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "eos_token_id": None,
}
_QWEN3_5_2B = {
    "vocab_size": 248320,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
    "eos_token_id": None,
}
_OTHER_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3.5-2B": ("qwen3_5_text", _QWEN3_5_2B),
    "Qwen3.5-2B, 8 layers": ("qwen3_5_text", _QWEN3_5_2B | {"num_hidden_layers": 8}),
    # So that the plain model trains in 40 GB.
    "Gemma-3-1B, 12 layers": ("gemma3_text", _GEMMA_3_1B | {"num_hidden_layers": 12}),
    "Qwen3-30B-A3B": ("qwen3_moe", _QWEN3_30B_A3B),
    "Qwen3-30B-A3B, 4 layers": (
        "qwen3_moe",
        _QWEN3_30B_A3B | {"num_hidden_layers": 4, "vocab_size": 32768},
    ),
    "Llama-3-8B": ("llama", LLAMA_3_8B),
    "Phi-3-mini": ("phi3", {"sliding_window": 2047, "eos_token_id": None}),
    "Whisper-small": ("whisper", _WHISPER_SMALL),
    "ModernBERT-base": ("modernbert", {}),
    "T5-base": ("t5", _T5_BASE | {"dropout_rate": 0.0, "decoder_start_token_id": 0}),
}
_KINDS = {
    **dict.fromkeys(["bert", "modernbert", "whisper"], transformers.AutoModel),
    "t5": transformers.AutoModelForSeq2SeqLM,
}
_IMAGE_MODELS = {"ViT-B/16": "vit_base_patch16_224", "ConvNeXt-T": "convnext_tiny"}


def sharing_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def elements_read(model: Any, tokens: int) -> int:
    """By a decode step: the weights less the embedding table and the experts that are not chosen,
    and the KV cache of `tokens`. The states of linear attention are not counted.
    """
    table, config = model.get_input_embeddings().weight, model.config
    unread = 0 if model.get_output_embeddings().weight is table else table.numel()
    for stack in (weight for name, weight in model.named_parameters() if ".experts." in name):
        unread += stack[config.num_experts_per_tok :].numel()
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    layers = config.num_hidden_layers - getattr(config, "layer_types", []).count("linear_attention")
    cached = 2 * layers * config.num_key_value_heads * size * tokens
    return sum(weight.numel() for weight in model.parameters()) - unread + cached


class Turns:
    """For cases in processes of their own: they compile together, and are then timed one by one."""

    def __init__(self, manager: Any, cases: int) -> None:
        self._ready, self._lock = manager.Barrier(cases), manager.Lock()
        self._has_arrived = False

    def arrive(self) -> None:
        if not self._has_arrived:
            self._has_arrived = True
            torch.cuda.empty_cache()
            self._ready.wait()

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        self.arrive()
        with self._lock:
            try:
                yield
            finally:
                torch.cuda.empty_cache()


class Bench:
    """Each case is a method that returns its row. A rehearsal is tiny, and needs no GPU."""

    def __init__(self, *, compiles: bool, is_rehearsal: bool, rounds: int) -> None:
        self.compiles, self.is_rehearsal, self.rounds = compiles, is_rehearsal, rounds
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.turns: Turns | None = None

    def build(self, name: str) -> Any:
        torch.manual_seed(0)
        with torch.device(self.device):
            if name in _IMAGE_MODELS:
                return timm.create_model(_IMAGE_MODELS[name]).bfloat16()
            family, options = (_LANGUAGE_MODELS | _OTHER_MODELS)[name]
            if self.is_rehearsal:
                options = options | {"num_hidden_layers": 4 if family == "qwen3_5_text" else 1}
                options |= {} if family in ("whisper", "modernbert") else {"vocab_size": 1000}
                options |= {"num_experts": 8} if "num_experts" in options else {}
                options |= {"pad_token_id": 0} if family == "phi3" else {}
            config = transformers.AutoConfig.for_model(family, **options)
            kind = _KINDS.get(family, transformers.AutoModelForCausalLM)
            return kind.from_config(config, dtype=torch.bfloat16)

    def tokens(self, model: Any, rows: int, length: int) -> Tensor:
        shape = (1, 8) if self.is_rehearsal else (rows, length)
        return torch.randint(model.config.vocab_size, shape, device=self.device)

    def _milliseconds(self, work: Callable[[], object], calls: int = 1) -> float:
        wait = torch.get_device_module(self.device).synchronize
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        return (time.perf_counter() - start) * 1e3 / calls

    def compare(self, contenders: Contenders, bar: float, first: Callable[[], None]) -> Row:
        """`first` also has the GPU to itself."""
        for name, work in contenders.items():
            # Eager training is too large to warm up beside other cases.
            if name != "eager" or not torch.is_grad_enabled():
                work()
            if not torch.is_grad_enabled():  # CUDA graphs are captured in later calls
                work()
                work()
        with self.turns.take() if self.turns else contextlib.nullcontext():
            first()
            return self._time(contenders, bar)

    def _time(self, contenders: Contenders, bar: float) -> Row:
        calls, peaks = {}, {}
        for name, work in contenders.items():
            if self.device == "cuda":
                torch.cuda.reset_peak_memory_stats()
            work()
            calls[name] = max(1, round(50 / self._milliseconds(work)))
            if self.device == "cuda":
                peaks[name] = round(torch.cuda.max_memory_allocated() / 1e9, 2)
        rounds = [
            {name: self._milliseconds(work, calls[name]) for name, work in contenders.items()}
            for _ in range(self.rounds)
        ]
        times = {name: round(statistics.median(r[name] for r in rounds), 3) for name in contenders}
        best = min((time for name, time in times.items() if name != OURS), default=times[OURS])
        ratio = round(best / times[OURS], 3)
        return {"milliseconds": times, "peak_gigabytes": peaks, "ratio": ratio, "bar": bar}

    def _compare_models(
        self,
        plain: Any,
        run: Callable[[Any], Tensor],
        bar: float,
        *,
        compiles: bool,
        graphs: bool = False,
    ) -> Row:
        models = {OURS: ws.optimize(sharing_weights(plain), cuda_graphs=graphs), "eager": plain}
        if compiles:
            mode = "reduce-overhead" if graphs else None
            models["compile"] = torch.compile(plain, dynamic=False, mode=mode)

        def check() -> None:
            # Rounding sends a few tokens to other experts, so the compiled model is a yardstick.
            results = {name: run(model).float().clone() for name, model in models.items()}
            expected = results.pop("eager")
            errors = {
                who: float((x - expected).norm() / expected.norm()) for who, x in results.items()
            }
            if not errors[OURS] <= max(0.05, 1.5 * errors.get("compile", 0)):
                raise RuntimeError(f"the optimised model's result is not the plain one's: {errors}")

        contenders = {name: partial(run, model) for name, model in models.items()}
        return self.compare(contenders, bar, check)

    def training(self, name: str, rows: int, length: int, bar: float, most: float = 0) -> Row:
        plain = self.build(name).train()
        ids = self.tokens(plain, rows, length)

        def step(model: Any) -> Tensor:
            loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            gradient = next(plain.parameters()).grad[:1024].clone()
            plain.zero_grad()
            return gradient

        row = self._compare_models(plain, step, bar, compiles=self.compiles)
        return row | ({"most_gigabytes": most} if most else {})

    @torch.no_grad()
    def inference(self, name: str, rows: int, bar: float, *, wide: bool = False) -> Row:
        plain = self.build(name).eval()
        if wide:
            plain.float()
        if name in _IMAGE_MODELS:
            layout = torch.channels_last if name == "ConvNeXt-T" else torch.contiguous_format
            batch = torch.randn(1 if self.is_rehearsal else rows, 3, 224, 224, device=self.device)
            batch = batch.to(next(plain.parameters()).dtype, memory_format=layout)
            plain.to(memory_format=layout)
        else:
            batch = self.tokens(plain, rows, PROMPT_TOKENS)
        compiles = self.compiles and rows > 1
        return self._compare_models(plain, lambda model: model(batch)[0], bar, compiles=compiles)

    @torch.no_grad()
    def encoding(
        self, name: str, rows: int, length: int, bar: float, *, graphs: bool = False
    ) -> Row:
        plain = self.build(name).eval()
        if name == "Whisper-small":
            plain, shape = plain.encoder, (1 if self.is_rehearsal else rows, 80, length)
            batch = torch.randn(shape, device=self.device, dtype=torch.bfloat16)
        else:
            batch = self.tokens(plain, rows, length)
        options = {"compiles": self.compiles, "graphs": graphs}
        return self._compare_models(plain, lambda model: model(batch)[0], bar, **options)

    def decoding(
        self, name: str, bar: float, bits: int | None = None, *, share: bool = False
    ) -> Row:
        """Whole calls, with the prefill. With `share`, the ratio is to the weight-reading limit."""
        plain = self.build(name).eval()
        ids, new = self.tokens(plain, 1, PROMPT_TOKENS), 3 if self.is_rehearsal else NEW_TOKENS

        def ours(model: Any) -> None:
            with ws.record() as calls:
                ws.generate(model, ids, max_new_tokens=new)
            if self.device == "cuda" and ("generate", "graph", None) not in calls:
                raise RuntimeError(f"generate fell back: {calls[0].reason}")

        own = partial(plain.generate, ids, max_new_tokens=new)
        contenders: dict[str, Callable[[], object]] = {OURS: partial(ours, plain)}
        if bits:
            quantised = ws.quantize_model(sharing_weights(plain), bits=bits, include="lm_head")
            contenders = {OURS: partial(ours, quantised), "bfloat16": partial(ours, plain)}
        elif share:
            pass  # the limit is the measure, and the model's own loop takes seconds a round
        elif self.compiles:
            contenders["compile"] = partial(own, cache_implementation="static")
        else:
            contenders["eager"] = own
        limit: Row = {}

        def read_as_many_bytes() -> None:
            if not bits:
                count = elements_read(plain, PROMPT_TOKENS + new // 2)
                weights = torch.randn(count, device=self.device, dtype=plain.dtype)
                times = [self._milliseconds(partial(ws.sum, weights), 10) for _ in range(3)]
                limit["reads_per_second"] = round(1e3 / min(times))

        row = self.compare(contenders, bar, read_as_many_bytes) | limit
        rates = {who: round(new * 1e3 / time) for who, time in row["milliseconds"].items()}
        if limit:
            row["share"] = round(
                new * 1e3 / row["milliseconds"][OURS] / limit["reads_per_second"], 3
            )
        if share:
            row["ratio"] = row["share"]
        return row | {"tokens_per_second": rates}


# Its weights take 61 GB.
_ALONE = "Qwen3-30B-A3B decoding"
CASES: dict[str, Callable[[Bench], Row]] = {
    "Llama-3.2-1B training, 4×2048": lambda b: b.training("Llama-3.2-1B", 4, 2048, 1.05, 14.8),
    "GPT-2 training, 16×1024": lambda b: b.training("GPT-2", 16, 1024, 1.1),
    "Gemma-3-1B (12 layers) training, 4×2048": lambda b: b.training(
        "Gemma-3-1B, 12 layers", 4, 2048, 1.1, 8.6
    ),
    "Qwen3-30B-A3B (4 layers) training, 4×2048": lambda b: b.training(
        "Qwen3-30B-A3B, 4 layers", 4, 2048, 1.25, 11.6
    ),
    "T5-base training, 16×512": lambda b: b.training("T5-base", 16, 512, 1.1),
    "Whisper-small encoder, 16 clips": lambda b: b.encoding("Whisper-small", 16, 3000, 1.1),
    "ModernBERT-base inference, 32×512": lambda b: b.encoding("ModernBERT-base", 32, 512, 1.1),
    "BERT-base with CUDA graphs, 1×128": lambda b: b.encoding(
        "BERT-base", 1, 128, 1.1, graphs=True
    ),
    "ViT-B/16 inference, batch 256": lambda b: b.inference("ViT-B/16", 256, 1.15),
    "ConvNeXt-T inference, batch 256": lambda b: b.inference("ConvNeXt-T", 256, 1.2),
    "Llama-3.2-1B decoding": lambda b: b.decoding("Llama-3.2-1B", 2.3),
    "Llama-3.2-1B decoding, int4": lambda b: b.decoding("Llama-3.2-1B", 1.4, 4),
    "Gemma-3-1B decoding": lambda b: b.decoding("Gemma-3-1B", 0.55, share=True),
    "Phi-3-mini decoding": lambda b: b.decoding("Phi-3-mini", 0.8, share=True),
    _ALONE: lambda b: b.decoding("Qwen3-30B-A3B", 0.6, share=True),
    **{
        f"{name} inference, batch 1" + ", float32" * wide: partial(
            Bench.inference, name=name, rows=1, bar=1.0, wide=wide
        )
        for wide in (False, True)
        for name in (*_LANGUAGE_MODELS, *_IMAGE_MODELS)
    },
}


def run_case(bench: Bench, case: str) -> Row:
    try:
        row = {"case": case, **CASES[case](bench)}
    except RuntimeError as error:
        row = {"case": case, "error": str(error)}
    finally:
        if bench.turns:
            bench.turns.arrive()
    print(row, file=sys.stderr, flush=True)
    if not bench.turns:
        torch.compiler.reset()
        gc.collect()
    return row


def run_together(bench: Bench, cases: list[str]) -> list[Row]:
    """Training goes first and alone: it holds its activations while its backward pass compiles."""
    context = multiprocessing.get_context("spawn")
    rows: list[Row] = []
    for _, group in itertools.groupby(cases, key=lambda case: ("training" in case, case == _ALONE)):
        wave = list(group)
        with context.Manager() as manager, ProcessPoolExecutor(len(wave), context) as pool:
            bench.turns = Turns(manager, len(wave))
            rows += pool.map(partial(run_case, bench), wave)
    return rows


def passes(row: Row) -> bool:
    if "error" in row:
        return False
    peak = row.get("peak_gigabytes", {}).get(OURS, 0)
    return row["ratio"] >= row["bar"] and peak <= row.get("most_gigabytes", peak)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases whose names have one of these")
    parser.add_argument("--no-compile", action="store_true", help="against eager alone")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, which need no GPU")
    parser.add_argument("--together", action="store_true", help="compile at once, in about 70 GB")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if not options.rehearse:
        require_kernels(parser)
    bench = Bench(
        compiles=not options.no_compile, is_rehearsal=options.rehearse, rounds=options.rounds
    )
    cases = [case for case in CASES if any(word in case for word in options.words or [""])]
    if not cases:
        parser.error(f"no case has such a word; they are: {'; '.join(CASES)}")
    rows = run_together(bench, cases) if options.together else [run_case(bench, c) for c in cases]
    method = f"The median of {options.rounds} rounds."
    method += " `torch.compile` was not timed." * options.no_compile
    print_results(rows, transformers=transformers.__version__, method=method)
    return int(any("error" in row if options.rehearse else not passes(row) for row in rows))


if __name__ == "__main__":
    sys.exit(main())
