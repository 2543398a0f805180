"""Chats with a language model through `ws.generate`. An empty line ends it."""

import argparse
import sys
import time
from collections.abc import Iterator

import torch
import transformers

import warpsmith as ws


def typed_lines() -> Iterator[str]:
    try:
        while line := input("> ").strip():
            yield line
    except (EOFError, KeyboardInterrupt):
        print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--bits", type=int, choices=(4, 8), help="quantise all but the output layer")
    add("--temperature", type=float, default=0.6, help="0 takes the likeliest token")
    add("--tokens", type=int, default=400, help="the most in one answer")
    add("--say", action="append", help="a message, in place of typing; may be repeated")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = "auto" if device == "cuda" else torch.float32
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    except (OSError, ValueError) as failure:
        sys.exit(f"Cannot load {options.model}: {failure}")
    if tokenizer.chat_template is None:
        sys.exit(f"{options.model} has no chat template; wanted a model that was tuned for chat.")
    model.to(device)
    if options.bits:
        ws.quantize_model(model, bits=options.bits, group_size=32, skip=["lm_head"])
    sampling = {"do_sample": True, "temperature": options.temperature}

    messages = []
    for line in options.say or typed_lines():
        messages.append({"role": "user", "content": line})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        ).to(device)
        start = time.perf_counter()
        answer = ws.generate(
            model,
            **prompt,
            **(sampling if options.temperature > 0 else {"do_sample": False}),
            max_new_tokens=options.tokens,
            streamer=transformers.TextStreamer(tokenizer, True, skip_special_tokens=True),
        )[0, prompt["input_ids"].shape[1] :]
        print(f"[{len(answer) / (time.perf_counter() - start):.0f} tokens/s]", file=sys.stderr)
        text = tokenizer.decode(answer, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": text})


if __name__ == "__main__":
    main()
