"""Fine-tunes SmolLM2 as examples/fine_tune_chat.py does, plain and optimised, and prints the
losses as JSON. The conversations ask what the functions of Python's standard library do.
"""

import argparse
import contextlib
import importlib
import inspect
import json
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import warpsmith as ws

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "fine_tune_chat.py"))
_MODULES = (
    "ast base64 binascii calendar cmath codecs functools gc heapq inspect json locale logging math"
    " operator os os.path platform random re shutil signal socket statistics struct sys textwrap"
    " threading time traceback unicodedata urllib.parse"
)


def chats() -> list[dict[str, Any]]:
    found = []
    for module in _MODULES.split():
        for name, function in inspect.getmembers(
            importlib.import_module(module), inspect.isroutine
        ):
            answer = " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split())
            if not name.startswith("_") and 30 < len(answer) < 200 and answer.endswith("."):
                turns = {"user": f"What does {module}.{name} do?", "assistant": answer}
                found.append({"messages": [{"role": k, "content": x} for k, x in turns.items()]})
    return found


def losses(options: argparse.Namespace, method: str, *, is_optimised: bool) -> list[float]:
    model = EXAMPLE["load"](options.model, method)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        trainer = EXAMPLE["trainer_for"](
            ws.optimize(model) if is_optimised else model,
            transformers.AutoTokenizer.from_pretrained(options.model),
            chats(),
            method,
            output_dir=folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            gradient_checkpointing=False,
            logging_steps=1,
            disable_tqdm=True,
        )
        trainer.train()
    return [round(x["loss"], 4) for x in trainer.state.log_history if "loss" in x]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=EXAMPLE["METHODS"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=2)
    options = parser.parse_args()
    curves = {
        method: {
            "plain": losses(options, method, is_optimised=False),
            "optimised": losses(options, method, is_optimised=True),
        }
        for method in options.methods or EXAMPLE["METHODS"]
    }
    about = {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": torch.__version__,
        "model": options.model,
        "batch": options.batch,
    }
    print(json.dumps({**about, "curves": curves}))


if __name__ == "__main__":
    main()
