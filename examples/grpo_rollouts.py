"""Trains a chat model to answer briefly with TRL's GRPO, on rollouts from `warpsmith.Engine`.

The engine runs on the trainer's own model, so the weights are never copied or synchronised.
"""

import argparse
import itertools
from typing import Any

import datasets
import torch
import transformers
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer

import warpsmith as ws

TASKS = ("Describe", "Write a riddle about", "Tell a child about")
THINGS = ("rain", "bread", "the moon", "a bicycle", "an owl", "the sea", "winter", "a violin")


def brevity(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [-len(tokens) / 10 for tokens in completion_ids]


class Rollouts:
    """TRL's `rollout_func`. Its prompts come repeated, once for each completion."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.engine, self.tokenizer = ws.Engine(model, tokenizer), tokenizer

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        tokens = self.tokenizer.apply_chat_template(
            prompts, add_generation_prompt=True, return_dict=False
        )
        # The loss takes the samples to be the model's own, so its default filters are turned off.
        unfiltered = dict.fromkeys(("top_k", "top_p", "min_p", "repetition_penalty"))
        results = self.engine.generate(
            tokens,
            max_new_tokens=trainer.args.max_completion_length,
            do_sample=True,
            temperature=1.0,
            log_probs=True,
            **unfiltered,
        )
        self.engine.release()  # the training step gets the KV cache's memory
        return {
            "prompt_ids": tokens,
            "completion_ids": [x.tokens for x in results],
            "logprobs": [x.log_probs for x in results],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--steps", type=int, default=50)
    add("--batch", type=int, default=32, help="completions in a step, four for each prompt")
    add("--tokens", type=int, default=128, help="the most in a completion")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    ws.optimize(model)
    questions = (f"{task} {thing}." for task, thing in itertools.product(TASKS, THINGS))
    chats = [{"prompt": [{"role": "user", "content": x}]} for x in questions]
    config = GRPOConfig(
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        num_generations=4,
        max_completion_length=options.tokens,
        learning_rate=1e-5,
        bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(False),
        logging_steps=1,
        save_strategy="no",
    )
    model.to(config.device)
    rollouts = Rollouts(model, tokenizer)
    GRPOTrainer(
        model,
        brevity,
        config,
        train_dataset=datasets.Dataset.from_list(chats),
        processing_class=tokenizer,
        rollout_func=rollouts,
    ).train()
    print(rollouts.engine.stats())


if __name__ == "__main__":
    main()
