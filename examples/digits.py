"""Trains a gated MLP on handwritten digits twice: through warpsmith's ops, and in plain PyTorch."""

import argparse
import collections
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import warpsmith as ws

WIDTH = 128
BATCH = 128
# Rounding makes the two runs drift apart by a few test images at most.
LARGEST_GAP = 0.02


class Ops(NamedTuple):
    add: Callable[..., Tensor]
    gelu: Callable[..., Tensor]
    silu_mul: Callable[..., Tensor]
    log_softmax: Callable[..., Tensor]
    sum: Callable[..., Tensor]
    mean: Callable[..., Tensor]
    argmax: Callable[..., Tensor]


WARPSMITH = Ops(ws.add, ws.gelu, ws.silu_mul, ws.log_softmax, ws.sum, ws.mean, ws.argmax)
PYTORCH = Ops(
    torch.add,
    F.gelu,
    lambda gate, up: F.silu(gate) * up,
    torch.log_softmax,
    torch.sum,
    torch.mean,
    torch.argmax,
)


class GatedMlp(nn.Module):
    def __init__(self, ops: Ops) -> None:
        super().__init__()
        self.ops = ops
        self.embed = nn.Linear(64, WIDTH)
        self.gate_and_up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)
        self.classify = nn.Linear(WIDTH, 10)

    def forward(self, pixels: Tensor) -> Tensor:
        hidden = self.ops.gelu(self.embed(pixels))
        gated = self.ops.silu_mul(*self.gate_and_up(hidden).chunk(2, dim=-1))
        hidden = self.ops.add(hidden, self.down(gated))
        return self.ops.log_softmax(self.classify(hidden), -1)


def train_and_test(ops: Ops, device: str, epochs: int) -> float:
    """The accuracy on a quarter of the images, which training does not see."""
    images, digits = load_digits(return_X_y=True)
    parts = train_test_split(
        (images / 16).astype("float32"), digits, random_state=0, stratify=digits
    )
    pixels, test_pixels, labels, test_labels = (torch.tensor(part, device=device) for part in parts)

    torch.manual_seed(0)
    model = GatedMlp(ops).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    targets = F.one_hot(labels).float()
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).to(device).split(BATCH):
            loss = -ops.mean(ops.sum(model(pixels[batch]) * targets[batch], 1))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        schedule.step()
    with torch.no_grad():
        return (ops.argmax(model(test_pixels), 1) == test_labels).float().mean().item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    epochs = max(1, parser.parse_args().epochs)

    status = ws.status()
    native = status["native"]
    if native:
        print(f"Running warpsmith's kernels on {status['gpus'][0]['name']}.")
    else:
        cause = status["error"] if status["gpus"] else "There is no GPU."
        print(f"{cause} The ops fall back to PyTorch on the CPU, so nothing is timed.")
    device = "cuda" if native else "cpu"

    with ws.backend("native" if native else "auto"), ws.record() as calls:
        ours = train_and_test(WARPSMITH, device, epochs)
    plain = train_and_test(PYTORCH, device, epochs)
    print(
        f"Digits, after {epochs} epochs: {ours:.1%} right with warpsmith, {plain:.1%} with PyTorch."
    )
    ran = collections.Counter(call.op for call in calls if not call.op.startswith("_"))
    print("Calls:", ", ".join(f"{op} {count:,}" for op, count in ran.items()))
    return int(abs(ours - plain) > LARGEST_GAP)


if __name__ == "__main__":
    sys.exit(main())
