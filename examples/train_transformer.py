"""Trains a small transformer on text, once with warpsmith's ops and twice with plain PyTorch.

All three runs start from the same weights and see the same batches. Ours and one of PyTorch's are
in bfloat16, with float32 weights; PyTorch's other run is in float32, as the yardstick.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import warpsmith as ws

WIDTH, HEADS, KEY_HEADS, LAYERS, TOKENS, BATCH = 128, 4, 2, 2, 128, 16
HEAD_SIZE = WIDTH // HEADS
BYTES = 256


class Block(nn.Module):
    """It takes the last block's result and the residual stream apart, and fuses their sum."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_scale = nn.Parameter(torch.ones(WIDTH))
        self.projections = ws.nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * HEAD_SIZE, bias=False)
        self.mix = ws.nn.Linear(WIDTH, WIDTH, bias=False)
        self.scale = nn.Parameter(torch.ones(WIDTH))
        self.shift = nn.Parameter(torch.zeros(WIDTH))
        self.up = ws.nn.Linear(WIDTH, 6 * WIDTH)
        self.down = ws.nn.Linear(3 * WIDTH, WIDTH)

    def forward(self, x: Tensor, stream: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        x, stream = ws.add_rms_norm(x, stream, WIDTH, self.attention_scale)
        heads = self.projections(x).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
        q, k, v = heads.split([HEADS, KEY_HEADS, KEY_HEADS], 1)
        q, k = ws.rope(q, k, cos, sin)
        x = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = self.mix(x.transpose(1, 2).flatten(2))
        x, stream = ws.add_layer_norm(x, stream, WIDTH, self.scale, self.shift)
        return self.down(ws.silu_mul(*self.up(x).chunk(2, -1))), stream


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm = ws.nn.RMSNorm(WIDTH)
        self.head = nn.Parameter(torch.randn(BYTES, WIDTH) / WIDTH)

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it."""
        frequencies = 1e4 ** -torch.arange(0, 1, 2 / HEAD_SIZE, device=text.device).repeat(2)
        angles = torch.arange(text.shape[1] - 1, device=text.device)[:, None] * frequencies
        x = self.embedding(text[:, :-1])
        stream = torch.zeros_like(x)
        for block in self.blocks:
            x, stream = block(x, stream, angles.cos(), angles.sin())
        return ws.linear_cross_entropy(self.norm(x + stream), self.head, text[:, 1:])


def losses(text: Tensor, steps: int, dtype: torch.dtype) -> Iterator[Tensor]:
    torch.manual_seed(0)
    model = Model().to(text.device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    passages = text.unfold(0, TOKENS + 1, 1)
    for starts in torch.randint(len(passages), (steps, BATCH)).to(text.device):
        with torch.autocast(text.device.type, dtype, enabled=dtype != torch.float32):
            loss = model(passages[starts])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()


def compare(text: bytes, steps: int, device: str) -> dict[str, Tensor]:
    """Each run's loss at every step."""
    tokens = torch.tensor(list(text), device=device)
    found = {"warpsmith": torch.stack([*losses(tokens, steps, torch.bfloat16)])}
    with ws.backend("reference"):
        for name in ("bfloat16", "float32"):
            found[name] = torch.stack([*losses(tokens, steps, getattr(torch, name))])
    return found


def pythons_reference_manual() -> bytes:
    return "".join(topics.values()).encode()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="by default, Python's own help topics")
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    try:
        text = options.text.read_bytes() if options.text else pythons_reference_manual()
    except OSError as failure:
        parser.error(str(failure))
    if len(text) <= TOKENS or options.steps < 1:
        parser.error(f"wanted more than {TOKENS} bytes of text, and at least one step")

    found = compare(text, options.steps, "cuda" if torch.cuda.is_available() else "cpu")
    print(f"{'':<10}{'first loss':>12}{'last loss':>12}{'mean distance from float32':>28}")
    for name, run in found.items():
        distance = (run - found["float32"]).abs().mean()
        print(f"{name:<10}{run[0]:>12.4f}{run[-1]:>12.4f}{distance:>28.5f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
