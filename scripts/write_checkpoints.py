#!/usr/bin/env python3
"""Has one of the other tools write its tiny checkpoints into tests/models/checkpoints.

The tools need different versions of transformers, so run it once in an environment for each. Each
folder also gets expected.json, with a hash of every layer as the tool itself unpacks it.
"""

import argparse
import hashlib
import importlib
import importlib.metadata
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

FOLDER = Path(__file__).parents[1] / "tests/models/checkpoints"
VOCABULARY = 32
# The name of a checkpoint, the folder that it is in, and its unpacked weights by layer.
Written = Iterator[tuple[str, Path, dict[str, Tensor]]]


def _plain(work: Path, dtype: torch.dtype, hidden: int = 64, inner: int = 128) -> str:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        initializer_range=0.1,
    )
    transformers.LlamaForCausalLM(config).to(dtype).save_pretrained(work / "plain")
    tokenizers = importlib.import_module("tokenizers")
    words = tokenizers.models.WordLevel({str(i): i for i in range(VOCABULARY)}, "0")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="2"
    ).save_pretrained(work / "plain")
    return str(work / "plain")


def _samples() -> list[list[int]]:
    return torch.randint(
        3, VOCABULARY, (16, 64), generator=torch.Generator().manual_seed(1)
    ).tolist()


def gptqmodel(work: Path) -> Written:
    tool = importlib.import_module("gptqmodel")
    kinds: dict[str, dict[str, Any]] = {
        "gptq": {"bits": 4, "group_size": 32, "desc_act": False},
        "gptq_act_order": {"bits": 4, "group_size": 32, "desc_act": True, "sym": False},
        "gptq_v2_int8": {"bits": 8, "group_size": -1, "sym": False, "format": "gptq_v2"},
    }
    for name, options in kinds.items():
        config = tool.QuantizeConfig(
            **options, act_group_aware=False, device="cpu", offload_to_disk=False
        )
        model = tool.GPTQModel.load(_plain(work, torch.half), config, dtype=torch.half)
        model.quantize([{"input_ids": x, "attention_mask": [1] * len(x)} for x in _samples()])
        model.save(str(work / name))
        loaded = tool.GPTQModel.load(
            str(work / name), device="cpu", backend="torch", dtype=torch.half
        )
        layers = ((x, y) for x, y in loaded.model.named_modules() if hasattr(y, "qweight"))
        yield name, work / name, {x: y.dequantize_weight().T for x, y in layers}


def autoawq(work: Path) -> Written:
    tool, packing = map(importlib.import_module, ("awq", "awq.utils.packing_utils"))
    plain = _plain(work, torch.half)
    model = tool.AutoAWQForCausalLM.from_pretrained(plain)
    options = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(plain)
    model.quantize(tokenizer, options, calib_data=_samples(), max_calib_seq_len=64)
    model.save_quantized(str(work / "awq"))
    layers = ((x, y) for x, y in model.model.named_modules() if hasattr(y, "qweight"))
    unpacked = {
        x: packing.dequantize_gemm(y.qweight, y.qzeros, y.scales, 4, 32).T for x, y in layers
    }
    yield "awq", work / "awq", unpacked


def llmcompressor(work: Path) -> Written:
    tool, datasets = map(importlib.import_module, ("llmcompressor", "datasets"))
    modifier = importlib.import_module("llmcompressor.modifiers.quantization").QuantizationModifier

    def integers(**weights: Any) -> dict[str, Any]:
        return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}

    for name, (dtype, options) in {
        "w4a16": (torch.bfloat16, integers(num_bits=4, group_size=32)),
        "w4a16_zeros": (torch.half, integers(num_bits=4, group_size=32, symmetric=False)),
        "w8a16": (torch.bfloat16, {"scheme": "W8A16"}),
        "fp8_tensor": (torch.bfloat16, {"scheme": "FP8"}),
        "fp8_channel": (torch.bfloat16, {"scheme": "FP8_DYNAMIC"}),
        "fp8_block": (torch.bfloat16, {"scheme": "FP8_BLOCK"}),
    }.items():
        plain = _plain(work, dtype, *((128, 256) if name in ("fp8_block", "w8a16") else ()))
        model = transformers.AutoModelForCausalLM.from_pretrained(plain)
        rows = [{"input_ids": x, "attention_mask": [1] * len(x)} for x in _samples()]
        targets = {"targets": "Linear"} if "scheme" in options else {}
        recipe = modifier(ignore=["lm_head"], **targets, **options)
        data = {"dataset": datasets.Dataset.from_list(rows)} if name == "fp8_tensor" else {}
        tool.oneshot(model=model, recipe=recipe, **data)
        model.save_pretrained(work / name)
        unpacking = transformers.CompressedTensorsConfig(run_compressed=False)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(
            work / name, quantization_config=unpacking
        )
        layers = ((x, y) for x, y in loaded.named_modules() if x.endswith("_proj"))
        yield name, work / name, {x: y.weight for x, y in layers}


def finegrained_fp8(work: Path) -> Written:
    """transformers' own conversions, which `from_pretrained` runs only on a GPU."""
    tool = importlib.import_module("transformers.integrations.finegrained_fp8")
    folder, described = (
        Path(_plain(work, torch.bfloat16, 128, 256)),
        transformers.FineGrainedFP8Config(),
    )
    quantizer = argparse.Namespace(quantization_config=described)
    tensors, unpacked = load_file(folder / "model.safetensors"), {}
    for key in [key for key in tensors if key.endswith(("up_proj.weight", "down_proj.weight"))]:
        made = tool.Fp8Quantize(quantizer).convert({key: [tensors[key].clone()]})
        tensors |= made
        parts = {"weight$": [made[key]], "weight_scale_inv": [made[f"{key}_scale_inv"]]}
        found = tool.Fp8Dequantize(quantizer).convert(parts, full_layer_name=key)
        unpacked[key.removesuffix(".weight")] = found[key]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config = described
    config.save_pretrained(folder)
    yield "finegrained_fp8", folder, unpacked


def main() -> None:
    tools = {tool.__name__: tool for tool in (gptqmodel, autoawq, llmcompressor, finegrained_fp8)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=tools)
    tool = parser.parse_args().tool
    package = "transformers" if tool == "finegrained_fp8" else tool
    with tempfile.TemporaryDirectory() as work:
        for name, folder, weights in tools[tool](Path(work)):
            (FOLDER / name).mkdir(parents=True, exist_ok=True)
            for file in ("config.json", "model.safetensors"):
                shutil.copy(folder / file, FOLDER / name)
            # Adding 0 makes −0 and 0 the same.
            as_bytes = {x: (y.detach().float() + 0).numpy().tobytes() for x, y in weights.items()}
            expected = {
                "tool": f"{package} {importlib.metadata.version(package)}",
                "dtype": str(next(iter(weights.values())).dtype).removeprefix("torch."),
                "sha256": {x: hashlib.sha256(y).hexdigest() for x, y in as_bytes.items()},
            }
            (FOLDER / name / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
