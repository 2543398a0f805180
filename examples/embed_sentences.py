"""Finds the sentences that are closest in meaning to a question, with an optimised encoder."""

import argparse

import torch
import torch.nn.functional as F
import transformers

import warpsmith as ws

SENTENCES = [
    "Knead the dough and let it rise for an hour.",
    "The train to Lyon leaves from platform four.",
    "A warp is a group of 32 threads that run in step.",
    "Tomatoes need plenty of sun and regular watering.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="How do I bake bread?")
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args()

    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = ws.optimize(transformers.AutoModel.from_pretrained(options.model, dtype=dtype))
    texts = [options.question, *options.sentences]
    batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(device)
    with torch.inference_mode():
        states = model.to(device)(**batch).last_hidden_state.float()

    # A sentence's embedding is the direction of the mean of its tokens, padding left out.
    embeddings = F.normalize((states * batch["attention_mask"][..., None]).sum(1))
    similarities = (embeddings[1:] @ embeddings[0]).tolist()
    for similarity, sentence in sorted(zip(similarities, texts[1:], strict=True), reverse=True):
        print(f"{similarity:5.2f}  {sentence}")


if __name__ == "__main__":
    main()
