"""Fine-tunes a chat model on a JSONL file with TRL's SFTTrainer, and saves the merged model.

Each line is a conversation: {"messages": [{"role": "user", "content": "…"}, …]}.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

import warpsmith as ws

METHODS = ("full", "lora", "qlora")


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(type(value.get(x)) is str for x in ("role", "content"))


def read_chats(path: Path) -> list[dict[str, Any]]:
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as failure:
        sys.exit(f"Cannot read {path} as UTF-8: {failure}")
    chats = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            chat = json.loads(line)
        except json.JSONDecodeError as failure:
            sys.exit(f"{path}, line {number}, is not JSON in UTF-8: {failure.msg}")
        messages = chat.get("messages") if isinstance(chat, dict) else None
        if not (isinstance(messages, list) and messages and all(map(is_message, messages))):
            sys.exit(f'{path}, line {number}: wanted "messages", each with "role" and "content"')
        chats.append({"messages": messages})
    if not chats:
        sys.exit(f"{path} holds no conversation")
    return chats


def load(name: str, method: str) -> Any:
    has_bfloat16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(False)
    # PyTorch's AdamW would lose small updates to bfloat16 weights. Adapters are float32 anyway.
    dtype = torch.bfloat16 if has_bfloat16 and method != "full" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return ws.quantize_model(model, bits=4) if method == "qlora" else model


def trainer_for(model: Any, tokenizer: Any, chats: Any, method: str, **settings: Any) -> Any:
    transformers.set_seed(0)  # before the adapters are drawn
    adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    config = SFTConfig(
        learning_rate=5e-5 if method == "full" else 1e-3,
        bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(False),
        save_strategy="no",
        **settings,
    )
    return SFTTrainer(
        model,
        config,
        train_dataset=datasets.Dataset.from_list(chats),
        processing_class=tokenizer,
        peft_config=None if method == "full" else adapters,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("chats", type=Path, help="a JSONL file in UTF-8")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--method", choices=METHODS, default="lora")
    add("--output", type=Path, default=Path("fine_tuned"), help="a new or empty folder")
    add("--steps", type=int, default=200)
    add("--batch", type=int, default=8)
    options = parser.parse_args()
    output, method = options.output, options.method
    if output.exists() and (output.is_file() or any(output.iterdir())):
        parser.error(f"{output} is not an empty folder")
    chats = read_chats(options.chats)

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    if tokenizer.chat_template is None:
        parser.error(f"{options.model} has no chat template; choose a model made for chat")
    model = ws.optimize(load(options.model, method))
    sizes = {"max_steps": options.steps, "per_device_train_batch_size": options.batch}
    trainer = trainer_for(model, tokenizer, chats, method, output_dir=str(output), **sizes)
    trainer.train()
    if method != "full":
        trainer.save_model(str(output / "adapter"))
        model = trainer.model.merge_and_unload()
    model.save_pretrained(output / "merged")
    tokenizer.save_pretrained(output / "merged")

    merged: Any = transformers.AutoModelForCausalLM.from_pretrained(output / "merged")
    merged.to(model.device)
    prompt: Any = tokenizer.apply_chat_template(
        chats[0]["messages"][:-1] or chats[0]["messages"],
        add_generation_prompt=True,
        return_tensors="pt",
    ).to(merged.device)
    answer = ws.generate(merged, **prompt, max_new_tokens=32, do_sample=False)
    print(tokenizer.decode(answer[0, prompt.input_ids.shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    main()
