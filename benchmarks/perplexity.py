"""What quantising costs trained models in perplexity, as JSON. It needs no GPU."""

import argparse
import copy
import json
import math
import platform
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import warpsmith as ws

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
WINDOW = 1024
CALIBRATION_WINDOWS = 16
_PASSAGE = 32
FORMATS: dict[str, dict[str, Any]] = {
    "8 bits": {"bits": 8},
    "fp8": {"scheme": "fp8"},
    "fp8 in blocks": {"scheme": "fp8_block"},
    "4 bits": {"bits": 4},
    "4 bits, calibrated": {"bits": 4, "calibration": None},
    "4 bits, groups of 32": {"bits": 4, "group_size": 32},
    "4 bits, with the head": {"bits": 4, "include": ["lm_head"]},
}


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    losses = [model(window, labels=window).loss.item() for window in windows.split(1)]
    return round(math.exp(sum(losses) / len(losses)), 2)


def split(ids: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Windows to measure on, and others to calibrate with. Both are evenly spread."""
    windows = ids.unfold(0, WINDOW, WINDOW)
    measured = range(0, len(windows), max(1, len(windows) // count))[:count]
    # A text may repeat itself, so a window that shares a passage with a measured one is left out.
    seen = {tuple(x) for i in measured for x in windows[i].unfold(0, _PASSAGE, 1).tolist()}
    others = [
        i
        for i, window in enumerate(windows)
        if seen.isdisjoint(map(tuple, window.unfold(0, _PASSAGE, 1).tolist()))
    ]
    spread = others[:: max(1, len(others) // CALIBRATION_WINDOWS)][:CALIBRATION_WINDOWS]
    return windows[list(measured)], windows[spread]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="names or folders")
    parser.add_argument("--text", type=Path, help="UTF-8; Python's language reference by default")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens, evenly spread")
    options = parser.parse_args()
    # Without its indentation, which GPT-2 would take as a token for each space.
    reference = " ".join(" ".join(topics.values()).split())
    text = options.text.read_text("utf-8-sig") if options.text else reference
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rows = []
    for name in options.models:
        ids = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
        if len(ids) < WINDOW:
            parser.error(f"the text has {len(ids)} tokens; wanted at least {WINDOW}")
        windows, others = split(torch.tensor(ids, device=device), options.windows)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        found = {"float32": perplexity(model.to(device), windows)}
        for label, format in FORMATS.items():
            if "calibration" in format:
                if len(others) == 0:
                    continue
                format = format | {"calibration": others}
            found[label] = perplexity(ws.quantize_model(copy.deepcopy(model), **format), windows)
        rows.append({"model": name, "tokens": windows.numel(), "perplexity": found})
    source = (
        options.text.name if options.text else f"Python {platform.python_version()}'s reference"
    )
    print(json.dumps({"text": source, "device": device, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
