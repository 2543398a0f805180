"""Answers each line of a text file, and saves the answers as JSON lines.

Under `torchrun --nproc-per-node N`, each process has one GPU, one engine, a share of the lines and
a file of its own. The processes never wait for each other.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import torch
import transformers

import warpsmith as ws


def answers_to(prompts: list[str], name: str, tokens: int) -> list[str | None]:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name)
    if torch.cuda.is_available():
        model.to(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
    with ws.Engine(model, transformers.AutoTokenizer.from_pretrained(name)) as engine:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        return [result.text for result in engine.generate(chats, max_new_tokens=tokens)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompts", type=Path, help="a text file in UTF-8, with a prompt on each line")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--output", type=Path, default=Path("answers"), help="a folder, for RANK.jsonl")
    add("--tokens", type=int, default=256, help="the most in an answer")
    options = parser.parse_args()
    try:
        lines = options.prompts.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as failure:
        parser.error(f"cannot read {options.prompts} as UTF-8: {failure}")
    rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if (path := options.output / f"{rank}.jsonl").exists():
        parser.error(f"{path} exists already")
    options.output.mkdir(parents=True, exist_ok=True)

    prompts = dict([x for x in enumerate(lines, 1) if x[1].strip()][rank::processes])
    answers = answers_to(list(prompts.values()), options.model, options.tokens)
    with path.open("x") as file:
        for (line, prompt), answer in zip(prompts.items(), answers, strict=True):
            print(json.dumps({"line": line, "prompt": prompt, "answer": answer}), file=file)


if __name__ == "__main__":
    main()
