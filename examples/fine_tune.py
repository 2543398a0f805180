"""Fine-tunes a language model on a text file with transformers' Trainer, after `ws.optimize`."""

import argparse
import sys
from pathlib import Path

import torch
import transformers

import warpsmith as ws


def read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as failure:
        sys.exit(f"Cannot read {path} as UTF-8: {failure}")
    if "\0" in text:
        sys.exit(f"Cannot read {path} as UTF-8: it has null bytes, as UTF-16 does.")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="in UTF-8; its last tenth is held out")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--output", type=Path, default=Path("fine_tuned"), help="a new or empty folder")
    add("--lora", action="store_true", help="train adapters alone, with PEFT")
    add("--steps", type=int, default=100)
    add("--batch", type=int, default=8)
    add("--length", type=int, default=512, help="tokens in a sample")
    options = parser.parse_args()
    if options.output.exists() and (options.output.is_file() or any(options.output.iterdir())):
        parser.error(f"{options.output} is not an empty folder")
    text = read_text(options.text)

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(ids) < 2 * options.length:
        parser.error(f"the text has {len(ids)} tokens; wanted at least twice --length")
    windows = ids.unfold(0, options.length, options.length)
    samples = [{"input_ids": window, "labels": window} for window in windows]
    held_out = max(1, len(samples) // 10)

    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    ws.optimize(model)
    if options.lora:
        import peft

        adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, adapters)

    settings = transformers.TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        learning_rate=1e-3 if options.lora else 5e-5,
        bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(False),
        save_strategy="no",
        logging_steps=10,
    )
    trainer = transformers.Trainer(
        model,
        settings,
        train_dataset=samples[:-held_out],
        eval_dataset=samples[-held_out:],
        processing_class=tokenizer,
        # The samples are of one length, and many tokenizers have no token to pad with.
        data_collator=transformers.default_data_collator,
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    print(f"Held out: loss {before:.3f} before, and loss {after:.3f} after. See {options.output}")


if __name__ == "__main__":
    main()
